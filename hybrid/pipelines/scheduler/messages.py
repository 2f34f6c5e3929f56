"""The events that the scheduler takes and the decisions that it gives."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hybrid.pipelines.scheduler.allocation import Allocation

Status = Literal["done", "failed", "dropped", "timeout"]
Ending = Literal["finished", "stopped", "timeout", "failed", "interrupted"]


class ReplicaId(NamedTuple):
    stage: str
    number: int
    restarts: int


class Fault(NamedTuple):
    message: str
    traceback: str = ""
    usage: bool = False
    """The user's mistake, which no retry will mend."""


@dataclass(slots=True)
class Envelope:
    """An item as the scheduler sees it. Only drivers and workers know what `payload` is."""

    payload: Any
    size: int = 0
    keys: Mapping[str, Hashable] | None = None
    """By the name of each next stage that has a key."""
    scores: Mapping[str, float] | None = None
    digest: str | None = None
    """Equal for parts with equal content."""


@dataclass(slots=True)
class Result:
    """What a stage made of one input."""

    outputs: Sequence[Envelope] = ()
    whole: Envelope | None = None
    """If this is set, `outputs` are the parts of a join."""
    fault: Fault | None = None
    stop: bool = False
    done: bool = False
    files: Mapping[str, str] | None = None
    """Each artifact's digest, by its path."""
    contents: Any = None


class Published(NamedTuple):
    name: str
    envelope: Envelope
    score: float | None = None


@dataclass(slots=True)
class Admitted:
    index: int
    envelope: Envelope
    loading_seconds: float = 0
    """Counts towards its time and its time limit."""
    after_resumed: bool = False
    """An earlier run had finished some input before this one."""


@dataclass(slots=True)
class InputEnded:
    pass


@dataclass(slots=True)
class Ready:
    replica: ReplicaId
    published: Sequence[Published] = ()
    node: str = ""
    devices: str = ""


@dataclass(slots=True)
class SetupFailed:
    replica: ReplicaId
    fault: Fault


@dataclass(slots=True)
class Returned:
    """The oldest call on a replica has ended, with one result per input or with a fault."""

    replica: ReplicaId
    seconds: float
    results: Sequence[Result] = ()
    fault: Fault | None = None
    published: Sequence[Published] = ()
    weight: float | None = None
    save_fault: Fault | None = None


@dataclass(slots=True)
class Died:
    replica: ReplicaId
    fault: Fault


@dataclass(slots=True)
class Lost:
    """The oldest call on a replica did not run, because a node had taken some of its inputs with it."""

    replica: ReplicaId


@dataclass(slots=True)
class Resized:
    """Nodes have come or gone."""

    allocation: Allocation


@dataclass(slots=True)
class ShortOfMemory:
    """Holds for a few seconds, unless it is said again."""


@dataclass(slots=True)
class Interrupt:
    pass


WorkerEvent = Ready | SetupFailed | Returned | Died | Lost
Event = Admitted | InputEnded | WorkerEvent | Resized | ShortOfMemory | Interrupt


@dataclass(slots=True)
class Launch:
    replica: ReplicaId


@dataclass(slots=True)
class Call:
    replica: ReplicaId
    scope: int
    inputs: list[Any] | None
    """Payloads, or for a join lists of them, with the whole first. None if the call only saves state."""
    shared: Any = None
    """The payload of the scope's shared value, the first time that the replica needs it."""
    feedback: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """The versions and payloads that the replica has not seen."""
    forget: Sequence[int] = ()
    save: bool = False
    key: Hashable = None
    cold: bool = False
    """The replica meets the key for the first time."""


@dataclass(slots=True)
class Kill:
    replica: ReplicaId


@dataclass(slots=True)
class Write:
    """A result's artifacts are wanted. They come before their input is resolved."""

    contents: Any


@dataclass(slots=True)
class Resolved:
    """An input is finished with. With no `index`, this is a result or a failure of a source's item."""

    index: int | None
    status: Status
    values: Sequence[Any] = ()
    files: Mapping[str, Any] = field(default_factory=dict)
    stage: str | None = None
    fault: Fault | None = None
    seconds: float = 0
    cut_short: bool = False
    """The run ended first."""


@dataclass(slots=True)
class Notice:
    """Something went wrong that the run survives."""

    stage: str
    text: str
    traceback: str = ""


@dataclass(slots=True)
class ResourceRequest:
    """How much hardware the run could use in all."""

    cpus: int
    gpus: int


@dataclass(slots=True)
class Finish:
    """The last decision. The driver then ends every worker."""

    ending: Ending
    stage: str | None = None
    fault: Fault | None = None


Decision = Launch | Call | Kill | Write | Resolved | Notice | ResourceRequest | Finish
