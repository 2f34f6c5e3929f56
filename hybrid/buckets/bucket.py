"""The few requests that are made of a bucket. None of them takes a name for a pattern."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from hybrid.buckets.urls import DRIVERS
from hybrid.errors import HybridError, UsageError
from hybrid.extras import require_extra
from hybrid.files import PARTIAL_PREFIX, writing

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 16
_PART_BYTES = 32 << 20


class BucketError(HybridError):
    pass


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Before a run has begun, trouble with a bucket is bad usage."""
    try:
        yield
    except BucketError as error:
        raise UsageError(str(error)) from None


class Stat(NamedTuple):
    size: int
    version: str
    """It changes whenever the content does."""
    modified: float


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """A request spends most of its time waiting."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _file_system(scheme: str) -> Any:
    require_extra("cloud", "fsspec", "upath", DRIVERS[scheme])
    import fsspec

    return fsspec.filesystem(scheme, use_listings_cache=False)


class Bucket:
    """The objects under a URL, by their relative names. The name "" is the URL's own object."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme, _, self._root = url.partition("://")

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextlib.contextmanager
    def _asking(self, name: str, may_lack: bool = False) -> Iterator[Any]:
        try:
            yield _file_system(self._scheme)
        except HybridError:
            raise
        except Exception as error:  # Each store's client has classes of its own.
            if not (may_lack and isinstance(error, FileNotFoundError)):
                raise BucketError(
                    f"{self._scheme}://{self._key(name)}: {str(error) or type(error).__name__}"
                ) from error

    def listing(self, folder: str = "") -> dict[str, Stat]:
        """All that lies under a folder, by names that start from it."""
        found, prefix = {}, f"{self._key(folder)}/"
        with self._asking(folder, may_lack=True) as system:
            for key, info in system.find(self._key(folder), detail=True).items():
                # A console's "new folder" makes an empty object whose name ends in a slash.
                if key.startswith(prefix) and info["type"] == "file" and not key.endswith("/"):
                    if {"", ".", ".."} & {*(name := key.removeprefix(prefix)).split("/")}:
                        raise BucketError(f"{self._scheme}://{key}: no file can have this name; rename it")
                    found[name] = _stat(info)
        return found

    def children(self) -> list[str]:
        with self._asking("", may_lack=True) as system:
            keys = (key.rstrip("/") for key in system.ls(self._root, detail=False))
            return [key.rpartition("/")[2] for key in keys if key != self._root]
        return []

    def stat(self, name: str) -> Stat | None:
        with self._asking(name, may_lack=True) as system:
            return _stat(info) if (info := system.info(self._key(name)))["type"] == "file" else None
        return None

    def read(self, name: str) -> bytes | None:
        with self._asking(name, may_lack=True) as system:
            return bytes(system.cat_file(self._key(name)))
        return None

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[IO[bytes]]:
        """Only the ranges that are read are downloaded."""
        with self._asking(name) as system:
            file = system.open(self._key(name), cache_type="none")
        with file:
            yield file

    def download(self, name: str, beside: Path) -> Path | None:
        """To a partial file, for the caller to move into the place `beside`."""
        partial = beside.with_name(f"{PARTIAL_PREFIX}{os.urandom(8).hex()}")
        with writing(beside):
            beside.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as cleaning:
            cleaning.callback(partial.unlink, missing_ok=True)
            with self._asking(name, may_lack=True) as system:
                system.get_file(self._key(name), str(partial))
                cleaning.pop_all()
                return partial
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._asking(name) as system:
            system.pipe_file(self._key(name), data)

    def upload(self, name: str, file: IO[bytes], size: int) -> str:
        """The first `size` bytes. Returns their SHA-256."""
        digest = hashlib.sha256()
        with self._asking(name) as system, system.open(self._key(name), "wb", block_size=_PART_BYTES) as target:
            while part := file.read(min(size, _PART_BYTES)):
                digest.update(part)
                target.write(part)
                size -= len(part)
        return digest.hexdigest()

    def create(self, name: str, data: bytes) -> bool:
        """False if the object exists, which is then left as it is."""
        with self._asking(name) as system, contextlib.suppress(FileExistsError):
            system.pipe_file(self._key(name), data, mode="create")
            return True
        return False

    def copy(self, name: str, to: str) -> bool:
        """Inside the store. False if there is nothing to copy."""
        with self._asking(to, may_lack=True) as system:
            system.cp_file(self._key(name), self._key(to))
            return True
        return False

    def delete(self, name: str) -> None:
        with self._asking(name, may_lack=True) as system:
            system.rm_file(self._key(name))


def _stat(info: dict[str, Any]) -> Stat:
    modified = info.get("LastModified") or info["mtime"]
    return Stat(int(info["size"]), str(info.get("ETag") or info["generation"]), int(modified.timestamp()))
