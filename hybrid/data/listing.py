"""Finding a dataset's files, on a disk or anywhere that fsspec reaches, and opening them."""

import contextlib
import functools
import glob
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.pipelines import Input
from hybrid.textio import read_lines

LONGEST_LINE = 64 << 20
_RUN_FILES = ("run.json", "events.jsonl")
_MARKS = ("etag", "lastmodified", "mtime", "updated", "md5hash", "contentmd5", "digest")


@dataclass(frozen=True)
class RemoteFile:
    url: str
    version: str
    storage_options: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str = "rb") -> Any:
        import fsspec

        system, path = fsspec.url_to_fs(self.url, **self.storage_options)
        return system.open(path, mode)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())


def files(*patterns: str | os.PathLike[str], **storage_options: Any) -> list[Any]:
    """The files that match, in order of name, as a run's inputs. Each has `open("rb")` and `read_bytes()`.

    Args:
        patterns: Paths or URLs, with `*` and `**`. A folder stands for all that it holds, apart from names that start
            with `.` or `_`. Neither that nor `**` goes into run folders.
        storage_options: For fsspec, such as a bucket's `endpoint_url`.

    >>> _ = Path("a.txt").write_text("")
    >>> files("*.txt")
    [PosixPath('a.txt')]
    """
    found: dict[str, Any] = {}
    for pattern in (os.fspath(pattern) for pattern in patterns):
        if storage_options and "://" not in pattern:
            raise UsageError(f"{pattern}: {', '.join(storage_options)} would have no effect on a local path")
        if not (matches := _remote(pattern, storage_options) if "://" in pattern else _local(pattern)):
            raise UsageError(f"{pattern}: no file matches")
        found |= sorted(matches.items())
    return list(found.values())


def _is_data(name: str) -> bool:
    """Spark and others leave marks such as `_SUCCESS`."""
    return not any(part.startswith((".", "_")) for part in name.strip("/").split("/"))


def _local(pattern: str) -> dict[str, Any]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        paths = (file for file in path.rglob("*") if _is_data(str(file.relative_to(path))))
    else:
        # A name may hold brackets of its own.
        paths = (Path(name) for name in ([path] if path.exists() else glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    # A search through subfolders would take a run's own results for its inputs.
    top = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    is_run = functools.cache(lambda folder: all((folder / name).exists() for name in _RUN_FILES))
    if path.is_dir() or "**" in pattern:
        paths = (file for file in paths if not any(map(is_run, file.parents[: len(file.parts) - len(top.parts) - 1])))
    return {str(file): file for file in paths if file.is_file()}


def _remote(pattern: str, options: dict[str, Any]) -> dict[str, Any]:
    require_extra("data", "fsspec")
    import fsspec

    try:
        system, path = fsspec.url_to_fs(pattern, **options)
        if not glob.has_magic(path) and not system.isfile(path):
            listed = {
                name: info for name, info in system.find(path, detail=True).items() if _is_data(name[len(path) :])
            }
        else:
            listed = system.glob(path, detail=True)
        found = {name: info for name, info in listed.items() if info["type"] == "file"}
        if "**" in path or not glob.has_magic(path):
            top = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), path.rstrip("/").split("/"))))
            is_run = functools.cache(lambda folder: all(system.exists(f"{folder}/{name}") for name in _RUN_FILES))
            found = {name: info for name, info in found.items() if not any(map(is_run, _folders_below(name, top)))}
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(f"{pattern}: {error}") from None
    urls = ((system.unstrip_protocol(name), info) for name, info in found.items())
    remote = (RemoteFile(url, _version(url, info), options) for url, info in urls)
    return {file.url: Input(file, name=file.url, id=file.version) for file in remote}


def _folders_below(name: str, depth: int) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[:count]) for count in range(depth + 1, len(parts)))


def _version(url: str, info: dict[str, Any]) -> str:
    """If a server says neither when a file changed nor what it holds, the file is done again by every run."""
    marks = [info[name] for name in sorted(info) if name.lower().replace("_", "").replace("-", "") in _MARKS]
    return f"{url} {info.get('size')} {marks or uuid.uuid4()}"


@contextlib.contextmanager
def opened(file: Any) -> Iterator[IO[bytes]]:
    try:
        with (file if isinstance(file, RemoteFile) else Path(file)).open("rb") as content:
            yield content
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"cannot read {file}: {error.strerror or 'no such file'}") from None


def lines_of(file: Any) -> Iterator[str]:
    """In any compression. A remote file is copied to this node first."""
    with contextlib.ExitStack() as stack:
        path = file
        if isinstance(file, RemoteFile):
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stack.enter_context(opened(file)), copy)
            copy.flush()
            path = copy.name
        for number, line in enumerate(read_lines(Path(path), LONGEST_LINE + 1, exact=True), start=1):
            if len(line) > LONGEST_LINE:
                raise UsageError(f"{file}, line {number}: it is longer than the limit of {LONGEST_LINE >> 20} MiB")
            # Joining files with `cat` leaves their byte order marks inside.
            yield line.removeprefix("\ufeff")
