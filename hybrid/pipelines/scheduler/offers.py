"""What one stage could run next: on which replica, from which lane, and how many items."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.inbox import Lane
from hybrid.pipelines.scheduler.pool import Idleness, Pool, Replica
from hybrid.pipelines.scheduler.work import Scope

# The oldest lane is served after this many batches have gone before it, warm or not.
PATIENCE = 8


@dataclass(slots=True)
class Offer:
    pool: Pool
    replica: Replica
    scope: Scope
    lane: Lane | None
    count: int


def find_offer(flow: Flow, pool: Pool, replicas: Collection[Replica]) -> Offer | Idleness:
    """A call that one of `replicas` could take, or the reason that there is none."""
    if pool.spec.source:
        return _source_offer(flow, pool, replicas)
    if not pool.inbox.items:
        return "starved"
    if pool.lock_step:
        return _round_offer(pool, next(iter(replicas)))
    lanes = [lane for lane in pool.inbox.lanes.values() if ripe_at(flow, pool, lane) <= flow.now]
    if not lanes or not (choice := _choose(pool, lanes, replicas)):
        return "starved"
    replica, lane = choice
    wanted = min(batch_limit(pool), len(lane.items))
    if pool.spec.batch == "auto":
        # Leave some for the other replicas, or the end of a run would fall to one.
        wanted = min(wanted, math.ceil(pool.inbox.items / (len(pool.idle) + len(pool.busy))))
    count = room(pool, wanted)
    return Offer(pool, replica, lane.scope, lane, count) if count else "blocked"


def batch_limit(pool: Pool) -> int:
    return pool.costs.batch if pool.spec.batch == "auto" else pool.spec.batch


def room(pool: Pool, wanted: int) -> int:
    """For how many inputs the next queues have room."""
    for inbox in pool.limits:
        wanted = wanted and inbox.room(wanted, pool.costs.items_out, pool.costs.bytes_out)
    return wanted


def ripe_at(flow: Flow, pool: Pool, lane: Lane) -> float:
    """When a lane stops waiting for a fuller batch."""
    if not pool.spec.wait or len(lane.items) >= min(batch_limit(pool), pool.inbox.most_items):
        return -math.inf
    return lane.items[0].arrived + pool.spec.wait if _more_may_come(flow, pool) else -math.inf


def _more_may_come(flow: Flow, pool: Pool) -> bool:
    if not pool.inbox.room(1):
        return False
    for name in pool.spec.after:
        producer = flow.pools.get(name)
        if producer is None:
            coming = flow.wants_input()
        else:
            flowing = producer.spec.source and any(flow.serves(producer, scope) for scope in flow.scopes.values())
            coming = bool(flowing or producer.busy or producer.inbox.items) or _more_may_come(flow, producer)
        if coming:
            return True
    return False


def _choose(pool: Pool, lanes: list[Lane], replicas: Collection[Replica]) -> tuple[Replica, Lane] | None:
    lanes.sort(key=lambda lane: lane.items[0].serial)
    if pool.spec.key and lanes[0].passed_over >= PATIENCE:
        return next((one for one in replicas if lanes[0].key in one.warm), next(iter(replicas))), lanes[0]
    if not pool.spec.key:
        return next(iter(replicas)), lanes[0]
    for lane in lanes:
        for replica in replicas:
            if lane.key in replica.warm:
                return replica, lane
    # A key that nobody holds has to be warmed somewhere, so it comes before a second copy of another.
    for lane in sorted(lanes, key=lambda one: bool(pool.warm[one.key])):
        holders = pool.warm[lane.key]
        if not holders or len(lane.items) * pool.costs.item_seconds / holders >= pool.costs.warm_up:
            return min(replicas, key=lambda one: len(one.warm)), lane
    return None


def _round_offer(pool: Pool, replica: Replica) -> Offer | Idleness:
    """In lock-step, a batch is there when every producer has delivered its one call."""
    for lane in pool.inbox.lanes.values():
        taps = [lane.scope.taps[name] for name in pool.spec.after]
        if all(tap.ahead[number] and not tap.calling[number] for tap in taps for number in tap.flowing):
            return Offer(pool, replica, lane.scope, lane, len(lane.items)) if room(pool, 1) else "blocked"
    return "starved"


def _source_offer(flow: Flow, pool: Pool, replicas: Collection[Replica]) -> Offer | Idleness:
    lag = math.inf
    if pool.bound and pool.bound.lag is not None:
        lag = pool.bound.lag
        publisher = flow.pools[pool.bound.publishers[0]]
        if not publisher.idle and not publisher.busy:
            return "starved"
    idleness: Idleness = "starved"
    for scope in sorted(flow.scopes.values(), key=lambda one: one.taps[pool.name].last_call):
        tap = scope.taps[pool.name]
        for replica in replicas:
            if replica.id.number not in tap.flowing:
                continue
            idleness = "blocked"
            if tap.ahead[replica.id.number] <= lag and room(pool, 1):
                count = 1 if pool.spec.batch == "auto" else pool.spec.batch
                return Offer(pool, replica, scope, pool.inbox.lanes.get((scope, None)), count)
    return idleness
