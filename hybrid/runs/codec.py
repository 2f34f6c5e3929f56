"""Python values as JSON and back, with their types, and without running any code on the way back.

A JSON object whose only key starts with "$" is a tagged value. A dict that would look like one is stored as pairs.
"""

import base64
import dataclasses
import datetime
import enum
import functools
import io
import json
import math
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from hybrid.runs import columnar
from hybrid.runs.fingerprint import TAGGED, tag_of

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$counter": Counter, "$ordered": OrderedDict}
_ISO: dict[str, Any] = {"$datetime": datetime.datetime, "$date": datetime.date, "$time": datetime.time}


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


def encode(value: Any, blobs: list[Any] | None = None) -> Any:
    """With `blobs`, bytes are added to that list and referred to by their place in it."""
    if isinstance(value, enum.Enum):
        return {"$enum": [_name(type(value)), value.name]}
    # A subclass may hold more than its base, as a masked array does, so only these very types are taken.
    kind = type(value)
    if value is None or kind in (bool, str, int, float):
        return value
    if kind is list:
        return [encode(part, blobs) for part in value]
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode(part, blobs) for key, part in value.items()}
    if kind in _MAPPINGS.values():
        return {_tag(_MAPPINGS, kind): [[encode(key, blobs), encode(part, blobs)] for key, part in value.items()]}
    if kind in _COLLECTIONS.values():
        return {_tag(_COLLECTIONS, kind): [encode(part, blobs) for part in value]}
    if (fields := _fields(value)) is not None:
        return {"$record": [_name(kind), {name: encode(part, blobs) for name, part in fields.items()}]}
    if kind is bytes:
        return {"$bytes": _put(value, blobs)}
    if kind is type(Path()):
        return {"$path": str(value)}
    if kind is complex:
        return {"$complex": [value.real, value.imag]}
    if _is_numpy(value) and not value.dtype.hasobject and kind in (sys.modules["numpy"].ndarray, value.dtype.type):
        numpy, file = sys.modules["numpy"], io.BytesIO()
        numpy.save(file, value, allow_pickle=False)
        return {"$array" if kind is numpy.ndarray else "$scalar": _put(file.getvalue(), blobs)}
    if (tagged := _encode_time(value) or _encode_columnar(value, blobs)) is not None:
        return tagged
    raise NotPlainError(f"a {type(value).__name__} cannot be kept in the ledger: return plain data, or Artifacts")


def _put(data: Any, blobs: list[Any] | None) -> int | str:
    if blobs is None:
        return base64.b64encode(data).decode()
    blobs.append(data)
    return len(blobs) - 1


def _get(body: int | str, blobs: Sequence[bytes]) -> bytes:
    return blobs[body] if isinstance(body, int) else base64.b64decode(body)


