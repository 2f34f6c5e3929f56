"""The ids under which the first release stored a run, for opening its folders. Nothing new is stored under them.

They hold bytecode and the paths of modules, so this code and its tables must never change.
"""

import dataclasses
import functools
import hashlib
import itertools
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid.runs.config import common_fields
from hybrid.runs.watched import file_marks

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_COMMON_FLAGS = ("out", "seed", "cpus", "gpus", "address", "executor", "item_timeout", "quiet")
_PLACES = {
    "hybrid.errors": "HybridError UsageError",
    "hybrid.cluster.machine": "Machine Node",
    "hybrid.pipelines.carried": "Carried",
    "hybrid.pipelines.graph": "Queue",
    "hybrid.pipelines.outcome": "Input Interrupted Outcome Run",
    "hybrid.pipelines.pipeline": "Pipeline",
    "hybrid.pipelines.stage": "Artifacts Context Done Failed Joined Many Split Stop",
    "hybrid.pipelines.usercode": "load",
    "hybrid.runs.config": "RunConfig",
}
# It walks a graph of objects as a tree, which can take for ever. The release stored nothing for such a value.
_MOST_STEPS = 3_000_000


def first_release_id(value: object) -> str | None:
    digest = _Digest(set(), itertools.count())
    try:
        digest.add(value)
    except RecursionError:
        return None
    return digest.hash.hexdigest()[:32]


def _module(value: types.FunctionType | type) -> str:
    if str(value.__module__).partition(".")[0] != "hybrid":
        return value.__module__
    return next((place for place, names in _PLACES.items() if value.__name__ in names.split()), value.__module__)


def _is_library(module: str | None) -> bool:
    name = module or ""
    if name.partition(".")[0] in {"hybrid", *sys.stdlib_module_names}:
        return True
    return name != "__main__" and (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)


def _global_names(code: types.CodeType) -> set[str]:
    nested = (_global_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*nested)


class _Digest:
    def __init__(self, open_values: set[int], steps: Iterator[int]) -> None:
        self.hash = hashlib.sha256()
        self._open, self._steps = open_values, steps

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
            if next(self._steps) > _MOST_STEPS:
                raise RecursionError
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
            self._all("set", sorted(self._apart(part) for part in value))
        elif isinstance(value, Path):
            self._all("path", [str(value), *file_marks(value)])
        elif numpy and type(value) is numpy.ndarray and not value.dtype.hasobject:
            self._all("array", [str(value.dtype), value.shape, value.tobytes()])
        elif isinstance(value, types.CodeType):
            self._all("code", [value.co_code, value.co_consts, value.co_names])
        elif isinstance(value, types.ModuleType):
            source = None if _is_library(value.__name__) else getattr(value, "__file__", None)
            self._all("module", [value.__name__, *(file_marks(Path(source)) if source else [])])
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
            fields |= getattr(value, "__dict__", {})
            later = {name for name, common in common_fields(type(value)).items() if common not in _COMMON_FLAGS}
            self._all("record", [type(value), {name: part for name, part in fields.items() if name not in later}])
        else:
            self._all("object", _reduced(value))

    def _apart(self, value: Any) -> bytes:
        digest = _Digest(self._open, self._steps)
        digest.add(value)
        return digest.hash.digest()


def _definition(value: types.FunctionType | type) -> list[Any]:
    if isinstance(value, type):
        if _is_library(value.__module__):
            return [_module(value)]
        members = {
            name: part
            for name, part in vars(value).items()
            if not name.startswith(("__", "_abc_")) or (isinstance(part, types.FunctionType) and _is_written(part))
        }
        return [members, value.__bases__]
    cells = []
    for cell in value.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            cells.append(None)
    if _is_library(value.__module__):
        return [_module(value), cells]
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
