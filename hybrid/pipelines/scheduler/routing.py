"""Where items go: from admission, through queues and joins, to each input's one resolution."""

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.joins import Joins
from hybrid.pipelines.scheduler.messages import (
    NOBODY,
    Decision,
    Emit,
    Ending,
    Envelope,
    Fault,
    Finish,
    Notice,
    Published,
    Resolved,
    Result,
    RowFault,
    Status,
    Withdraw,
    Write,
)
from hybrid.pipelines.scheduler.results import Results
from hybrid.pipelines.scheduler.stages import InFlightCall, StageState, build_stages
from hybrid.pipelines.scheduler.state import (
    Credit,
    InputState,
    Item,
    Latest,
    Part,
    PendingJoin,
    Position,
    Scope,
    SourceState,
)

_MOST_REPLAYS = 10
_MOST_BAD_ROWS = 10_000
_JOIN_BYTES = 1024
# An input that is no larger is always kept until it is resolved.
_SMALL_INPUT_BYTES = 64 << 10


@dataclass(frozen=True)
class Options:
    """What the scheduler has to know of a run, besides its graph."""

    shared: Envelope | None = None
    time_limit: float | None = None
    restored: Container[str] = ()
    """The stages that have a saved state."""
    cached: Mapping[str, Container[str]] = field(default_factory=dict)
    """For each stage with a cache, the digests of the items that it holds."""
    streams_results: bool = False
    shared_folders: tuple[str, ...] = ()
    """Several inputs may write the same artifact there."""
    least_interval: float = 0
    """Between checkpoints."""


