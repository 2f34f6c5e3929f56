"""The state machine itself: events in, decisions out."""

import math
from collections import deque
from typing import Any

from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.autoscaling import Autoscaler
from hybrid.pipelines.scheduler.batching import ready_at
from hybrid.pipelines.scheduler.checkpoints import Checkpointer
from hybrid.pipelines.scheduler.dispatch import Dispatcher
from hybrid.pipelines.scheduler.draining import drain
from hybrid.pipelines.scheduler.faults import FaultHandler
from hybrid.pipelines.scheduler.invariants import violations
from hybrid.pipelines.scheduler.messages import (
    Admitted,
    Crowded,
    Decision,
    Died,
    Draining,
    Event,
    Finish,
    Hold,
    InputEnded,
    Interrupt,
    Lost,
    NodeLost,
    Ready,
    Resized,
    Result,
    Returned,
    SetupFailed,
    ShortOfMemory,
    WorkerEvent,
)
from hybrid.pipelines.scheduler.queues import ALL_KEYS
from hybrid.pipelines.scheduler.routing import Options, Router
from hybrid.pipelines.scheduler.stages import InFlightCall, Replica, StageState
from hybrid.pipelines.scheduler.state import Item

_SHORTAGE_SECONDS = 3.0
_REMEMBERED = 100


def _outline(message: Event | Decision) -> tuple[object, ...]:
    """Without its payloads, which must be freed as soon as they are used."""
    return type(message).__name__, getattr(message, "replica", None) or getattr(message, "index", "")


