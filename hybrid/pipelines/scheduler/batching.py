"""What one stage could run next: on which replica, from which partition of its queue, and how many items.

A replica's first call with a key is slow, as when JAX compiles for a new shape. So a batch goes to a replica that has
seen its key, and a second replica takes a key only if the backlog would take longer than that warm-up. To keep rare
keys from starving, the oldest partition is passed over only so many times. This is delay scheduling (Zaharia et al.
2010), with compiled programs in place of local data.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from hybrid.pipelines.scheduler.queues import ALL_KEYS, Partition
from hybrid.pipelines.scheduler.results import REORDER_BYTES
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import Idleness, Replica, StageState
from hybrid.pipelines.scheduler.state import Item, Scope

# The oldest partition is served after this many batches have gone before it.
PATIENCE = 8
SHORTLIST = 4


@dataclass(slots=True)
class Candidate:
    stage: StageState
    replica: Replica
    scope: Scope
    partition: Partition | None
    count: int
    streams: list[Item] | None = None
    """Set if the call goes on with the replica's open streams, and takes nothing from the queue."""


@dataclass(slots=True)
class Choices:
    """The replicas that could take a call: those of `among` that `fit`."""

    among: dict[int, Replica]
    fit: Callable[[Replica], bool]

    def __iter__(self) -> Iterator[Replica]:
        """The one that was busy last comes first, so that spare ones stay idle and can be retired."""
        return (replica for replica in reversed(self.among.values()) if self.fit(replica))

    def of(self, replicas: Mapping[int, Replica]) -> Iterator[Replica]:
        fewer, others = sorted((replicas, self.among), key=len)
        return (replica for number, replica in fewer.items() if number in others and self.fit(replica))


def find_candidate(router: Router, stage: StageState, choices: Choices) -> Candidate | Idleness:
    """A call that one of `choices` could take, or the reason that there is none."""
    if stage.health.paused_until > router.now:
        return "starved"
    for replica in choices.of(stage.replicas.streaming):
        if streams := flowing_streams(router, replica):
            candidate = Candidate(stage, replica, streams[0].origin.scope, None, 1, streams)
            return candidate if capacity(stage, 1) else "blocked"
    if not stage.consumers and router.holds_results:
        return "blocked"
    if stage.spec.source:
        return _source_candidate(router, stage, choices)
    if not stage.queue.items:
        return "blocked" if stage.replicas.streaming else "starved"
    if not (first := next(iter(choices), None)):
        return "waiting"
    if stage.wiring.lock_step:
        return _round_candidate(stage, first)
    partitions = [part for part in _shortlist(stage, choices) if ready_at(router, stage, part) <= router.now]
    if not partitions or not (choice := _choose(stage, partitions, choices, first)):
        return "starved"
    replica, partition = choice
    wanted = min(batch_limit(stage), len(partition.items))
    if stage.spec.batch == "auto":
        # Leave some for the other replicas, or the end of a run would fall to one.
        wanted = min(wanted, math.ceil(stage.queue.items / (len(stage.replicas.idle) + len(stage.replicas.busy))))
    if router.is_aligning and stage.wiring.is_checkpointed and partition.items[0].origin.is_touched:
        # A batch that went on into an untouched input would put off the barrier.
        wanted = len(
            list(itertools.takewhile(lambda item: item.origin.is_touched, itertools.islice(partition.items, wanted)))
        )
    count, members = capacity(stage, wanted), stage.resources.members
    if count and members > 1:
        count = max(count - count % members, min(members, len(partition.items)))
    return Candidate(stage, replica, partition.scope, partition, count) if count else "blocked"


def flowing_streams(router: Router, replica: Replica) -> list[Item]:
    """Those of its open streams whose results could leave, or can be held until they can."""
    scope = replica.streams[0].origin.scope if replica.streams else None
    return [
        item
        for item in replica.streams
        if item.origin.scope is scope
        and (router.awaited in (None, item.origin.index) or item.origin.is_touched or router.is_aligning)
        and (item.origin.value_bytes < REORDER_BYTES or item.horizon <= min(work.horizon for work in item.origin.live))
    ]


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
    waited = partition.items[0].arrived + stage.spec.wait
    return waited if waited <= router.now or _more_may_come(router, stage, partition.scope) else -math.inf


