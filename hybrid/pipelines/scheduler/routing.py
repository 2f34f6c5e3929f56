"""Where items go: from admission, through queues and joins, to each input's one resolution."""

import itertools
import math
from collections.abc import Iterable, Sequence

from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.joins import Joins
from hybrid.pipelines.scheduler.messages import (
    Decision,
    Ending,
    Envelope,
    Fault,
    Finish,
    Notice,
    Published,
    Resolved,
    Result,
    Status,
    Write,
)
from hybrid.pipelines.scheduler.stages import InFlightCall, StageState, build_stages
from hybrid.pipelines.scheduler.state import Credit, InputState, Item, Latest, Part, PendingJoin, Scope, SourceState

_JOIN_WINDOW = 256
_MOST_REPLAYS = 10


class Router:
    def __init__(self, graph: Graph, allocation: Allocation, root: Scope, decisions: list[Decision]) -> None:
        self.graph, self.allocation, self.root = graph, allocation, root
        self.stages = build_stages(graph, allocation)
        self.now = root.origin.started
        self.inputs: dict[int, InputState] = {}
        self.scopes: dict[int, Scope] = {}
        """The open scopes in which sources run."""
        self.joins = Joins()
        self.just_closed: list[Scope] = []
        self.input_ended = not graph.takes_input
        self.end: Finish | None = None
        self.short_of_memory_until = -math.inf
        self._decisions = decisions
        self._scope_numbers = itertools.count(1)
        self._replay_bytes = 0
        self._entries = [self.stages[spec.name] for spec in graph.consumers(INPUT)]
        self._window = graph.window or (_JOIN_WINDOW if any(spec.join for spec in graph.stages) else None)
        if not graph.scoped:
            self._open(root)

    def wants_input(self) -> bool:
        if self.end or self.input_ended or (self._window and len(self.inputs) >= self._window):
            return False
        return self._replay_bytes <= self.allocation.queue_bytes and all(
            stage.queue.capacity(1) for stage in self._entries
        )

    @property
    def is_short_of_memory(self) -> bool:
        return self.now < self.short_of_memory_until

    def admit(self, index: int, envelope: Envelope, began: float, replays: int = 0) -> None:
        if self.graph.scoped:
            scope = Scope(next(self._scope_numbers), index, began, self.graph.scope_limit, envelope)
            self._open(scope)
            origin = scope.origin
        else:
            origin = InputState(index, self.root, began)
        if self.allocation.is_cluster:
            origin.replay_from, origin.replays = envelope, replays
            self._replay_bytes += envelope.size
        self.inputs[index] = origin
        for stage in self._entries:
            self._push(stage, origin, envelope)
        self.settle(origin)

    def _open(self, scope: Scope) -> None:
        self.scopes[scope.number] = scope
        for stage in self.stages.values():
            if stage.spec.source:
                scope.sources[stage.name] = SourceState(
                    set() if stage.health.disabled else set(range(stage.resources.most))
                )

    def latest(self, scope: Scope, name: str) -> Latest | None:
        """What was published in `setup` serves each scope until it has a value of its own."""
        return scope.feedback.get(name) or self.root.feedback.get(name)

    def publish(self, scope: Scope, published: Iterable[Published]) -> None:
        for name, envelope, score in published:
            old = self.latest(scope, name)
            if old is None or score is None or old.score is None or score >= old.score:
                scope.feedback[name] = Latest(old.version + 1 if old else 1, envelope, score)

    def deliver(self, stage: StageState, origin: InputState, result: Result, credit: Credit | None = None) -> None:
        """Act on a result. The caller then settles the input."""
        # The worker that gave a `Stop` will run nothing more in its scope, so it holds even if its input has failed.
        if origin.closed and not (result.stop and not origin.scope.origin.closed):
            # A stage with state finishes its last call after the run ends, and its saved state includes that call.
            if origin is self.root.origin and stage.spec.stateful and not stage.consumers and not result.stop:
                self._emit(stage, origin, result.outputs)
            return
        if result.files:
            self._decisions.append(Write(result.contents))
            if origin is not self.root.origin:
                origin.files.update(result.files)
        if result.fault:
            self.fail(stage, origin, result.fault)
        elif result.stop:
            self._emit(stage, origin.scope.origin, result.outputs)
            if origin.scope is self.root:
                self.finish("stopped", stage.name)
            else:
                self._close(origin.scope.origin, "done", stage.name)
        elif stage.wiring.join and result.whole:
            pending, new = self.joins.open(origin, stage.wiring.join, result.whole, result.outputs)
            origin.live += 1
            for part, envelope in new.items():
                self._pass_part(stage, part, envelope)
            if not new and not pending.missing:
                self._complete(self.stages[stage.wiring.join], pending)
        elif isinstance(origin, Part):
            self._pass_part(stage, origin, result.outputs[0])
        elif not stage.consumers:
            origin.delivered = True
            self._emit(stage, origin, result.outputs)
        else:
            for envelope in result.outputs:
                for consumer in stage.consumers:
                    self._push(
                        consumer, origin, envelope, credit if consumer.wiring.paces is stage.wiring.follows else None
                    )

    def deliver_from_source(self, stage: StageState, number: int, call: InFlightCall, result: Result) -> None:
        scope = call.scope
        scope.sources[stage.name].attempts[number] = 0
        stage.stats.counts["failed" if result.fault else "items"] += not result.done
        self.deliver(stage, scope.origin, result, call.credit)
        if call.credit:
            call.credit.release()
        for item in call.items:
            item.origin.delivered = True
            self.release(item)
            self.settle(item.origin)
        if result.done or result.fault:
            self.end_source(stage, scope, [number])

    def _emit(self, stage: StageState, origin: InputState, outputs: Sequence[Envelope]) -> None:
        values = [envelope.payload for envelope in outputs]
        if origin is not self.root.origin:
            origin.values += values
        elif values:
            self._decisions.append(Resolved(None, "done", values, stage=stage.name, seconds=self.now - origin.started))

    def _pass_part(self, stage: StageState, part: Part, envelope: Envelope) -> None:
        (consumer,) = stage.consumers
        if consumer.name != part.join:
            self._push(consumer, part, envelope)
            return
        for pending in self.joins.finish(part, envelope):
            self._complete(consumer, pending)

    def _complete(self, join: StageState, pending: PendingJoin) -> None:
        envelopes = [pending.whole, *filter(None, pending.parts)]
        payloads, size = [envelope.payload for envelope in envelopes], sum(envelope.size for envelope in envelopes)
        self._push(join, pending.origin, Envelope(payloads, size, pending.whole.keys, pending.whole.scores))
        pending.origin.live -= 1

    def _push(self, stage: StageState, origin: InputState, envelope: Envelope, credit: Credit | None = None) -> None:
        key = envelope.keys.get(stage.name) if envelope.keys else None
        score = envelope.scores.get(stage.name, 0.0) if envelope.scores else 0.0
        item = Item(origin, envelope.payload, envelope.size, key, score, self.now, credit)
        origin.live += 1
        if credit:
            credit.holders += 1
        dropped = stage.queue.push(item) if self.serves(stage, origin.scope) else [item]
        if dropped:
            # The caller settles this input itself, once all of its items are queued.
            self.drop(stage, dropped, unsettled=origin)

    def serves(self, stage: StageState, scope: Scope) -> bool:
        if stage.spec.source:
            return stage.name in scope.sources and bool(scope.sources[stage.name].flowing)
        return not stage.health.disabled

    def release(self, item: Item) -> None:
        item.origin.live -= 1
        if item.credit:
            item.credit.release()

    def drop(self, stage: StageState, items: list[Item], unsettled: InputState | None = None) -> None:
        stage.stats.counts["dropped"] += len(items)
        for item in items:
            item.origin.dropped = True
            self.release(item)
            if item.origin is not unsettled:
                self.settle(item.origin)

    def end_source(self, stage: StageState, scope: Scope, numbers: Iterable[int]) -> None:
        """These replicas of a source are done in a scope."""
        source = scope.sources[stage.name]
        source.flowing.difference_update(numbers)
        if not source.flowing:
            self.drop(stage, stage.queue.remove(lambda item: item.origin.scope is scope))
            self.settle(scope.origin)

    def disable(self, stage: StageState) -> None:
        """Drop the work of an optional stage that has been disabled."""
        self.drop(stage, stage.queue.remove(lambda item: True))
        for scope in list(self.scopes.values()):
            if stage.spec.source:
                self.end_source(stage, scope, range(stage.resources.most))

    def fail(self, stage: StageState, origin: InputState, fault: Fault) -> None:
        """Give up on one of an input's items."""
        if origin.closed:
            return
        if stage.spec.optional:
            self._decisions.append(Notice(stage.name, f"failed: {fault.message}", fault.traceback))
        elif isinstance(origin, Part):
            for waiting in self._abandon(origin):
                self.fail(stage, waiting, fault)
        elif origin is not self.root.origin:
            self._close(origin, "failed", stage.name, fault)
        elif stage.spec.source or stage.spec.stateful or stage.wiring.paces:
            self.finish("failed", stage.name, fault)
        else:
            self._decisions.append(Resolved(None, "failed", stage=stage.name, fault=fault))

    def _abandon(self, part: Part) -> list[InputState]:
        """The inputs that waited for a part which will never come."""
        inputs = []
        for pending in dict.fromkeys(pending for pending, _ in self.joins.close(part)):
            if pending.origin is not self.root.origin:
                inputs.append(pending.origin)
            elif pending.missing > 0:
                # The root scope goes on after a failure, so its join must stop waiting, and is reported only once.
                pending.missing = -1
                pending.origin.live -= 1
                inputs.append(pending.origin)
        return inputs

    def replay(self, stage: StageState, items: list[Item]) -> None:
        """Redo the inputs of items whose payloads are gone. Nothing is doubled: results wait for their input's end."""
        fault = Fault("a node was lost with its item")
        for item in items:
            if item.origin.closed or item.credit or stage.queue.keep != "all":
                self.drop(stage, [item])
                continue
            self.release(item)
            for origin in self._abandon(item.origin) if isinstance(item.origin, Part) else [item.origin]:
                if origin.closed:
                    continue
                if origin.index is None:
                    # What a source gave cannot be had again.
                    self._decisions.append(Resolved(None, "failed", stage=stage.name, fault=fault))
                elif origin.replay_from is None or origin.replays >= _MOST_REPLAYS:
                    self._close(origin, "failed", stage.name, fault)
                else:
                    self._withdraw(origin)
                    self.admit(origin.index, origin.replay_from, origin.started, origin.replays + 1)

    def settle(self, origin: InputState) -> None:
        """Resolve an input if nothing more can come of it."""
        if (
            origin.index is None
            or origin.live
            or origin.closed
            or (origin.scope.origin is origin and origin.scope.flowing)
        ):
            return
        lost = origin.dropped and not origin.delivered and not self.graph.scoped
        self._close(origin, "dropped" if lost else "done")

    def check_ends(self) -> None:
        for scope in [scope for scope in self.scopes.values() if scope.deadline <= self.now and scope is not self.root]:
            self._close(scope.origin, "timeout")
        if self.input_ended and not self.inputs and not self.root.origin.live and not self.root.flowing:
            self.finish("finished")
        elif self.root.deadline <= self.now:
            self.finish("timeout")

    def _close(self, origin: InputState, status: Status, stage: str | None = None, fault: Fault | None = None) -> None:
        seconds = self.now - origin.started
        self._decisions.append(
            Resolved(origin.index, status, origin.values, origin.files, stage, fault, seconds, bool(self.end))
        )
        self._withdraw(origin)

    def _withdraw(self, origin: InputState) -> None:
        assert origin.index is not None
        origin.closed = True
        del self.inputs[origin.index]
        self._replay_bytes -= origin.replay_from.size if origin.replay_from else 0
        if origin.scope.origin is origin:
            self.just_closed.append(self.scopes.pop(origin.scope.number))
        if origin.live and not self.end:
            self._sweep()

    def _sweep(self) -> None:
        """Drop what waits on behalf of closed inputs."""
        self.joins.close_unwanted()
        for stage in self.stages.values():
            self.drop(stage, stage.queue.remove(lambda item: item.origin.closed))

    def finish(self, ending: Ending, stage: str | None = None, fault: Fault | None = None) -> None:
        if self.end:
            return
        self.end = Finish(ending, stage, fault)
        self.root.origin.closed = True
        for origin in list(self.inputs.values()):
            self._close(origin, "timeout" if ending == "timeout" else "dropped")
        self.scopes.clear()
        self._sweep()
