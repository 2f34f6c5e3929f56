"""A stage at run time. Each part of its state names the one component that changes it."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hybrid.pipelines.graph import INPUT, FeedbackSpec, Graph, StageSpec
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.costs import Costs
from hybrid.pipelines.scheduler.messages import ReplicaId
from hybrid.pipelines.scheduler.queues import ALL_KEYS, Partition, StageQueue
from hybrid.pipelines.scheduler.state import Credit, Item, Latest, Scope

Idleness = Literal["starved", "blocked", "waiting"]
"""Why a replica is idle: it has no input, the next queue is full, or it has no core."""
_GRACE = 1.0


@dataclass(eq=False, slots=True)
class InFlightCall:
    """A call that has been sent and has not come back."""

    scope: Scope
    items: list[Item]
    began: float
    save: bool = False
    save_only: bool = False
    cold: bool = False
    carries_scope: bool = False
    """The first call in a scope carries the scope's shared value. Later calls wait for it, since they need that."""
    credit: Credit | None = None
    reserved: tuple[int, int] = (0, 0)
    """The items and bytes that are kept free for its outputs in the next queues."""
    charged: float = 0.0
    """The virtual time that its stage paid for it in advance."""
    is_doomed: bool = False
    """A lost node had some of its inputs."""


@dataclass(eq=False)
class Replica:
    id: ReplicaId
    since: float
    """When it was launched, or last became busy or idle."""
    node: str = ""
    other_nodes: Sequence[str] = ()
    """Those of a gang's other members."""
    in_flight: deque[InFlightCall] = field(default_factory=deque)
    warm: set[Hashable] = field(default_factory=set)
    """The keys that it has been called with."""
    scopes_seen: dict[Scope, dict[str, Latest]] = field(default_factory=dict)
    """The scopes whose shared value it holds, with the feedback that it has seen in each."""
    waiting: dict[Partition, None] = field(default_factory=dict)
    """Where there are many keys: partitions of those that it has been called with."""
    streams: list[Item] = field(default_factory=list)
    """The items of which it holds more outputs, unless they are in a call."""
    abandoned: list[int] = field(default_factory=list)
    is_dirty: bool = False
    """It holds the effect of inputs that no checkpoint has made durable."""
    is_saved: bool = False
    """It has been asked to save for the checkpoint that is under way."""
    is_closed: bool = False


@dataclass(frozen=True)
class Wiring:
    """What follows from a stage's place in the graph. It never changes."""

    reads: list[str]
    """The names of the feedback that it reads."""
    follows: FeedbackSpec | None
    """The feedback whose lag limits how far this source may run ahead."""
    paces: FeedbackSpec | None
    """The feedback with a lag that this stage publishes."""
    lock_step: bool
    keeps_order: bool
    join: str | None
    """The stage that joins its `Split`s."""
    takes_turns: bool
    """Each of its calls has to be granted cores."""
    timeout: float | None
    grace: float
    takes_input: bool
    upstream: frozenset[str]
    is_checkpointed: bool
    shares_parts: bool
    """Equal parts of its `Split`s are computed once."""

    @classmethod
    def of(cls, spec: StageSpec, graph: Graph, allocation: Allocation) -> "Wiring":
        resources, join = allocation.stages[spec.name], graph.join_of(spec.reads_cache_of or spec.name)
        lagged = [link for link in graph.feedback if link.lag is not None]
        paces = next((link for link in lagged if spec.name in link.publishers), None)
        lock_step = paces is not None and paces.lag == 0
        upstream = graph.upstream(spec.reads_cache_of or spec.name)
        keeps = (spec.stateful or spec.closes) and not (spec.source or paces or graph.scoped)
        return cls(
            takes_input=INPUT in spec.after,
            upstream=upstream | {other.name for other in graph.stages if other.reads_cache_of in upstream},
            is_checkpointed=keeps and INPUT in upstream,
            shares_parts=bool(join and graph.shares_parts(join)),
            reads=[link.name for link in graph.feedback if spec.name in link.readers],
            follows=next((link for link in lagged if spec.name in link.readers), None),
            paces=paces,
            lock_step=lock_step,
            keeps_order=lock_step or spec.stateful or spec.gang,
            join=join.name if join else None,
            # An accelerator must never wait for a core.
            takes_turns=spec.weight is not None and resources.cores > 0 and not resources.gpus,
            # An inline call cannot be killed, and its time includes waiting for other stages' calls.
            timeout=None if allocation.serial and not spec.local else spec.timeout,
            grace=(0.0 if spec.local else _GRACE) if spec.grace is None else spec.grace,
        )


