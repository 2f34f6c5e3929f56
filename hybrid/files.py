"""Writing files so that a crash leaves the old content or the new, locking them, and telling them by content."""

import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from hybrid.errors import HybridError

PARTIAL_PREFIX = ".hybrid-partial-"
_SYNCS_AT_ONCE = 16


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HybridError(f"cannot write {path}: {error.strerror}; mend that and run the same command again") from None


def as_bytes(data: bytes | str) -> bytes:
    # A file name that is not UTF-8 reaches Python with surrogates in it.
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def write_atomically(path: Path, data: bytes | str | IO[bytes], like: Path | None = None, sync: bool = True) -> None:
    """An open file is copied a block at a time, since a proof may be larger than memory.

    The new file has the mode of the one that it replaces, or of `like`. Without `sync`, pass it to `sync_files` later.
    """
    # A process's number would not do: containers that share a disk have the same ones.
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.urandom(8).hex()}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                with contextlib.suppress(OSError):  # There is no such file, or the file system has no modes.
                    shutil.copymode(like or path, partial)
                shutil.copyfileobj(io.BytesIO(as_bytes(data)) if isinstance(data, bytes | str) else data, file)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def sync_files(paths: Iterable[Path]) -> None:
    """Make files or folders durable. A file system serves many waiting requests with one write of its journal."""
    if len(paths := list(paths)) > 1:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(
                pool.map(_sync_all, (paths[start::_SYNCS_AT_ONCE] for start in range(min(len(paths), _SYNCS_AT_ONCE))))
            )
    else:
        _sync_all(paths)


def _sync_all(paths: list[Path]) -> None:
    for path in paths:
        with writing(path), contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class JsonLines:
    """A file that only grows, by whole lines. A last line that a crash cut short is removed on opening."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: list[bytes] = []
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self._size = self._end_of_last_line()
            self._file.truncate(self._size)

    def _end_of_last_line(self) -> int:
        end = self._file.seek(0, os.SEEK_END)
        while end > 0:
            start = max(0, end - 65536)
            last = os.pread(self._file.fileno(), end - start, start).rfind(b"\n")
            if last >= 0:
                return start + last + 1
            end = start
        return 0

    def append(self, record: dict[str, Any]) -> None:
        self._waiting.append(json.dumps(record, separators=(",", ":")).encode() + b"\n")

    def flush(self, durably: bool = False) -> None:
        """Hand the lines to the system, where they survive this process. `durably` survives the machine too."""
        waiting, self._waiting = self._waiting, []
        data = b"".join(waiting)
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]
            if durably:
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.flush(durably=True)


SOFT_SUFFIX = ".held"


def lock_file(path: Path, wait: bool = False) -> contextlib.ExitStack:
    """Held until it is closed or its process ends. Raises TimeoutError if another holds it, unless told to `wait`."""
    import filelock

    held = contextlib.ExitStack()
    try:
        held.enter_context(filelock.FileLock(path, thread_local=False, blocking=wait))
    except OSError as error:
        # filelock makes do with a marker file where there is no `flock`, but NFS and Lustre have other words for that.
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        held.enter_context(filelock.SoftFileLock(f"{path}{SOFT_SUFFIX}", thread_local=False, blocking=wait))
    return held


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
