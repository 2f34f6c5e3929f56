"""What one stage could run next: on which replica, from which partition of its queue, and how many items.

A replica's first call with a key is slow, as when JAX compiles for a new shape. So a batch goes to a replica that has
seen its key, and a second replica takes a key only if the backlog would take longer than that warm-up. To keep rare
keys from starving, the oldest partition is passed over only so many times. This is delay scheduling (Zaharia et al.
2010), with compiled programs in place of local data.
"""

import math
from collections.abc import ValuesView
from dataclasses import dataclass

from hybrid.pipelines.scheduler.queues import Partition
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import Idleness, Replica, StageState
from hybrid.pipelines.scheduler.state import Scope

# The oldest partition is served after this many batches have gone before it.
PATIENCE = 8
Choices = ValuesView[Replica] | list[Replica]


@dataclass(slots=True)
class Candidate:
    stage: StageState
    replica: Replica
    scope: Scope
    partition: Partition | None
    count: int


def find_candidate(router: Router, stage: StageState, replicas: Choices) -> Candidate | Idleness:
    """A call that one of `replicas` could take, or the reason that there is none."""
    if stage.health.paused_until > router.now:
        return "starved"
    if stage.spec.source:
        return _source_candidate(router, stage, replicas)
    if not stage.queue.items:
        return "starved"
    if stage.wiring.lock_step:
        return _round_candidate(stage, next(iter(replicas)))
    partitions = [
        partition for partition in stage.queue.partitions.values() if ready_at(router, stage, partition) <= router.now
    ]
    if not partitions or not (choice := _choose(stage, partitions, replicas)):
        return "starved"
    replica, partition = choice
    wanted = min(batch_limit(stage), len(partition.items))
    if stage.spec.batch == "auto":
        # Leave some for the other replicas, or the end of a run would fall to one.
        wanted = min(wanted, math.ceil(stage.queue.items / (len(stage.replicas.idle) + len(stage.replicas.busy))))
    count, members = capacity(stage, wanted), stage.resources.members
    if count and members > 1:
        count = max(count - count % members, min(members, len(partition.items)))
    return Candidate(stage, replica, partition.scope, partition, count) if count else "blocked"


def batch_limit(stage: StageState) -> int:
    members = stage.resources.members
    return max(stage.costs.batch, members) if stage.spec.batch == "auto" else stage.spec.batch * members


def capacity(stage: StageState, wanted: int) -> int:
    """For how many inputs the next queues have room."""
    for queue in stage.backpressure:
        wanted = wanted and queue.capacity(wanted, stage.costs.items_out, stage.costs.bytes_out)
    return wanted


def ready_at(router: Router, stage: StageState, partition: Partition) -> float:
    """When a partition stops waiting for a fuller batch."""
    if len(partition.items) < stage.resources.members and _more_may_come(router, stage, partition.scope):
        return math.inf
    if not stage.spec.wait or len(partition.items) >= min(batch_limit(stage), stage.queue.most_items):
        return -math.inf
    return partition.items[0].arrived + stage.spec.wait if _more_may_come(router, stage, partition.scope) else -math.inf


def _more_may_come(router: Router, stage: StageState, scope: Scope) -> bool:
    """Whether an item of a scope could arrive without this stage first taking any."""
    if not stage.queue.capacity(1):
        return False
    for name in stage.spec.after:
        producer = router.stages.get(name)
        if producer is None:
            coming = scope is router.root and router.wants_input()
        elif any(call.scope is scope for replica in producer.replicas.busy.values() for call in replica.in_flight):
            coming = True
        elif not capacity(producer, batch_limit(producer)):
            coming = False
        elif producer.spec.source:
            source = scope.sources[name]
            coming = any(source.ahead[number] <= _lag(producer) for number in source.flowing)
        else:
            coming = producer.queue.holds(scope) or _more_may_come(router, producer, scope)
        if coming:
            return True
    return False


def _lag(stage: StageState) -> float:
    return math.inf if stage.wiring.follows is None or stage.wiring.follows.lag is None else stage.wiring.follows.lag


def _choose(stage: StageState, partitions: list[Partition], replicas: Choices) -> tuple[Replica, Partition] | None:
    partitions.sort(key=lambda partition: partition.items[0].serial)
    for partition in [partition for partition in partitions if partition.avoid]:
        if any(
            other.node != partition.avoid
            for group in (stage.replicas.idle, stage.replicas.busy)
            for other in group.values()
        ):
            if elsewhere := next((replica for replica in replicas if replica.node != partition.avoid), None):
                return elsewhere, partition
            partitions.remove(partition)
    if not partitions:
        return None
    if stage.spec.key and partitions[0].passed_over >= PATIENCE:
        return next(
            (replica for replica in replicas if partitions[0].key in replica.warm), next(iter(replicas))
        ), partitions[0]
    if not stage.spec.key:
        # Take the replica that was busy last, so that spare ones stay idle and can be retired.
        return (
            replicas[0] if isinstance(replicas, list) else next(reversed(stage.replicas.idle.values()))
        ), partitions[0]
    for partition in partitions:
        for replica in replicas:
            if partition.key in replica.warm:
                return replica, partition
    # A key that no replica has seen must be warmed up anyway, so it comes before a second copy of another key.
    for partition in sorted(partitions, key=lambda partition: bool(stage.replicas.warm[partition.key])):
        holders = stage.replicas.warm[partition.key]
        if not holders or len(partition.items) * stage.costs.item_seconds / holders >= stage.costs.warm_up:
            return min(replicas, key=lambda replica: len(replica.warm)), partition
    return None


def _round_candidate(stage: StageState, replica: Replica) -> Candidate | Idleness:
    """In lock-step, a batch is there when every producer has delivered its one call."""
    for partition in stage.queue.partitions.values():
        sources = [partition.scope.sources[name] for name in stage.spec.after]
        if all(source.ahead[number] and not source.calling[number] for source in sources for number in source.flowing):
            return (
                Candidate(stage, replica, partition.scope, partition, len(partition.items))
                if capacity(stage, 1)
                else "blocked"
            )
    return "starved"


def _source_candidate(router: Router, stage: StageState, replicas: Choices) -> Candidate | Idleness:
    lag = _lag(stage)
    if stage.wiring.follows:
        publisher = router.stages[stage.wiring.follows.publishers[0]]
        if not publisher.replicas.idle and not publisher.replicas.busy:
            return "starved"
    idleness: Idleness = "starved"
    for scope in sorted(router.scopes.values(), key=lambda scope: scope.sources[stage.name].last_call):
        source = scope.sources[stage.name]
        for replica in replicas:
            if replica.id.number not in source.flowing:
                continue
            idleness = "blocked"
            if source.ahead[replica.id.number] <= lag and capacity(stage, 1):
                count = 1 if stage.spec.batch == "auto" else stage.spec.batch
                return Candidate(stage, replica, scope, stage.queue.partitions.get((scope, None, "")), count)
    return idleness
