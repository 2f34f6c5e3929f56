"""A pipeline as data, and the rules that make it one that can always finish."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hybrid.cluster.machine import Machine
from hybrid.errors import UsageError
from hybrid.pipelines.sink import Sink

INPUT = "<input>"
"""Stands for the run's items in a stage's `after`."""
CALLS_AT_ONCE = 32
"""Of an `async` function in one replica, unless `batch` says otherwise."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def is_async(stage: Any) -> bool:
    return inspect.iscoroutinefunction(stage) or inspect.iscoroutinefunction(type(stage).__call__)


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and value >= least


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A stage's input queue.

    Args:
        items: The most that it holds. By default 1,024, or more where many replicas need it.
        bytes: The same in bytes. By default 32 MiB, or one item for each replica on either side.
        keep: What happens when it is full. `"all"` holds the producers back, `"newest"` drops the oldest item, and
            `"best"` drops the one with the lowest score.
        score: With `"best"`, a function of an item. The highest is served first.

    >>> Queue(items=8, keep="best", score=len).keep
    'best'
    """

    items: int | None = None
    bytes: int | None = None
    keep: Literal["all", "newest", "best"] = "all"
    score: Callable[[Any], float] | None = None

    def __post_init__(self) -> None:
        bounds = (self.items, self.bytes)
        require(
            all(bound is None or is_count(bound) for bound in bounds), "a queue's items and bytes must be at least 1"
        )
        require(self.keep in ("all", "newest", "best"), f'a queue keeps "all", "newest" or "best", not {self.keep!r}')
        require((self.keep == "best") == (self.score is not None), 'a queue\'s keep="best" and score go together')


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """`Pipeline.stage` gives the meaning of each field."""

    name: str
    stage: Any
    after: tuple[str, ...]
    source: bool = False
    cpus: int | Callable[[Machine], int] = 1
    gpus: float = 0
    memory: int = 0
    replicas: int | Literal["auto"] | Callable[[Machine], int] = 1
    batch: int | Literal["auto"] = "auto"
    wait: float = 0
    key: Callable[[Any], Hashable] | None = None
    queue: Queue = Queue()
    join: str | None = None
    weight: float | None = 1
    retries: int = 2
    optional: bool = False
    local: bool | Literal["thread"] = False
    grace: float | None = None
    save_every: float = 0
    gang: bool = False
    timeout: float | None = None
    needs: Sequence[Path | str] = ()
    cache: bool | Literal["memory"] = False
    per_item: bool = False
    """It is called with one item at a time."""
    reads_cache_of: str | None = None
    """It stands in for that stage, for the items that the stage's cache holds."""

    @functools.cached_property
    def stateful(self) -> bool:
        return hasattr(self.stage, "save") and hasattr(self.stage, "restore")

    @functools.cached_property
    def closes(self) -> bool:
        return callable(getattr(self.stage, "close", None)) and not isinstance(self.stage, type)

    @property
    def can_stream(self) -> bool:
        """Whether a call may leave some of its work for later ones."""
        return not (self.source or self.gang or self.stateful or self.closes)

    @property
    def follows_machine(self) -> bool:
        """Whether its replicas follow the cluster's size. A source's cannot, since each may own a share of the work."""
        return not isinstance(self.replicas, int) and not (self.source or self.stateful or self.gang or self.local)

    def __post_init__(self) -> None:
        amounts = (self.gpus, self.memory, self.wait, self.weight or 0, self.grace or 0, self.save_every)
        rules = {
            "a name may hold only letters, digits, _ and -": re.fullmatch(r"[\w-]+", self.name),
            "pass an instance, as in Stage(), not the class": not isinstance(self.stage, type)
            or (self.per_item and "__call__" not in dir(self.stage)),
            "a stage must be callable": callable(self.stage),
            "cpus must be a whole number of threads": callable(self.cpus) or is_count(self.cpus, 0),
            'replicas must be at least 1, or "auto"': callable(self.replicas)
            or self.replicas == "auto"
            or is_count(self.replicas),
            'batch must be at least 1, or "auto"': self.batch == "auto" or is_count(self.batch),
            "retries must be a whole number": is_count(self.retries, 0),
            "gpus, memory, wait, weight, grace and save_every cannot be negative": min(amounts) >= 0,
            "gpus above 1 must be a whole number": self.gpus <= 1 or self.gpus == int(self.gpus),
            'local must be True, False or "thread"': self.local in (True, False, "thread"),
            "a stage on the driver's thread has one replica, and no timeout": self.local != "thread"
            or (self.replicas == 1 and not self.timeout),
            "a local stage cannot have GPUs": not (self.local and self.gpus),
            "restore needs a save method": self.stateful or not hasattr(self.stage, "restore"),
            "a stage with state has one replica, or is a gang": not self.stateful
            or self.gang
            or self.replicas in (1, "auto"),
            'a gang has a set number of replicas, not "auto"': not (self.gang and self.replicas == "auto"),
            "a gang cannot be a source, be local or have a key": not (
                self.gang and (self.source or self.local or self.key)
            ),
            "timeout must be above 0": self.timeout is None or self.timeout > 0,
            "needs is a list of Paths and programs' names": isinstance(self.needs, list | tuple)
            and all(isinstance(need, Path | str) for need in self.needs),
            "a stage with state cannot be optional": not (self.stateful and self.optional),
            "a source cannot have a key or a join": not (self.source and (self.key or self.join)),
            "it follows nothing: give `after`, or add it with source()": self.source
            or self.after
            or self.reads_cache_of,
            'cache must be True, False or "memory"': self.cache in (True, False, "memory"),
            "a source, a join, a gang, or a stage with state or `close` cannot have a cache": not self.cache
            or (self.can_stream and not self.join),
            "`after` names a stage twice": len(set(self.after)) == len(self.after),
        }
        for message, holds in rules.items():
            require(holds, f'stage "{self.name}": {message}')


