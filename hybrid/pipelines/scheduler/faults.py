"""What follows when a call raises, hangs or loses its inputs, and when a worker dies.

One bad item must not fail the others in its batch. So a batch that raises is bisected, and an item is blamed only when
it fails alone. It is then retried with exponential back-off, on another node if there is one.

An item cannot simply be tried again if some of its outputs have gone on, or if a state may hold half of its effect.
Then its whole input starts again.
"""

import math
import re
from collections.abc import Iterable

from hybrid.pipelines.scheduler.checkpoints import Checkpointer
from hybrid.pipelines.scheduler.dispatch import Dispatcher
from hybrid.pipelines.scheduler.messages import Decision, Exclude, Fault, Finish, Kill, Notice, Result
from hybrid.pipelines.scheduler.node_health import NodeHealth
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import InFlightCall, Replica, StageState
from hybrid.pipelines.scheduler.state import InputState, Item

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.2, 30.0
_LEAST_RESTARTS = 2
_NODE_LOSS_SECONDS = 45.0
# A call that has run for this long has fetched its inputs.
_FETCH_SECONDS = 3.0
_NODE_LOST = Fault("a node was lost with its item")
HOPELESS = 16
"""A stage that has failed this many items in one way, and finished none, ends the run."""


def _back_off(attempts: int) -> float:
    return min(_FIRST_BACK_OFF * 4.0 ** min(attempts - 1, 8), _LONGEST_BACK_OFF)


