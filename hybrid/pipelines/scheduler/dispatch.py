"""Which stage runs next: granting cores, and prefetching a second call.

Where replicas outnumber cores, each call has to be granted its cores. They go to the stage that has used the least core
time for its weight. A stage that was idle rejoins at the present virtual time, so it cannot save up a claim. This is
start-time fair queueing (Goyal, Vin and Cheng 1996). One rule comes before it: a stage that already has its target
number of replicas at work gets only what the others leave.

A call cannot be preempted. So on a large machine, stages with long calls leave the others their cores even while those
are idle. Otherwise one wave of searches would keep the GPUs without input for minutes.

On a cluster, a call must also fit among the cores of its replica's node.
"""

import functools
import math

from hybrid.pipelines.scheduler.batching import Candidate, Choices, batch_limit, capacity, find_candidate
from hybrid.pipelines.scheduler.checkpoints import Checkpointer
from hybrid.pipelines.scheduler.costs import CALL_BYTES
from hybrid.pipelines.scheduler.messages import Call, Decision
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import Idleness, InFlightCall, Replica, StageState
from hybrid.pipelines.scheduler.state import Credit, Item, Scope

# A batch is prefetched behind a longer call than this only if no other replica could run it sooner.
_SHORT_CALL = 0.08
_LONG_CALL = 10.0
# At most one core in this many is kept from stages with long calls.
_HEADROOM = 16


