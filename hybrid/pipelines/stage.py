"""What the author of a stage sees: its context, and the results that it may return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

Whole = TypeVar("Whole")
Part = TypeVar("Part")


@dataclass(frozen=True)
class Many:
    """A result that is several items, each of which goes on alone. A generator is read only as there is room.

    >>> def words(lines):
    ...     return [Many(line.split()) for line in lines]
    """

    values: Iterable[Any]


@dataclass(frozen=True)
class Row:
    """One of `Many` values, with its number in the file that it was read from. Numbers must not go down."""

    number: int
    value: Any


@dataclass(frozen=True)
class Split:
    """A result that is parts to compute one by one, and a `whole` that waits for them at the stage with `join=`.

    >>> def pages(books):
    ...     return [Split(book["pages"], whole=book["title"]) for book in books]
    """

    parts: Iterable[Any]
    whole: Any = None


@dataclass(frozen=True)
class Joined(Generic[Whole, Part]):
    """What a join receives: a `Split`'s `whole`, and its parts' results in order."""

    whole: Whole
    parts: Sequence[Part]


@dataclass(frozen=True)
class Failed:
    """A result for an item that cannot be done. It fails its input at once, where raising would be tried again.

    >>> def invert(numbers):
    ...     return [1 / x if x else Failed("0 has no inverse") for x in numbers]
    """

    reason: str


@dataclass(frozen=True)
class Artifacts:
    """A result that is files for the run folder, by relative path, together with any other `result`.

    >>> def save(pages):
    ...     return [Artifacts({f"text/{name}.txt": text}, len(text)) for name, text in pages]
    """

    files: Mapping[str, bytes | str]
    result: Any = None


@dataclass(frozen=True)
class Stop:
    """A result that ends the race on this input, or else the whole run. `value`, unless it is None, is the answer."""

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
    """A replica's view of the run, which `setup` is given. To test a stage without the engine, make one yourself.

    Attributes:
        replica, replicas: This replica's index, and the most that the stage could have when it started.
        threads, device, seed: Its thread count, `"cpu"` or `"gpu"`, and the run's seed.
        shared: The run's shared value, or in a race the input.
        state: A dict that this replica keeps until the race on that input ends.

    >>> context = Context(seed=1)
    >>> context.record(loss=0.5)
    >>> context.effects.figures
    [{'loss': 0.5}]
    """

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
        """How often a feedback had been published when this call was sent."""
        return self.feedback.get(name, (0, None))[0]

    def publish(self, name: str, value: Any, score: float | None = None) -> None:
        """Send a value backwards. With a `score`, it replaces only a value whose score is no higher."""
        self.effects.published.append((name, value, None if score is None else float(score)))

    def set_weight(self, weight: float) -> None:
        """Change the stage's share of contended cores, for the rest of the scope."""
        if not 0 <= weight < math.inf:
            raise ValueError(f"a weight must be finite and not negative, not {weight}")
        self.effects.weight = float(weight)

    def record(self, **figures: float | str) -> None:
        """Send numbers to the progress display, the event log and the report."""
        self.effects.figures.append(figures)

    def warn(self, text: str) -> None:
        """Print a line on the driver's stderr, once."""
        self.effects.warnings.append(text)
