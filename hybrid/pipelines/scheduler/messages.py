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
    replica: ReplicaId | None = None
    """Set if that worker died or hung. Its last output may say why."""


class RowFault(NamedTuple):
    row: int
    offset: int | None
    """If the item was a table that starts at `row`: which of its rows failed."""
    stage: str
    fault: Fault
    rows: int | None = None
    """If a whole table failed."""


@dataclass(slots=True)
class Envelope:
    """An item as the scheduler sees it. Only drivers and workers know what `payload` is."""

    payload: Any
    size: int = 0
    keys: Mapping[str, Hashable] | None = None
    """By the name of each next stage that has a key."""
    scores: Mapping[str, float] | None = None
    digest: str | None = None
    """Equal for items with equal content. Only a stage with a cache needs it."""
    number: int | None = None
    """Its place among the outputs of one item, if there may be several."""
    nodes: tuple[str, ...] = ()
    """Where the payload is stored, unless the driver has it."""
    rows: int | None = None
    """If it is a table."""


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
    may_retry: bool = False
    """The `fault` is an exception that this item raised alone."""
    bad_rows: Sequence[tuple[int | None, Fault]] = ()
    """Faults among its outputs, each with its row if that is known."""
    stream: int | None = None
    """The worker has more outputs, and keeps them under this number."""
    next_number: int = 0
    is_miss: bool = False
    """A cache's reader has not found the item after all."""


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
    name: str = ""


@dataclass(slots=True)
class InputEnded:
    pass


@dataclass(slots=True)
class Ready:
    replica: ReplicaId
    published: Sequence[Published] = ()
    node: str = ""
    devices: str = ""
    other_nodes: Sequence[str] = ()
    """Those of a gang's other members."""


@dataclass(slots=True)
class SetupFailed:
    replica: ReplicaId
    fault: Fault
    node: str = ""


@dataclass(slots=True)
class Returned:
    """The oldest call on a replica has ended, with a fault or with one result for each input that it reached."""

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
    node: str = ""


@dataclass(slots=True)
class Lost:
    """The oldest call on a replica did not run, because a node had taken some of its inputs with it."""

    replica: ReplicaId


@dataclass(slots=True)
class Resized:
    """Nodes have come or gone."""

    allocation: Allocation


@dataclass(slots=True)
class NodeLost:
    node: str


@dataclass(slots=True)
class Draining:
    """The node will go soon."""

    node: str


@dataclass(slots=True)
class Crowded:
    """Other jobs hold all but this many of the cluster's cores."""

    cores: float


@dataclass(slots=True)
class Hold:
    """Results are piling up in the driver, so only the input `awaited` may give more. None lets all go on."""

    awaited: int | None


NOBODY = -1
"""As `awaited`, it holds back every input."""


@dataclass(slots=True)
class ShortOfMemory:
    """Holds for a few seconds, unless it is said again."""


@dataclass(slots=True)
class Interrupt:
    pass


WorkerEvent = Ready | SetupFailed | Returned | Died | Lost
Event = Admitted | InputEnded | WorkerEvent | Resized | NodeLost | Draining | Crowded | Hold | ShortOfMemory | Interrupt


@dataclass(slots=True)
class Launch:
    replica: ReplicaId


@dataclass(slots=True)
class Call:
    replica: ReplicaId
    scope: int
    inputs: list[Any] | None
    """Payloads, or for a join lists of them, with the whole first. None if it only saves or closes."""
    shared: Any = None
    """The payload of the scope's shared value, the first time that the replica needs it."""
    feedback: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """The versions and payloads that the replica has not seen."""
    forget: Sequence[int] = ()
    save: bool = False
    key: Hashable = None
    cold: bool = False
    """The replica meets the key for the first time."""
    streams: Sequence[int] = ()
    """Open streams to go on with, in place of inputs."""
    abandoned: Sequence[int] = ()
    """Streams that nobody wants any more."""
    digests: Sequence[str | None] = ()
    """Of the inputs of a stage with a cache."""
    slice: int = 0
    """If this is set, the stage gets this many inputs at a time, until the outputs have grown too large."""
    close: bool = False
    is_checkpoint: bool = False
    """The saved state counts only from the next `Checkpoint`."""


@dataclass(slots=True)
class Kill:
    replica: ReplicaId


@dataclass(slots=True)
class Write:
    """A result's artifacts are wanted. They come before their input is resolved."""

    contents: Any


@dataclass(slots=True)
class Emit:
    """The next results of an input that is still in progress."""

    index: int
    values: Sequence[Any]
    is_last: bool = False
    """There will be no more, though the input waits for a checkpoint."""


@dataclass(slots=True)
class Withdraw:
    """An input starts again, so what it has emitted will come once more."""

    index: int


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
    bad_rows: Sequence[RowFault] = ()
    is_counted: bool = False
    """A saved state includes it, so it must never be done again."""


@dataclass(slots=True)
class Checkpoint:
    """These inputs, and the states that were saved for them, must become durable together."""

    resolved: Sequence[Resolved]


@dataclass(slots=True)
class Exclude:
    """No more replicas are to go to this node."""

    node: str
    stage: str


@dataclass(slots=True)
class Notice:
    """Something went wrong that the run survives."""

    stage: str
    text: str
    traceback: str = ""
    replica: ReplicaId | None = None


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


Decision = (
    Launch | Call | Kill | Write | Emit | Withdraw | Resolved | Checkpoint | Exclude | Notice | ResourceRequest | Finish
)
