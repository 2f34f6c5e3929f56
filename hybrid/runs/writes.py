"""Telling a stage's own write to a watched file from somebody's edit, by Python's audit events."""

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

_watched: set[str] = set()
_folders: set[str] = set()
_written: set[str] = set()


def watch_writes(files: Iterable[str]) -> None:
    """`files` are absolute paths. A hook cannot be removed, so none is added until there is a file to watch."""
    _watched.update(files)
    if _watched:
        _add_hook()


def watch_folder(folder: str) -> None:
    _folders.add(f"{folder}{os.sep}")
    _add_hook()


def take_writes() -> list[str]:
    """The watched files that this process has written since the last call."""
    return [_written.pop() for _ in range(len(_written))]


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.rename":
        target = arguments[1]
    elif event == "sqlite3.connect" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        target = arguments[0]
    else:
        return
    if isinstance(target, str | bytes | os.PathLike):
        path = os.path.abspath(os.fsdecode(target))  # noqa: PTH100
        if path in _watched or (path.startswith(tuple(_folders)) and "__pycache__" not in path):
            _written.add(path)
