"""Ids that follow what a value holds, and are the same in every process.

Pickles will not do: they differ with object identity, set order and line numbers. Where this module is unsure, it
errs towards a different id, which only redoes work.
"""

import dataclasses
import functools
import hashlib
import sys
import sysconfig
import time
import types
import uuid
from pathlib import Path
from typing import Any

_HASHED_WHOLE = 64 << 20
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def content_id(value: object) -> str:
    """A hex digest of data, of a path and its file, or of an object together with the code that the user wrote."""
    digest = _Digest()
    digest.add(value)
    return digest.hash.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_library(module: str | None) -> bool:
    name = module or ""
    if name.partition(".")[0] in {"hybrid", *sys.stdlib_module_names}:
        return True
    return name != "__main__" and (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)


def _global_names(code: types.CodeType) -> set[str]:
    nested = (_global_names(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*nested)


class _Digest:
    def __init__(self, open_values: set[int] | None = None) -> None:
        self.hash = hashlib.sha256()
        self._open = set() if open_values is None else open_values

    def _put(self, kind: str, data: bytes = b"") -> None:
        self.hash.update(f"{kind}:{len(data)}:".encode())
        self.hash.update(data)

    def _all(self, kind: str, values: Any) -> None:
        self._put(kind)
        for value in values:
            self.add(value)
        self._put("end")

    def add(self, value: Any) -> None:
        if type(value) in (type(None), bool, float, complex, str):
            self._put(type(value).__name__, str(value).encode(errors="surrogatepass"))
        elif type(value) is int:
            self._put("int", hex(value).encode())
        elif isinstance(value, bytes | bytearray):
            self._put("bytes", bytes(value))
        elif id(value) in self._open:
            self._put("cycle")
        else:
            self._open.add(id(value))
            self._add_compound(value)
            self._open.remove(id(value))

    def _add_compound(self, value: Any) -> None:
        numpy = sys.modules.get("numpy")
        if type(value) in (list, tuple):
            self._all(type(value).__name__, value)
        elif type(value) is dict:
            self._all("dict", value.items())
        elif isinstance(value, set | frozenset):
            self._all("set", sorted(self._apart(one) for one in value))
        elif isinstance(value, Path):
            self._all("path", [str(value), *_file_marks(value)])
        elif numpy and type(value) is numpy.ndarray and not value.dtype.hasobject:
            self._all("array", [str(value.dtype), value.shape, value.tobytes()])
        elif isinstance(value, types.CodeType):
            self._all("code", [value.co_code, value.co_consts, value.co_names])
        elif isinstance(value, types.ModuleType):
            source = None if _is_library(value.__name__) else getattr(value, "__file__", None)
            self._all("module", [value.__name__, *(_file_marks(Path(source)) if source else [])])
        elif isinstance(value, types.FunctionType | type):
            self._all("definition", [value.__qualname__, *_definition(value)])
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif callable(value) and hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__)
        elif dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            self._all("record", [type(value), fields | getattr(value, "__dict__", {})])
        else:
            self._all("object", _reduced(value))

    def _apart(self, value: Any) -> bytes:
        digest = _Digest(self._open)
        digest.add(value)
        return digest.hash.digest()


def _file_marks(path: Path) -> list[Any]:
    """A small file's bytes. Reading a database of 100 GB would take longer than most runs, so its date stands in."""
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


@functools.lru_cache(maxsize=256)
def _settled_digest(path: Path, inode: int, changed: int) -> str:
    return file_digest(path)


def _definition(value: types.FunctionType | type) -> list[Any]:
    if isinstance(value, type):
        if _is_library(value.__module__):
            return [value.__module__]
        members = {
            name: one
            for name, one in vars(value).items()
            if not name.startswith(("__", "_abc_")) or (isinstance(one, types.FunctionType) and _is_written(one))
        }
        return [members, value.__bases__]
    cells = []
    for cell in value.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            cells.append(None)
    if _is_library(value.__module__):
        return [value.__module__, cells]
    used = {name: value.__globals__[name] for name in sorted(_global_names(value.__code__) & value.__globals__.keys())}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]


def _is_written(method: types.FunctionType) -> bool:
    """Whether a special method was typed by the user, and not made by `dataclasses`."""
    code = getattr(method, "__wrapped__", method).__code__
    return "__create_fn__" not in code.co_qualname and not _is_library(method.__module__)


def _reduced(value: Any) -> list[Any]:
    """What pickle would save of an object."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # noqa: BLE001 - Each class refuses to be pickled in its own way.
        # Descriptors, patterns and ufuncs describe themselves. Anything that only has an address is never equal.
        text = repr(value)
        return [uuid.uuid4().hex if " at 0x" in text else text]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(rest) for rest in reduced[3:5] if rest is not None)]
