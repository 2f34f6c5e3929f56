"""Ids that are safe as file names and distinct, whatever the file system's case rules."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

MAX_ID_LENGTH = 60

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_id(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name[: 8 * MAX_ID_LENGTH])
    unaccented = letters if letters.isascii() else "".join(map(_in_latin, letters))
    safe = re.sub(r"([^A-Za-z0-9_.-]|\.\.)+", "_", unaccented).strip("_.-")[:MAX_ID_LENGTH].rstrip("_.-")
    return f"query_{safe}".rstrip("_") if not safe or _WINDOWS_DEVICE.match(safe) else safe


def _in_latin(letter: str) -> str:
    """Greek letters tell proteins apart, as in TNF-α and TNF-β, so they are spelt out."""
    if unicodedata.name(letter, "").startswith("GREEK") and letter.isalpha():
        return unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return "" if unicodedata.combining(letter) else letter


def distinct_ids(ids: Sequence[str]) -> Iterator[str]:
    """Number the repeats of an id, skipping any number that would collide with another id."""
    taken = {name.lower() for name in ids}
    numbers: Counter[str] = Counter()
    for name in ids:
        key = name.lower()
        numbers[key] += 1
        if numbers[key] == 1:
            yield name
            continue
        while f"{key}_{numbers[key]}" in taken:
            numbers[key] += 1
        taken.add(f"{key}_{numbers[key]}")
        yield f"{name}_{numbers[key]}"
