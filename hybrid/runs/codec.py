"""Python values as JSON and back, with their types, and without running any code on the way back.

A JSON object whose only key starts with "$" is a tagged value. A dict that would look like one is stored as pairs.
"""

import base64
import dataclasses
import enum
import functools
import io
import sys
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

from hybrid.runs.fingerprint import TAGGED, tag_of

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$counter": Counter, "$ordered": OrderedDict}


class NotPlainError(TypeError):
    pass


def _name(kind: type) -> str:
    return tag_of(kind) or f"{kind.__module__}:{kind.__qualname__}"


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _tag(tags: dict[str, Any], kind: type) -> str:
    return next(tag for tag, tagged in tags.items() if tagged is kind)


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass or a named tuple, unless it has attributes besides that could not be worked out again."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        fields = value._asdict()
    else:
        return None
    others = (getattr(type(value), name, None) for name in getattr(value, "__dict__", ()) if name not in fields)
    return fields if all(isinstance(other, functools.cached_property) for other in others) else None


def encode(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"$enum": [_name(type(value)), value.name]}
    # A subclass may hold more than its base, as a masked array does, so only these very types are taken.
    kind = type(value)
    if value is None or kind in (bool, str, int, float):
        return value
    if kind is list:
        return [encode(part) for part in value]
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode(part) for key, part in value.items()}
    if kind in _MAPPINGS.values():
        return {_tag(_MAPPINGS, kind): [[encode(key), encode(part)] for key, part in value.items()]}
    if kind in _COLLECTIONS.values():
        return {_tag(_COLLECTIONS, kind): [encode(part) for part in value]}
    if (fields := _fields(value)) is not None:
        return {"$record": [_name(kind), {name: encode(part) for name, part in fields.items()}]}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is type(Path()):
        return {"$path": str(value)}
    if kind is complex:
        return {"$complex": [value.real, value.imag]}
    if _is_numpy(value) and not value.dtype.hasobject and kind in (sys.modules["numpy"].ndarray, value.dtype.type):
        numpy, file = sys.modules["numpy"], io.BytesIO()
        numpy.save(file, value, allow_pickle=False)
        return {"$array" if kind is numpy.ndarray else "$scalar": base64.b64encode(file.getvalue()).decode()}
    raise NotPlainError(f"a {type(value).__name__} cannot be kept in the ledger: return plain data, or Artifacts")


def _find(name: str) -> Any:
    """A class among the modules that are already loaded, or None. Nothing is imported."""
    if name in TAGGED:
        return TAGGED[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _record(name: str, fields: dict[str, Any]) -> Any:
    kind = _find(name)
    if kind and issubclass(kind, tuple) and tuple(fields) == getattr(kind, "_fields", None):
        return tuple.__new__(kind, fields.values())
    if name in TAGGED:
        known = dataclasses.fields(kind)
        fields = {field.name: field.default for field in known if field.default is not dataclasses.MISSING} | fields
    if hasattr(kind, "__dataclass_fields__") and set(fields) == {field.name for field in dataclasses.fields(kind)}:
        record = object.__new__(kind)
        for field, value in fields.items():
            object.__setattr__(record, field, value)
        return record
    raise NotPlainError(f"{name} is not loaded, or no longer has the fields {', '.join(fields)}")


def decode(data: Any) -> Any:
    """The value that was encoded. Raises NotPlainError if one of its classes is gone or has changed."""
    if isinstance(data, list):
        return [decode(part) for part in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if not tag.startswith("$"):
        return {key: decode(part) for key, part in data.items()}
    body = data[tag]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(body)))
    match tag:
        case "$record":
            return _record(body[0], decode(body[1]))
        case "$enum" if body[1] in (members := getattr(_find(body[0]), "__members__", {})):
            return members[body[1]]
        case "$bytes":
            return base64.b64decode(body)
        case "$path":
            return Path(body)
        case "$complex":
            return complex(*body)
        case "$array" | "$scalar":
            import numpy

            array = numpy.load(io.BytesIO(base64.b64decode(body)), allow_pickle=False)
            return array if tag == "$array" else array[()]
    raise NotPlainError(f"cannot read a value tagged {tag}")


def untagged(value: Any) -> Any:
    """A `default` for `json.dumps`, for output that people and other programs read."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_numpy(value):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
