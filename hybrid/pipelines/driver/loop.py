"""The driver's loop: admit inputs, carry out the scheduler's decisions, and tell it what happened."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from hybrid.buckets.inputs import check_unwritten, unchecked_copies
from hybrid.cluster.limits import is_short_of_memory
from hybrid.cluster.machine import local_machine
from hybrid.cluster.session import Session
from hybrid.console import visible
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.driver.delivery import Delivery
from hybrid.pipelines.driver.inputs import InputReader
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.signals import Signals
from hybrid.pipelines.driver.survey import Survey
from hybrid.pipelines.driver.trace import Trace
from hybrid.pipelines.executors.base import Mailbox
from hybrid.pipelines.executors.group import WorkerGroup
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Interrupted, Run
from hybrid.pipelines.scheduler.allocation import Allocation, allocate
from hybrid.pipelines.scheduler.messages import (
    Call,
    Decision,
    Event,
    Exclude,
    Finish,
    Hold,
    InputEnded,
    Interrupt,
    Kill,
    Launch,
    ResourceRequest,
    ShortOfMemory,
)
from hybrid.pipelines.scheduler.routing import Options
from hybrid.pipelines.scheduler.scheduler import Scheduler
from hybrid.pipelines.worker.outputs import fault_of
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.runs.config import RunConfig
from hybrid.runs.folder import RunFolder

# A signal may land on one of Ray's threads, and Python handles it only when this one next wakes.
_LONGEST_SLEEP = 0.1
_ADMISSION_SECONDS = 0.005
_SURVEY_SECONDS = 1.0
_using_ray = threading.Lock()


@contextlib.contextmanager
def _ray_for(graph: Graph, config: RunConfig) -> Iterator[Session | None]:
    """A process has one connection to Ray. It cannot serve a second run if it will end with the first."""
    if config.executor == "inline" or all(spec.local for spec in graph.stages):
        yield None
        return
    if not _using_ray.acquire(blocking=False):
        raise UsageError(
            f'pipeline "{graph.name}" cannot start while another run is using Ray in this process: '
            'finish that one, pass executor="inline", or start Ray yourself for both'
        )
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(contextlib.ExitStack())
        lock.callback(_using_ray.release)
        session = stack.enter_context(contextlib.closing(Session(config.address, config.cpus, config.gpus)))
        if session.is_callers:
            lock.close()
        yield session


def drive(
    graph: Graph,
    config: RunConfig,
    options: Options,
    inputs: InputReader,
    recorder: Recorder,
    delivery: Delivery,
    folder: Callable[[], RunFolder | None],
) -> Run:
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(_ray_for(graph, config))
        machine = session.machine if session else local_machine(config.cpus, config.gpus)
        allocation = allocate(graph, machine, config.executor == "inline", local_machine(config.cpus, gpus=0).cpus)
        scheduler = Scheduler(graph, allocation, options)
        inputs.claim = scheduler.router.claim
        loop = _Loop(graph, allocation, config, session, scheduler, inputs, recorder, delivery)
        loop.trace.start(graph, allocation, machine, config.executor)
        recorder.started(options.time_limit)
        end = loop.run(stack)
        loop.trace.end(delivery.writer.seconds)
        if loop.error and not end.fault:
            end = Finish("failed", fault=fault_of(loop.error))
        end.fault = end.fault and delivery.explained(end.fault)
        cut_short = delivery.cut_short or not scheduler.router.input_ended
        run = recorder.finish(end, scheduler.summary(), cut_short, folder())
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
        config: RunConfig,
        session: Session | None,
        scheduler: Scheduler,
        inputs: InputReader,
        recorder: Recorder,
        delivery: Delivery,
    ) -> None:
        self._graph, self._allocation, self._max_failures = graph, allocation, config.max_failures
        self._scheduler, self._inputs, self._recorder, self._delivery = scheduler, inputs, recorder, delivery
        self._mailbox: Mailbox = queue.SimpleQueue()
        self._signals = Signals(lambda: self._mailbox.put(self._interrupt))
        self._session, self._next_survey = session, _SURVEY_SECONDS
        self._has_launched = self._cannot_deliver = self._is_stopping = False
        self.error: BaseException | None = None
        self.trace = Trace(recorder.log, recorder.now)
        self._workers = workers = WorkerGroup(
            self._mailbox, graph, allocation, config.seed, session, recorder.watched, recorder.bucket
        )
        self._survey = survey = Survey(graph, allocation, session, workers, recorder) if session else None
        delivery.writer.when_done = self._wake
        if delivery.outlet:
            delivery.outlet.wake = self._wake
        if workers.sent:
            recorder.note(f"sending to the cluster: {visible(', '.join(workers.sent))}")
        if workers.ray and survey:
            workers.ray.when_connected = lambda: recorder.log("joined")
            workers.ray.when_node_lost = lambda node: self._tell(survey.node_lost(node))
            workers.ray.when_output_comes = delivery.log

    def _wake(self) -> None:
        self._mailbox.put(lambda: None)

    def _tell(self, events: Iterable[Event]) -> None:
        for event in events:
            self._scheduler.handle(self._recorder.now(), event)

    def run(self, stack: contextlib.ExitStack) -> Finish:
        for workers in set(self._workers.workers.values()):
            stack.callback(workers.close)
        with self._signals.installed():
            try:
                if not (end := self._until_finished()).fault:
                    check_unwritten(unchecked_copies())
            except KeyboardInterrupt:
                end = Finish("interrupted")
            except Exception as error:  # noqa: BLE001 - `drive` raises it once the summary is written.
                if not isinstance(error, HybridError):
                    error.add_note(self._scheduler.recent_history())
                self.error, end = self.error or error, Finish("failed")
            self._delivery.finish(self._recorder.has_read_all and end.ending == "finished")
            self._pass_on()
        return end

    def _until_finished(self) -> Finish:
        while True:
            self.trace.begin_work()
            self._note_backlog()
            for decision in self._scheduler.decide(self._recorder.now()):
                if isinstance(decision, Finish):
                    return decision
                self._carry_out(decision)
                kind = type(decision)
                self.trace.spent("call" if kind is Call else "launch" if kind in (Launch, Kill) else "input")
            self._delivery.writer.kick()
            self._pass_on()
            self.trace.spent("input")
            self._look_around()
            self._recorder.tick(self._scheduler.summary)
            # Reading an input may take long, so it comes after what is finished has been delivered and recorded.
            has_changed = self._note_backlog()
            if admitting := self._wants_input():
                self.trace.begin_work()
                self._admit()
                self.trace.spent("input")
            self._wait(0 if admitting or has_changed else self._scheduler.wake_at() - self._recorder.now())

    def _note_backlog(self) -> bool:
        if has_changed := (awaited := self._delivery.awaited) != self._scheduler.router.hold:
            self._tell([Hold(awaited)])
        return has_changed

    def _wants_input(self) -> bool:
        return not self._is_stopping and self._scheduler.wants_input(self._delivery.writer.waiting_inputs)

    def _admit(self) -> None:
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while self._wants_input() and time.monotonic() < deadline and not self._signals.received:
            event = None
            with self._signals.abandonable():
                try:
                    event = self._inputs.next()
                except Exception as error:  # noqa: BLE001 - `drive` raises it once the work in progress is finished.
                    self.error, event = error, InputEnded()
            if event:
                self._tell([event])
            else:
                self._note_backlog()
                self._delivery.writer.kick()
                self._pass_on()

    def _carry_out(self, decision: Decision) -> None:
        match decision:
            case Call():
                self.trace.send(decision)
                self._recorder.sent(decision)
                self._workers.call(decision)
            case Launch(replica):
                self._announce(replica.stage)
                self.trace.launch(replica)
                self._workers.launch(replica, self._delivery.states.get(replica.stage))
            case Kill(replica):
                self.trace.kill(replica)
                self._delivery.killed(replica, self._workers.kill(replica))
            case Exclude():
                self._tell(self._survey.exclude(decision) if self._survey else ())
            case ResourceRequest(cpus, gpus):
                if self._session:
                    self._session.demand.ask(cpus, gpus, (self._session.machine.cpus, self._session.machine.gpus))
            case _ if not isinstance(decision, Finish):
                self._delivery.carry_out(decision)

    def _pass_on(self) -> None:
        delivery = self._delivery
        try:
            if not self._cannot_deliver:
                delivery.pass_on()
        except Exception as error:  # noqa: BLE001 - `drive` raises it once the stages have saved their state.
            self._cannot_deliver = True
            self._stop(error)
        if delivery.writer.errors:
            self._stop(delivery.writer.errors[0])
        elif self._max_failures is not None and self._failures() > self._max_failures:
            self._stop(HybridError(f"stopped after more failures than --max-failures {self._max_failures} allows"))
        elif delivery.outlet and delivery.outlet.is_abandoned:
            self._stop(None)

    def _failures(self) -> int:
        """A bad row counts at once, though it is reported only with its input."""
        return self._recorder.failed_inputs + self._scheduler.router.bad_rows

    def _stop(self, error: BaseException | None) -> None:
        self.error = self.error or error
        if not self._is_stopping:
            self._is_stopping = True
            self._tell([Interrupt()])
            self._wake()

    def _look_around(self) -> None:
        began = self._recorder.now()
        if began < self._next_survey:
            return
        if is_short_of_memory():
            self._hold_back()
        if self._survey and (events := self._survey.look()):
            self._tell(events)
            self._wake()
        # Listing a large cluster takes long, and may have a fiftieth of the driver's time.
        self._next_survey = began + max(_SURVEY_SECONDS, 50 * (self._recorder.now() - began))

    def _hold_back(self) -> None:
        self._recorder.warn("a node is short of memory, so queues hold back and no replicas are added")
        self._tell([ShortOfMemory()])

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
            must_finish = self._graph[stage].stateful or self._scheduler.has_checkpoints
            with contextlib.nullcontext() if must_finish else self._signals.abandonable():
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
            self._delivery.hear(reply)
            self._tell([reply.event])

    def _interrupt(self) -> None:
        specs = (self._graph[replica.stage] for replica in self._workers.live)
        if not self._scheduler.router.end and any(spec.stateful or spec.closes for spec in specs):
            self._recorder.note("saving state; press Ctrl-C again to stop without it")
        self._tell([Interrupt()])
