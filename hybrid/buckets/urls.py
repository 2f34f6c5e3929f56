"""From a bucket's URL to the path that stands for it, and back."""

import hashlib
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from hybrid.cache import private_cache_folder
from hybrid.console import STANDS_FOR, shortened
from hybrid.errors import UsageError

T = TypeVar("T")
Local = Annotated[T, "local"]
"""Marks a config's path that cannot be a URL."""
Unfetched = Annotated[T, "unfetched"]
"""Marks one that is not downloaded as a whole, such as a run folder."""

DRIVERS = {"s3": "s3fs", "gs": "gcsfs"}

# `Path` makes one slash of two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)


def is_url(value: object) -> bool:
    return bool(_URL.match(str(value)))


def refuse_url(value: object, place: str) -> None:
    if is_url(value):
        raise UsageError(f"{place}: {_without_password(value)} is a URL; give a path on this machine's disk")


def _without_password(value: object) -> str:
    return shortened(re.sub(r"(?<=/)[^/]*:.*@", "", str(value)), 80)


def _parts(value: object, place: str) -> tuple[str, list[str]]:
    match = _URL.match(str(value))
    assert match
    scheme, parts = match[1].lower(), match[2].rstrip("/").split("/")
    if scheme not in DRIVERS:
        cause = "of URLs only s3:// and gs:// are taken; download it first, or name a place in a bucket"
    elif not re.fullmatch(r"\w[\w.-]*", parts[0]):
        cause = "a bucket's name must follow the //; keys and endpoints come from the environment"
    elif {"", ".", ".."} & {*parts} or "\0" in match[2]:
        cause = 'in a bucket, "//", "." and ".." mean nothing; leave them out'
    else:
        return scheme, parts
    raise UsageError(f"{place}: {_without_password(value)} is a URL that cannot be used: {cause}")


def path_under(root: Path, url: object, place: str = "the URL") -> Path:
    """The path in `root` that stands for a URL. From now on, messages call it by the URL."""
    scheme, parts = _parts(url, place)
    # For one bucket, so that a relative path in a file cannot lead to another.
    STANDS_FOR[str(root / scheme / parts[0])] = f"{scheme}://{parts[0]}"
    return root.joinpath(scheme, *parts)


def input_path(url: object, place: str = "the URL") -> Path:
    return path_under(private_cache_folder("buckets").resolve(), url, place)


def is_input_copy(path: object) -> bool:
    """On any machine, whatever its own cache is."""
    return any(f"/buckets/{scheme}/" in str(path) for scheme in DRIVERS)


def working_root(url: object, place: str = "the URL") -> Path:
    """A folder for one URL alone, so that a working copy never holds another."""
    name = hashlib.sha256(ascii(_parts(url, place)).encode()).hexdigest()[:16]
    return private_cache_folder("working-copies").resolve() / name


def working_path(url: object, place: str = "the URL") -> Path:
    return path_under(working_root(url, place), url, place)


def url_of(path: Any) -> str | None:
    """The URL that a path stands for, if it does."""
    for folder, url in tuple(STANDS_FOR.items()):
        if f"{(plain := os.path.normpath(str(path)))}/".startswith(f"{folder}/"):
            return url + plain.removeprefix(folder)
    return None


def named(path: object) -> str:
    """A path as the user gave it."""
    return url_of(path) or str(path)


def in_same_bucket(url: str, file: Path) -> bool:
    """A file may be a stranger's, so what it names is fetched only from the bucket that the user named."""
    return url.split("/")[:3] == named(file).split("/")[:3]


def unnamed(name: str) -> str:
    """The path of what `named` gave for an input."""
    return str(input_path(name)) if name.startswith(tuple(f"{scheme}://" for scheme in DRIVERS)) else name


def public(path: Path) -> Path:
    """What a caller gets for a run folder. For one in a bucket it is a `UPath`, which reads the bucket itself."""
    if not (url := url_of(path)):
        return path
    from upath import UPath

    remote: Any = UPath(url, use_listings_cache=False)
    return remote  # type: ignore[no-any-return]