class Replicas:
    """A stage's replicas by number, indexed by what they are doing. Only these methods change the indexes."""

    def __init__(self, stage: str, held: int, busy_cores: Counter[str]) -> None:
        """A busy replica adds `held` to its node's `busy_cores`, which all stages share."""
        self._stage, self._held, self._busy_cores = stage, held, busy_cores
        self._free_numbers: list[int] = []
        self.all: dict[int, Replica] = {}
        self.starting: dict[int, Replica] = {}
        self.idle: dict[int, Replica] = {}
        """The one that was busy last comes last."""
        self.busy: dict[int, Replica] = {}
        self.can_prefetch: dict[int, Replica] = {}
        """The busy replicas with no second call."""
        self.streaming: dict[int, Replica] = {}
        self.on_node: dict[str, dict[int, Replica]] = {}
        self.warm: dict[Hashable, dict[int, Replica]] = {}
        """The replicas that have been called with each key."""
        self.unseen: dict[Partition, None] = {}
        """Where there are many keys: partitions of those that no replica has been called with."""
        self.launches: Counter[int] = Counter()

    def launch(self, now: float) -> Replica:
        number = heapq.heappop(self._free_numbers) if self._free_numbers else len(self.all)
        replica = Replica(ReplicaId(self._stage, number, self.launches[number]), now)
        self.launches[number] += 1
        self.all[number] = self.starting[number] = replica
        return replica

    def reindex(self, replica: Replica, now: float) -> None:
        """Call this when a replica has started, and whenever its calls change."""
        self._unindex(replica)
        replica.since = now
        (self.busy if replica.in_flight else self.idle)[replica.id.number] = replica
        self._busy_cores[replica.node] += self._held * bool(replica.in_flight)
        if len(replica.in_flight) == 1:
            self.can_prefetch[replica.id.number] = replica
        if replica.streams:
            self.streaming[replica.id.number] = replica

    def place(self, replica: Replica, node: str) -> None:
        replica.node = node
        self.on_node.setdefault(node, {})[replica.id.number] = replica

    def using(self, nodes: Collection[str]) -> list[Replica]:
        """Those that are on one of these nodes, wholly or in part."""
        # Only a gang spans nodes, and it is its stage's one replica.
        if len(self.all) == 1 and (only := next(iter(self.all.values()))).other_nodes:
            return [only] if any(node in nodes for node in (only.node, *only.other_nodes)) else []
        return [replica for node in nodes for replica in self.on_node.get(node, {}).values()]

    def warm_up(self, replica: Replica, partition: Partition) -> None:
        replica.warm.add(partition.key)
        self.warm.setdefault(partition.key, {})[replica.id.number] = replica
        if self.unseen.pop(partition, False) is None:
            replica.waiting[partition] = None

    def index(self, partition: Partition) -> None:
        holders = self.warm.get(partition.key, {}).values()
        for partitions in [replica.waiting for replica in holders] or [self.unseen]:
            partitions[partition] = None

    def remove(self, replica: Replica) -> None:
        self._unindex(replica)
        del self.all[number := replica.id.number]
        heapq.heappush(self._free_numbers, number)
        self.on_node.get(replica.node, {}).pop(number, None)
        for key in replica.warm:
            del self.warm[key][number]
            if not self.warm[key]:
                del self.warm[key]

    def _unindex(self, replica: Replica) -> None:
        if self.busy.pop(replica.id.number, None):
            self._busy_cores[replica.node] -= self._held
        for index in (self.starting, self.idle, self.can_prefetch, self.streaming):
            index.pop(replica.id.number, None)


@dataclass
class Scaling:
    """The `Autoscaler`'s."""

    target: int
    """The replicas that would keep the stage at the pace of the others."""
    useful: float = math.inf
    """More replicas than this would outrun a stage that cannot grow."""
    starved_since: float = math.inf
    """Since when a GPU stage has had nothing to do."""


@dataclass
class Health:
    """The `FaultHandler`'s."""

    failed_starts: Counter[int] = field(default_factory=Counter)
    paused_until: float = -math.inf
    """The end of its back-off."""
    disabled: bool = False
    """An optional stage that cannot start."""


