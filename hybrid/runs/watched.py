"""Telling whether the files and folders that a value names have changed."""

import functools
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hybrid.buckets.urls import named
from hybrid.files import file_digest
from hybrid.runs.outputs import OWN_NAMES

Snapshot = dict[str, str]
"""A mark for each file, by its path or its URL. A large folder has one mark for all of its files."""

EMPTY_FILE = hashlib.sha256().hexdigest()
_HASHED_WHOLE, _HASHED_IN_A_FOLDER = 64 << 20, 256 << 20
_LISTED_IN_A_FOLDER = 10_000
_PATH_LIKE = re.compile(r"(?=.*\w)[^\0\n]{1,1024}")
# Many inputs may name one large folder. It is looked at again only after this many times as long as that took.
_SLOW_SECONDS, _REUSE = 0.01, 20


def file_marks(path: Path) -> list[Any]:
    """A small file's digest. Reading a database of 100 GB would take longer than most runs, so its date stands in."""
    try:
        if not path.is_file():
            return []
        status = path.stat()
        if status.st_size > _HASHED_WHOLE:
            return [status.st_size, status.st_mtime_ns]
        # A file may change twice within one tick of the file system's clock, so a new one is always read.
        is_new = time.time() - status.st_ctime < 2
        return [file_digest(path) if is_new else _settled_digest(path, status.st_ino, status.st_ctime_ns)]
    except OSError:
        return []


@functools.lru_cache(maxsize=_LISTED_IN_A_FOLDER)
def _settled_digest(path: Path, inode: int, changed: int) -> str:
    return file_digest(path)


def may_be_path(name: str | Path) -> bool:
    return isinstance(name, Path) or bool(_PATH_LIKE.fullmatch(name))


class Watcher:
    """It leaves out the run's own folder, and the working, home and temporary folders, which always change."""

    def __init__(self, run_folder: Path | None) -> None:
        self._run_folder = run_folder.resolve() if run_folder else None
        self._busy = (Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve())
        self._slow: dict[str, tuple[float, Snapshot]] = {}

    def snapshot(self, names: Iterable[str | Path]) -> Snapshot:
        found: Snapshot = {}
        for name in map(os.path.expanduser, names):
            if os.path.isfile(name):  # noqa: PTH113 - Unlike Path's, it takes any text.
                found[named(name)] = _mark(Path(name))
            elif os.path.isdir(name) and not any(path.is_relative_to(Path(name).resolve()) for path in self._busy):  # noqa: PTH112
                found |= self._folder(name)
        return found

    def forget(self) -> None:
        self._slow.clear()

    def _folder(self, name: str) -> Snapshot:
        began = time.monotonic()
        until, found = self._slow.get(name, (0.0, {}))
        if began >= until:
            found = _marks(name, dict(self._files(Path(name), set())))
            if (seconds := time.monotonic() - began) > _SLOW_SECONDS:
                self._slow[name] = began + _REUSE * seconds, found
        return found

    def _files(self, folder: Path, visited: set[Path]) -> Iterator[tuple[Path, os.stat_result]]:
        if (real := folder.resolve()) in visited or real == self._run_folder:
            return
        visited.add(real)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:  # The stages cannot list it either.
            return
        # Another run's results count, but not its records, which change whenever it is resumed.
        records = OWN_NAMES if entries.keys() >= {"run.json", "events.jsonl"} else set()
        for name in sorted(entries.keys() - records):
            if name.startswith(".") or name == "__pycache__":
                continue
            if entries[name].is_dir():
                yield from self._files(folder / name, visited)
            elif entries[name].is_file():
                yield folder / name, entries[name].stat()


def _mark(path: Path) -> str:
    return " ".join(map(str, file_marks(path)))


def _marks(folder: str, files: dict[Path, os.stat_result]) -> Snapshot:
    small = sum(status.st_size for status in files.values() if status.st_size <= _HASHED_WHOLE)
    if small <= _HASHED_IN_A_FOLDER and len(files) <= _LISTED_IN_A_FOLDER:
        return {named(path): _mark(path) for path in files}
    dates = {named(path): f"{status.st_size} {status.st_mtime_ns}" for path, status in files.items()}
    if len(files) <= _LISTED_IN_A_FOLDER:
        return dates
    return {named(folder): hashlib.sha256(ascii(dates).encode()).hexdigest()}
