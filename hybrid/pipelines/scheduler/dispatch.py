"""Who runs next: granting cores, and keeping a second call in flight."""

import math

from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.messages import Call, Decision
from hybrid.pipelines.scheduler.offers import Offer, batch_limit, find_offer, room
from hybrid.pipelines.scheduler.pool import Flight, Pool, Replica
from hybrid.pipelines.scheduler.work import Item, Ticket

# Behind a longer call than this, a batch waits only if no other replica could use it sooner.
_SHORT_CALL = 0.08


class Dispatcher:
    """Cores go to the stage that has had the least for its weight (start-time fair queueing).

    A stage that already has the replicas at work which its measured cost calls for gets only what the others leave.
    """

    def __init__(self, flow: Flow, decisions: list[Decision]) -> None:
        self._flow, self._decisions = flow, decisions
        # Later stages win ties, so that work in progress is finished before more is begun.
        self._pools = list(reversed(flow.pools.values()))
        self._clock = 0.0

    def dispatch(self) -> None:
        if self._grant():
            for pool in self._pools:
                if pool.unqueued:
                    self._send_ahead(pool)

    def forgive(self) -> None:
        """Let every stage start level, as a new scope should."""
        for pool in self._pools:
            pool.clock = self._clock

    def _held(self, taking_turns: bool) -> int:
        return sum(len(pool.busy) * pool.place.held for pool in self._pools if pool.takes_turns == taking_turns)

    def _fits(self, pool: Pool) -> bool:
        # One call may always run, or a stage that never ends would stop all others on a single core.
        held = self._held(True)
        return not held or held + self._held(False) + pool.place.held <= self._flow.plan.cores

    def _must_queue(self, pool: Pool) -> bool:
        is_serial = self._flow.plan.serial and not pool.spec.local
        return is_serial and any(one.busy and not one.spec.local for one in self._pools)

    def _rank(self, offer: Offer) -> tuple[bool, bool, float]:
        pool = offer.pool
        return pool.takes_turns, len(pool.busy) >= pool.target, max(pool.clock, self._clock)

    def _grant(self) -> bool:
        """Start calls on idle replicas. Returns whether no stage is left waiting for cores."""
        while True:
            offers = []
            for pool in self._pools:
                if pool.idle:
                    offer = find_offer(self._flow, pool, pool.idle.values())
                    pool.idleness = offer if isinstance(offer, str) else "waiting"
                    if isinstance(offer, Offer) and not self._must_queue(pool):
                        offers.append(offer)
            if not offers:
                return True
            first = min(offers, key=self._rank)
            # Nobody overtakes a stage that needs several cores, or it might never get them.
            if first.pool.takes_turns and not self._fits(first.pool):
                return False
            self._start(first)

    def _send_ahead(self, pool: Pool) -> None:
        """Queue a second call behind a running one, so that the replica does not wait for the driver between them."""
        spec, plan = pool.spec, self._flow.plan
        # A lag already says how stale feedback may be. But on shared cores a queued call would hold up the publisher.
        may_be_stale = pool.bound and sum(one.most * one.held for one in plan.stages.values()) <= plan.cores
        wants_fresh = (pool.reads and not may_be_stale) or pool.inbox.keep != "all" or (spec.source and spec.after)
        if wants_fresh or pool.lock_step or spec.local or spec.gang or plan.serial or not pool.costs.calls:
            return
        while (spec.source or pool.inbox.items) and room(pool, 1):
            can_spare = pool.inbox.items >= pool.place.most * batch_limit(pool)
            if not (spec.source or can_spare or pool.place.most == 1 or pool.costs.call_seconds < _SHORT_CALL):
                return
            replicas = [one for one in pool.unqueued.values() if not _is_trial(one.flights[0])]
            offer = find_offer(self._flow, pool, replicas) if replicas else "starved"
            if isinstance(offer, str) or offer.scope is not offer.replica.flights[0].scope:
                return
            if offer.lane and (offer.lane.items[0].suspect or self._is_better_later(offer)):
                return
            self._start(offer)

    def _is_better_later(self, offer: Offer) -> bool:
        """A part batch may fill up while the replica is busy, and a new key may suit another replica."""
        pool = offer.pool
        is_part = offer.count < batch_limit(pool) and pool.spec.batch != "auto"
        return is_part or bool(pool.spec.key and offer.lane and offer.lane.key not in offer.replica.warm)

    def _start(self, offer: Offer) -> None:
        pool, replica, scope, now = offer.pool, offer.replica, offer.scope, self._flow.now
        flight = Flight(scope, self._take(offer), now)
        if pool.spec.key and flight.items[0].key not in replica.warm:
            flight.cold = True
            replica.warm.add(flight.items[0].key)
            pool.warm[flight.items[0].key] += 1
        if pool.spec.source:
            tap, number = scope.taps[pool.name], replica.id.number
            tap.calling[number] += 1
            tap.last_call = now
            if pool.bound:
                tap.ahead[number] += 1
                flight.ticket = Ticket(tap, number, (pool.bound.readers.index(pool.name), number))
        count = 1 if pool.spec.source else len(flight.items)
        flight.promised = math.ceil(count * pool.costs.items_out), math.ceil(count * pool.costs.bytes_out)
        pool.promise(*flight.promised)
        if pool.takes_turns or self._flow.plan.serial:
            # The call is charged in advance, so that one stage does not take every free core at once.
            self._clock = max(self._clock, pool.clock) if not replica.flights else self._clock
            flight.charged = pool.charge(max(pool.costs.call_seconds, 1e-3), scope)
            pool.clock = max(pool.clock, self._clock) + flight.charged
        if pool.spec.stateful:
            # The ledger will count these inputs as done, so no state that lacks them may be left to resume from.
            has_inputs = any(item.job is not self._flow.root.job for item in flight.items)
            flight.save = has_inputs or not pool.has_state or now - pool.saved_at >= pool.spec.save_every
            pool.saved_at = now if flight.save else pool.saved_at
        replica.flights.append(flight)
        pool.settle(replica, now)
        self._decisions.append(self._describe(pool, replica, flight))

    def _take(self, offer: Offer) -> list[Item]:
        inbox, lane = offer.pool.inbox, offer.lane
        if lane is None:
            return []
        if offer.pool.lock_step:
            items = inbox.remove(lambda item: item.job.scope is offer.scope)
            return sorted(items, key=lambda item: (item.ticket.order if item.ticket else (), item.serial))
        if offer.pool.spec.key:
            inbox.oldest().passed_over += 1
            lane.passed_over = 0
        return inbox.take(lane, offer.count)

    def _describe(self, pool: Pool, replica: Replica, flight: Flight) -> Call:
        scope = flight.scope
        call = Call(replica.id, scope.number, [item.payload for item in flight.items], save=flight.save)
        if pool.spec.key:
            call.key, call.cold = flight.items[0].key, flight.cold
        if scope not in replica.told:
            closed = [one for one in replica.told if one.job.closed]
            call.forget = [one.number for one in closed]
            replica.told = {one: seen for one, seen in replica.told.items() if one not in closed} | {scope: {}}
            call.shared = scope.shared.payload if scope.shared else None
            flight.briefs = bool(scope.shared and flight.items)
        seen = replica.told[scope]
        for name in pool.reads:
            latest = self._flow.latest(scope, name)
            if latest and latest is not seen.get(name):
                seen[name] = latest
                call.feedback[name] = latest.version, latest.parcel.payload
        return call


def _is_trial(flight: Flight) -> bool:
    return flight.briefs or flight.scope.job.closed or (bool(flight.items) and flight.items[0].suspect)