class Scheduler:
    """A driver calls `handle` for each event and then `decide`, and again at `wake_at` at the latest.

    Times are seconds since the run began.
    """

    def __init__(self, graph: Graph, allocation: Allocation, options: Options | None = None) -> None:
        self._decisions: list[Decision] = []
        self.router = Router(graph, allocation, options or Options(), self._decisions)
        self.stages = self.router.stages
        self._checkpointer = Checkpointer(self.router, self._decisions)
        self.has_checkpoints = bool(self._checkpointer.stages)
        self._dispatcher = Dispatcher(self.router, self._checkpointer, self._decisions)
        self._autoscaler = Autoscaler(self.router, self._decisions)
        self._faults = FaultHandler(self.router, self._dispatcher, self._checkpointer, self._decisions)
        # A run with nothing left to do starts no worker, and so no Ray.
        self._has_work = self.router.root.flowing
        self._finished = False
        self._recent: deque[tuple[float, tuple[object, ...]]] = deque(maxlen=_REMEMBERED)
        for name, stage in self.stages.items():
            if name in self.router.options.restored:
                stage.saved_state.saved()

    def wants_input(self, uncommitted: int = 0) -> bool:
        """`uncommitted` counts resolved inputs that the driver has yet to store. They count towards the window."""
        return self.router.wants_input(uncommitted)

    def summary(self) -> dict[str, dict[str, Any]]:
        return {name: stage.summary(self.router.now) for name, stage in self.stages.items()}

    def validate(self) -> None:
        """Raise AssertionError if the state contradicts itself."""
        if broken := list(violations(self.router)):
            raise AssertionError("\n".join([*broken, self.recent_history()]))

    def recent_history(self) -> str:
        """The last events and decisions, for the report of a bug."""
        lines = (f"{now:10.4f}  " + " ".join(map(str, outline)) for now, outline in self._recent)
        return "\n".join(["The scheduler's last events and decisions:", *lines])

    def handle(self, now: float, event: Event) -> None:
        self._recent.append((now, _outline(event)))
        self._pass_time(now)
        match event:
            case Admitted(index, envelope, loading_seconds, after_resumed, name):
                self._has_work = True
                self._faults.has_succeeded_before |= after_resumed
                if self.router.graph.scoped and not self.router.scopes:
                    self._dispatcher.reset_shares()
                self.router.admit(index, name or f"item {index}", envelope, self.router.now - loading_seconds)
            case InputEnded():
                self.router.input_ended = True
            case Resized(allocation):
                self.router.allocation = allocation
                self._faults.suspect_node()
                for stage in self.stages.values():
                    stage.resize(allocation)
            case NodeLost(node):
                self._faults.node_lost(node)
            case Draining(node):
                self.router.draining.append(node)
            case Crowded(cores):
                self.router.free_cores = cores
            case Hold(awaited):
                self.router.hold = awaited
            case ShortOfMemory():
                self.router.short_of_memory_until = self.router.now + _SHORTAGE_SECONDS
            case Interrupt():
                self._checkpointer.stop("interrupted")
            case _:
                stage = self.stages[event.replica.stage]
                replica = stage.replicas.all.get(event.replica.number)
                # A replica that was killed may still be heard from.
                if replica and replica.id == event.replica:
                    self._hear(stage, replica, event)

    def decide(self, now: float) -> list[Decision]:
        self._pass_time(now)
        self._faults.end_hung_calls()
        self._check_ends()
        if self.router.end:
            self._wind_down(self.router.end)
        else:
            self._ready_queues()
            self._dispatcher.dispatch()
            if self._has_work:
                self._autoscaler.adjust(local_only=now < self.router.graph.boot_after)
        self.router.results.emit()
        self._faults.watch_time_limits()
        decisions = self._decisions.copy()
        self._recent.extend((now, _outline(decision)) for decision in decisions)
        self._decisions.clear()
        return decisions

    def _check_ends(self) -> None:
        router = self.router
        if router.now >= router.root.deadline:
            self._checkpointer.stop("timeout")
        router.time_out_scopes()
        if not router.end:
            self._faults.end_unwanted_calls()
        self._drain()
        self._checkpointer.step()
        # A checkpoint that has just ended lets its replicas go, before they are called again.
        self._drain()
        if router.is_drained and not self._checkpointer.is_pending:
            router.finish("finished")

    def _drain(self) -> None:
        if self.router.draining and not self.router.end:
            drain(self.router, self._checkpointer, self._faults)

    def wake_at(self) -> float:
        router = self.router
        if router.end:
            return self._faults.next_check
        times = [
            router.root.deadline,
            router.graph.boot_after,
            router.short_of_memory_until,
            *self._faults.wake_times(),
        ]
        times += self._autoscaler.wake_times() + self._checkpointer.wake_times()
        times += [scope.deadline for scope in router.scopes.values()]
        for stage in self.stages.values():
            if stage.spec.wait:
                times += [ready_at(router, stage, partition) for partition in stage.queue.oldest(ALL_KEYS)]
        return min((time for time in times if time > router.now), default=math.inf)

    def _pass_time(self, now: float) -> None:
        if now > self.router.now:
            for stage in self.stages.values():
                stage.pass_time(now - self.router.now)
            self.router.now = now

    def _ready_queues(self) -> None:
        queues = [stage.queue for stage in self.stages.values()]
        held = sum(queue.bytes + queue.reserved_bytes for queue in queues)
        is_tight = self.router.is_short_of_memory or held > self.router.allocation.queue_bytes
        for queue in queues:
            queue.is_tight = is_tight
            queue.wake(self.router.now)

    def _hear(self, stage: StageState, replica: Replica, event: WorkerEvent) -> None:
        now = self.router.now
        match event:
            case Ready():
                stage.replicas.place(replica, event.node)
                replica.other_nodes = event.other_nodes
                self._faults.started(stage, replica)
                stage.saved_state.request(now)
                stage.costs.startup_seconds = now - replica.since
                stage.replicas.reindex(replica, now)
                # What a late replica publishes in `setup` is older than the present value, unless it restored a state.
                known = () if stage.spec.stateful else self.router.root.feedback
                news = [update for update in event.published if update.name not in known or update.score is not None]
                self.router.publish(self.router.root, news)
            case SetupFailed():
                replica.node = event.node
                self._faults.setup_failed(stage, replica, event.fault)
            case Returned():
                self._returned(stage, replica, event)
            case Lost():
                self._faults.lost(stage, replica)
            case Died():
                self._faults.suspect_node()
                replica.node = replica.node or event.node
                self._faults.died(stage, replica, event.fault)

    def _returned(self, stage: StageState, replica: Replica, event: Returned) -> None:
        call = self._faults.finish_call(stage, replica, event.seconds)
        stage.replicas.reindex(replica, self.router.now)
        if not call.save_only:
            stage.stats.counts["calls"] += 1
            if stage.spec.stateful:
                stage.saved_state.worked()
            if event.fault:
                self._faults.raised(stage, replica, call, event.fault)
            else:
                self._succeeded(stage, replica, call, event)
        if event.save_fault:
            self.router.finish("failed")
            self.router.end = Finish("failed", stage.name, event.save_fault)
            stage.saved_state.abandon()
        elif call.save and not event.fault:
            stage.saved_state.saved()

    def _succeeded(self, stage: StageState, replica: Replica, call: InFlightCall, event: Returned) -> None:
        scope = call.scope
        self.router.publish(scope, event.published)
        if event.weight is not None:
            scope.weights[stage.name] = event.weight
        self._measure(stage, call, event)
        if stage.spec.source:
            # A worker answers with no result at all when it knows that its scope or its source has ended.
            result = event.results[0] if event.results else Result(done=True)
            self.router.deliver_from_source(stage, replica.id.number, call, result)
            return
        results = event.results or [Result()] * len(call.items)
        raised, open_streams, failed_on = [], [], []
        for item, result in zip(call.items, results, strict=False):
            self._deliver(stage, item, result, bool(event.results))
            if result.may_retry and result.fault:
                raised.append((item, result.fault))
            elif result.stream is not None:
                open_streams.append(item)
            elif item.avoid and item.avoid != replica.node and not result.fault:
                failed_on.append(item.avoid)
        replica.streams = sorted([*open_streams, *replica.streams], key=lambda item: item.serial)
        if open_streams:
            stage.replicas.reindex(replica, self.router.now)
        stage.queue.put_back([item for item in call.items[len(results) :] if not item.origin.closed])
        self.router.drop(stage, [item for item in call.items[len(results) :] if item.origin.closed])
        rolls_back = replica.is_dirty and stage.spec.stateful
        if len(raised) < len(results):
            self._faults.nodes.worked(stage.name, replica.node)
        for item, fault in raised:
            self._faults.blame(stage, replica, [item], fault, rolls_back)
        if raised and rolls_back:
            self._faults.roll_back()
        for node in failed_on:
            self._faults.count_against(stage, node)

    def _measure(self, stage: StageState, call: InFlightCall, event: Returned) -> None:
        results = event.results
        reached = sum(not result.may_retry and (result.stream is None or bool(result.outputs)) for result in results)
        if reached:
            outputs = [envelope.size for result in results for envelope in result.outputs]
            size = sum(item.size for item in call.items[:reached])
            if call.items and call.items[0].stream is None:
                stage.costs.streams = results[0].stream is not None
            busy = sum(len(other.replicas.busy) for other in self.stages.values())
            stage.costs.observe(reached, event.seconds, size, len(outputs), sum(outputs), call.cold, busy)

    def _deliver(self, stage: StageState, item: Item, result: Result, has_run: bool) -> None:
        router = self.router
        if result.may_retry:
            return
        if result.stream is not None:
            item.stream, item.next_number = result.stream, result.next_number
            if stage.spec.after == (INPUT,):
                router.keep(item.origin, item.envelope)
            router.deliver(stage, item.origin, result, item)
            return
        stage.stats.counts["failed" if result.fault else "items" if has_run else "dropped"] += not result.is_miss
        router.deliver(stage, item.origin, result, item)
        router.release(item)
        router.settle(item.origin)

    def _wind_down(self, end: Finish) -> None:
        """Stop all work at once, except that a stage with state, or with `close`, ends its call and is told."""
        for stage in self.stages.values():
            if stage.wiring.is_checkpointed and self._checkpointer.is_pending:
                continue
            # After its own failure a stage's state may be half updated, and the last save is the better one.
            is_sound = not (end.ending == "failed" and end.stage == stage.name)
            for replica in list(stage.replicas.all.values()):
                # Inputs in flight are done again on resume, so a state without them is the right one to keep.
                own = any(
                    all(item.origin is self.router.root.origin for item in call.items) for call in replica.in_flight
                )
                save = stage.spec.stateful and (own or stage.saved_state.is_behind)
                close = stage.spec.closes and replica.id.number not in stage.replicas.starting
                close &= not replica.is_closed or bool(replica.in_flight)
                if replica.is_dirty or not (is_sound and (save or close)):
                    self._faults.kill(stage, replica)
                elif not replica.in_flight:
                    self._checkpointer.save(stage, replica, close)
        if not self._finished and not any(stage.replicas.all for stage in self.stages.values()):
            self._finished = True
            self._decisions.append(end)