class Dispatcher:
    def __init__(self, router: Router, checkpointer: Checkpointer, decisions: list[Decision]) -> None:
        self._router, self._checkpointer, self._decisions = router, checkpointer, decisions
        # Later stages win ties, so that work in progress is finished before more is begun.
        self._stages = list(reversed(router.stages.values()))
        self._promised: set[str] = set()
        """The nodes that are being emptied for a stage that needs several of their cores."""
        self._virtual_time = 0.0
        self._used = dict.fromkeys(self._stages, 0.0)
        """Each stage's virtual time: the core-seconds that it has used, divided by its weight."""

    def dispatch(self) -> None:
        self._drop_closed_streams()
        if self._grant() and not self._is_crowded():
            for stage in self._stages:
                # A replica that always had a next call could never leave a node that is draining.
                if stage.replicas.can_prefetch and not stage.replicas.using(self._router.draining):
                    self._prefetch(stage)

    def _is_crowded(self) -> bool:
        """Whether cores are to be given back, which replicas that always had a next call never would."""
        return self._router.free_cores < min(self._router.allocation.cores, self._held(True))

    def _drop_closed_streams(self) -> None:
        for stage in self._stages:
            for replica in list(stage.replicas.streaming.values()):
                if closed := [item for item in replica.streams if item.origin.closed]:
                    replica.streams = [item for item in replica.streams if not item.origin.closed]
                    replica.abandoned += [item.stream for item in closed if item.stream is not None]
                    stage.replicas.reindex(replica, self._router.now)
                    self._router.drop(stage, closed)

    def reset_shares(self) -> None:
        """Let every stage start level, as a new scope should."""
        for stage in self._stages:
            self._used[stage] = self._virtual_time

    def finish_call(self, stage: StageState, replica: Replica, seconds: float) -> InFlightCall:
        """Take a replica's oldest call off the books, and correct what was charged for it."""
        call = replica.in_flight.popleft()
        stage.stats.seconds["busy"] += seconds
        stage.reserve(-call.reserved[0], -call.reserved[1])
        if call.charged and not call.scope.origin.closed:
            self._used[stage] += _charge(stage, seconds, call.scope) - call.charged
        if stage.spec.source and not call.save_only:
            call.scope.sources[stage.name].calling[replica.id.number] -= 1
        if replica.in_flight:
            replica.in_flight[0].began = self._router.now
        return call

    def _held(self, taking_turns: bool) -> int:
        return sum(
            len(stage.replicas.busy) * stage.resources.held
            for stage in self._stages
            if stage.wiring.takes_turns == taking_turns
        )

    def _fits(self, stage: StageState) -> bool:
        # One call may always run, or a stage that never ends would stop all others on a single core.
        held = self._held(True)
        return not held or held + self._held(False) + stage.resources.held <= self._router.cores

    def _takes_headroom(self, stage: StageState) -> bool:
        if not _has_long_calls(stage) or not (most := self._router.cores // _HEADROOM):
            return False
        held = sum(len(other.replicas.busy) * other.resources.held for other in self._stages if _has_long_calls(other))
        due = sum(other.scaling.target * other.resources.held for other in self._stages if not _has_long_calls(other))
        return bool(held) and held + stage.resources.held > self._router.cores - min(due, most)

    def _must_queue(self, stage: StageState) -> bool:
        is_serial = self._router.allocation.serial and not stage.spec.local
        return is_serial and any(stage.replicas.busy and not stage.spec.local for stage in self._stages)

    def _rank(self, stage: StageState) -> tuple[bool, bool, float]:
        return (
            stage.wiring.takes_turns,
            len(stage.replicas.busy) >= stage.scaling.target,
            max(self._used[stage], self._virtual_time),
        )

    def _fits_node(self, stage: StageState, replica: Replica) -> bool:
        cores = self._router.allocation.node_cores.get(replica.node)
        if cores is None or not stage.wiring.takes_turns or stage.spec.gang:
            return True
        busy = self._router.busy_cores[replica.node]
        # An accelerator's stage or a source may hold a node's every core for good, so one more call may always run.
        taking_turns = (other.replicas for other in self._stages if other.wiring.takes_turns)
        return replica.node not in self._promised and (
            busy + stage.resources.held <= cores
            or not any(number in them.busy for them in taking_turns for number in them.on_node.get(replica.node, ()))
        )

    def _find(self, stage: StageState, choices: Choices) -> Candidate | Idleness:
        if self._router.is_aligning and stage.wiring.is_checkpointed and not self._checkpointer.may_run(stage):
            return "blocked"
        return find_candidate(self._router, stage, choices)

    def _grant(self) -> bool:
        """Start calls on idle replicas. Returns whether no stage is left waiting for cores."""
        while True:
            self._promised.clear()
            is_full = False
            for stage in sorted((stage for stage in self._stages if stage.replicas.idle), key=self._rank):
                fit = functools.partial(self._fits_node, stage)
                candidate = self._find(stage, Choices(stage.replicas.idle, fit))
                stage.stats.idleness = candidate if isinstance(candidate, str) else "waiting"
                # Nobody overtakes a stage that needs several cores, or it might never get them.
                if isinstance(candidate, str):
                    if candidate == "waiting" and stage.resources.held > 1 and capacity(stage, 1):
                        self._promised.add(next(iter(stage.replicas.idle.values())).node)
                    continue
                if self._must_queue(stage) or self._takes_headroom(stage):
                    continue
                is_full = is_full or (stage.wiring.takes_turns and not self._fits(stage))
                if not is_full:
                    self._start(candidate)
                    break
            else:
                return not is_full

    def _prefetch(self, stage: StageState) -> None:
        """Queue a second call behind a running one, so that the replica does not wait for the driver between them."""
        spec, allocation = stage.spec, self._router.allocation
        # A prefetched call sees older feedback, which a lag allows. On shared cores it would also delay the publisher.
        may_be_stale = (
            stage.wiring.follows
            and sum(stage.most * stage.held for stage in allocation.stages.values()) <= allocation.cores
        )
        wants_fresh = (
            (stage.wiring.reads and not may_be_stale) or stage.queue.keep != "all" or (spec.source and spec.after)
        )
        if (
            wants_fresh
            or stage.wiring.lock_step
            or spec.local
            or spec.gang
            or allocation.serial
            or not stage.costs.calls
            or stage.costs.streams
            or self._takes_headroom(stage)
        ):
            return
        while (spec.source or stage.queue.items) and stage.replicas.can_prefetch and capacity(stage, 1):
            can_spare = stage.queue.items >= stage.resources.most * batch_limit(stage)
            if not (spec.source or can_spare or stage.resources.most == 1 or stage.costs.call_seconds < _SHORT_CALL):
                return
            candidate = self._find(stage, Choices(stage.replicas.can_prefetch, self._may_be_followed))
            if isinstance(candidate, str) or candidate.scope is not candidate.replica.in_flight[0].scope:
                return
            if candidate.partition and (candidate.partition.items[0].suspect or self._is_better_later(candidate)):
                return
            self._start(candidate)

    def _may_be_followed(self, replica: Replica) -> bool:
        call = replica.in_flight[0]
        if call.carries_scope or call.save_only or call.is_doomed or call.scope.origin.closed:
            return False
        is_alone = call.items and (call.items[0].suspect or call.items[0].stream is not None)
        return not (is_alone or replica.streams or replica.node in self._promised)

    def _is_better_later(self, candidate: Candidate) -> bool:
        """A part batch may fill up while the replica is busy, and a new key may suit another replica."""
        stage = candidate.stage
        is_part = candidate.count < batch_limit(stage) and stage.spec.batch != "auto"
        return is_part or bool(
            stage.spec.key and candidate.partition and candidate.partition.key not in candidate.replica.warm
        )

    def _start(self, candidate: Candidate) -> None:
        stage, replica, scope, now = candidate.stage, candidate.replica, candidate.scope, self._router.now
        call = InFlightCall(scope, self._take(candidate), now)
        if stage.spec.key and candidate.partition and candidate.partition.key not in replica.warm:
            call.cold = True
            stage.replicas.warm_up(replica, candidate.partition)
        if stage.spec.source:
            source, number = scope.sources[stage.name], replica.id.number
            source.calling[number] += 1
            source.last_call = now
            if stage.wiring.follows:
                source.ahead[number] += 1
                call.credit = Credit(source, number, (stage.wiring.follows.readers.index(stage.name), number))
        count = 1 if stage.spec.source or candidate.streams else len(call.items)
        call.reserved = math.ceil(count * stage.costs.items_out), math.ceil(count * stage.costs.bytes_out)
        stage.reserve(*call.reserved)
        if stage.wiring.takes_turns or self._router.allocation.serial:
            # The call is charged in advance, so that one stage does not take every free core at once.
            self._virtual_time = (
                max(self._virtual_time, self._used[stage]) if not replica.in_flight else self._virtual_time
            )
            call.charged = _charge(stage, max(stage.costs.call_seconds, 1e-3), scope)
            self._used[stage] = max(self._used[stage], self._virtual_time) + call.charged
        if stage.wiring.is_checkpointed:
            self._checkpointer.touch(replica, call.items)
        if stage.spec.stateful and not replica.is_dirty:
            # The ledger will count a scope as done, so the saved state must include it.
            has_inputs = any(item.origin is not self._router.root.origin for item in call.items)
            saved = stage.saved_state
            call.save = has_inputs or not saved.exists or now - saved.requested_at >= stage.spec.save_every
            if call.save:
                saved.request(now)
        replica.in_flight.append(call)
        stage.replicas.reindex(replica, now)
        self._decisions.append(self._describe(stage, replica, call))

    def _take(self, candidate: Candidate) -> list[Item]:
        queue, partition = candidate.stage.queue, candidate.partition
        if candidate.streams:
            taken = set(candidate.streams)
            candidate.replica.streams = [item for item in candidate.replica.streams if item not in taken]
            return candidate.streams
        if partition is None:
            return []
        if candidate.stage.wiring.lock_step:
            items = queue.remove(item for item in queue if item.origin.scope is candidate.scope)
            return sorted(items, key=lambda item: (item.credit.order if item.credit else (), item.serial))
        if candidate.stage.spec.key:
            queue.oldest(1)[0].passed_over += 1
            partition.passed_over = 0
        is_free = candidate.stage.spec.batch == "auto" and not candidate.stage.spec.gang
        return queue.take(partition, candidate.count, CALL_BYTES if is_free else math.inf)

    def _describe(self, stage: StageState, replica: Replica, call: InFlightCall) -> Call:
        scope = call.scope
        spec, message = stage.spec, Call(replica.id, scope.number, [], save=call.save)
        message.streams = [item.stream for item in call.items if item.stream is not None]
        message.abandoned, replica.abandoned = replica.abandoned, []
        if not message.streams:
            message.inputs = [None if spec.reads_cache_of else item.envelope.payload for item in call.items]
        if spec.cache is True or spec.reads_cache_of:
            message.digests = [item.envelope.digest for item in call.items]
        if spec.batch == "auto" and spec.can_stream and not stage.wiring.paces:
            message.slice = stage.costs.slice
        if stage.spec.key:
            message.key, message.cold = call.items[0].key, call.cold
        if scope not in replica.scopes_seen:
            closed = [old for old in replica.scopes_seen if old.origin.closed]
            message.forget = [old.number for old in closed]
            replica.scopes_seen = {old: seen for old, seen in replica.scopes_seen.items() if old not in closed} | {
                scope: {}
            }
            message.shared = scope.shared.payload if scope.shared else None
            call.carries_scope = bool(scope.shared and call.items)
        seen = replica.scopes_seen[scope]
        for name in stage.wiring.reads:
            latest = self._router.latest(scope, name)
            if latest and latest is not seen.get(name):
                seen[name] = latest
                message.feedback[name] = latest.version, latest.envelope.payload
        return message


def _has_long_calls(stage: StageState) -> bool:
    return stage.wiring.takes_turns and stage.costs.call_seconds > _LONG_CALL


def _charge(stage: StageState, seconds: float, scope: Scope) -> float:
    weight = scope.weights.get(stage.name, stage.spec.weight or 0.0)
    return seconds * max(stage.resources.held, 1) / max(weight, 1e-3)
