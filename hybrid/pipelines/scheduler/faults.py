"""What follows when a call raises, hangs or loses its inputs, and when a worker dies.

One bad item must not fail the others in its batch. So a batch that raises is bisected, and an item is blamed only when
it fails alone. It is then retried with exponential back-off, on another node if there is one.
"""

import math
import re

from hybrid.pipelines.scheduler.dispatch import Dispatcher
from hybrid.pipelines.scheduler.messages import Decision, Fault, Finish, Kill, Notice, Result
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import InFlightCall, Replica, StageState
from hybrid.pipelines.scheduler.state import Item

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.2, 30.0
_LEAST_RESTARTS = 2
_NODE_LOSS_SECONDS = 45.0
HOPELESS = 16
"""A stage that has failed this many items in one way, and finished none, ends the run."""


def _back_off(attempts: int) -> float:
    return min(_FIRST_BACK_OFF * 4.0 ** min(attempts - 1, 8), _LONGEST_BACK_OFF)


class FaultHandler:
    def __init__(self, router: Router, dispatcher: Dispatcher, decisions: list[Decision]) -> None:
        self._router, self._dispatcher, self._decisions = router, dispatcher, decisions
        self.next_check = math.inf
        """No call passes its time limit before this."""
        self._kill_at: dict[Replica, float] = {}
        self._lenient_until = -math.inf
        self._first_failures: dict[StageState, list[str]] = {}
        self.has_succeeded_before = False
        """An earlier run finished inputs, so those that are left may well be the bad ones."""

    def wake_times(self) -> list[float]:
        times = [self.next_check, *self._kill_at.values()]
        for stage in self._router.stages.values():
            times += (stage.health.paused_until, stage.queue.next_retry)
        return times

    def finish_call(self, stage: StageState, replica: Replica, seconds: float) -> InFlightCall:
        call = self._dispatcher.finish_call(stage, replica, seconds)
        if not replica.in_flight:
            self._kill_at.pop(replica, None)
        return call

    def retry(self, stage: StageState, replica: Replica, call: InFlightCall, fault: Fault | None) -> None:
        """Deal with a call that gave nothing. With a `fault`, the call itself is to blame."""
        items, most_attempts = call.items, 0 if fault and fault.usage else stage.spec.retries
        if stage.spec.source:
            self._retry_source(stage, replica, call, fault, most_attempts)
            return
        until = -math.inf
        if fault and not stage.is_smallest(call):
            for item in items:
                item.max_batch = math.ceil(len(items) / stage.resources.members / 2) * stage.resources.members
        elif fault:
            for item in items:
                item.attempts += 1
                item.max_batch, item.avoid = stage.resources.members, "" if stage.wiring.keeps_order else replica.node
            if items[0].attempts > most_attempts:
                self._fail(stage, items, fault)
                return
            until = self._router.now + _back_off(items[0].attempts)
        self._put_back(stage, items, until)

    def _retry_source(
        self, stage: StageState, replica: Replica, call: InFlightCall, fault: Fault | None, most: int
    ) -> None:
        attempts, number = call.scope.sources[stage.name].attempts, replica.id.number
        attempts[number] += bool(fault)
        items, call.items = call.items, []
        if stage.queue.keep == "all" and attempts[number] <= most and self._router.serves(stage, call.scope):
            self._put_back(stage, items)
        else:
            self._router.drop(stage, items)
        if fault and attempts[number] > most:
            self._router.deliver_from_source(stage, number, call, Result(fault=fault))
            return
        if fault:
            stage.health.paused_until = self._router.now + _back_off(attempts[number])
        if call.credit:
            call.credit.release()

    def _put_back(self, stage: StageState, items: list[Item], until: float = -math.inf) -> None:
        wanted = [item for item in items if not item.origin.closed and not stage.health.disabled]
        stage.stats.counts["retried"] += len(wanted)
        if until > self._router.now and not stage.wiring.keeps_order:
            stage.queue.back_off(wanted, until)
        else:
            stage.health.paused_until = max(stage.health.paused_until, until)
            stage.queue.put_back(wanted)
        self._router.drop(stage, [item for item in items if item.origin.closed or stage.health.disabled])

    def _fail(self, stage: StageState, items: list[Item], fault: Fault) -> None:
        stage.stats.counts["failed"] += len(items)
        for item in items:
            self._router.release(item)
            self._router.fail(stage, item.origin, fault)
            self._router.settle(item.origin)
        if stage.costs.calls or stage.spec.optional or self.has_succeeded_before:
            return
        causes = self._first_failures.setdefault(stage, [])
        if len(causes) < HOPELESS:
            causes.append(re.sub(r"0x[0-9a-f]+", "", fault.message))
            if len(causes) == HOPELESS and len(set(causes)) == 1:
                message = f"its first {HOPELESS} items all failed with {fault.message}"
                self._router.finish("failed", stage.name, fault._replace(message=message))

    def lost(self, stage: StageState, replica: Replica) -> None:
        """A call did not run, because a node had taken some of its inputs with it."""
        call = self.finish_call(stage, replica, 0.0)
        stage.replicas.reindex(replica, self._router.now)
        replica.scopes_seen.pop(call.scope, None)
        self._router.joins.forget_results()
        items = call.items
        if stage.spec.source or stage.is_smallest(call):
            text = "a lost node took some of its inputs, which are made again"
            if any(
                other.spec.stateful and not other.wiring.paces and other is not stage
                for other in self._router.stages.values()
            ):
                text += "; a stage with state may see them twice"
            self._decisions.append(Notice(stage.name, text))
            self._router.replay(stage, items)
            if call.credit:
                call.credit.release()
        else:
            for item in items:
                item.max_batch = stage.resources.members
            self._put_back(stage, items)

    def died(self, stage: StageState, replica: Replica, fault: Fault, hung: bool = False) -> None:
        router = self._router
        stage.stats.counts["deaths"] += 1
        number, lost_work = replica.id.number, stage.saved_state.is_behind
        was_starting = number in stage.replicas.starting
        stage.saved_state.abandon()
        self.kill(stage, replica, fault, hung)
        if was_starting:
            stage.health.failed_starts[number] += 1
            if stage.health.failed_starts[number] > max(stage.spec.retries, _LEAST_RESTARTS):
                self.give_up(stage, fault._replace(message=f"its worker keeps dying as it starts: {fault.message}"))
        elif stage.spec.stateful and lost_work and (router.end or not stage.saved_state.exists):
            router.finish("failed")
            router.end = Finish("failed", stage.name, Fault(f"{fault.message}, before it saved its state"))
        elif not router.end:
            then = "it restarts from its last saved state" if lost_work else "it is being replaced"
            self._decisions.append(Notice(stage.name, f"{fault.message}; {then}", fault.traceback))

    def kill(self, stage: StageState, replica: Replica, fault: Fault | None = None, hung: bool = False) -> None:
        """Remove a replica and take back its calls. With a `fault`, one of them may be the cause."""
        self._decisions.append(Kill(replica.id))
        stage.replicas.remove(replica)
        in_flight = [
            self.finish_call(stage, replica, self._router.now - replica.in_flight[0].began)
            for _ in list(replica.in_flight)
        ]
        # After a crash nobody knows which call was running, so an item is blamed only if it was alone on the worker.
        suspects = [] if not fault else in_flight[:1] if hung or stage.spec.source else in_flight
        to_blame = len(suspects) == 1 and (stage.spec.source or stage.is_smallest(suspects[0]))
        for call in reversed(in_flight):
            for item in call.items if call in suspects else ():
                item.suspect, item.max_batch = True, stage.resources.members
            if not call.save_only:
                self.retry(stage, replica, call, fault if to_blame and call in suspects else None)

    def started(self, stage: StageState, replica: Replica) -> None:
        stage.health.failed_starts[replica.id.number] = 0

    def give_up(self, stage: StageState, fault: Fault) -> None:
        """A stage cannot start."""
        if not stage.spec.optional or fault.usage:
            self._router.finish("failed", stage.name, fault)
            return
        self._decisions.append(Notice(stage.name, f"cannot start, and is left out: {fault.message}", fault.traceback))
        stage.health.disabled = True
        self._router.disable(stage)
        for replica in list(stage.replicas.all.values()):
            self.kill(stage, replica)

    def suspect_node(self) -> None:
        """A call whose inputs were on a lost node waits until Ray gives them up, and is not hung."""
        if self._router.allocation.is_cluster:
            self._lenient_until = self._router.now + _NODE_LOSS_SECONDS

    def watch_time_limits(self) -> None:
        """Call this once calls have been sent. One that begins from now on has at least the shortest limit to go."""
        for stage in self._router.stages.values():
            if stage.wiring.timeout and stage.replicas.busy:
                self.next_check = min(self.next_check, self._router.now + stage.wiring.timeout)

    def end_hung_calls(self) -> None:
        now = self._router.now
        if now < self.next_check:
            return
        if now < self._lenient_until:
            self.next_check = self._lenient_until
            return
        self.next_check = math.inf
        for stage in self._router.stages.values():
            for replica in list(stage.replicas.busy.values()):
                if (deadline := stage.deadline(replica.in_flight[0])) <= now:
                    fault = Fault(f"it passed the time limit of {stage.spec.timeout:g} s for an item")
                    self.died(stage, replica, fault, hung=True)
                else:
                    self.next_check = min(self.next_check, deadline)

    def end_calls_of_closed_scopes(self) -> None:
        router = self._router
        if router.just_closed:
            for stage in router.stages.values():
                for replica in stage.replicas.busy.values():
                    if replica.in_flight[0].scope in router.just_closed and not stage.spec.stateful:
                        self._kill_at[replica] = router.now + stage.wiring.grace
            router.just_closed.clear()
        for replica in [replica for replica, time in self._kill_at.items() if time <= router.now]:
            self.kill(router.stages[replica.id.stage], replica)
