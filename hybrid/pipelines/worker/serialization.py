"""Items as bytes. Each is pickled alone, so that a consumer opens only its own and a bad one fails alone.

cloudpickle needs one change for classes from a script or a notebook, which travel back and forth with every item. On
loading such a class, it overwrites the methods of the one that the process already has, and the new methods see a
snapshot of the globals. A notebook would then ignore every later change to a variable. So here a class is defined once
in each process, and pickled once in each run.
"""

import dataclasses
import functools
import io
import itertools
import marshal
import math
import pickle
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import cloudpickle

from hybrid.pipelines.graph import Graph, StageSpec
from hybrid.pipelines.scheduler.messages import Call, Envelope
from hybrid.runs import columnar
from hybrid.runs.dependencies import ItemIds
from hybrid.runs.fingerprint import bound_values, value_id
from hybrid.runs.source import is_users_module, nested_code

_defined: weakref.WeakSet[type] = weakref.WeakSet()
_pickled: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_DEEPEST_CULPRIT, _WIDEST_CULPRIT = 6, 1000
_CLASS_BY_VALUE = 6
"""The length of cloudpickle's reduction of a class that cannot be imported."""


def dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None, *, together: bool = False) -> bytes:
    """With `together`, classes are pickled afresh, and share their globals with the rest of the value."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=None if buffers is None else buffers.append)
    pickler.together = together
    pickler.dump(value)
    return file.getvalue()


def forget_classes() -> None:
    """Call this before a run, since the globals that their methods use may have changed."""
    _pickled.clear()


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file's name, and a traceback from a script's stage would then show no line."""
    return marshal.loads, (marshal.dumps(code),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar = ChainMap({types.CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)
    together = False

    def reducer_override(self, value: Any) -> Any:
        if not self.together and columnar.is_arrow(value):
            is_batch = columnar.is_a(value, "pyarrow", "RecordBatch")
            return columnar.arrow_from, (pickle.PickleBuffer(columnar.arrow_bytes(value)), is_batch)
        if not self.together and columnar.is_plain_tensor(value):
            if value.device.type != "cpu":
                return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
            kind, shape, data = columnar.tensor_parts(value)
            return columnar.tensor_from, (kind, shape, pickle.PickleBuffer(data), value.requires_grad)
        is_class = isinstance(value, type)
        if is_class and not self.together and value in _pickled:
            return _load_class, (_pickled[value],)
        reduced = super().reducer_override(value)
        if not is_class or reduced is NotImplemented or len(reduced) != _CLASS_BY_VALUE:
            return reduced
        _defined.add(value)
        if not self.together:
            _pickled[value] = dumps(value, together=True)
            return _load_class, (_pickled[value],)
        create, arguments, state, _, _, set_state = reduced
        return create, arguments, (set_state, state), None, None, _define_once


@functools.lru_cache(maxsize=256)
def _load_class(data: bytes) -> Any:
    return pickle.loads(data)


def _define_once(kind: type, definition: tuple[Callable[[type, Any], object], Any]) -> None:
    if kind not in _defined:
        _defined.add(kind)
        set_state, state = definition
        set_state(kind, state)


class SerializationError(Exception):
    pass


class Serialized:
    """A pickle whose arrays lie beside it, so that Ray can hand them over in shared memory."""

    __slots__ = ("buffers", "head", "stored")

    def __init__(self, head: bytes, buffers: list[Any]) -> None:
        self.head, self.buffers = head, buffers
        self.stored: Any = None
        """The Ray driver's reference to a copy in the object store, once it has made one."""

    @property
    def size(self) -> int:
        return len(self.head) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def deserialize(self, writable: bool = False) -> Any:
        views = [bytearray(buffer) if writable else memoryview(buffer).toreadonly() for buffer in self.buffers]
        return pickle.loads(self.head, buffers=views)

    def __reduce__(self) -> tuple[Any, ...]:
        return Serialized, (self.head, [pickle.PickleBuffer(buffer) for buffer in self.buffers])


def serialize(value: Any, copy: bool = True, together: bool = False) -> Serialized:
    """Without `copy`, the result shares memory with the value's arrays, and must be sent before they change."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        head = dumps(value, buffers, together=together)
    except Exception as error:
        raise SerializationError(f"{culprit(value)} cannot be sent to another process: {error}") from error
    return Serialized(head, [bytes(buffer.raw()) if copy else buffer.raw() for buffer in buffers])


def culprit(value: Any) -> str:
    """The part of a value that cannot be pickled, by the names that lead to it."""
    names, visited = list[str](), {id(value)}
    while len(names) < _DEEPEST_CULPRIT:
        parts = ((name, part) for name, part in _parts(value) if id(part) not in visited)
        if not (found := next(((name, part) for name, part in parts if not _can_pickle(part)), None)):
            break
        names.append(found[0])
        visited.add(id(value := found[1]))
    kind = f"a {type(value).__name__}"
    return f"{' → '.join(filter(None, names))}, {kind}," if any(names) else kind


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    """A library's object is not looked into, since the user knows it as one thing."""
    if isinstance(value, dict):
        return itertools.islice(((f"[{key!r:.40}]", part) for key, part in value.items()), _WIDEST_CULPRIT)
    if isinstance(value, list | tuple):
        return ((f"[{index}]", part) for index, part in enumerate(value[:_WIDEST_CULPRIT]))
    if isinstance(value, types.FunctionType):
        used = sorted({name for code in nested_code(value.__code__) for name in code.co_names} & {*value.__globals__})
        cells = zip(value.__code__.co_freevars, bound_values(value)[-1], strict=False)
        return [*((name, value.__globals__[name]) for name in used), *cells]
    if isinstance(value, type):
        return ((name, part) for name, part in vars(value).items() if isinstance(part, types.FunctionType))
    if is_users_module(type(value).__module__):
        return [*getattr(value, "__dict__", {}).items(), ("", type(value))]
    return ()


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda buffer: None)
    except Exception:  # noqa: BLE001 - Each class refuses to be pickled in its own way.
        return False
    return True


def map_payloads(payload: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a payload, or to each of a join's."""
    if payload is None:
        return None
    return [map_payloads(part, change) for part in payload] if isinstance(payload, list) else change(payload)


@dataclass(frozen=True)
class EnvelopeMaker:
    """Works out, where an item is made, what the next stages' queues need to know about it."""

    keys: dict[str, Callable[[Any], Hashable]]
    scores: dict[str, Callable[[Any], float]]
    digest: Callable[[Any], str] | None = None

    @classmethod
    def after(cls, graph: Graph, producer: str) -> "EnvelopeMaker":
        # A join's key is that of its whole, not of each part.
        stages = [stage for stage in graph.consumers(producer) if not stage.join]
        maker, caches = cls._of(stages), {stage.cache for stage in stages}
        if True in caches:
            return dataclasses.replace(maker, digest=ItemIds(stage.stage for stage in graph.stages))
        return dataclasses.replace(maker, digest=value_id) if "memory" in caches else maker

    @classmethod
    def into_join(cls, graph: Graph, splitter: str) -> "EnvelopeMaker | None":
        join = graph.join_of(splitter)
        return cls._of([join]) if join else None

    @classmethod
    def _of(cls, stages: list[StageSpec]) -> "EnvelopeMaker":
        return cls(
            {stage.name: stage.key for stage in stages if stage.key},
            {stage.name: stage.queue.score for stage in stages if stage.queue.score},
        )

    def wrap(self, value: Any, copy: bool = True) -> Envelope:
        serialized = serialize(value, copy)
        envelope = Envelope(serialized, serialized.size)
        envelope.rows = columnar.row_count(value)
        envelope.digest = self.digest(value) if self.digest else None
        if not self.keys and not self.scores:
            return envelope
        try:
            envelope.keys = {name: _plain(key(value)) for name, key in self.keys.items()}
            envelope.scores = {name: float(score(value)) for name, score in self.scores.items()}
        except Exception as error:
            raise SerializationError(
                f"its key or score cannot be worked out: {type(error).__name__}: {error}"
            ) from error
        # NaN compares false with everything, and would unsort the queue.
        envelope.scores = {name: -math.inf if math.isnan(score) else score for name, score in envelope.scores.items()}
        return envelope


def _plain(key: Any) -> Hashable:
    """A key that is equal between processes, and that the driver can read without the user's classes."""
    return key if type(key) in (int, str, bool, type(None)) else value_id(key)


def with_payloads(call: Call, change: Callable[[Any], Any]) -> Call:
    """A call with each of its payloads changed."""
    return dataclasses.replace(
        call,
        inputs=map_payloads(call.inputs, change),
        shared=map_payloads(call.shared, change),
        feedback={name: (version, change(payload)) for name, (version, payload) in call.feedback.items()},
    )
