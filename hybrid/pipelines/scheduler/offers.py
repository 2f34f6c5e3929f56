"""What one stage could run next: on which replica, from which lane, and how many items."""

import math
from collections.abc import ValuesView
from dataclasses import dataclass

from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.inbox import Lane
from hybrid.pipelines.scheduler.pool import Idleness, Pool, Replica
from hybrid.pipelines.scheduler.work import Scope

# The oldest lane is served after this many batches have gone before it, warm or not.
PATIENCE = 8
Replicas = ValuesView[Replica] | list[Replica]


@dataclass(slots=True)
class Offer:
    pool: Pool
    replica: Replica
    scope: Scope
    lane: Lane | None
    count: int


def find_offer(flow: Flow, pool: Pool, replicas: Replicas) -> Offer | Idleness:
    """A call that one of `replicas` could take, or the reason that there is none."""
    if pool.paused_until > flow.now:
        return "starved"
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
    count, members = room(pool, wanted), pool.place.members
    if count and members > 1:
        count = max(count - count % members, min(members, len(lane.items)))
    return Offer(pool, replica, lane.scope, lane, count) if count else "blocked"


def batch_limit(pool: Pool) -> int:
    members = pool.place.members
    return max(pool.costs.batch, members) if pool.spec.batch == "auto" else pool.spec.batch * members


def room(pool: Pool, wanted: int) -> int:
    """For how many inputs the next queues have room."""
    for inbox in pool.limits:
        wanted = wanted and inbox.room(wanted, pool.costs.items_out, pool.costs.bytes_out)
    return wanted


def ripe_at(flow: Flow, pool: Pool, lane: Lane) -> float:
    """When a lane stops waiting for a fuller batch."""
    if len(lane.items) < pool.place.members and _more_may_come(flow, pool, lane.scope):
        return math.inf
    if not pool.spec.wait or len(lane.items) >= min(batch_limit(pool), pool.inbox.most_items):
        return -math.inf
    return lane.items[0].arrived + pool.spec.wait if _more_may_come(flow, pool, lane.scope) else -math.inf


def _more_may_come(flow: Flow, pool: Pool, scope: Scope) -> bool:
    """Whether an item of a scope could arrive without this stage first taking any."""
    if not pool.inbox.room(1):
        return False
    for name in pool.spec.after:
        producer = flow.pools.get(name)
        if producer is None:
            coming = scope is flow.root and flow.wants_input()
        elif any(flight.scope is scope for one in producer.busy.values() for flight in one.flights):
            coming = True
        elif not room(producer, batch_limit(producer)):
            coming = False
        elif producer.spec.source:
            tap = scope.taps[name]
            coming = any(tap.ahead[number] <= _lag(producer) for number in tap.flowing)
        else:
            coming = producer.inbox.holds(scope) or _more_may_come(flow, producer, scope)
        if coming:
            return True
    return False


def _lag(pool: Pool) -> float:
    return math.inf if pool.bound is None or pool.bound.lag is None else pool.bound.lag


def _choose(pool: Pool, lanes: list[Lane], replicas: Replicas) -> tuple[Replica, Lane] | None:
    lanes.sort(key=lambda lane: lane.items[0].serial)
    for lane in [lane for lane in lanes if lane.avoid]:
        if any(one.node != lane.avoid for group in (pool.idle, pool.busy) for one in group.values()):
            if elsewhere := next((one for one in replicas if one.node != lane.avoid), None):
                return elsewhere, lane
            lanes.remove(lane)
    if not lanes:
        return None
    if pool.spec.key and lanes[0].passed_over >= PATIENCE:
        return next((one for one in replicas if lanes[0].key in one.warm), next(iter(replicas))), lanes[0]
    if not pool.spec.key:
        # The replica that was last busy, so that those which are not needed stay idle and can be ended.
        return (replicas[0] if isinstance(replicas, list) else next(reversed(pool.idle.values()))), lanes[0]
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


def _source_offer(flow: Flow, pool: Pool, replicas: Replicas) -> Offer | Idleness:
    lag = _lag(pool)
    if pool.bound:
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
                return Offer(pool, replica, scope, pool.inbox.lanes.get((scope, None, "")), count)
    return idleness
