"""Digests that follow what a value holds, and are the same in every process.

Pickles will not do: they differ with object identity, set order and line numbers. The stream of bytes that is hashed
here is part of the run folder's format, since stored ids are made of it.
"""

import dataclasses
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from hybrid.buckets.urls import named
from hybrid.runs import columnar
from hybrid.runs.config import common_fields
from hybrid.runs.watched import file_marks

T = TypeVar("T")
Definition = types.FunctionType | type | types.ModuleType

TAGGED: dict[str, type] = {}
_TAGS: dict[type, tuple[str, frozenset[str]]] = {}
_TEXTS = (type(None), bool, float, complex, str)
# A value that is met again is hashed again if it is small, so that `[a, a]` equals `[a, copy(a)]`. A larger one is
# referred to by number, so that time stays in proportion to size. A size counts values and kibibytes.
_SMALL, _PROBED = 256, 64


def stored_as(tag: str, added: Iterable[str] = ()) -> Callable[[type[T]], type[T]]:
    """Give a dataclass a fixed name in ids and ledgers, so that it can be moved, renamed and extended.

    Args:
        tag: Its name in stored data, as `prefix:Name`. Never change it.
        added: Fields that came after data was first stored. While one has its default, it is no part of an id.

    >>> from dataclasses import dataclass
    >>> @stored_as("ocr:Page", added=["language"])
    ... @dataclass
    ... class Page:
    ...     text: str
    ...     language: str = "en"
    """

    def register(kind: type[T]) -> type[T]:
        TAGGED[tag], _TAGS[kind] = kind, (tag, frozenset(added))
        return kind

    return register


def tag_of(kind: type) -> str | None:
    return _TAGS[kind][0] if kind in _TAGS else None


def value_id(value: object) -> str:
    """Equal for equal values within one run. It reads no source code, so it is quick enough for every item."""
    return Digest().add(value).hex()


class Digest:
    """Subclasses decide what stands for code, for a path and for what cannot be looked into."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0
        self._seen: dict[int, tuple[int, Any]] = {}
        """Each value is kept beside its number, or its id could pass to another."""
        self._references = 0
        self.is_plain = True
        """Nothing but a tree of data has been added."""

    def hex(self) -> str:
        return self._hash.hexdigest()[:32]

    def add(self, root: object) -> "Digest":
        """It keeps a stack of its own, since a linked structure may be deeper than Python's."""
        stack: list[tuple[Iterator[Any], Any, int, int]] = [(iter([root]), None, 0, 0)]
        while stack:
            children, parent, start, references = stack[-1]
            for value in children:
                if id(value) in self._seen:
                    self._references, self.is_plain = self._references + 1, False
                    self._put("reference", str(self._seen[id(value)][0]).encode())
                elif not self._put_scalar(value):
                    kind, parts = self._open(value)
                    self._seen[id(value)] = self._size, value
                    stack.append((iter(parts), value, self._size, self._references))
                    self._put(kind)
                    break
            else:
                stack.pop()
                if stack:
                    self._put("end")
                    if self._size - start <= _SMALL and references == self._references:
                        del self._seen[id(parent)]
        return self

    def _put(self, kind: str, data: bytes | bytearray = b"") -> None:
        self._size += 1 + (len(data) >> 10)
        self._hash.update(f"{kind}:{len(data)}:".encode())
        self._hash.update(data)

    def _put_scalar(self, value: Any) -> bool:
        kind, start = type(value), self._size
        if kind in _TEXTS:
            self._put(kind.__name__, str(value).encode(errors="surrogatepass"))
            if kind is str:
                self.notice(value)
        elif kind is int:
            self._put("int", hex(value).encode())
        elif isinstance(value, bytes | bytearray):
            self._put("bytes", value)
        else:
            return False
        if self._size - start > _SMALL:
            self._seen[id(value)] = start, value
        return True

    def _open(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        if kind in (list, tuple):
            return kind.__name__, value
        if kind is dict:
            return "dict", value.items()
        if isinstance(value, set | frozenset):
            return self._members(value)
        if isinstance(value, Path):
            self.notice(value)
            return "path", [named(value), *self.contents(value)]
        if numpy and kind is numpy.ndarray and not value.dtype.hasobject:
            return "array", [str(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, type) and (tag := tag_of(value)):
            return "definition", reversed(tag.split(":", 1))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return "record", [kind, _fields(value)]
        self.is_plain = False
        if columnar.is_arrow(value):
            return "table", [kind.__name__, columnar.arrow_bytes(value).to_pybytes()]
        if isinstance(value, Definition):
            return "definition", self.definition(value)
        if isinstance(value, types.CodeType):
            return "code", [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, dataclasses.Field):
            return "field", [value.default, value.default_factory]
        if isinstance(value, functools.cached_property):
            return "wrapper", [value.func]
        if self.is_bare_wrapper(value):
            return "wrapper", [value.__wrapped__]
        if name := _process_wide(value):
            return "global", [name]
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # Its pickle holds the address of its storage.
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return "tensor", [str(value.dtype), tuple(value.shape), flat.numpy()]
        return "object", self._reduced(value)

    def _members(self, values: set[Any] | frozenset[Any]) -> tuple[str, Iterable[Any]]:
        """A set's order differs between processes, so its members are sorted by the digests of their beginnings."""
        probes = sorted(((_Probe(self).of(value), value) for value in values), key=lambda pair: pair[0].digest)
        if all(probe.is_plain for probe, _ in probes):
            return "set", [probe.digest for probe, _ in probes]
        self.is_plain = False
        return "members", [value for _, value in probes]

    def _reduced(self, value: Any) -> list[Any]:
        """What a pickle would save of an object."""
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # noqa: BLE001 - Each class refuses to be pickled in its own way.
            return self.opaque(value)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(rest) for rest in reduced[3:5] if rest is not None)]

    def is_bare_wrapper(self, value: Any) -> bool:
        """Such as a cache or a compiler, whose own state changes no result."""
        return callable(value) and hasattr(value, "__wrapped__") and not isinstance(value, functools.partial)

    def notice(self, name: str | Path) -> None:
        """Hears of everything that may name a file."""

    def contents(self, path: Path) -> list[Any]:
        return file_marks(path)

    def definition(self, value: Definition) -> list[Any]:
        if isinstance(value, types.FunctionType):
            return [value.__qualname__, value.__code__, *bound_values(value)]
        return [getattr(value, "__qualname__", value.__name__), getattr(value, "__module__", None)]

    def opaque(self, value: Any) -> list[Any]:
        return [type(value), id(value)]


