"""The state machine itself: events in, decisions out."""

import math
from collections.abc import Collection
from typing import Any

from hybrid.pipelines.graph import Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.dispatch import Dispatcher
from hybrid.pipelines.scheduler.elastic import Elastic
from hybrid.pipelines.scheduler.faults import Faults
from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.messages import (
    Admitted,
    Call,
    Decision,
    Died,
    Event,
    Finish,
    InputEnded,
    Interrupt,
    Lost,
    Parcel,
    Ready,
    Resized,
    Result,
    Returned,
    SetupFailed,
    ShortOfMemory,
    WorkerEvent,
)
from hybrid.pipelines.scheduler.offers import ripe_at
from hybrid.pipelines.scheduler.pool import Flight, Pool, Replica
from hybrid.pipelines.scheduler.work import Scope

_SHORTAGE_SECONDS = 3.0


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
        self.flow = Flow(graph, plan, Scope(0, None, 0.0, time_limit, shared), self._decisions)
        self.pools = self.flow.pools
        self._dispatcher = Dispatcher(self.flow, self._decisions)
        self._elastic = Elastic(self.flow, self._decisions)
        self._faults = Faults(self.flow, self._decisions)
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
            case Admitted(index, parcel, loading_seconds, after_resumed):
                self._has_work = True
                self._faults.has_succeeded_before |= after_resumed
                if self.flow.graph.scoped and not self.flow.scopes:
                    self._dispatcher.forgive()
                self.flow.admit(index, parcel, self.flow.now - loading_seconds)
            case InputEnded():
                self.flow.input_ended = True
            case Resized(plan):
                self.flow.plan = plan
                self._faults.suspect_node()
                for pool in self.pools.values():
                    pool.resize(plan)
            case ShortOfMemory():
                self.flow.short_of_memory_until = self.flow.now + _SHORTAGE_SECONDS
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
        self._faults.end_hung_calls()
        self.flow.check_ends()
        if self.flow.end:
            self._wind_down(self.flow.end)
        else:
            self._faults.end_calls_of_closed_scopes()
            self._ready_queues()
            self._dispatcher.dispatch()
            if self._has_work:
                self._elastic.adjust(local_only=now < self.flow.graph.boot_after)
        decisions = self._decisions.copy()
        self._decisions.clear()
        return decisions

    def wake_at(self) -> float:
        flow = self.flow
        if flow.end:
            return min(pool.next_deadline for pool in self.pools.values())
        times = [flow.root.deadline, flow.graph.boot_after, flow.short_of_memory_until, *self._faults.wake_times()]
        times += self._elastic.wake_times()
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

    def _ready_queues(self) -> None:
        inboxes = [pool.inbox for pool in self.pools.values()]
        held = sum(inbox.bytes + inbox.promised_bytes for inbox in inboxes)
        is_tight = self.flow.is_short_of_memory or held > self.flow.plan.queue_bytes
        for inbox in inboxes:
            inbox.is_tight = is_tight
            inbox.wake(self.flow.now)

    def _hear(self, pool: Pool, replica: Replica, event: WorkerEvent) -> None:
        now = self.flow.now
        match event:
            case Ready():
                pool.failed_starts[replica.id.number] = 0
                pool.saved_at, pool.startup_seconds, replica.node = now, now - replica.since, event.node
                pool.settle(replica, now)
                # A latecomer's first value is no news, unless it comes from a saved state.
                known = () if pool.spec.stateful else self.flow.root.feedback
                news = [one for one in event.published if one.name not in known or one.score is not None]
                self.flow.publish(self.flow.root, news)
            case SetupFailed():
                self._faults.kill(pool, replica)
                self._faults.give_up(pool, event.fault)
            case Returned():
                self._returned(pool, replica, event)
            case Lost():
                self._faults.lost(pool, replica)
            case Died():
                self._faults.suspect_node()
                self._faults.died(pool, replica, event.fault)

    def _returned(self, pool: Pool, replica: Replica, event: Returned) -> None:
        flight = self._faults.land(pool, replica, event.seconds)
        pool.settle(replica, self.flow.now)
        if not flight.save_only:
            pool.counts["calls"] += 1
            pool.unsaved = pool.spec.stateful
            if event.fault:
                self._faults.retry(pool, replica, flight, event.fault)
            else:
                self._succeeded(pool, replica, flight, event)
        if event.save_fault:
            self.flow.finish("failed")
            self.flow.end = Finish("failed", pool.name, event.save_fault)
            pool.unsaved = False
        elif flight.save and not event.fault:
            pool.has_state, pool.unsaved = True, False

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
            result = event.results[0] if event.results else Result(done=True)
            self.flow.deliver_from_source(pool, replica.id.number, flight, result)
            return
        for position, item in enumerate(flight.items):
            result = event.results[position] if event.results else Result()
            pool.counts["failed" if result.fault else "items" if event.results else "dropped"] += 1
            self.flow.release(item)
            self.flow.deliver(pool, item.job, result)
            self.flow.settle(item.job)

    def _wind_down(self, end: Finish) -> None:
        """Stop all work at once, except that a stage with state ends its call and saves."""
        for pool in self.pools.values():
            # After its own failure a stage's state may be half updated, and the last save is the better one.
            must_save = pool.spec.stateful and not (end.ending == "failed" and end.stage == pool.name)
            for replica in list(pool.replicas.values()):
                # Inputs in flight are done again on resume, so a state without them is the right one to keep.
                own = any(all(item.job is self.flow.root.job for item in one.items) for one in replica.flights)
                if not must_save or not (own or pool.unsaved):
                    self._faults.kill(pool, replica)
                elif not replica.flights:
                    replica.flights.append(Flight(self.flow.root, [], self.flow.now, save=True, save_only=True))
                    pool.settle(replica, self.flow.now)
                    self._decisions.append(Call(replica.id, 0, None, save=True))
        if not self._finished and not any(pool.replicas for pool in self.pools.values()):
            self._finished = True
            self._decisions.append(end)
