"""A stage at run time: its queue, its replicas and its counts."""

import itertools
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
    briefs: bool = False
    """It brings the replica its scope, without which no later call may run."""
    ticket: Ticket | None = None
    promised: tuple[int, int] = (0, 0)
    charged: float = 0.0


@dataclass(eq=False)
class Replica:
    id: ReplicaId
    since: float
    """When it was launched, or last became busy or idle."""
    node: str = ""
    flights: deque[Flight] = field(default_factory=deque)
    warm: set[Hashable] = field(default_factory=set)
    told: dict[Scope, dict[str, Latest]] = field(default_factory=dict)
    """The scopes whose shared value it holds, with the feedback that it has seen in each."""


class Pool:
    def __init__(self, spec: StageSpec, graph: Graph, plan: Plan) -> None:
        self.spec, self.name, self.place = spec, spec.name, plan.stages[spec.name]
        self.inbox = Inbox(spec.queue)
        self.resize(plan)
        self.target = self.place.share
        """The replicas that would keep it at the pace of the other stages."""
        self.useful = math.inf
        """More replicas than this would outrun a stage that cannot grow."""
        self.costs = Costs()
        self.grace = (0.0 if spec.local else _GRACE) if spec.grace is None else spec.grace
        # An accelerator must never wait for a core.
        self.takes_turns = spec.weight is not None and self.place.cores > 0 and not self.place.gpus
        self.reads = [one.name for one in graph.feedback if self.name in one.readers]
        bounded = [one for one in graph.feedback if one.lag is not None]
        self.bound = next((one for one in bounded if self.name in one.readers), None)
        self.paces = next((one for one in bounded if self.name in one.publishers), None)
        self.lock_step = self.paces is not None and self.paces.lag == 0
        # Nothing can end an inline call, and it may wait for another stage's.
        self.timeout = None if plan.serial and not spec.local else spec.timeout
        self.keeps_order = self.lock_step or spec.stateful or spec.gang
        self.join = join.name if (join := graph.join_of(self.name)) else None
        self.consumers: list[Pool] = []
        self.limits: list[Inbox] = []
        """The next queues that can hold this stage back."""

        self.replicas: dict[int, Replica] = {}
        self.starting: dict[int, Replica] = {}
        self.idle: dict[int, Replica] = {}
        self.busy: dict[int, Replica] = {}
        self.unqueued: dict[int, Replica] = {}
        """The busy replicas with no second call."""
        self.warm: Counter[Hashable] = Counter()
        self.launches: Counter[int] = Counter()
        self.failed_starts: Counter[int] = Counter()
        self.startup_seconds = 0.0
        self.paused_until = -math.inf
        self.next_deadline = math.inf
        """No call passes its time limit before this."""
        self.disabled = False
        self.starved_since = math.inf
        """From when nothing has been on its way to a stage that gives its GPUs back after a while."""
        self.clock = 0.0
        """Core-seconds used, divided by weight."""
        self.saved_at = -math.inf
        self.has_state = self.unsaved = False

        self.idleness: Idleness = "starved"
        self.seconds: dict[str, float] = dict.fromkeys(("busy", "starved", "blocked", "waiting", "startup"), 0.0)
        self.counts = dict.fromkeys(("items", "failed", "dropped", "retried", "calls", "deaths"), 0)

    def resize(self, plan: Plan) -> None:
        self.place = plan.stages[self.name]
        producers = sum(1 if name == INPUT else plan.stages[name].most for name in self.spec.after)
        self.inbox.size_for(producers + self.place.most * self.place.members)

    def launch(self, now: float) -> Replica:
        number = next(one for one in itertools.count() if one not in self.replicas)
        replica = Replica(ReplicaId(self.name, number, self.launches[number]), now)
        self.launches[number] += 1
        self.replicas[number] = self.starting[number] = replica
        return replica

    def settle(self, replica: Replica, now: float) -> None:
        """File a replica that is up as busy or idle."""
        self._unfile(replica)
        replica.since = now
        (self.busy if replica.flights else self.idle)[replica.id.number] = replica
        if len(replica.flights) == 1:
            self.unqueued[replica.id.number] = replica
        if replica.flights and self.timeout:
            self.next_deadline = min(self.next_deadline, self.deadline(replica.flights[0]))

    def deadline(self, flight: Flight) -> float:
        # An automatic batch is meant to last a moment, so one item's limit is ample for all of it.
        items = 1 if self.spec.batch == "auto" else max(1, math.ceil(len(flight.items) / self.place.members))
        return math.inf if flight.save_only or not self.timeout else flight.began + items * self.timeout

    def is_smallest(self, flight: Flight) -> bool:
        """Its items cannot be tried apart."""
        return len(flight.items) <= self.place.members or self.lock_step

    def land(self, replica: Replica, seconds: float, now: float) -> Flight:
        """Take a replica's oldest call off the books."""
        flight = replica.flights.popleft()
        self.seconds["busy"] += seconds
        self.promise(-flight.promised[0], -flight.promised[1])
        if flight.charged and not flight.scope.job.closed:
            self.clock += self.charge(seconds, flight.scope) - flight.charged
        if self.spec.source and not flight.save_only:
            flight.scope.taps[self.name].calling[replica.id.number] -= 1
        if replica.flights:
            replica.flights[0].began = now
        return flight

    def remove(self, replica: Replica) -> None:
        self._unfile(replica)
        del self.replicas[replica.id.number]
        self.warm.subtract(replica.warm)

    def _unfile(self, replica: Replica) -> None:
        for group in (self.starting, self.idle, self.busy, self.unqueued):
            group.pop(replica.id.number, None)

    def promise(self, items: int, size: int) -> None:
        for inbox in self.limits:
            inbox.promised_items += items
            inbox.promised_bytes += size

    def charge(self, seconds: float, scope: Scope) -> float:
        """What a call adds to the stage's clock."""
        return seconds * max(self.place.held, 1) / max(scope.weights.get(self.name, self.spec.weight or 0.0), 1e-3)

    def pass_time(self, seconds: float) -> None:
        self.seconds[self.idleness] += seconds * len(self.idle)
        self.seconds["startup"] += seconds * len(self.starting)

    def summary(self, now: float) -> dict[str, Any]:
        running = sum(now - replica.flights[0].began for replica in self.busy.values())
        times = self.seconds | {"busy": self.seconds["busy"] + running}
        return {
            "device": self.place.device,
            "replicas": len(self.launches) * self.place.members,
            **self.counts,
            **{f"{name}_seconds": round(seconds * self.place.members, 4) for name, seconds in times.items()},
            "queued": self.inbox.items,
        }


def build_pools(graph: Graph, plan: Plan) -> dict[str, Pool]:
    pools = {spec.name: Pool(spec, graph, plan) for spec in graph.stages}
    for pool in pools.values():
        pool.consumers = [pools[spec.name] for spec in graph.consumers(pool.name)]
        # Lock-step needs an item from every replica at once, and its tickets already bound the queue.
        pool.limits = [one.inbox for one in pool.consumers if one.inbox.keep == "all" and not one.lock_step]
    return pools
