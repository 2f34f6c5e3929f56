"""The one reader of text: any compression, byte order mark and line ending, whatever the file's name."""

import codecs
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from hybrid.errors import UsageError

STANDARD_INPUT = "-"
BLOCK_BYTES = 1 << 20
UNDECODED = "\udcff"
"""A character that no valid text has."""
codecs.register_error("undecoded", lambda error: (UNDECODED, getattr(error, "end", 0)))


def display_name(path: Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def read_blocks(path: Path, most_bytes: int | None = None, exact: bool = False) -> Iterator[str]:
    """The text, with line feeds. A byte that is not UTF-8 becomes U+FFFD. A failed read raises `UsageError`.

    If it must be `exact`, such a byte becomes `UNDECODED`, and U+FEFF is kept.
    """
    import webencodings

    blocks, _ = webencodings.iter_decode(_unpacked(path, most_bytes), "utf-8", "undecoded" if exact else "replace")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    # Joining files with `cat` leaves their byte order marks inside.
    yield from (newlines.decode(block).replace("\ufeff", "\ufeff" * exact) for block in blocks)
    yield newlines.decode("", final=True)


def read_lines(path: Path, longest: int, exact: bool = False) -> Iterator[str]:
    """Each with its line feed. A line is cut after `longest` characters, so that no file has to fit in memory."""
    start = ""
    for block in read_blocks(path, exact=exact):
        first, *rest = block.split("\n")
        start = start if len(start) >= longest else start + first
        if rest:
            yield from (line[:longest] + "\n" for line in (start, *rest[:-1]))
            start = rest[-1]
    if start:
        yield start[:longest]


def _unpacked(path: Path, most_bytes: int | None) -> Iterator[bytes]:
    from xopen import xopen

    def check(size: int) -> None:
        if most_bytes and size > most_bytes:
            raise UsageError(f"{name}: more than {most_bytes / 2**20:,g} MiB unpacked, which is the limit")

    name, total = display_name(path), 0
    try:
        # A file that is opened by its number has no name for xopen to go by.
        with open(os.dup(0) if str(path) == STANDARD_INPUT else os.open(path, os.O_RDONLY), "rb") as file:  # noqa: PTH123
            check(os.fstat(file.fileno()).st_size)
            # The xz reader takes legacy .lzma too, which has no signature that xopen knows.
            kind: Literal["xz"] | None = "xz" if file.peek(3).startswith(b"\x5d\0\0") else None
            with xopen(file, "rb", threads=0, format=kind) as stream:
                for block in iter(functools.partial(stream.read, BLOCK_BYTES), b""):
                    check(total := total + len(block))
                    yield block
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 - Each codec has errors of its own.
        cause = getattr(error, "strerror", None) or f"it is cut off or damaged ({error}); copy or download it again"
        raise UsageError(f"cannot read {name}: {cause}") from None