class FaultHandler:
    def __init__(
        self, router: Router, dispatcher: Dispatcher, checkpointer: Checkpointer, decisions: list[Decision]
    ) -> None:
        self._router, self._dispatcher, self._decisions = router, dispatcher, decisions
        self._checkpointer = checkpointer
        self.nodes = NodeHealth()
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
        elif replica.in_flight[0].is_doomed:
            self._kill_at[replica] = self._router.now
        return call

    def raised(self, stage: StageState, replica: Replica, call: InFlightCall, fault: Fault) -> None:
        """A call raised, so a state may hold the effect of some of its items."""
        rolls_back = replica.is_dirty and stage.spec.stateful
        self._retry(stage, replica, call, fault, rolls_back)
        if rolls_back:
            self.roll_back()

    def _retry(
        self, stage: StageState, replica: Replica, call: InFlightCall, fault: Fault | None, rolls_back: bool
    ) -> None:
        """Deal with a call that gave nothing. With a `fault`, the call itself is to blame."""
        items = call.items
        if stage.spec.source:
            self._retry_source(stage, replica, call, fault, 0 if fault and fault.usage else stage.spec.retries)
        elif fault and stage.is_smallest(call):
            self.blame(stage, replica, items, fault, rolls_back)
        else:
            for item in items if fault else ():
                item.max_batch = math.ceil(len(items) / stage.resources.members / 2) * stage.resources.members
                _suspect_inputs(item, rolls_back)
            self.put_back(stage, items)

    def blame(self, stage: StageState, replica: Replica, items: list[Item], fault: Fault, rolls_back: bool) -> None:
        """These items failed by themselves. If that `rolls_back`, the caller must then call `roll_back`."""
        for item in items:
            item.attempts += 1
            item.max_batch, item.avoid = stage.resources.members, "" if stage.wiring.keeps_order else replica.node
            for origin in _suspect_inputs(item, rolls_back):
                item.attempts = origin.attempts = max(item.attempts, origin.attempts + 1)
        if items[0].attempts > (0 if fault.usage else stage.spec.retries):
            self._fail(stage, items, fault, rolls_back)
        else:
            self.put_back(stage, items, self._router.now + _back_off(items[0].attempts), fault)

    def _retry_source(
        self, stage: StageState, replica: Replica, call: InFlightCall, fault: Fault | None, most: int
    ) -> None:
        attempts, number = call.scope.sources[stage.name].attempts, replica.id.number
        attempts[number] += bool(fault)
        items, call.items = call.items, []
        if stage.queue.keep == "all" and attempts[number] <= most and self._router.serves(stage, call.scope):
            self.put_back(stage, items)
        else:
            self._router.drop(stage, items)
        if fault and attempts[number] > most:
            self._router.deliver_from_source(stage, number, call, Result(fault=fault))
            return
        if fault:
            stage.health.paused_until = self._router.now + _back_off(attempts[number])
        if call.credit:
            call.credit.release()

    def put_back(
        self, stage: StageState, items: list[Item], until: float = -math.inf, fault: Fault | None = None
    ) -> None:
        wanted, broken, lost, unwanted = list[Item](), list[Item](), list[Item](), list[Item]()
        for item in items:
            item.stream = None
            if item.origin.closed or stage.health.disabled:
                unwanted.append(item)
            elif self.nodes.lost.intersection(item.envelope.nodes):
                lost.append(item)
            else:
                (broken if item.next_number else wanted).append(item)
        stage.stats.counts["retried"] += len(wanted) + len(broken)
        if until > self._router.now and not stage.wiring.keeps_order:
            stage.queue.back_off(wanted, until)
        else:
            stage.health.paused_until = max(stage.health.paused_until, until)
            stage.queue.put_back(wanted)
        self._router.drop(stage, unwanted)
        if lost:
            self._make_again(stage, lost)
        self._start_again(self._router.replay(stage, broken), stage, fault or Fault("its worker died in mid-stream"))

    def _make_again(self, stage: StageState, lost: list[Item]) -> None:
        self._decisions.append(Notice(stage.name, "a lost node took some of its inputs, which are made again"))
        self._start_again(self._router.replay(stage, lost), stage, _NODE_LOST)

    def _start_again(self, inputs: Iterable[InputState], stage: StageState, fault: Fault) -> None:
        for origin in dict.fromkeys(inputs):
            if origin.is_touched and not origin.closed:
                self.roll_back()
            elif not origin.closed:
                self._router.start_again(origin, stage.name, fault)

    def roll_back(self) -> None:
        """Go back to the last checkpoint: replace each replica that has worked since, and give it that work again."""
        if self._router.end:
            self._checkpointer.abandon()
            return
        inputs = self._checkpointer.take_back()
        for stage, replica in self._checkpointer.dirty():
            replica.is_dirty = False
            stage.saved_state.abandon()
            self.kill(stage, replica)
        # Each goes to the front of its queue.
        for origin in reversed(inputs):
            if self._router.inputs.get(origin.index or 0, origin) is origin:
                self._router.start_again(origin, None, None)

    def _fail(self, stage: StageState, items: list[Item], fault: Fault, is_whole: bool) -> None:
        """A row may fail alone, unless its input would only meet it again."""
        stage.stats.counts["failed"] += len(items)
        for item in items:
            self._router.release(item)
            position = () if is_whole or item.next_number else item.position
            self._router.fail(stage, item.origin, fault, position, rows=item.envelope.rows)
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
            self._make_again(stage, items)
            if call.credit:
                call.credit.release()
        else:
            for item in items:
                item.max_batch = stage.resources.members
            self.put_back(stage, items)

    def node_lost(self, node: str) -> None:
        """Make again at once whatever the node held. A call that waited for it would stand still until Ray gave up."""
        router = self._router
        self.nodes.lost.add(node)
        router.joins.forget_results()
        for stage in router.stages.values():
            while replicas := stage.replicas.on_node.get(node):
                self.died(stage, next(iter(replicas.values())), Fault("its node was lost"), is_innocent=True)
        for pending in router.lost_joins(node):
            self._start_again([pending.origin], router.stages[pending.stage], _NODE_LOST)
        for stage in router.stages.values():
            self.put_back(stage, stage.queue.remove(item for item in stage.queue if node in item.envelope.nodes))
            for replica in stage.replicas.busy.values():
                for call in replica.in_flight:
                    call.is_doomed |= any(node in item.envelope.nodes and item.stream is None for item in call.items)
                if (first := replica.in_flight[0]).is_doomed and router.now - first.began < _FETCH_SECONDS:
                    self._kill_at[replica] = router.now

    def died(
        self, stage: StageState, replica: Replica, fault: Fault, hung: bool = False, is_innocent: bool = False
    ) -> None:
        router, fault = self._router, fault._replace(replica=replica.id)
        stage.stats.counts["deaths"] += 1
        number, lost_work = replica.id.number, stage.saved_state.is_behind
        was_starting, can_replay = number in stage.replicas.starting, replica.is_dirty
        stage.saved_state.abandon()
        self.kill(stage, replica, None if is_innocent else fault, hung)
        if was_starting:
            self.failed_to_start(stage, replica, fault, f"its worker keeps dying as it starts: {fault.message}")
            return
        if stage.spec.stateful and lost_work and (router.end or not (stage.saved_state.exists or can_replay)):
            router.finish("failed")
            router.end = Finish("failed", stage.name, Fault(f"{fault.message}, before it saved its state"))
        elif not router.end:
            then = "it restarts from its last saved state" if lost_work else "it is being replaced"
            self._decisions.append(Notice(stage.name, f"{fault.message}; {then}", fault.traceback, replica.id))
        self.count_against(stage, replica.node)

    def setup_failed(self, stage: StageState, replica: Replica, fault: Fault) -> None:
        """On a cluster, the node may be at fault."""
        self.kill(stage, replica)
        if fault.usage or not self._router.allocation.node_cores or stage.spec.local:
            self.give_up(stage, fault)
        else:
            self.failed_to_start(stage, replica, fault, fault.message)

    def failed_to_start(self, stage: StageState, replica: Replica, fault: Fault, message: str) -> None:
        stage.health.failed_starts[replica.id.number] += 1
        if self.count_against(stage, replica.node, 2):
            stage.health.failed_starts.clear()
        elif stage.health.failed_starts[replica.id.number] > max(stage.spec.retries, _LEAST_RESTARTS):
            self.give_up(stage, fault._replace(message=message))

    def count_against(self, stage: StageState, node: str, strikes: int = 1) -> bool:
        """Returns whether the node is now left out."""
        if self._router.end or not self.nodes.strike(stage.name, node, strikes, self._router.allocation):
            return False
        self._decisions.append(Exclude(node, stage.name))
        for other in self._router.stages.values():
            while replicas := other.replicas.on_node.get(node):
                self.kill(other, next(iter(replicas.values())))
        return True

    def kill(self, stage: StageState, replica: Replica, fault: Fault | None = None, hung: bool = False) -> None:
        """Remove a replica and take back its calls. With a `fault`, one of them may be the cause."""
        self._decisions.append(Kill(replica.id))
        stage.replicas.remove(replica)
        self._kill_at.pop(replica, None)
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
                _suspect_inputs(item, replica.is_dirty)
            if not call.save_only:
                self._retry(stage, replica, call, fault if to_blame and call in suspects else None, replica.is_dirty)
        self.put_back(stage, replica.streams)
        if replica.is_dirty:
            self.roll_back()

    def started(self, stage: StageState, replica: Replica) -> None:
        stage.health.failed_starts[replica.id.number] = 0
        self.nodes.started(stage.name, replica.node)

    def give_up(self, stage: StageState, fault: Fault) -> None:
        """A stage cannot start."""
        if not stage.spec.optional or fault.usage:
            self._router.finish("failed", stage.name, fault)
            return
        self._decisions.append(Notice(stage.name, f"cannot start, and is left out: {fault.message}", fault.traceback))
        stage.health.disabled = True
        self._router.disable(stage)
        while stage.replicas.all:
            self.kill(stage, next(iter(stage.replicas.all.values())))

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
                if stage.replicas.all.get(replica.id.number) is not replica:
                    continue
                if (deadline := stage.deadline(replica.in_flight[0])) <= now:
                    fault = Fault(f"it passed the time limit of {stage.spec.timeout:g} s for an item")
                    self.died(stage, replica, fault, hung=True)
                else:
                    self.next_check = min(self.next_check, deadline)

    def end_unwanted_calls(self) -> None:
        """Those of closed scopes, and those that wait for a lost node."""
        router = self._router
        if router.just_closed:
            for stage in router.stages.values():
                for replica in stage.replicas.busy.values():
                    if replica.in_flight[0].scope in router.just_closed and not stage.spec.stateful:
                        self._kill_at[replica] = router.now + stage.wiring.grace
            router.just_closed.clear()
        for replica in [replica for replica, time in self._kill_at.items() if time <= router.now]:
            if replica in self._kill_at:
                self.kill(router.stages[replica.id.stage], replica)


def _suspect_inputs(item: Item, rolls_back: bool) -> list[InputState]:
    """The inputs that will start again for this item. They carry the suspicion that it would have."""
    inputs = [origin for origin in item.origin.owners if origin.index is not None and (rolls_back or item.next_number)]
    for origin in inputs:
        origin.is_suspect = True
    return inputs
