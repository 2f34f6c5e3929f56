"""A stage at run time: its queue, its replicas and its counts."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from hybrid.pipelines.graph import INPUT, Graph, StageSpec
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.costs import Costs
from hybrid.pipelines.scheduler.inbox import Inbox
from hybrid.pipelines.scheduler.messages import ReplicaId
from hybrid.pipelines.scheduler.work import Item, Latest, Scope, Ticket

Idleness = Literal["starved", "blocked", "waiting"]
_GRACE = 1.0


@dataclass(eq=False, slots=True)
class Flight:
    """A call that has been sent and has not come back."""

    scope: Scope
    items: list[Item]
    began: float
    save: bool = False
    save_only: bool = False
    cold: bool = False
    ticket: Ticket | None = None
    promised: tuple[int, int] = (0, 0)
    charged: float = 0.0


@dataclass(eq=False)
class Replica:
    id: ReplicaId
    flights: deque[Flight] = field(default_factory=deque)
    warm: set[Hashable] = field(default_factory=set)
    told: dict[Scope, dict[str, Latest]] = field(default_factory=dict)
    """The scopes whose shared value it holds, with the feedback that it has seen in each."""


class Pool:
    def __init__(self, spec: StageSpec, graph: Graph, plan: Plan) -> None:
        self.spec, self.name, self.place = spec, spec.name, plan.stages[spec.name]
        producers = sum(1 if name == INPUT else plan.stages[name].most for name in spec.after)
        self.inbox = Inbox(spec.queue, producers + self.place.most)
        self.costs = Costs()
        self.grace = (0.0 if spec.local else _GRACE) if spec.grace is None else spec.grace
        # An accelerator must never wait for a core.
        self.takes_turns = spec.weight is not None and self.place.cores > 0 and not self.place.gpus
        self.reads = [one.name for one in graph.feedback if self.name in one.readers]
        bounded = [one for one in graph.feedback if one.lag is not None]
        self.bound = next((one for one in bounded if self.name in one.readers), None)
        self.paces = next((one for one in bounded if self.name in one.publishers), None)
        self.lock_step = self.paces is not None and self.paces.lag == 0
        self.join = join.name if (join := graph.join_of(self.name)) else None
        self.consumers: list[Pool] = []
        self.limits: list[Inbox] = []
        """The next queues that can hold this stage back."""

        self.replicas: dict[int, Replica] = {}
        self.starting: dict[int, Replica] = {}
        self.idle: dict[int, Replica] = {}
        self.busy: dict[int, Replica] = {}
        self.warm: Counter[Hashable] = Counter()
        self.launches: Counter[int] = Counter()
        self.failed_starts: Counter[int] = Counter()
        self.disabled = False
        self.clock = 0.0
        """Core-seconds used, divided by weight."""
        self.saved_at = -math.inf
        self.has_state = self.unsaved = False

        self.idleness: Idleness = "starved"
        self.seconds: dict[str, float] = dict.fromkeys(("busy", "starved", "blocked", "waiting", "startup"), 0.0)
        self.counts = dict.fromkeys(("items", "failed", "dropped", "retried", "calls", "deaths"), 0)

    def launch(self) -> Replica:
        number = next(one for one in range(self.place.most) if one not in self.replicas)
        replica = Replica(ReplicaId(self.name, number, self.launches[number]))
        self.launches[number] += 1
        self.replicas[number] = self.starting[number] = replica
        return replica

    def settle(self, replica: Replica) -> None:
        """File a replica that is up as busy or idle."""
        self._unfile(replica)
        (self.busy if replica.flights else self.idle)[replica.id.number] = replica

    def remove(self, replica: Replica) -> None:
        self._unfile(replica)
        del self.replicas[replica.id.number]
        self.warm.subtract(replica.warm)

    def _unfile(self, replica: Replica) -> None:
        for group in (self.starting, self.idle, self.busy):
            group.pop(replica.id.number, None)

    def promise(self, items: int, size: int) -> None:
        for inbox in self.limits:
            inbox.promised_items += items
            inbox.promised_bytes += size

    def weight(self, scope: Scope) -> float:
        return max(scope.weights.get(self.name, self.spec.weight or 0.0), 1e-3)

    def pass_time(self, seconds: float) -> None:
        self.seconds[self.idleness] += seconds * len(self.idle)
        self.seconds["startup"] += seconds * len(self.starting)

    def summary(self, now: float) -> dict[str, Any]:
        running = sum(now - replica.flights[0].began for replica in self.busy.values())
        times = self.seconds | {"busy": self.seconds["busy"] + running}
        return {
            "device": self.place.device,
            "replicas": len(self.launches),
            **self.counts,
            **{f"{name}_seconds": round(seconds, 4) for name, seconds in times.items()},
            "queued": self.inbox.items,
        }


def build_pools(graph: Graph, plan: Plan) -> dict[str, Pool]:
    pools = {spec.name: Pool(spec, graph, plan) for spec in graph.stages}
    for pool in pools.values():
        pool.consumers = [pools[spec.name] for spec in graph.consumers(pool.name)]
        # Lock-step needs an item from every replica at once, and its tickets already bound the queue.
        pool.limits = [one.inbox for one in pool.consumers if one.inbox.keep == "all" and not one.lock_step]
    return pools
