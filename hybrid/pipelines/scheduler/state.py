"""What the scheduler knows of each input, scope and item."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.pipelines.scheduler.messages import Envelope


class Latest(NamedTuple):
    version: int
    envelope: Envelope
    score: float | None


@dataclass(eq=False)
class SourceState:
    """One source within one scope. Everything is by replica number."""

    flowing: set[int]
    """The replicas that are not done."""
    attempts: Counter[int] = field(default_factory=Counter)
    ahead: Counter[int] = field(default_factory=Counter)
    """Calls whose items the feedback's publisher has not finished with."""
    calling: Counter[int] = field(default_factory=Counter)
    last_call: float = -math.inf


@dataclass(eq=False, slots=True)
class Credit:
    """Lets a source make one call ahead of the publisher that paces it. The call and each of its items hold it."""

    source: SourceState
    number: int
    order: tuple[int, int]
    """Sorts a lock-step batch by source and replica."""
    holders: int = 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.source.ahead[self.number] -= 1


class Scope:
    def __init__(
        self, number: int, index: int | None, now: float, limit: float | None, shared: Envelope | None
    ) -> None:
        self.number = number
        self.origin = InputState(index, self, now)
        self.deadline = math.inf if limit is None else now + limit
        self.shared = shared
        self.feedback: dict[str, Latest] = {}
        self.weights: dict[str, float] = {}
        self.sources: dict[str, SourceState] = {}

    @property
    def flowing(self) -> bool:
        return any(source.flowing for source in self.sources.values())


@dataclass(eq=False, slots=True)
class InputState:
    """An input, with all the items that descend from it. One with no index owns the root scope's sources' items."""

    index: int | None
    scope: Scope
    started: float = 0
    live: int = 0
    """Its items in queues and in calls, and its joins that wait for parts."""
    closed: bool = False
    delivered: bool = False
    dropped: bool = False
    values: list[Any] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)
    replay_from: Envelope | None = None
    """On a cluster, the input itself. If a node is lost with one of its items, the input is replayed from this."""
    replays: int = 0


@dataclass(eq=False, slots=True)
class PendingJoin:
    """A join that waits for its parts."""

    origin: InputState
    whole: Envelope
    parts: list[Envelope | None]
    missing: int


@dataclass(eq=False, slots=True)
class Part(InputState):
    """One distinct part, on behalf of every join that waits for it."""

    identity: Hashable = None
    join: str = ""
    waiters: list[tuple[PendingJoin, int]] = field(default_factory=list)
    result: Envelope | None = None


@dataclass(eq=False, slots=True)
class Item:
    origin: InputState
    payload: Any
    size: int
    key: Hashable
    score: float
    arrived: float
    credit: Credit | None = None
    attempts: int = 0
    max_batch: float = math.inf
    """The largest batch that it may join. Halving it finds the bad item in a batch that raised."""
    suspect: bool = False
    """It was on a worker that died, so it runs alone, and no call is prefetched behind it."""
    avoid: str = ""
    """The node on which it last failed."""
    serial: int = 0