def _more_may_come(router: Router, stage: StageState, scope: Scope) -> bool:
    """Whether an item of a scope could arrive without this stage first taking any."""
    if router.is_aligning or router.awaited is not None or not stage.queue.capacity(1):
        return False
    for producer in stage.producers:
        if any(call.scope is scope for replica in producer.replicas.busy.values() for call in replica.in_flight):
            return True
        if not capacity(producer, batch_limit(producer)):
            continue
        if producer.spec.source:
            source = scope.sources[producer.name]
            coming = any(source.ahead[number] <= _lag(producer) for number in source.flowing)
        else:
            streaming = any(flowing_streams(router, replica) for replica in producer.replicas.streaming.values())
            coming = streaming or producer.queue.holds(scope) or _more_may_come(router, producer, scope)
        if coming:
            return True
    return stage.wiring.takes_input and scope is router.root and router.wants_input()


def _lag(stage: StageState) -> float:
    follows = stage.wiring.follows
    return math.inf if follows is None or follows.lag is None else follows.lag


def _shortlist(stage: StageState, choices: Choices) -> list[Partition]:
    """Oldest first. Of many keys: the oldest, some that idle replicas have seen, and some that no replica has."""
    queue = stage.queue
    if len(queue.partitions) <= ALL_KEYS:
        found = list(queue.partitions.values())
    else:
        warm = (_first_filled(replica.waiting) for replica in itertools.islice(choices, SHORTLIST))
        found = [*queue.oldest(SHORTLIST), *itertools.chain(*warm), *_first_filled(stage.replicas.unseen)]
    return sorted(dict.fromkeys(found), key=lambda partition: partition.items[0].serial) if found[1:] else found


def _first_filled(partitions: dict[Partition, None]) -> list[Partition]:
    """A partition that has emptied is never used again, and is forgotten when it is met here."""
    while partitions:
        if (partition := next(iter(partitions))).items:
            return [partition]
        del partitions[partition]
    return []


def _choose(
    stage: StageState, partitions: list[Partition], choices: Choices, first: Replica
) -> tuple[Replica, Partition] | None:
    replicas = stage.replicas
    for partition in [partition for partition in partitions if partition.avoid]:
        if any(other.node != partition.avoid for group in (replicas.idle, replicas.busy) for other in group.values()):
            if elsewhere := next((replica for replica in choices if replica.node != partition.avoid), None):
                return elsewhere, partition
            partitions.remove(partition)
    if not partitions:
        return None
    oldest = partitions[0]
    if not stage.spec.key:
        # An item that lies in a node's object store is not copied if it is used there.
        near = (choices.of(replicas.on_node.get(node, {})) for node in oldest.items[0].envelope.nodes[:1])
        return next(itertools.chain(*near), first), oldest
    if oldest.passed_over >= PATIENCE:
        return next(choices.of(replicas.warm.get(oldest.key, {})), first), oldest
    for partition in partitions:
        if replica := next(choices.of(replicas.warm.get(partition.key, {})), None):
            return replica, partition
    # A key that no replica has seen must be warmed up anyway, so it comes before a second copy of another key.
    for partition in sorted(partitions, key=lambda partition: partition.key in replicas.warm):
        holders = len(replicas.warm.get(partition.key, ()))
        if not holders or len(partition.items) * stage.costs.item_seconds / holders >= stage.costs.warm_up:
            some = list(itertools.islice(choices, ALL_KEYS))
            return min(reversed(some), key=lambda replica: len(replica.warm)), partition
    return None


def _round_candidate(stage: StageState, replica: Replica) -> Candidate | Idleness:
    """In lock-step, a batch is there when every producer has delivered its one call."""
    for partition in stage.queue.partitions.values():
        sources = [partition.scope.sources[name] for name in stage.spec.after]
        if all(source.ahead[number] and not source.calling[number] for source in sources for number in source.flowing):
            candidate = Candidate(stage, replica, partition.scope, partition, len(partition.items))
            return candidate if capacity(stage, 1) else "blocked"
    return "starved"


def _source_candidate(router: Router, stage: StageState, choices: Choices) -> Candidate | Idleness:
    if follows := stage.wiring.follows:
        publisher = router.stages[follows.publishers[0]]
        if not publisher.replicas.idle and not publisher.replicas.busy:
            return "starved"
    idleness: Idleness = "starved"
    scopes = list(router.scopes.values())
    if stage.name not in router.graph.focused:
        scopes.sort(key=lambda scope: scope.sources[stage.name].last_call)
    for scope in scopes:
        source = scope.sources[stage.name]
        for replica in filter(choices.fit, choices.among.values()):
            if replica.id.number not in source.flowing:
                continue
            idleness = "blocked"
            if source.ahead[replica.id.number] <= _lag(stage) and capacity(stage, 1):
                count = 1 if stage.spec.batch == "auto" else stage.spec.batch
                return Candidate(stage, replica, scope, stage.queue.partitions.get((scope, None, "")), count)
    return idleness
