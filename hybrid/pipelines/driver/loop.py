"""The driver's loop: admit inputs, carry out the scheduler's decisions, and tell it what happened."""

import contextlib
import queue
import time
from typing import Any, Literal

from hybrid.cluster.machine import is_short_of_memory, local_machine
from hybrid.cluster.session import Session
from hybrid.console import visible
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.driver.inputs import InputReader
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.signals import Signals
from hybrid.pipelines.driver.trace import Trace
from hybrid.pipelines.executors.base import Mailbox
from hybrid.pipelines.executors.group import WorkerGroup
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Interrupted, Run
from hybrid.pipelines.scheduler.allocation import Allocation, allocate, resize
from hybrid.pipelines.scheduler.messages import (
    Call,
    Decision,
    Finish,
    InputEnded,
    Interrupt,
    Kill,
    Launch,
    Notice,
    Resized,
    Resolved,
    ResourceRequest,
    ShortOfMemory,
    Write,
)
from hybrid.pipelines.scheduler.scheduler import Scheduler
from hybrid.pipelines.worker.runner import WorkerReply, fault_of
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError, forget_classes
from hybrid.runs.config import RunConfig

# A signal may land on one of Ray's threads, and Python handles it only when this one next wakes.
_LONGEST_SLEEP = 0.1
_ADMISSION_SECONDS = 0.005
_SURVEY_SECONDS = 1.0
_CHARGED_TO: dict[type, Literal["launch", "input"]] = {
    Launch: "launch",
    Kill: "launch",
    Resolved: "input",
    Write: "input",
}


def drive(
    graph: Graph, config: RunConfig, inputs: InputReader, recorder: Recorder, shared: Any, limit: float | None
) -> Run:
    forget_classes()
    with contextlib.ExitStack() as stack:
        session = None
        if config.executor == "ray" and not all(spec.local for spec in graph.stages):
            session = stack.enter_context(contextlib.closing(Session(config.address, config.cpus, config.gpus)))
        machine = session.machine if session else local_machine(config.cpus, config.gpus)
        allocation = allocate(graph, machine, config.executor == "inline", local_machine(config.cpus, gpus=0).cpus)
        try:
            envelope = None if shared is None else EnvelopeMaker({}, {}).wrap(shared)
        except SerializationError as error:
            raise UsageError(f"shared: {error}") from None
        scheduler = Scheduler(graph, allocation, envelope, limit, recorder.states)
        loop = _Loop(graph, allocation, config.seed, session, scheduler, inputs, recorder)
        loop.trace.start(graph, allocation, machine, config.executor)
        recorder.started(limit)
        end = loop.run(stack)
        loop.trace.end()
        if loop.error and not end.fault:
            end = Finish("failed", fault=fault_of(loop.error))
        run = recorder.finish(end, scheduler.summary(), loop.cut_short)
    if loop.error:
        raise loop.error
    if end.ending == "interrupted":
        raise Interrupted(run)
    if end.fault:
        if end.fault.usage:
            raise UsageError(end.fault.message)
        failure = HybridError(f'stage "{end.stage}" failed: {end.fault.message}')
        failure.add_note(end.fault.traceback)
        raise failure
    return run


