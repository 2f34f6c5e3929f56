"""What the scheduler knows of each input, scope and item."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.pipelines.scheduler.messages import Envelope, RowFault

Position = tuple[int, ...]
"""Sorts the items of one input. It gains a number at each stage that gives several items, and at each branch."""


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
    name: str = ""
    live: set["Item | PendingJoin"] = field(default_factory=set)
    """Its items in queues, calls and streams, and its joins that wait for parts."""
    closed: bool = False
    delivered: bool = False
    dropped: bool = False
    values: list[tuple[Position, int, int, Any]] = field(default_factory=list)
    """A heap of results, each with a serial and a size before its payload."""
    value_bytes: int = 0
    has_emitted: bool = False
    files: dict[str, Any] = field(default_factory=dict)
    bad_rows: list[RowFault] = field(default_factory=list)
    is_touched: bool = False
    """A stage with state, or one that buffers, has been given one of its items."""
    replay_from: Envelope | None = None
    """The input itself, in case it has to start again."""
    replays: int = 0
    attempts: int = 0
    is_suspect: bool = False
    """Those of its items, carried over when it starts again."""

    @property
    def owners(self) -> "Sequence[InputState]":
        """The inputs that its items work for."""
        return (self,)


@dataclass(eq=False, slots=True)
class PendingJoin:
    """A join that waits for its parts. `stage` is the one that split it."""

    origin: InputState
    stage: str
    position: Position
    whole: Envelope
    parts: list[Envelope | None]
    missing: int
    awaited: list["Part"] = field(default_factory=list)

    @property
    def is_waiting(self) -> bool:
        return self in self.origin.live

    @property
    def horizon(self) -> Position:
        return self.position


@dataclass(eq=False, slots=True)
class Part(InputState):
    """One distinct part, on behalf of every join that waits for it."""

    identity: Hashable = None
    join: str = ""
    waiters: list[tuple[PendingJoin, int]] = field(default_factory=list)
    result: Envelope | None = None

    @property
    def owners(self) -> Sequence[InputState]:
        return [pending.origin for pending, _ in self.waiters if pending.is_waiting]


@dataclass(eq=False, slots=True)
class Item:
    origin: InputState
    stage: str
    envelope: Envelope
    size: int
    key: Hashable
    score: float
    arrived: float
    position: Position
    credit: Credit | None = None
    attempts: int = 0
    max_batch: float = math.inf
    """The largest batch that it may join. Halving it finds the bad item in a batch that raised."""
    suspect: bool = False
    """It was on a worker that died, so it runs alone, and no call is prefetched behind it."""
    avoid: str = ""
    """The node on which it last failed."""
    serial: int = 0
    is_queued: bool = False
    stream: int | None = None
    """The number under which a worker keeps the rest of its outputs."""
    next_number: int = 0
    """Above 0 once some of its outputs have gone on, after which it cannot simply be tried again."""

    @property
    def horizon(self) -> Position:
        """Nothing that is still to come of it sorts before this."""
        return (*self.position, self.next_number) if self.next_number else self.position