def _encode_time(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if kind is datetime.timedelta:
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if kind in (datetime.datetime, datetime.time) and columnar.is_a(value.tzinfo, "zoneinfo", "ZoneInfo"):
        return {"$zoned": [encode(value.replace(tzinfo=None)), value.tzinfo.key, value.fold]}
    if kind in _ISO.values() and type(getattr(value, "tzinfo", None)) in (type(None), datetime.timezone):
        return {_tag(_ISO, kind): value.isoformat()}
    if columnar.is_a(value, "decimal", "Decimal") or columnar.is_a(value, "uuid", "UUID"):
        return {f"${kind.__name__.lower()}": str(value)}
    if columnar.is_a(value, "pandas", "Timestamp") and value.tzinfo is None:
        return {"$timestamp": encode(value.to_datetime64())}
    return None


def _encode_columnar(value: Any, blobs: list[Any] | None) -> dict[str, Any] | None:
    if columnar.is_plain_tensor(value) and value.device.type == "cpu":
        kind, shape, data = columnar.tensor_parts(value)
        return {"$tensor": [kind, shape, _put(data.tobytes(), blobs), value.requires_grad]}
    if columnar.is_arrow(value):
        is_batch = columnar.is_a(value, "pyarrow", "RecordBatch")
        return {"$arrow": [_put(columnar.arrow_bytes(value), blobs), is_batch]}
    if columnar.is_a(value, "pandas", "Series"):
        return {"$series": [encode(value.to_frame("values"), blobs), encode(value.name, blobs)]}
    if columnar.is_a(value, "pandas", "DataFrame"):
        return {"$frame": encode(_as_arrow(value), blobs)}
    return None


def _as_arrow(frame: Any) -> Any:
    """Arrow changes some columns on the way, such as those of mixed objects, so the way back is tried first."""
    try:
        import pyarrow

        with warnings.catch_warnings(action="ignore"):
            back = (table := pyarrow.Table.from_pandas(frame)).to_pandas()
        sys.modules["pandas"].testing.assert_frame_equal(back, frame, check_exact=True, check_freq=False)
    except Exception as error:  # noqa: BLE001 - Each library refuses in its own way.
        raise NotPlainError(f"a DataFrame cannot be kept in the ledger ({str(error).partition(chr(10))[0]})") from None
    return table


def dumps(value: Any) -> bytes:
    """A line of JSON, followed by the value's arrays and bytes as they are."""
    blobs: list[Any] = []
    head = [encode(value, blobs), [len(blob) for blob in blobs]]
    return b"".join([json.dumps(head, separators=(",", ":")).encode(), b"\n", *blobs])


def load(file: IO[bytes]) -> Any:
    data, sizes = json.loads(file.readline())
    return decode(data, [file.read(size) for size in sizes])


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


def decode(data: Any, blobs: Sequence[bytes] = ()) -> Any:
    """The value that was encoded. Raises NotPlainError if one of its classes is gone or has changed."""
    if isinstance(data, list):
        return [decode(part, blobs) for part in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if not tag.startswith("$"):
        return {key: decode(part, blobs) for key, part in data.items()}
    body = data[tag]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(body, blobs))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(body, blobs)))
    if tag in _ISO:
        return _ISO[tag].fromisoformat(body)
    match tag:
        case "$record":
            return _record(body[0], decode(body[1], blobs))
        case "$enum" if body[1] in (members := getattr(_find(body[0]), "__members__", {})):
            return members[body[1]]
        case "$bytes":
            return _get(body, blobs)
        case "$path":
            return Path(body)
        case "$complex":
            return complex(*body)
        case "$array" | "$scalar":
            import numpy

            array = numpy.load(io.BytesIO(_get(body, blobs)), allow_pickle=False)
            return array if tag == "$array" else array[()]
        case "$timedelta":
            return datetime.timedelta(*body)
        case "$zoned":
            return decode(body[0]).replace(tzinfo=import_module("zoneinfo").ZoneInfo(body[1]), fold=body[2])
        case "$decimal":
            return import_module("decimal").Decimal(body)
        case "$uuid":
            return import_module("uuid").UUID(body)
        case "$timestamp":
            return import_module("pandas").Timestamp(decode(body))
        case "$tensor":
            return columnar.tensor_from(body[0], body[1], _get(body[2], blobs), body[3])
        case "$arrow":
            return columnar.arrow_from(_get(body[0], blobs), body[1])
        case "$frame":
            return decode(body, blobs).to_pandas()
        case "$series":
            return decode(body[0], blobs)["values"].rename(decode(body[1], blobs))
    raise NotPlainError(f"cannot read a value tagged {tag}")


def untagged(value: Any) -> Any:
    """A `default` for `json.dumps`, for output that people and other programs read."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_numpy(value) or columnar.is_plain_tensor(value):
        return value.tolist()
    if columnar.row_count(value) is not None:
        return (
            value.to_pylist()
            if columnar.is_arrow(value)
            else value.reset_index(drop=not any(value.index.names)).to_dict("records")
        )
    if columnar.is_a(value, "pandas", "Series"):
        return value.tolist()
    if any(value is getattr(sys.modules.get("pandas"), name, 0) for name in ("NaT", "NA")):
        return None
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


def as_json(value: Any, default: Callable[[Any], Any] = untagged) -> str:
    """Valid JSON, whatever the value. Keys become text, and a number that is not finite becomes null."""
    try:
        return json.dumps(value, default=default, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(_plain(value, default), allow_nan=False)


def _plain(value: Any, default: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(part, default) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, default) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else _plain(default(value), default)
