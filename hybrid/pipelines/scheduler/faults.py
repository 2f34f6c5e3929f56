"""What follows when a call raises, hangs or loses its inputs, and when a worker dies."""

import math
import re

from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.messages import Decision, Fault, Finish, Kill, Notice, Result
from hybrid.pipelines.scheduler.pool import Flight, Pool, Replica
from hybrid.pipelines.scheduler.work import Item

_FIRST_REST, _LONGEST_REST = 0.2, 30.0
_LEAST_RESTARTS = 2
_NODE_LOSS_SECONDS = 45.0
HOPELESS = 16
"""A stage that has failed this many items in one way, and finished none, ends the run."""


def _back_off(attempts: int) -> float:
    return min(_FIRST_REST * 4.0 ** min(attempts - 1, 8), _LONGEST_REST)


class Faults:
    def __init__(self, flow: Flow, decisions: list[Decision]) -> None:
        self._flow, self._decisions = flow, decisions
        self._kill_at: dict[Replica, float] = {}
        self._lenient_until = -math.inf
        self._first_failures: dict[Pool, list[str]] = {}
        self.has_succeeded_before = False
        """An earlier run finished inputs, so those that are left may well be the bad ones."""

    def wake_times(self) -> list[float]:
        times = list(self._kill_at.values())
        for pool in self._flow.pools.values():
            times += (pool.paused_until, pool.next_deadline, pool.inbox.next_waking)
        return times

    def land(self, pool: Pool, replica: Replica, seconds: float) -> Flight:
        flight = pool.land(replica, seconds, self._flow.now)
        if not replica.flights:
            self._kill_at.pop(replica, None)
        return flight

    def retry(self, pool: Pool, replica: Replica, flight: Flight, fault: Fault | None) -> None:
        """Deal with a call that gave nothing. With a `fault`, the call itself is to blame."""
        items, most_attempts = flight.items, 0 if fault and fault.usage else pool.spec.retries
        if pool.spec.source:
            self._retry_source(pool, replica, flight, fault, most_attempts)
            return
        until = -math.inf
        if fault and not pool.is_smallest(flight):
            for item in items:
                item.most = math.ceil(len(items) / pool.place.members / 2) * pool.place.members
        elif fault:
            for item in items:
                item.attempts += 1
                item.most, item.avoid = pool.place.members, "" if pool.keeps_order else replica.node
            if items[0].attempts > most_attempts:
                self._fail(pool, items, fault)
                return
            until = self._flow.now + _back_off(items[0].attempts)
        self._put_back(pool, items, until)

    def _retry_source(self, pool: Pool, replica: Replica, flight: Flight, fault: Fault | None, most: int) -> None:
        attempts, number = flight.scope.taps[pool.name].attempts, replica.id.number
        attempts[number] += bool(fault)
        items, flight.items = flight.items, []
        if pool.inbox.keep == "all" and attempts[number] <= most and self._flow.serves(pool, flight.scope):
            self._put_back(pool, items)
        else:
            self._flow.drop(pool, items)
        if fault and attempts[number] > most:
            self._flow.deliver_from_source(pool, number, flight, Result(fault=fault))
            return
        if fault:
            pool.paused_until = self._flow.now + _back_off(attempts[number])
        if flight.ticket:
            flight.ticket.release()

    def _put_back(self, pool: Pool, items: list[Item], until: float = -math.inf) -> None:
        wanted = [item for item in items if not item.job.closed and not pool.disabled]
        pool.counts["retried"] += len(wanted)
        if until > self._flow.now and not pool.keeps_order:
            pool.inbox.rest(wanted, until)
        else:
            pool.paused_until = max(pool.paused_until, until)
            pool.inbox.put_back(wanted)
        self._flow.drop(pool, [item for item in items if item.job.closed or pool.disabled])

    def _fail(self, pool: Pool, items: list[Item], fault: Fault) -> None:
        pool.counts["failed"] += len(items)
        for item in items:
            self._flow.release(item)
            self._flow.fail(pool, item.job, fault)
            self._flow.settle(item.job)
        if pool.costs.calls or pool.spec.optional or self.has_succeeded_before:
            return
        causes = self._first_failures.setdefault(pool, [])
        if len(causes) < HOPELESS:
            causes.append(re.sub(r"0x[0-9a-f]+", "", fault.message))
            if len(causes) == HOPELESS and len(set(causes)) == 1:
                message = f"its first {HOPELESS} items all failed with {fault.message}"
                self._flow.finish("failed", pool.name, fault._replace(message=message))

    def lost(self, pool: Pool, replica: Replica) -> None:
        """A call did not run, because a node had taken some of its inputs with it."""
        flight = self.land(pool, replica, 0.0)
        pool.settle(replica, self._flow.now)
        replica.told.pop(flight.scope, None)
        self._flow.joins.forget_results()
        items = flight.items
        if pool.spec.source or pool.is_smallest(flight):
            text = "a lost node took some of its inputs, which are made again"
            if any(one.spec.stateful and not one.paces and one is not pool for one in self._flow.pools.values()):
                text += "; a stage with state may see them twice"
            self._decisions.append(Notice(pool.name, text))
            self._flow.replay(pool, items)
            if flight.ticket:
                flight.ticket.release()
        else:
            for item in items:
                item.most = pool.place.members
            self._put_back(pool, items)

    def died(self, pool: Pool, replica: Replica, fault: Fault, hung: bool = False) -> None:
        flow = self._flow
        pool.counts["deaths"] += 1
        number, lost_work = replica.id.number, pool.unsaved
        was_starting = number in pool.starting
        pool.unsaved = False
        self.kill(pool, replica, fault, hung)
        if was_starting:
            pool.failed_starts[number] += 1
            if pool.failed_starts[number] > max(pool.spec.retries, _LEAST_RESTARTS):
                self.give_up(pool, fault._replace(message=f"its worker keeps dying as it starts: {fault.message}"))
        elif pool.spec.stateful and lost_work and (flow.end or not pool.has_state):
            flow.finish("failed")
            flow.end = Finish("failed", pool.name, Fault(f"{fault.message}, before it saved its state"))
        elif not flow.end:
            then = "it restarts from its last saved state" if lost_work else "it is being replaced"
            self._decisions.append(Notice(pool.name, f"{fault.message}; {then}", fault.traceback))

    def kill(self, pool: Pool, replica: Replica, fault: Fault | None = None, hung: bool = False) -> None:
        """Remove a replica and take back its calls. With a `fault`, one of them may be the cause."""
        self._decisions.append(Kill(replica.id))
        pool.remove(replica)
        flights = [self.land(pool, replica, self._flow.now - replica.flights[0].began) for _ in list(replica.flights)]
        # After a crash nobody knows which call was running, so an item is blamed only if it was alone on the worker.
        suspects = [] if not fault else flights[:1] if hung or pool.spec.source else flights
        to_blame = len(suspects) == 1 and (pool.spec.source or pool.is_smallest(suspects[0]))
        for flight in reversed(flights):
            for item in flight.items if flight in suspects else ():
                item.suspect, item.most = True, pool.place.members
            if not flight.save_only:
                self.retry(pool, replica, flight, fault if to_blame and flight in suspects else None)

    def give_up(self, pool: Pool, fault: Fault) -> None:
        """A stage cannot start."""
        if not pool.spec.optional or fault.usage:
            self._flow.finish("failed", pool.name, fault)
            return
        self._decisions.append(Notice(pool.name, f"cannot start, and is left out: {fault.message}", fault.traceback))
        self._flow.disable(pool)
        for replica in list(pool.replicas.values()):
            self.kill(pool, replica)

    def suspect_node(self) -> None:
        """A call whose inputs were on a lost node waits until Ray gives them up, and is not hung."""
        if self._flow.plan.is_cluster:
            self._lenient_until = self._flow.now + _NODE_LOSS_SECONDS

    def end_hung_calls(self) -> None:
        now = self._flow.now
        for pool in self._flow.pools.values():
            if pool.next_deadline <= now < self._lenient_until:
                pool.next_deadline = self._lenient_until
            elif pool.next_deadline <= now:
                for replica in [one for one in pool.busy.values() if pool.deadline(one.flights[0]) <= now]:
                    fault = Fault(f"it passed the time limit of {pool.spec.timeout:g} s for an item")
                    self.died(pool, replica, fault, hung=True)
                deadlines = (pool.deadline(one.flights[0]) for one in pool.busy.values())
                pool.next_deadline = min(deadlines, default=math.inf)

    def end_calls_of_closed_scopes(self) -> None:
        flow = self._flow
        if flow.just_closed:
            for pool in flow.pools.values():
                for replica in pool.busy.values():
                    if replica.flights[0].scope in flow.just_closed and not pool.spec.stateful:
                        self._kill_at[replica] = flow.now + pool.grace
            flow.just_closed.clear()
        for replica in [replica for replica, time in self._kill_at.items() if time <= flow.now]:
            self.kill(flow.pools[replica.id.stage], replica)