class _Probe(Digest):
    """The digest of the first few values in a set's member. If it `is_plain`, that is the whole member."""

    def __init__(self, owner: Digest) -> None:
        super().__init__()
        self._owner = owner

    def of(self, value: Any) -> "_Probe":
        try:
            self.add(value)
        except _FarEnough:
            self.is_plain = False
        self.digest = self._hash.digest()
        return self

    def _put(self, kind: str, data: bytes | bytearray = b"") -> None:
        if self._size > _PROBED:
            raise _FarEnough
        super()._put(kind, data)

    def _members(self, values: set[Any] | frozenset[Any]) -> tuple[str, Iterable[Any]]:
        if len(values) <= _PROBED and all(type(value) in (int, *_TEXTS) for value in values):
            return super()._members(values)
        self.is_plain = False
        return "members", [len(values)]

    def notice(self, name: str | Path) -> None:
        self._owner.notice(name)

    def definition(self, value: Definition) -> list[Any]:
        return [value.__name__]

    def opaque(self, value: Any) -> list[Any]:
        return []


class _FarEnough(Exception):
    pass


def _process_wide(value: Any) -> str | None:
    """The name of what differs in every process: the environment, or a method of the global generator."""
    if value is os.environ:
        return "environ"
    name = getattr(value, "__name__", "") if callable(value) and hasattr(value, "__self__") else ""
    modules = (sys.modules.get(module) for module in ("random", "numpy.random"))
    return name if name and any(getattr(module, name, None) is value for module in modules) else None


def bound_values(function: types.FunctionType) -> list[Any]:
    """Its defaults, and the variables of its closure that have been assigned."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [function.__defaults__, function.__kwdefaults__, cells]


def _fields(record: Any) -> dict[str, Any]:
    kind = type(record)
    fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    fields |= getattr(record, "__dict__", {})
    for name in _TAGS[kind][1] if kind in _TAGS else ():
        if fields[name] == kind.__dataclass_fields__[name].default:
            del fields[name]
    # A stage may hold the run's whole config, whose resources can change without changing a result.
    for name, common in common_fields(kind).items():
        if common != "seed":
            del fields[name]
    return fields
