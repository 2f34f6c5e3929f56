"""From the scheduler's decisions, through the writer, to the caller."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybrid.console import as_given
from hybrid.pipelines.driver.commit import Committer, Done, Values
from hybrid.pipelines.driver.outlet import Outlet
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.resume import Lookup
from hybrid.pipelines.driver.writer import Writer
from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.outcome import Outcome
from hybrid.pipelines.scheduler.messages import (
    NOBODY,
    Checkpoint,
    Emit,
    Fault,
    Notice,
    ReplicaId,
    Resolved,
    RowFault,
    Withdraw,
    Write,
)
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.runs.secrets import hide

_MOST_WAITING_BYTES = 64 << 20
_JOB_BYTES = 4096
_MOST_REMEMBERED, _LAST_WORDS = 64, 4000
_CRASH = re.compile(r"Fatal Python error: (.+)")


class Delivery:
    """`states` are the stages' last saved ones. `on_result` is called in the loop's thread."""

    def __init__(
        self,
        graph: Graph,
        committer: Committer,
        recorder: Recorder,
        states: dict[str, bytes],
        on_result: Callable[[Outcome], object] | None,
        outlet: Outlet | None,
        is_threaded: bool,
    ) -> None:
        self._graph, self._committer, self._recorder, self._on_result = graph, committer, recorder, on_result
        self.states, self.outlet, self.writer = states, outlet, Writer(committer.end_group, is_threaded)
        committer.is_streaming = outlet is not None
        self._keeps_all = not (on_result or outlet or graph.sink)
        self._open: dict[int, Done] = {}
        self._staged: dict[str, WorkerReply] = {}
        self._last_words: dict[ReplicaId, str] = {}
        self.cut_short = False

    @property
    def awaited(self) -> int | None:
        """As in `Hold`."""
        if self.writer.waiting_bytes > _MOST_WAITING_BYTES:
            return NOBODY
        return self.outlet.awaited if self.outlet else None

    def begin(self, index: int, name: str, lookup: Lookup | None) -> None:
        self._open[index] = Done(name, lookup)

    def carry_out(self, decision: Write | Emit | Withdraw | Resolved | Checkpoint | Notice) -> None:
        committer, submit = self._committer, self.writer.submit
        match decision:
            case Resolved():
                submit(functools.partial(committer.resolve, self._close(decision)), _size(decision), inputs=1)
            case Write(contents):
                self._write(contents)
            case Emit(index, values, is_last):
                submit(functools.partial(committer.emit, index, self._open[index], values, is_last), _size(decision))
            case Withdraw(index):
                submit(functools.partial(committer.withdraw, index, self._open[index]))
            case Checkpoint(resolved):
                self._checkpoint(resolved)
            case Notice(stage, text, traceback, replica):
                fault = self.explained(Fault(text, traceback, replica=replica))
                self._recorder.warn(f'stage "{stage}": {fault.message}', stage=stage, traceback=fault.traceback)

    def _checkpoint(self, resolved: Sequence[Resolved]) -> None:
        replies, self._staged = self._staged, {}
        states = {stage: reply.state for stage, reply in replies.items() if reply.state is not None}
        self.states |= states
        for reply in replies.values():
            self._write(reply.state_files)
        size = sum(map(_size, resolved)) + sum(map(len, states.values()))
        self.writer.submit(functools.partial(self._committer.checkpoint, [*map(self._close, resolved)], states), size)

    def _close(self, resolved: Resolved) -> Done:
        done = Done(resolved.stage or "", None) if resolved.index is None else self._open.pop(resolved.index)
        resolved.fault = resolved.fault and self.explained(resolved.fault)
        done.resolved = resolved
        in_order = sorted(resolved.bad_rows, key=lambda bad: (bad.row, bad.offset or 0))
        done.bad_rows = [(self._place(bad), bad._replace(fault=self.explained(bad.fault))) for bad in in_order]
        self.cut_short |= resolved.cut_short
        return done

    def _write(self, contents: Mapping[str, Any]) -> None:
        if contents:
            size = sum(_JOB_BYTES + (len(data) if isinstance(data, bytes) else 0) for data in contents.values())
            self.writer.submit(functools.partial(self._committer.write, contents), size)

    def hear(self, reply: WorkerReply) -> None:
        replica = reply.event.replica
        self.log(replica, reply.log)
        if reply.cached:
            size = sum(map(len, reply.cached.values()))
            self.writer.submit(functools.partial(self._committer.cache, replica.stage, reply.cached), size)
        if reply.state is not None and reply.is_checkpoint:
            self._staged[replica.stage] = reply
            return
        if reply.state is not None:
            self.states[replica.stage] = reply.state
            job = functools.partial(self._committer.save_state, replica.stage, reply.state)
            self.writer.submit(job, len(reply.state))
        self._write(reply.state_files)

    def log(self, replica: ReplicaId, text: str) -> None:
        if text:
            job = functools.partial(self._committer.log, replica, hide(text, self._recorder.secrets))
            self.writer.submit(job, len(text))

    def killed(self, replica: ReplicaId, last_words: str) -> None:
        self._staged.pop(replica.stage, None)
        self.log(replica, last_words)
        if last_words:
            self._last_words[replica] = last_words[-_LAST_WORDS:]
            if len(self._last_words) > _MOST_REMEMBERED:
                del self._last_words[next(iter(self._last_words))]

    def explained(self, fault: Fault) -> Fault:
        """With the signal and the stack that its worker left behind."""
        if not (words := fault.replica and self._last_words.get(fault.replica)):
            return fault
        message = fault.message
        if (crash := _CRASH.search(words)) and "signal" not in message:
            message = message.replace("its worker died", f"its worker died ({crash[1].lower()})")
        return fault._replace(message=message, traceback=f"{fault.traceback}\nIts last output:\n{words}".lstrip())

    def resumed(self, index: int, lookup: Lookup) -> None:
        assert lookup.outcome
        if self.outlet:
            self.outlet.put(index, lookup.values, 0)
        for place, stage, message in (lookup.entry and lookup.entry.bad_rows) or ():
            self._report_row(lookup.outcome, place, stage, Fault(message))
        self._report(lookup.outcome)

    def pass_on(self) -> None:
        """Give the caller whatever is now durable."""
        ready = self._committer.ready
        while ready:
            if not isinstance(done := ready.popleft(), Values):
                self._report_input(done)
            elif self.outlet and done.values is not None:
                self.outlet.put(done.of, done.values, done.size)
                if done.is_last and done.of is not None:
                    self.outlet.complete(done.of)
            elif self.outlet and done.of is not None:
                self.outlet.withdraw(done.of)

    def _report_input(self, done: Done) -> None:
        resolved = done.resolved
        assert resolved
        fault = resolved.fault
        if done.warning:
            self._recorder.warn(done.warning)
        outcome = Outcome(
            index=resolved.index,
            name=done.name,
            status=resolved.status,
            values=tuple(done.values),
            error=as_given(fault.message) if fault else None,
            traceback=fault.traceback if fault else None,
            stage=resolved.stage,
            seconds=resolved.seconds,
        )
        for place, bad in done.bad_rows:
            self._report_row(outcome, place, bad.stage, bad.fault)
        self._report(outcome)

    def _report_row(self, whole: Outcome, place: str, stage: str, fault: Fault) -> None:
        row = dataclasses.replace(whole, name=f"{whole.name}, {place}", status="failed", values=(), stage=stage)
        self._report(dataclasses.replace(row, error=fault.message, traceback=fault.traceback), is_row=True)

    def _place(self, bad: RowFault) -> str:
        unit = self._graph.row_unit
        if bad.offset is None:
            return f"the {bad.rows:,} rows from {unit} {bad.row}" if bad.rows else f"{unit} {bad.row}"
        # A stage in between may have dropped or added rows.
        if unit == "row" and self._graph[bad.stage].after == (self._graph.consumers(INPUT)[0].name,):
            return f"row {bad.row + bad.offset}"
        return f"row {bad.offset + 1} of the table from {unit} {bad.row}"

    def _report(self, outcome: Outcome, is_row: bool = False) -> None:
        is_failure = outcome.status == "failed"
        self._recorder.count(outcome, is_row, is_kept=is_failure or self._keeps_all)
        if is_failure and not self._on_result:
            self._recorder.warn(f"{outcome.name} failed: {outcome.error}")
        if self.outlet and outcome.index is not None and not is_row:
            self.outlet.end(outcome.index, is_failure)
        if self._on_result:
            self._on_result(outcome)

    def finish(self, is_complete: bool) -> None:
        """Wait for the writer."""
        self.writer.submit(functools.partial(self._committer.finish, is_complete))
        self.writer.close()


def _size(decision: Resolved | Emit) -> int:
    return _JOB_BYTES + sum(payload.size for payload in decision.values)
