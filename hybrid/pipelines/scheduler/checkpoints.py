"""Keeping the stages' state and the ledger in step, so that each input counts once.

An input that has reached a stage with state, or one that buffers until `close`, is *touched*. It is not reported as
done until a checkpoint has made its effect durable. An input can span many calls, so a checkpoint needs a moment at
which no touched input is unfinished. To reach one, admission stops and those stages take only what touched inputs still
need. This is an aligned barrier, as in Flink (Carbone et al. 2015). If such a stage loses its state, the inputs that
were touched since the last checkpoint start again.
"""

import math

from hybrid.pipelines.scheduler.messages import Call, Checkpoint, Decision, Ending, Kill
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import InFlightCall, Replica, StageState
from hybrid.pipelines.scheduler.state import InputState, Item, PendingJoin

# Checkpoints may take a tenth of the time.
_INTERVAL_PER_COST = 10
_STOPPING_SECONDS = 10.0


class Checkpointer:
    def __init__(self, router: Router, decisions: list[Decision]) -> None:
        self._router, self._decisions = router, decisions
        self.stages = [stage for stage in router.stages.values() if stage.wiring.is_checkpointed]
        self._has_state = any(stage.spec.stateful for stage in self.stages)
        self._touched: dict[InputState, None] = {}
        """Since the last checkpoint, finished or not."""
        self._unfinished: set[InputState] = set()
        # A stage that only closes has to start again for each checkpoint, so it gets none that it has not asked for.
        intervals = [stage.spec.save_every or (0 if stage.spec.stateful else math.inf) for stage in self.stages]
        self._interval = max([router.options.least_interval, *intervals])
        self._due, self._began = self._interval, 0.0
        self._stopping: tuple[Ending, float] | None = None

    def wake_times(self) -> list[float]:
        return [self._due] * bool(self._touched) + ([self._stopping[1]] if self._stopping else [])

    def touch(self, replica: Replica, items: list[Item]) -> None:
        for origin in (owner for item in items for owner in item.origin.owners if owner.index is not None):
            replica.is_dirty = origin.is_touched = True
            replica.is_saved = False
            self._touched[origin] = None
            self._unfinished.add(origin)

    def may_run(self, stage: StageState) -> bool:
        """During a barrier, a stage runs only while a touched input has an item on its way there."""
        return any(
            work.stage in stage.wiring.upstream
            or (work.stage == stage.name and not isinstance(work, PendingJoin) and work.is_queued)
            for origin in self._open()
            for work in origin.live
        )

    def _open(self) -> set[InputState]:
        self._unfinished = {origin for origin in self._unfinished if not origin.closed}
        return self._unfinished

    def hurry(self) -> None:
        self._due = min(self._due, self._router.now)

    def stop(self, ending: Ending) -> None:
        """End the run, after one more checkpoint if that can be had soon."""
        if self._touched and not self._router.end:
            self._stopping = self._stopping or (ending, self._router.now + _STOPPING_SECONDS)
        else:
            self._router.finish(ending)

    def step(self) -> None:
        router = self._router
        if self._stopping and (router.now >= self._stopping[1] or not self._touched):
            router.finish(self._stopping[0])
        if self._touched and router.end and router.end.ending != "stopped":
            self.abandon()
        if not self._touched:
            router.is_aligning = False
            return
        is_last = bool(router.end or self._stopping or (router.input_ended and not router.inputs))
        if not router.is_aligning and (is_last or router.now >= self._due):
            router.is_aligning, self._began = True, router.now
        if router.is_aligning and not self._open() and not any(stage.replicas.busy for stage in self.stages):
            self._save_or_commit(is_last)

    def _save_or_commit(self, is_last: bool) -> None:
        router = self._router
        dirty = self.dirty()
        unsaved = [(stage, replica) for stage, replica in dirty if not replica.is_saved]
        for stage, replica in unsaved:
            replica.is_saved = True
            self.save(stage, replica, stage.spec.closes and (is_last or not stage.spec.stateful), is_checkpoint=True)
        if unsaved:
            return
        for resolved, _ in router.held:
            resolved.is_counted = self._has_state
        self._decisions.append(Checkpoint([resolved for resolved, _ in router.held]))
        self._reset()
        self._due = router.now + max(self._interval, _INTERVAL_PER_COST * (router.now - self._began))
        for stage, replica in dirty:
            replica.is_dirty = False
            if replica.is_closed:
                stage.replicas.remove(replica)
                self._decisions.append(Kill(replica.id))
        if self._stopping:
            router.finish(self._stopping[0])

    def save(self, stage: StageState, replica: Replica, close: bool, is_checkpoint: bool = False) -> None:
        """Have an idle replica save any state that it has. Closing comes first, since it may empty a saved buffer."""
        router, save = self._router, stage.spec.stateful
        replica.is_closed = close
        replica.in_flight.append(InFlightCall(router.root, [], router.now, save=save, save_only=True))
        stage.replicas.reindex(replica, router.now)
        self._decisions.append(Call(replica.id, 0, None, save=save, close=close, is_checkpoint=is_checkpoint))

    def dirty(self) -> list[tuple[StageState, Replica]]:
        return [(stage, one) for stage in self.stages for one in stage.replicas.all.values() if one.is_dirty]

    def abandon(self) -> None:
        """The run ends with no checkpoint, so the next does again whatever was touched since the last."""
        ending = self._router.end and self._router.end.ending
        for resolved, _ in self._router.held:
            if not resolved.fault:
                resolved.status, resolved.values = "timeout" if ending == "timeout" else "dropped", ()
            resolved.cut_short = True
            self._decisions.append(resolved)
        self._reset()

    def _reset(self) -> None:
        self._router.held, self._router.is_aligning = [], False
        self._touched, self._unfinished = {}, set()

    @property
    def is_pending(self) -> bool:
        return bool(self._touched)

    def take_back(self) -> list[InputState]:
        """The stages go back to the last checkpoint. Returns the inputs that have to start again, in order."""
        held = {origin for resolved, origin in self._router.held if not resolved.fault}
        self._decisions += [resolved for resolved, _ in self._router.held if resolved.fault]
        lost = [origin for origin in self._touched if not origin.closed or origin in held]
        for origin in self._touched:
            origin.is_touched = False
        self._reset()
        return sorted(lost, key=lambda origin: origin.index or 0)