@dataclass(frozen=True)
class FeedbackSpec:
    name: str
    publishers: tuple[str, ...]
    readers: tuple[str, ...]
    lag: int | None = None


@dataclass(frozen=True, kw_only=True)
class Graph:
    """Stages come in an order in which each follows only earlier ones, so items cannot go round in a circle."""

    name: str
    stages: tuple[StageSpec, ...] = ()
    feedback: tuple[FeedbackSpec, ...] = ()
    scoped: bool = False
    scope_limit: float | None = None
    focused: tuple[str, ...] = ()
    """The sources that serve the oldest scope, where others take turns among all."""
    window: int | None = None
    boot_after: float = 0
    row_unit: str | None = None
    """What the first stage cuts each input into, such as "row". One of those may fail alone."""
    sink: Sink | None = None

    def with_cache_readers(self, readers: Mapping[str, Any]) -> "Graph":
        stages = []
        for stage in self.stages:
            stages.append(stage)
            if stage.name in readers:
                name, reader = f"{stage.name}-cache", readers[stage.name]
                options: dict[str, Any] = {"cpus": 0, "weight": None, "per_item": True, "optional": stage.optional}
                # Its queue holds the producers back too, so it must be no smaller than the stage's own.
                options["queue"] = Queue(items=stage.queue.items, bytes=stage.queue.bytes)
                stages.append(StageSpec(name=name, stage=reader, after=(), reads_cache_of=stage.name, **options))
        return replace(self, stages=tuple(stages))

    def with_timeout(self, seconds: float | None) -> "Graph":
        """`seconds` for each stage that has no limit of its own. A source in a scope is bound by the scope's."""
        stages = tuple(
            stage
            if stage.timeout or stage.local == "thread" or (stage.source and self.scoped)
            else replace(stage, timeout=seconds)
            for stage in self.stages
        )
        return replace(self, stages=stages)

    def __getitem__(self, name: str) -> StageSpec:
        return next(stage for stage in self.stages if stage.name == name)

    def consumers(self, name: str) -> list[StageSpec]:
        return [stage for stage in self.stages if name in stage.after]

    def upstream(self, name: str) -> frozenset[str]:
        """All that can send items to a stage, however indirectly. It may hold `INPUT`."""
        found = set(self[name].after)
        for stage in reversed(self.stages):
            found.update(stage.after if stage.name in found else ())
        return frozenset(found)

    def shares_parts(self, join: StageSpec) -> bool:
        """Equal parts are computed once only if every stage on their way says that it would give equal results."""
        return bool(between := self.between(join)) and all(stage.cache for stage in between)

    def join_of(self, splitter: str) -> StageSpec | None:
        return next((stage for stage in self.stages if stage.join == splitter), None)

    def between(self, join: StageSpec) -> list[StageSpec]:
        """The stages that a join's parts pass through."""
        path = [join]
        while path[-1].name != join.join:
            last = path[-1]
            require(
                last.after != (INPUT,) and len(last.after) == 1 and len(self.consumers(last.after[0])) == 1,
                f'stage "{join.name}": a join needs one unbranched line of stages from "{join.join}"',
            )
            path.append(self[last.after[0]])
        return path[1:-1]

    def carries_parts(self, name: str) -> bool:
        return any(name == stage.name for join in self.stages if join.join for stage in self.between(join))

    @property
    def takes_input(self) -> bool:
        return self.scoped or bool(self.consumers(INPUT))

    def check(self) -> None:
        require(self.stages, f'pipeline "{self.name}" has no stages')
        known = {INPUT}
        for stage in self.stages:
            require(stage.name not in known, f'two stages are called "{stage.name}": give one a name')
            for name in (*stage.after, *([stage.join] if stage.join else [])):
                require(name in known, f'stage "{stage.name}": no earlier stage is called "{name}"')
            known.add(stage.name)
        for stage in self.stages:
            if stage.join:
                self._check_join(stage)
        for stage in self.stages:
            if stage.cache:
                self._check_cache(stage)
        require(
            not (self.sink and any(stage.source for stage in self.stages)),
            f'pipeline "{self.name}": rows are written for inputs, so write() cannot follow a source',
        )
        require(
            not self.row_unit or (len(self.consumers(INPUT)) == 1 and not self.scoped),
            f'pipeline "{self.name}" reads {self.row_unit}s, so only its reader can take the inputs, and in no race',
        )
        for name in self.focused:
            require(name in known - {INPUT} and self[name].source, f'focused: no source is called "{name}"')
        require(len({link.name for link in self.feedback}) == len(self.feedback), "two feedbacks have the same name")
        for feedback in self.feedback:
            for name in (*feedback.publishers, *feedback.readers):
                require(name in known - {INPUT}, f'feedback "{feedback.name}": no stage is called "{name}"')
            if feedback.lag is not None:
                self._check_lag(feedback)
        for first, other in itertools.combinations([link for link in self.feedback if link.lag is not None], 2):
            require(
                not {*first.publishers, *first.readers} & {*other.publishers, *other.readers},
                f'feedbacks "{first.name}" and "{other.name}" both have a lag, so they cannot share a stage',
            )

    def _check_join(self, join: StageSpec) -> None:
        between = self.between(join)
        for stage in (*between, join):
            require(
                stage.queue.keep == "all" and not stage.source and not stage.optional,
                f'stage "{stage.name}" handles the parts of a join, so it cannot drop, be optional or be a source',
            )
        require(not any(stage.join for stage in between), f'stage "{join.name}": joins cannot be nested')

    def _check_cache(self, stage: StageSpec) -> None:
        has_feedback = any(stage.name in (*link.publishers, *link.readers) for link in self.feedback)
        require(not (has_feedback or self.scoped), f'stage "{stage.name}": feedback and races rule out a cache')
        joins = (join for join in self.stages if join.join and stage in self.between(join))
        require(
            stage.cache is True or any(map(self.shares_parts, joins)),
            f'stage "{stage.name}": cache="memory" is for the parts of a join, if all their stages have a cache',
        )

    def _check_lag(self, feedback: FeedbackSpec) -> None:
        place = f'feedback "{feedback.name}"'
        require(is_count(feedback.lag, 0), f"{place}: lag must be a whole number")
        require(len(feedback.publishers) == 1, f"{place}: a lag needs exactly one publisher")
        publisher = self[feedback.publishers[0]]
        require(
            all(self[name].source and name in publisher.after for name in feedback.readers),
            f'{place}: with a lag, each reader must be a source that feeds "{publisher.name}"',
        )
        require(
            not (publisher.optional or publisher.source or publisher.join),
            f"{place}: with a lag, the publisher cannot be optional, a source or a join",
        )
        require(
            feedback.lag
            or (
                set(publisher.after) == set(feedback.readers)
                and (publisher.replicas == 1 or publisher.gang)
                and publisher.queue.keep == "all"
                and not publisher.key
            ),
            f"{place}: in lock-step, the publisher has one replica, no key and no drops, and follows only the readers",
        )