class Router:
    def __init__(self, graph: Graph, allocation: Allocation, options: Options, decisions: list[Decision]) -> None:
        self.graph, self.allocation, self.options = graph, allocation, options
        self.root = Scope(0, None, 0.0, options.time_limit, options.shared)
        self.busy_cores: Counter[str] = Counter()
        self.stages = build_stages(graph, allocation, self.busy_cores)
        self.now = 0.0
        self.inputs: dict[int, InputState] = {}
        self.scopes: dict[int, Scope] = {}
        """The open scopes in which sources run."""
        self.joins, self.results = Joins(), Results(decisions, options.streams_results)
        self.held: list[tuple[Resolved, InputState]] = []
        """Inputs that are finished, and wait for a checkpoint."""
        self.just_closed: list[Scope] = []
        self.input_ended = not graph.takes_input
        self.is_aligning = False
        """A checkpoint is due, so nothing is admitted and no batch waits to fill."""
        self.hold: int | None = None
        self.end: Finish | None = None
        self.short_of_memory_until = -math.inf
        self.free_cores = math.inf
        self.draining: list[str] = []
        self.bad_rows = 0
        self._decisions = decisions
        self._scope_numbers = itertools.count(1)
        self._kept_bytes = 0
        """Of inputs that are kept for a replay, and of joins' wholes."""
        self._artifacts: dict[int, tuple[int, int | None, str]] = {}
        self._entries = [self.stages[spec.name] for spec in graph.consumers(INPUT)]
        self._keeps_inputs = allocation.is_cluster or any(
            stage.wiring.is_checkpointed for stage in self.stages.values()
        )
        if not graph.scoped:
            self._open(self.root)

    def wants_input(self, uncommitted: int = 0) -> bool:
        if self.end or self.input_ended or self.is_aligning or self.awaited is not None:
            return False
        if self.graph.window and len(self.inputs) + uncommitted >= self.graph.window:
            return False
        return self._kept_bytes <= self.allocation.queue_bytes and all(
            stage.queue.capacity(1) and (not stage.cache_reader or stage.cache_reader.queue.capacity(1))
            for stage in self._entries
        )

    @property
    def cores(self) -> float:
        return min(self.allocation.cores, self.free_cores)

    @property
    def awaited(self) -> int | None:
        """The only input whose results the driver has room for, or `NOBODY`. None if it has room for any."""
        return self.hold if self.hold == NOBODY or self.hold in self.inputs else None

    @property
    def holds_results(self) -> bool:
        """Whether last stages must wait. They go on while the awaited input may be stuck behind others."""
        if (awaited := self.awaited) is None or self.is_aligning:
            return False
        live = self.inputs[awaited].live if awaited != NOBODY else ()
        return not any(isinstance(work, PendingJoin) or work.is_queued or work.stream is not None for work in live)

    @property
    def is_short_of_memory(self) -> bool:
        return self.now < self.short_of_memory_until

    def admit(self, index: int, name: str, envelope: Envelope, began: float, earlier: InputState | None = None) -> None:
        if self.graph.scoped:
            scope = Scope(next(self._scope_numbers), index, began, self.graph.scope_limit, envelope)
            self._open(scope)
            origin = scope.origin
        else:
            origin = InputState(index, self.root, began)
        origin.name, self.inputs[index] = name, origin
        if earlier:
            origin.replays, origin.attempts, origin.is_suspect = earlier.replays, earlier.attempts, earlier.is_suspect
        if self._keeps_inputs or envelope.size <= _SMALL_INPUT_BYTES:
            self.keep(origin, envelope)
        self._fan_out(self._entries, origin, envelope, (), is_late=earlier is not None)
        self.settle(origin)

    def keep(self, origin: InputState, envelope: Envelope) -> None:
        """Keep an input, so that it can start again."""
        if origin.replay_from is None and origin.index in self.inputs:
            origin.replay_from = envelope
            self._kept_bytes += envelope.size

    def _open(self, scope: Scope) -> None:
        self.scopes[scope.number] = scope
        for stage in self.stages.values():
            if stage.spec.source:
                replicas = 0 if stage.health.disabled else stage.resources.most
                scope.sources[stage.name] = SourceState(set(range(replicas)))

    def latest(self, scope: Scope, name: str) -> Latest | None:
        """What was published in `setup` serves each scope until it has a value of its own."""
        return scope.feedback.get(name) or self.root.feedback.get(name)

    def publish(self, scope: Scope, published: Iterable[Published]) -> None:
        for name, envelope, score in published:
            old = self.latest(scope, name)
            if old is None or score is None or old.score is None or score >= old.score:
                scope.feedback[name] = Latest(old.version + 1 if old else 1, envelope, score)

    def claim(self, index: int | None, owner: str, files: Mapping[str, str]) -> Fault | None:
        """Two inputs may give one name to an artifact only if they give it the same content."""
        for name, digest in files.items():
            if not name.startswith(self.options.shared_folders):
                content, first, other = self._artifacts.setdefault(hash(name), (hash(digest), index, owner))
                if first != index and content != hash(digest):
                    return Fault(f'{other} and {owner} both return the artifact "{name}": give each its own name')
        return None

    def deliver(self, stage: StageState, origin: InputState, result: Result, item: Item | Credit | None) -> None:
        """Act on the result of an item, or of a source's call. The caller then settles the input."""
        credit, position = (item.credit, item.position) if isinstance(item, Item) else (item, ())
        # The worker that gave a `Stop` will run nothing more in its scope, so it holds even if its input has failed.
        if origin.closed and not (result.stop and not origin.scope.origin.closed):
            # A stage with state finishes its last call after the run ends, and its saved state includes that call.
            if origin is self.root.origin and stage.spec.stateful and not stage.consumers and not result.stop:
                self._emit(stage, origin, [((), envelope) for envelope in result.outputs])
            return
        if result.files:
            if origin is not self.root.origin:
                if clash := self.claim(origin.owners[0].index, origin.name, result.files):
                    self.fail(stage, origin, clash, position)
                    return
                origin.files.update(result.files)
            self._decisions.append(Write(result.contents))
        for row, fault in result.bad_rows:
            self.fail(stage, origin, fault, position or (row or 0,), row if position else None)
        if origin.closed and not result.stop:
            return
        if result.fault:
            self.fail(
                stage, origin, result.fault, position, rows=item.envelope.rows if isinstance(item, Item) else None
            )
        elif result.stop:
            self._emit(stage, origin.scope.origin, [(position, envelope) for envelope in result.outputs])
            if origin.scope is self.root:
                self.finish("stopped", stage.name)
            else:
                self._close(origin.scope.origin, "done", stage.name)
        elif result.is_miss:
            assert isinstance(item, Item)
            assert stage.spec.reads_cache_of
            self.push(self.stages[stage.spec.reads_cache_of], origin, item.envelope, position, may_be_cached=False)
        elif stage.wiring.join and result.whole:
            self._split(stage, origin, result.whole, result.outputs, position)
        elif isinstance(origin, Part):
            self._pass_part(stage, origin, result.outputs[0])
        elif not stage.consumers:
            origin.delivered = True
            self._emit(stage, origin, _placed(position, result.outputs))
        else:
            for place, envelope in _placed(position, result.outputs):
                self._fan_out(stage.consumers, origin, envelope, place, stage, credit)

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

    def _emit(self, stage: StageState, origin: InputState, outputs: Sequence[tuple[Position, Envelope]]) -> None:
        if origin is not self.root.origin:
            for position, envelope in outputs:
                # A source's results have no order but that of their arrival.
                self.results.add(origin, () if self.graph.scoped else position, envelope)
        elif outputs:
            values = [envelope.payload for _, envelope in outputs]
            self._decisions.append(Resolved(None, "done", values, stage=stage.name, seconds=self.now))

    def _split(
        self, stage: StageState, origin: InputState, whole: Envelope, parts: Sequence[Envelope], position: Position
    ) -> None:
        assert stage.wiring.join
        pending = PendingJoin(origin, stage.name, position, whole, [None] * len(parts), len(parts))
        origin.live.add(pending)
        self._kept_bytes += whole.size + _JOIN_BYTES
        new = self.joins.open(pending, stage.wiring.join, parts, stage.wiring.shares_parts)
        for part, envelope in new.items():
            self._pass_part(stage, part, envelope)
        if not new and not pending.missing:
            self._complete(self.stages[stage.wiring.join], pending)

    def _pass_part(self, stage: StageState, part: Part, envelope: Envelope) -> None:
        (consumer,) = stage.consumers
        if consumer.name != part.join:
            self.push(consumer, part, envelope)
            return
        for pending in self.joins.finish(part, envelope):
            self._complete(consumer, pending)

    def _complete(self, join: StageState, pending: PendingJoin) -> None:
        whole, envelopes = pending.whole, [pending.whole, *filter(None, pending.parts)]
        joined = Envelope([part.payload for part in envelopes], sum(part.size for part in envelopes), whole.keys)
        joined.scores = whole.scores
        joined.nodes = tuple(dict.fromkeys(node for part in envelopes for node in part.nodes))
        self.push(join, pending.origin, joined, pending.position)
        self._end_join(pending)

    def _end_join(self, pending: PendingJoin) -> None:
        pending.origin.live.remove(pending)
        self._kept_bytes -= pending.whole.size + _JOIN_BYTES

    def _fan_out(
        self,
        consumers: list[StageState],
        origin: InputState,
        envelope: Envelope,
        position: Position,
        producer: StageState | None = None,
        credit: Credit | None = None,
        is_late: bool = False,
    ) -> None:
        for branch, consumer in enumerate(consumers):
            is_paced = producer and consumer.wiring.paces is producer.wiring.follows
            place = (*position, branch) if len(consumers) > 1 else position
            self.push(consumer, origin, envelope, place, credit if is_paced else None, is_late=is_late)

    def push(
        self,
        stage: StageState,
        origin: InputState,
        envelope: Envelope,
        position: Position = (),
        credit: Credit | None = None,
        may_be_cached: bool = True,
        is_late: bool = False,
    ) -> None:
        if stage.cache_reader and may_be_cached and envelope.digest in self.options.cached[stage.name]:
            stage = stage.cache_reader
        key = envelope.keys.get(stage.name) if envelope.keys else None
        score = envelope.scores.get(stage.name, 0.0) if envelope.scores else 0.0
        item = Item(origin, stage.name, envelope, envelope.size, key, score, self.now, position, credit)
        if (stage.wiring.is_checkpointed or stage.costs.streams) and any(owner.is_suspect for owner in origin.owners):
            item.suspect, item.max_batch = True, stage.resources.members
        origin.live.add(item)
        if credit:
            credit.holders += 1
        dropped = stage.queue.push(item, is_late) if self.serves(stage, origin.scope) else [item]
        if dropped:
            # The caller settles this input itself, once all of its items are queued.
            self.drop(stage, dropped, unsettled=origin)

    def serves(self, stage: StageState, scope: Scope) -> bool:
        if stage.spec.source:
            return stage.name in scope.sources and bool(scope.sources[stage.name].flowing)
        return not stage.health.disabled

    def release(self, item: Item) -> None:
        item.origin.live.remove(item)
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
            self.drop(stage, stage.queue.remove(item for item in stage.queue if item.origin.scope is scope))
            self.settle(scope.origin)

    def disable(self, stage: StageState) -> None:
        """Drop the work of an optional stage that has been disabled."""
        self.drop(stage, stage.queue.remove(stage.queue))
        for scope in list(self.scopes.values()):
            if stage.spec.source:
                self.end_source(stage, scope, range(stage.resources.most))

    def fail(
        self,
        stage: StageState,
        origin: InputState,
        fault: Fault,
        position: Position = (),
        offset: int | None = None,
        rows: int | None = None,
    ) -> None:
        """Give up on one of an input's items. That fails the input, unless the item comes from one of its rows."""
        if origin.closed:
            return
        if stage.spec.optional:
            self._decisions.append(Notice(stage.name, f"failed: {fault.message}", fault.traceback, fault.replica))
        elif isinstance(origin, Part):
            for pending in self._abandon(origin):
                self.fail(stage, pending.origin, fault, pending.position)
                self.settle(pending.origin)
        elif origin is self.root.origin:
            if stage.spec.source or stage.spec.stateful or stage.wiring.paces:
                self.finish("failed", stage.name, fault)
            else:
                self._decisions.append(Resolved(None, "failed", stage=stage.name, fault=fault))
        elif self.graph.row_unit and position and len(origin.bad_rows) < _MOST_BAD_ROWS:
            origin.bad_rows.append(RowFault(position[0], offset, stage.name, fault, rows))
            self.bad_rows += 1
        else:
            self._close(origin, "failed", stage.name, fault)

    def _abandon(self, part: Part) -> list[PendingJoin]:
        """End the joins that waited for a part which will never come."""
        joins = list(dict.fromkeys(pending for pending, _ in self.joins.close(part)))
        for pending in joins:
            self._cancel(pending)
        return joins

    def _cancel(self, pending: PendingJoin) -> None:
        self._end_join(pending)
        for part in self.joins.close_unwanted(pending):
            self._sweep(part)

    def replay(self, stage: StageState, items: list[Item]) -> list[InputState]:
        """Release items whose payloads are gone, and return the inputs that have to start again."""
        inputs = []
        for item in items:
            if item.origin.closed or item.credit or stage.queue.keep != "all":
                self.drop(stage, [item])
                continue
            self.release(item)
            part = item.origin
            inputs += [pending.origin for pending in self._abandon(part)] if isinstance(part, Part) else [part]
        return inputs

    def start_again(self, origin: InputState, stage: str | None, fault: Fault | None) -> None:
        """Admit an input anew. If that cannot be, it fails with `fault`. A rollback gives none."""
        if origin.index is None:
            # What a source gave cannot be had again.
            self._decisions.append(Resolved(None, "failed", stage=stage, fault=fault))
        elif origin.replay_from is None or (fault and origin.replays >= _MOST_REPLAYS and not origin.closed):
            self._close(origin, "failed", stage, fault)
        else:
            origin.replays += bool(fault)
            self.bad_rows -= len(origin.bad_rows)
            if not origin.closed:
                self._withdraw(origin)
            if origin.has_emitted:
                self._decisions.append(Withdraw(origin.index))
            self.admit(origin.index, origin.name, origin.replay_from, origin.started, origin)

    def lost_joins(self, node: str) -> list[PendingJoin]:
        """End the joins whose whole, or some of whose results, were on a node."""
        inputs = (*self.inputs.values(), self.root.origin)
        joins = (work for origin in inputs for work in origin.live if isinstance(work, PendingJoin))
        lost = [join for join in joins if any(part and node in part.nodes for part in (join.whole, *join.parts))]
        for pending in lost:
            self._cancel(pending)
        return lost

    def settle(self, origin: InputState) -> None:
        """Resolve an input if nothing more can come of it."""
        if origin.live or origin.index is None or origin.closed:
            return
        if not (origin.scope.origin is origin and origin.scope.flowing):
            lost = origin.dropped and not origin.delivered and not self.graph.scoped
            self._close(origin, "dropped" if lost else "done")

    def time_out_scopes(self) -> None:
        for scope in [scope for scope in self.scopes.values() if scope.deadline <= self.now and scope is not self.root]:
            self._close(scope.origin, "timeout")

    @property
    def is_drained(self) -> bool:
        return self.input_ended and not (self.inputs or self.root.origin.live or self.root.flowing)

    def _close(self, origin: InputState, status: Status, stage: str | None = None, fault: Fault | None = None) -> None:
        values, seconds = self.results.rest(origin), self.now - origin.started
        resolved = Resolved(origin.index, status, values, origin.files, stage, fault, seconds, bool(self.end))
        resolved.bad_rows = origin.bad_rows
        if origin.is_touched:
            self.held.append((resolved, origin))
            if self.options.streams_results and origin.index is not None:
                # The checkpoint may be as late as the end of the run.
                self._decisions.append(Emit(origin.index, () if fault else values, is_last=True))
                resolved.values, origin.has_emitted = (), True
        else:
            self._decisions.append(resolved)
        self._withdraw(origin)

    def _withdraw(self, origin: InputState) -> None:
        assert origin.index is not None
        origin.closed = True
        del self.inputs[origin.index]
        self._kept_bytes -= origin.replay_from.size if origin.replay_from else 0
        if origin.scope.origin is origin:
            self.just_closed.append(self.scopes.pop(origin.scope.number))
        if origin.live:
            self._sweep(origin)

    def _sweep(self, origin: InputState) -> None:
        """Drop what waits on behalf of a closed input. Items in calls and in streams are dropped when next seen."""
        queued: dict[str, list[Item]] = {}
        for work in list(origin.live):
            if isinstance(work, PendingJoin):
                self._cancel(work)
            elif work.is_queued:
                queued.setdefault(work.stage, []).append(work)
        for name, items in queued.items():
            self.drop(self.stages[name], self.stages[name].queue.remove(items))

    def finish(self, ending: Ending, stage: str | None = None, fault: Fault | None = None) -> None:
        if self.end:
            return
        self.end = Finish(ending, stage, fault)
        self.root.origin.closed = True
        # One pass over each queue, where a sweep for each input would make a pass for each.
        removed = {stage: stage.queue.remove(stage.queue) for stage in self.stages.values()}
        for origin in list(self.inputs.values()):
            self._close(origin, "timeout" if ending == "timeout" else "dropped")
        for state, items in removed.items():
            self.drop(state, items)
        self.scopes.clear()
        self._sweep(self.root.origin)


def _placed(position: Position, outputs: Sequence[Envelope]) -> list[tuple[Position, Envelope]]:
    return [(position if output.number is None else (*position, output.number), output) for output in outputs]
