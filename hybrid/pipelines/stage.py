"""What the author of a stage sees: its context, and the results that it may return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

Whole = TypeVar("Whole")
Part = TypeVar("Part")


@dataclass(frozen=True)
class Many:
    """Several items from one input."""

    values: Iterable[Any]


@dataclass(frozen=True)
class Split:
    """Parts to compute apart, and a `whole` that waits for them at the join."""

    parts: Iterable[Any]
    whole: Any = None


@dataclass(frozen=True)
class Joined(Generic[Whole, Part]):
    """What a join receives: a `Split`'s `whole`, and its parts' results in order."""

    whole: Whole
    parts: Sequence[Part]


@dataclass(frozen=True)
class Failed:
    """An item that cannot be done, and that is not worth trying again."""

    reason: str


@dataclass(frozen=True)
class Artifacts:
    """Files for the run folder, by relative path, with any other result."""

    files: Mapping[str, bytes | str]
    result: Any = None


@dataclass(frozen=True)
class Stop:
    """Ends the scope. `value`, unless it is None, is its result."""

    value: Any = None


@dataclass(frozen=True)
class Done:
    """This replica of a source has no more to give in this scope."""


@dataclass
class Effects:
    """What a stage asked of the engine during one call."""

    published: list[tuple[str, Any, float | None]] = field(default_factory=list)
    weight: float | None = None
    figures: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Context:
    """A replica's view of the run. The engine updates `shared`, `state` and `feedback` before each call."""

    replica: int = 0
    replicas: int = 1
    restarts: int = 0
    """How many workers held this replica's place before, in this run."""
    rendezvous: tuple[str, int] | None = None
    """In a gang of several: a host and a free port on the node of replica 0."""
    threads: int = 1
    device: Literal["cpu", "gpu"] = "cpu"
    seed: int = 0
    shared: Any = None
    state: dict[str, Any] = field(default_factory=dict)
    feedback: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """Each feedback's version and value. A test may fill it in."""
    effects: Effects = field(default_factory=Effects)
    """What has been published and recorded in this call. A test may read it."""

    def latest(self, name: str) -> Any:
        """The newest value of a feedback when this call was sent, or None."""
        return self.feedback.get(name, (0, None))[1]

    def version(self, name: str) -> int:
        return self.feedback.get(name, (0, None))[0]

    def publish(self, name: str, value: Any, score: float | None = None) -> None:
        """Send a value backwards. It is copied when the call returns."""
        self.effects.published.append((name, value, None if score is None else float(score)))

    def set_weight(self, weight: float) -> None:
        if not 0 <= weight < math.inf:
            raise ValueError(f"a weight must be finite and not negative, not {weight}")
        self.effects.weight = float(weight)

    def record(self, **figures: float | str) -> None:
        self.effects.figures.append(figures)

    def warn(self, text: str) -> None:
        self.effects.warnings.append(text)
