"""The units of work that the scheduler keeps books on."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.pipelines.scheduler.messages import Parcel


class Latest(NamedTuple):
    version: int
    parcel: Parcel
    score: float | None


@dataclass(eq=False)
class Tap:
    """One source within one scope. Everything is by replica number."""

    flowing: set[int]
    """The replicas that are not done."""
    attempts: Counter[int] = field(default_factory=Counter)
    ahead: Counter[int] = field(default_factory=Counter)
    """Calls whose items the feedback's publisher has not finished with."""
    calling: Counter[int] = field(default_factory=Counter)
    last_call: float = -math.inf


@dataclass(eq=False, slots=True)
class Ticket:
    """One call's place within a feedback's lag. It is given back when its last holder lets go."""

    tap: Tap
    number: int
    order: tuple[int, int]
    holders: int = 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.tap.ahead[self.number] -= 1


class Scope:
    def __init__(self, number: int, index: int | None, now: float, limit: float | None, shared: Parcel | None) -> None:
        self.number = number
        self.job = Job(index, self, now)
        self.deadline = math.inf if limit is None else now + limit
        self.shared = shared
        self.feedback: dict[str, Latest] = {}
        self.weights: dict[str, float] = {}
        self.taps: dict[str, Tap] = {}

    @property
    def flowing(self) -> bool:
        return any(tap.flowing for tap in self.taps.values())


@dataclass(eq=False, slots=True)
class Job:
    """An input and everything that descends from it. The run's own job, with no index, owns its sources' items."""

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
    source: Parcel | None = None
    """On a cluster, the input itself, from which whatever a lost node takes can be made again."""
    replays: int = 0


@dataclass(eq=False, slots=True)
class Gather:
    """A join that waits for its parts."""

    job: Job
    whole: Parcel
    parts: list[Parcel | None]
    missing: int


@dataclass(eq=False, slots=True)
class Part(Job):
    """One distinct part, on behalf of every join that waits for it."""

    identity: Hashable = None
    join: str = ""
    waiters: list[tuple[Gather, int]] = field(default_factory=list)
    result: Parcel | None = None


@dataclass(eq=False, slots=True)
class Item:
    job: Job
    payload: Any
    size: int
    key: Hashable
    score: float
    arrived: float
    ticket: Ticket | None = None
    attempts: int = 0
    most: float = math.inf
    """The largest batch that it may join. Halving it finds the bad item in a batch that raised."""
    suspect: bool = False
    """It was on a worker that died, so it runs with nothing beside or behind it."""
    avoid: str = ""
    """The node on which it last failed."""
    serial: int = 0