class _Loop:
    def __init__(
        self,
        graph: Graph,
        allocation: Allocation,
        seed: int,
        session: Session | None,
        scheduler: Scheduler,
        inputs: InputReader,
        recorder: Recorder,
    ) -> None:
        self._graph, self._allocation, self._scheduler, self._inputs, self._recorder = (
            graph,
            allocation,
            scheduler,
            inputs,
            recorder,
        )
        self._mailbox: Mailbox = queue.SimpleQueue()
        self._signals = Signals(lambda: self._mailbox.put(self._interrupt))
        self._session, self._next_survey = session, _SURVEY_SECONDS
        self._has_launched = self._cannot_deliver = False
        self.error: BaseException | None = None
        self.cut_short = False
        self.trace = Trace(recorder.log, recorder.now)
        self._workers = WorkerGroup(self._mailbox, graph, allocation, seed, session, recorder.watched)
        if self._workers.sent:
            recorder.note(f"sending to the cluster: {visible(', '.join(self._workers.sent))}")
        if self._workers.ray:
            self._workers.ray.when_connected = lambda: recorder.log("joined")

    def run(self, stack: contextlib.ExitStack) -> Finish:
        for workers in set(self._workers.workers.values()):
            stack.callback(workers.close)
        with self._signals.installed():
            try:
                return self._until_finished()
            except KeyboardInterrupt:
                return Finish("interrupted")
            except Exception as error:  # noqa: BLE001 - `drive` raises it once the summary is written.
                if not isinstance(error, HybridError):
                    error.add_note(self._scheduler.recent_history())
                self.error = self.error or error
                return Finish("failed")

    def _until_finished(self) -> Finish:
        while True:
            self.trace.begin_work()
            # Workers come first: they need not wait for the disk, and their time limits have begun to run.
            decisions = self._scheduler.decide(self._recorder.now())
            for decision in sorted(decisions, key=lambda decision: isinstance(decision, Resolved | Write | Finish)):
                if isinstance(decision, Finish):
                    self.cut_short |= not self._scheduler.router.input_ended
                    return decision
                self._carry_out(decision)
                self.trace.spent(_CHARGED_TO.get(type(decision), "call"))
            self._survey()
            self._recorder.tick(self._scheduler.summary)
            # Reading an input may take long, so it comes after what is finished has been delivered and recorded.
            admitting = self._scheduler.wants_input()
            if admitting:
                self.trace.begin_work()
                self._admit()
                self.trace.spent("input")
            self._wait(0 if admitting else self._scheduler.wake_at() - self._recorder.now())

    def _admit(self) -> None:
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while self._scheduler.wants_input() and time.monotonic() < deadline and not self._signals.received:
            event = None
            with self._signals.abandonable():
                try:
                    event = self._inputs.next()
                except Exception as error:  # noqa: BLE001 - `drive` raises it once the work in progress is finished.
                    self.error, event = error, InputEnded()
            if event:
                self._scheduler.handle(self._recorder.now(), event)

    def _carry_out(self, decision: Decision) -> None:
        match decision:
            case Call():
                self.trace.send(decision)
                self._recorder.sent(decision)
                self._workers.call(decision)
            case Resolved() | Write() if not self._cannot_deliver:
                self._deliver(decision)
            case Launch(replica):
                self._announce(replica.stage)
                self.trace.launch(replica)
                self._workers.launch(replica, self._recorder.states.get(replica.stage))
            case Kill(replica):
                self.trace.kill(replica)
                self._workers.kill(replica)
            case Notice():
                self._recorder.notice(decision)
            case ResourceRequest(cpus, gpus) if self._session:
                self._session.demand.ask(cpus, gpus, (self._session.machine.cpus, self._session.machine.gpus))

    def _deliver(self, decision: Resolved | Write) -> None:
        try:
            if isinstance(decision, Write):
                self._recorder.write(decision.contents)
            else:
                self.cut_short |= decision.cut_short
                self._recorder.resolve(decision)
        except Exception as error:  # noqa: BLE001 - `drive` raises it once the stages have saved their state.
            self.error, self._cannot_deliver = error, True
            self._scheduler.handle(self._recorder.now(), Interrupt())

    def _survey(self) -> None:
        """Look for what no worker reports: the driver's memory, and nodes that have come or gone."""
        began = self._recorder.now()
        if began < self._next_survey:
            return
        if is_short_of_memory():
            self._hold_back()
        session = self._session
        if session and self._allocation.is_cluster and (machine := session.refresh()) != session.machine:
            session.machine, self._allocation = machine, resize(self._graph, self._allocation, machine)
            self._workers.resize(machine, self._allocation)
            self._scheduler.handle(self._recorder.now(), Resized(self._allocation))
            self._recorder.log("machine", cpus=machine.cpus, gpus=machine.gpus, nodes=len(machine.nodes))
            self._recorder.note(f"the cluster now has {machine.cpus} cores and {machine.gpus} GPUs")
        for name in self._workers.ray.unplaced() if self._workers.ray else ():
            self._recorder.warn(f'Ray has found no room for stage "{name}" yet: its node may be gone, or in other use')
        # Listing a large cluster takes long, and may have a fiftieth of the driver's time.
        self._next_survey = began + max(_SURVEY_SECONDS, 50 * (self._recorder.now() - began))

    def _hold_back(self) -> None:
        self._recorder.warn("a node is short of memory, so queues hold back and no replicas are added")
        self._scheduler.handle(self._recorder.now(), ShortOfMemory())

    def _announce(self, stage: str) -> None:
        if self._has_launched or self._graph[stage].local:
            return
        self._has_launched = True
        stages = [spec.name for spec in self._graph.stages if spec.gpus and not self._allocation.stages[spec.name].gpus]
        if stages:
            self._recorder.note(f"no GPU in use: {', '.join(stages)} will run on CPU cores")

    def _wait(self, sleep: float) -> None:
        stage = self._workers.inline.next_stage
        if stage and self._mailbox.empty():
            # A stage with state is left to finish its call, so that there is something whole to save.
            with contextlib.nullcontext() if self._graph[stage].stateful else self._signals.abandonable():
                self._workers.inline.step()
        try:
            message = self._mailbox.get(timeout=min(max(sleep, 0), _LONGEST_SLEEP))
        except queue.Empty:
            return
        while True:
            self.trace.begin_work()
            was_booting = self._workers.ray and self._workers.ray.booting
            if isinstance(message, WorkerReply):
                self._hear(message)
            else:
                message()
            self.trace.spent("launch" if was_booting else "call")
            if self._mailbox.empty():
                return
            message = self._mailbox.get()

    def _hear(self, message: WorkerReply) -> None:
        if message.is_short_of_memory:
            self._hold_back()
        for reply in self._workers.hear(message):
            self.trace.hear(reply.event)
            self._recorder.hear(reply)
            self._scheduler.handle(self._recorder.now(), reply.event)

    def _interrupt(self) -> None:
        if not self._scheduler.router.end and any(
            self._graph[replica.stage].stateful for replica in self._workers.live
        ):
            self._recorder.note("saving state; press Ctrl-C again to stop without it")
        self._scheduler.handle(self._recorder.now(), Interrupt())
