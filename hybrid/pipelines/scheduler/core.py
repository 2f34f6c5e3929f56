"""The state machine itself: replicas that start, return, raise and die."""

import math
from collections.abc import Collection
from typing import Any

from hybrid.pipelines.graph import Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.dispatch import Dispatcher
from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.messages import (
    Admitted,
    Call,
    Decision,
    Died,
    Event,
    Fault,
    Finish,
    InputEnded,
    Interrupt,
    Kill,
    Notice,
    Parcel,
    Ready,
    Result,
    Returned,
    SetupFailed,
)
from hybrid.pipelines.scheduler.offers import ripe_at
from hybrid.pipelines.scheduler.pool import Flight, Pool, Replica, build_pools
from hybrid.pipelines.scheduler.work import Scope


class Scheduler:
    """A driver calls `handle` for each event and then `decide`, and again at `wake_at` at the latest.

    Times are seconds since the run began. `restored` names the stages that have a saved state.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        shared: Parcel | None = None,
        time_limit: float | None = None,
        restored: Collection[str] = (),
    ) -> None:
        self._decisions: list[Decision] = []
        self.pools = build_pools(graph, plan)
        self.flow = Flow(graph, self.pools, Scope(0, None, 0.0, time_limit, shared), self._decisions)
        self._dispatcher = Dispatcher(self.flow, plan, self._decisions)
        self._kill_at: dict[Replica, float] = {}
        # A run with nothing left to do starts no worker, and so no Ray.
        self._has_work = self.flow.root.flowing
        self._finished = False
        for name in restored:
            self.pools[name].has_state = True

    def wants_input(self) -> bool:
        return self.flow.wants_input()

    def summary(self) -> dict[str, dict[str, Any]]:
        return {name: pool.summary(self.flow.now) for name, pool in self.pools.items()}

    def handle(self, now: float, event: Event) -> None:
        self._pass_time(now)
        match event:
            case Admitted(index, parcel, loading_seconds):
                self._has_work = True
                if self.flow.graph.scoped and not self.flow.scopes:
                    self._dispatcher.forgive()
                self.flow.admit(index, parcel, self.flow.now - loading_seconds)
            case InputEnded():
                self.flow.input_ended = True
            case Interrupt():
                self.flow.finish("interrupted")
            case _:
                pool = self.pools[event.replica.stage]
                replica = pool.replicas.get(event.replica.number)
                # A replica that was killed may still be heard from.
                if replica and replica.id == event.replica:
                    self._hear(pool, replica, event)

    def decide(self, now: float) -> list[Decision]:
        self._pass_time(now)
        self.flow.check_ends()
        if self.flow.end:
            self._wind_down(self.flow.end)
        else:
            self._kill_stuck()
            self._dispatcher.dispatch()
            if self._has_work:
                self._dispatcher.launch(local_only=now < self.flow.graph.boot_after)
        decisions = self._decisions.copy()
        self._decisions.clear()
        return decisions

    def wake_at(self) -> float:
        flow = self.flow
        if flow.end:
            return math.inf
        times = [flow.root.deadline, flow.graph.boot_after, *self._kill_at.values()]
        times += [scope.deadline for scope in flow.scopes.values()]
        for pool in self.pools.values():
            if pool.spec.wait:
                times += [ripe_at(flow, pool, lane) for lane in pool.inbox.lanes.values()]
        return min((time for time in times if time > flow.now), default=math.inf)

    def _pass_time(self, now: float) -> None:
        if now > self.flow.now:
            for pool in self.pools.values():
                pool.pass_time(now - self.flow.now)
            self.flow.now = now

    def _hear(self, pool: Pool, replica: Replica, event: Ready | SetupFailed | Returned | Died) -> None:
        match event:
            case Ready():
                pool.failed_starts[replica.id.number] = 0
                pool.saved_at = self.flow.now
                pool.settle(replica)
                self.flow.publish(self.flow.root, event.published)
            case SetupFailed():
                self._kill(pool, replica)
                self._give_up(pool, event.fault)
            case Returned():
                self._returned(pool, replica, event)
            case Died():
                self._died(pool, replica, event.fault)

    def _returned(self, pool: Pool, replica: Replica, event: Returned) -> None:
        flight = self._land(pool, replica, event.seconds)
        pool.settle(replica)
        if not flight.save_only:
            pool.counts["calls"] += 1
            pool.unsaved = pool.spec.stateful
            if event.fault:
                self._retry(pool, replica, flight, event.fault)
            else:
                self._succeeded(pool, replica, flight, event)
        if event.save_fault:
            self.flow.finish("failed")
            self.flow.end = Finish("failed", pool.name, event.save_fault)
            pool.unsaved = False
        elif flight.save and not event.fault:
            pool.has_state, pool.unsaved = True, False

    def _land(self, pool: Pool, replica: Replica, seconds: float) -> Flight:
        """Take a replica's oldest call off the books."""
        flight = replica.flights.popleft()
        pool.seconds["busy"] += seconds
        pool.promise(-flight.promised[0], -flight.promised[1])
        if flight.charged and not flight.scope.job.closed:
            pool.clock += seconds * pool.place.threads / pool.weight(flight.scope) - flight.charged
        if pool.spec.source and not flight.save_only:
            flight.scope.taps[pool.name].calling[replica.id.number] -= 1
        if replica.flights:
            replica.flights[0].began = self.flow.now
        else:
            self._kill_at.pop(replica, None)
        return flight

    def _succeeded(self, pool: Pool, replica: Replica, flight: Flight, event: Returned) -> None:
        scope = flight.scope
        self.flow.publish(scope, event.published)
        if event.weight is not None:
            scope.weights[pool.name] = event.weight
        if event.results:
            outputs = [parcel.size for result in event.results for parcel in result.outputs]
            size = sum(item.size for item in flight.items)
            pool.costs.observe(len(event.results), event.seconds, size, len(outputs), sum(outputs), flight.cold)
        if pool.spec.source:
            # A worker answers with no result at all when it knows that its scope or its source has ended.
            self._source_returned(pool, replica, flight, event.results[0] if event.results else Result(done=True))
            return
        for position, item in enumerate(flight.items):
            result = event.results[position] if event.results else Result()
            pool.counts["failed" if result.fault else "items" if event.results else "dropped"] += 1
            self.flow.release(item)
            self.flow.deliver(pool, item.job, result)
            self.flow.settle(item.job)

    def _source_returned(self, pool: Pool, replica: Replica, flight: Flight, result: Result) -> None:
        scope, number = flight.scope, replica.id.number
        scope.taps[pool.name].attempts[number] = 0
        pool.counts["failed" if result.fault else "items"] += not result.done
        self.flow.deliver(pool, scope.job, result, flight.ticket)
        if flight.ticket:
            flight.ticket.release()
        for item in flight.items:
            item.job.delivered = True
            self.flow.release(item)
            self.flow.settle(item.job)
        if result.done or result.fault:
            self.flow.shut_tap(pool, scope, [number])

    def _retry(self, pool: Pool, replica: Replica, flight: Flight, fault: Fault | None) -> None:
        """Deal with a call that gave nothing. With a `fault`, the call itself is to blame."""
        items, most_attempts = flight.items, 0 if fault and fault.usage else pool.spec.retries
        if pool.spec.source:
            attempts = flight.scope.taps[pool.name].attempts
            attempts[replica.id.number] += bool(fault)
            self.flow.drop(pool, items)
            flight.items = []
            if fault and attempts[replica.id.number] > most_attempts:
                self._source_returned(pool, replica, flight, Result(fault=fault))
            elif flight.ticket:
                flight.ticket.release()
            return
        if fault and len(items) > 1 and not pool.lock_step:
            for item in items:
                item.most = math.ceil(len(items) / 2)
        elif fault:
            for item in items:
                item.attempts += 1
                item.most = 1
            if items[0].attempts > most_attempts:
                pool.counts["failed"] += len(items)
                for item in items:
                    self.flow.release(item)
                    self.flow.fail(pool, item.job, fault)
                    self.flow.settle(item.job)
                return
        wanted = [item for item in items if not item.job.closed and not pool.disabled]
        pool.counts["retried"] += len(wanted)
        pool.inbox.put_back(wanted)
        self.flow.drop(pool, [item for item in items if item.job.closed or pool.disabled])

    def _died(self, pool: Pool, replica: Replica, fault: Fault) -> None:
        pool.counts["deaths"] += 1
        number, lost_work = replica.id.number, pool.unsaved
        was_starting = number in pool.starting
        pool.unsaved = False
        self._kill(pool, replica, fault)
        if was_starting:
            pool.failed_starts[number] += 1
            if pool.failed_starts[number] > pool.spec.retries:
                self._give_up(pool, fault._replace(message=f"its worker keeps dying as it starts: {fault.message}"))
        elif pool.spec.stateful and lost_work and (self.flow.end or not pool.has_state):
            self.flow.finish("failed")
            self.flow.end = Finish("failed", pool.name, Fault(f"{fault.message}, before it saved its state"))
        elif not self.flow.end:
            then = "it restarts from its last saved state" if lost_work else "it is being replaced"
            self._decisions.append(Notice(pool.name, f"{fault.message}; {then}", fault.traceback))

    def _kill(self, pool: Pool, replica: Replica, fault: Fault | None = None) -> None:
        """Remove a replica and take back its calls. With a `fault`, one of them may be the cause."""
        self._decisions.append(Kill(replica.id))
        pool.remove(replica)
        # A crash takes the innocent with it, so an item is blamed only if it was alone on the worker.
        alone = len(replica.flights) == 1 and (len(replica.flights[0].items) <= 1 or pool.lock_step)
        flights = [self._land(pool, replica, self.flow.now - replica.flights[0].began) for _ in list(replica.flights)]
        for flight in reversed(flights):
            for item in flight.items if fault else ():
                item.suspect, item.most = True, 1
            if not flight.save_only:
                to_blame = alone or (pool.spec.source and flight is flights[0])
                self._retry(pool, replica, flight, fault if to_blame else None)

    def _give_up(self, pool: Pool, fault: Fault) -> None:
        """A stage cannot start."""
        if not pool.spec.optional or fault.usage:
            self.flow.finish("failed", pool.name, fault)
            return
        self._decisions.append(Notice(pool.name, f"cannot start, and is left out: {fault.message}", fault.traceback))
        self.flow.disable(pool)
        for replica in list(pool.replicas.values()):
            self._kill(pool, replica)

    def _kill_stuck(self) -> None:
        if self.flow.just_closed:
            for pool in self.pools.values():
                for replica in pool.busy.values():
                    if replica.flights[0].scope in self.flow.just_closed and not pool.spec.stateful:
                        self._kill_at[replica] = self.flow.now + pool.grace
            self.flow.just_closed.clear()
        for replica in [replica for replica, time in self._kill_at.items() if time <= self.flow.now]:
            self._kill(self.pools[replica.id.stage], replica)

    def _wind_down(self, end: Finish) -> None:
        """Stop all work at once, except that a stage with state ends its call and saves."""
        for pool in self.pools.values():
            # After its own failure a stage's state may be half updated, and the last save is the better one.
            must_save = pool.spec.stateful and not (end.ending == "failed" and end.stage == pool.name)
            for replica in list(pool.replicas.values()):
                # Inputs in flight are done again on resume, so a state without them is the right one to keep.
                own = any(all(item.job is self.flow.root.job for item in one.items) for one in replica.flights)
                if not must_save or not (own or pool.unsaved):
                    self._kill(pool, replica)
                elif not replica.flights:
                    replica.flights.append(Flight(self.flow.root, [], self.flow.now, save=True, save_only=True))
                    pool.settle(replica)
                    self._decisions.append(Call(replica.id, 0, None, save=True))
        if not self._finished and not any(pool.replicas for pool in self.pools.values()):
            self._finished = True
            self._decisions.append(end)