@dataclass
class SavedState:
    """What is known of a stateful stage's last save. Only these methods change it."""

    exists: bool = False
    is_behind: bool = False
    """The stage has worked since."""
    requested_at: float = -math.inf

    def request(self, now: float) -> None:
        self.requested_at = now

    def worked(self) -> None:
        self.is_behind = True

    def saved(self) -> None:
        self.exists, self.is_behind = True, False

    def abandon(self) -> None:
        """The work since the last save is lost."""
        self.is_behind = False


@dataclass
class Stats:
    """For the summary. No decision depends on them."""

    idleness: Idleness = "starved"
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("busy", "starved", "blocked", "waiting", "startup"), 0.0)
    )
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("items", "failed", "dropped", "retried", "calls", "deaths"), 0)
    )


class StageState:
    def __init__(self, spec: StageSpec, graph: Graph, allocation: Allocation, busy_cores: Counter[str]) -> None:
        self.spec, self.name, self.wiring = spec, spec.name, Wiring.of(spec, graph, allocation)
        self.queue = StageQueue(spec.queue, self._index)
        self.replicas = Replicas(spec.name, allocation.stages[spec.name].held, busy_cores)
        self.resize(allocation)
        self.costs, self.scaling, self.health = Costs(), Scaling(self.resources.share), Health()
        self.saved_state, self.stats = SavedState(), Stats()
        self.consumers: list[StageState] = []
        self.producers: list[StageState] = []
        self.cache_reader: StageState | None = None
        """The stage that stands in for it, for the items that its cache holds."""
        self.backpressure: list[StageQueue] = []
        """The next queues that can hold this stage back."""

    def _index(self, partition: Partition) -> None:
        if len(self.queue.partitions) > ALL_KEYS:
            self.replicas.index(partition)

    def resize(self, allocation: Allocation) -> None:
        self.resources = allocation.stages[self.name]
        producers = sum(1 if name == INPUT else allocation.stages[name].most for name in self.spec.after)
        self.queue.size_for(producers + self.resources.most * self.resources.members)

    def deadline(self, call: InFlightCall) -> float:
        # An automatic batch is meant to last a moment, so one item's limit is ample for all of it.
        items = 1 if self.spec.batch == "auto" else max(1, math.ceil(len(call.items) / self.resources.members))
        return math.inf if call.save_only or not self.wiring.timeout else call.began + items * self.wiring.timeout

    def is_smallest(self, call: InFlightCall) -> bool:
        """Whether its items cannot be tried in smaller batches."""
        return len(call.items) <= self.resources.members or self.wiring.lock_step

    def reserve(self, items: int, size: int) -> None:
        """Keep room in the next queues, or with negative numbers give it back."""
        for queue in self.backpressure:
            queue.reserve(items, size)

    def pass_time(self, seconds: float) -> None:
        self.stats.seconds[self.stats.idleness] += seconds * len(self.replicas.idle)
        self.stats.seconds["startup"] += seconds * len(self.replicas.starting)

    def summary(self, now: float) -> dict[str, Any]:
        running = sum(now - replica.in_flight[0].began for replica in self.replicas.busy.values())
        times = self.stats.seconds | {"busy": self.stats.seconds["busy"] + running}
        return {
            "device": self.resources.device,
            "replicas": len(self.replicas.launches) * self.resources.members,
            **self.stats.counts,
            **{f"{name}_seconds": round(seconds * self.resources.members, 4) for name, seconds in times.items()},
            "queued": self.queue.items,
        }


def build_stages(graph: Graph, allocation: Allocation, busy_cores: Counter[str]) -> dict[str, StageState]:
    stages = {spec.name: StageState(spec, graph, allocation, busy_cores) for spec in graph.stages}
    for stage in stages.values():
        if original := stage.spec.reads_cache_of:
            stages[original].cache_reader = stage
    for stage in stages.values():
        stage.consumers = [stages[spec.name] for spec in graph.consumers(stage.spec.reads_cache_of or stage.name)]
        receivers = [*stage.consumers, *filter(None, (consumer.cache_reader for consumer in stage.consumers))]
        for receiver in receivers:
            receiver.producers.append(stage)
        # Lock-step needs an item from every replica at once, and its credits already bound the queue.
        stage.backpressure = [
            receiver.queue for receiver in receivers if receiver.queue.keep == "all" and not receiver.wiring.lock_step
        ]
    return stages
