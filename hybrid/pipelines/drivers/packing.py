"""Items as bytes. Each is pickled alone, so that a consumer opens only its own and a bad one fails alone."""

import math
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from hybrid.pipelines.drivers.pickling import dumps
from hybrid.pipelines.graph import Graph, StageSpec
from hybrid.pipelines.scheduler.messages import Parcel
from hybrid.runs.content import content_id


class PackingError(Exception):
    pass


class Packed:
    """A pickle whose arrays lie beside it, so that Ray can hand them over in shared memory."""

    __slots__ = ("buffers", "head", "stored")

    def __init__(self, head: bytes, buffers: list[Any]) -> None:
        self.head, self.buffers = head, buffers
        self.stored: Any = None
        """The Ray driver's reference to a copy in the object store, once it has made one."""

    @property
    def size(self) -> int:
        return len(self.head) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def unpack(self, writable: bool = False) -> Any:
        views = [bytearray(one) if writable else memoryview(one).toreadonly() for one in self.buffers]
        return pickle.loads(self.head, buffers=views)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.head, [pickle.PickleBuffer(buffer) for buffer in self.buffers])


def pack(value: Any, copy: bool = True, together: bool = False) -> Packed:
    """Without `copy`, the result shares memory with the value's arrays, and must be sent before they change."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        head = dumps(value, buffers, together=together)
    except Exception as error:
        raise PackingError(f"a {type(value).__name__} cannot be sent to another process: {error}") from error
    return Packed(head, [bytes(buffer.raw()) if copy else buffer.raw() for buffer in buffers])


def map_payloads(payload: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a payload, or to each of a join's."""
    if payload is None:
        return None
    return [map_payloads(one, change) for one in payload] if isinstance(payload, list) else change(payload)


@dataclass(frozen=True)
class Router:
    """Works out, where an item is made, what the next stages' queues need to know about it."""

    keys: dict[str, Callable[[Any], Hashable]]
    scores: dict[str, Callable[[Any], float]]

    @classmethod
    def after(cls, graph: Graph, producer: str) -> "Router":
        # A join's key is that of its whole, not of each part.
        stages = [stage for stage in graph.consumers(producer) if not stage.join]
        return cls._of(stages)

    @classmethod
    def into_join(cls, graph: Graph, splitter: str) -> "Router | None":
        join = graph.join_of(splitter)
        return cls._of([join]) if join else None

    @classmethod
    def _of(cls, stages: list[StageSpec]) -> "Router":
        return cls(
            {stage.name: stage.key for stage in stages if stage.key},
            {stage.name: stage.queue.score for stage in stages if stage.queue.score},
        )

    def parcel(self, value: Any, copy: bool = True) -> Parcel:
        packed = pack(value, copy)
        parcel = Parcel(packed, packed.size)
        if not self.keys and not self.scores:
            return parcel
        try:
            parcel.keys = {name: _plain(key(value)) for name, key in self.keys.items()}
            parcel.scores = {name: float(score(value)) for name, score in self.scores.items()}
        except Exception as error:
            raise PackingError(f"its key or score cannot be worked out: {type(error).__name__}: {error}") from error
        # NaN compares false with everything, and would unsort the queue.
        parcel.scores = {name: -math.inf if math.isnan(score) else score for name, score in parcel.scores.items()}
        return parcel


def _plain(key: Any) -> Hashable:
    """A key that is equal between processes, and that the driver can read without the user's classes."""
    return key if type(key) in (int, str, bool, type(None)) else content_id(key)
