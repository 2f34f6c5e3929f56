"""The worker's side of a replica: it sets the stage up, calls it, and reports."""

import contextlib
import copy
import dataclasses
import faulthandler
import json
import math
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.accelerators.environment import cap_gpu_memory
from hybrid.cluster.gpu_monitor import Sample, Sampler
from hybrid.cluster.limits import is_short_of_memory
from hybrid.cluster.requirements import first_problem
from hybrid.errors import HybridError, UsageError
from hybrid.jobpaths import is_lost_with_job
from hybrid.pipelines.graph import CALLS_AT_ONCE
from hybrid.pipelines.scheduler.messages import (
    Call,
    Envelope,
    Published,
    Ready,
    ReplicaId,
    Result,
    Returned,
    SetupFailed,
    WorkerEvent,
)
from hybrid.pipelines.stage import Artifacts, Context, Effects, Failed, Joined, Many, Row, Split
from hybrid.pipelines.worker.outputs import Raised, ResultMaker, artifact_contents, fault_of
from hybrid.pipelines.worker.per_item import EventLoop, PerItem
from hybrid.pipelines.worker.printed import Printed
from hybrid.pipelines.worker.serialization import serialize
from hybrid.pipelines.worker.spec import Role, WorkerSpec
from hybrid.runs import codec
from hybrid.runs.source import users_modules
from hybrid.runs.writes import take_writes, watch_folder, watch_writes

_MEMORY_SECONDS = 0.5
_UPLOADED_BYTES = 1 << 20
# The driver's clock starts a little before the call does.
_STACK_AT = 0.8


@dataclass
class WorkerReply:
    """An event for the scheduler, with what only the run folder and the user care about."""

    event: WorkerEvent
    figures: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    printed: str = ""
    log: str = ""
    gpu_samples: list[Sample] = field(default_factory=list)
    state: bytes | None = None
    state_files: dict[str, bytes] = field(default_factory=dict)
    is_checkpoint: bool = False
    cached: dict[str, bytes] = field(default_factory=dict)
    """Results for the stage's cache, by their items' digests."""
    is_short_of_memory: bool = False
    imported: list[str] = field(default_factory=list)
    """The user's modules that have been imported since the last reply."""
    wrote: list[str] = field(default_factory=list)


@dataclass
class _ScopeView:
    shared: Any = None
    state: dict[str, Any] = field(default_factory=dict)
    feedback: dict[str, tuple[int, Any]] = field(default_factory=dict)
    ended: bool = False


class StageRunner:
    """`own_process` is false inline. Without `copy`, a report must be sent before the next call."""

    def __init__(self, own_process: bool, copy: bool) -> None:
        self._own_process, self._copy = own_process, copy
        self._scopes: dict[int, _ScopeView] = {}
        self._printed = Printed() if own_process else None
        self._memory_checked = -math.inf
        self._modules = set(sys.modules)
        self._cached: dict[str, bytes] = {}
        self._lost_folder: str | None = None
        self.loop = EventLoop()

    def setup(
        self,
        worker_spec: WorkerSpec,
        replica: ReplicaId,
        state: bytes | None,
        rendezvous: tuple[str, int] | None = None,
    ) -> WorkerReply:
        resources = worker_spec.resources
        watch_writes(worker_spec.watched)
        self._bucket = worker_spec.bucket if self._own_process else None
        self._sampler = Sampler(math.ceil(resources.gpus)) if resources.gpus else None
        self._context = Context(
            replica=replica.number,
            replicas=resources.most * resources.members,
            rendezvous=rendezvous,
            restarts=replica.restarts,
            threads=resources.threads,
            device=resources.device,
            seed=worker_spec.seed,
        )
        try:
            if self._own_process:
                if 0 < resources.gpus < 1:
                    cap_gpu_memory(resources.gpus)
                worker_spec.imports.enter()
                if (sent := worker_spec.imports.sent) and is_lost_with_job(sent):
                    self._lost_folder = sent
                    watch_folder(sent)
            if problem := first_problem(worker_spec.needs):
                raise UsageError(f"node {socket.gethostname()} {problem}")
            self.role: Role = worker_spec.role.deserialize(writable=True)
            role, self._results = self.role, ResultMaker(self.role)
            self._function = PerItem(role.stage, self.loop, role.bisects) if role.per_item else role.stage
            if hasattr(role.stage, "setup"):
                self.loop.result(role.stage.setup(self._context))
            if state is not None:
                role.stage.restore(state)
            return self._reply(Ready(replica, self._published()))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
            return self._reply(SetupFailed(replica, fault_of(error)))

    def call(self, call: Call) -> WorkerReply:
        began = time.perf_counter()
        event = Returned(call.replica, 0.0)
        if call.inputs is not None:
            try:
                with self._stack_if_hung(len(call.inputs)):
                    event.results = self._run(call, call.inputs)
                self._upload_artifacts(event.results)
                event.published, event.weight = self._published(), self._context.effects.weight
                if any(
                    result.stop or result.done or (result.fault and self.role.is_source) for result in event.results
                ):
                    self._scopes[call.scope].ended = True
            except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
                event.results, event.fault = (), fault_of(error)
        state = None
        files: dict[str, bytes] = {}
        try:
            if call.close and isinstance(self.loop.result(self.role.stage.close()), Artifacts):
                raise UsageError("close() cannot return files, since each time would replace the last: use save()")
            if call.save and not event.fault:
                state, files = self._save()
        except Exception as error:  # noqa: BLE001 - It goes to the driver whole.
            event.save_fault = fault_of(error)
        event.seconds = time.perf_counter() - began
        reply = self._reply(event)
        reply.state, reply.state_files, reply.is_checkpoint = state, files, call.is_checkpoint
        reply.cached, self._cached = self._cached, {}
        if time.monotonic() - self._memory_checked >= _MEMORY_SECONDS:
            self._memory_checked, reply.is_short_of_memory = time.monotonic(), is_short_of_memory()
        return reply

    def _upload_artifacts(self, results: Iterable[Result]) -> None:
        """Large ones go straight to the bucket, since one machine's network would limit the whole cluster."""
        if not self._bucket:
            return
        from hybrid.buckets.commits import upload

        try:
            for result in results:
                for name, digest in (result.files or {}).items():
                    if len(data := result.contents[name]) >= _UPLOADED_BYTES:
                        result.contents[name] = upload(self._bucket, data, digest)
        except HybridError as error:
            self._context.warn(f"node {socket.gethostname()} sends its files through the driver, since {error}")
            self._bucket = None

    @contextlib.contextmanager
    def _stack_if_hung(self, items: int) -> Iterator[None]:
        """The driver ends a call that passes its time limit, so just before that its stack goes to the log."""
        if not (self._own_process and self.role.timeout):
            yield
            return
        limit = self.role.timeout * (max(items, 1) if self.role.has_set_batch else 1)
        faulthandler.dump_traceback_later(min(_STACK_AT * limit, 1e8), file=2)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _run(self, call: Call, inputs: list[Any]) -> list[Result]:
        role, results = self.role, self._results
        for number in call.abandoned:
            results.abandon(number)
        if not self._enter_scope(call):
            # This call was sent before the driver knew. Running it would take a stage past its own stop.
            return []
        results.begin(max(len(inputs), 1))
        if call.streams:
            return [results.resume(number) for number in call.streams]
        if role.is_source:
            returned = role.stage([_open(payload) for payload in inputs]) if role.takes_batch else role.stage()
            return [results.make(returned, self._copy)]
        if not inputs:
            # A gang's member with no share still takes part in the others' collectives.
            return _one_each(self._function([]), 0)
        made: list[Result] = []
        step = call.slice or len(inputs)
        if isinstance(self._function, PerItem) and self._function.has_awaited:
            step = len(inputs) if role.has_set_batch else CALLS_AT_ONCE
        elif role.one_at_a_time:
            step = 1
        # A stage may reuse its arrays from one slice to the next.
        must_copy = self._copy or step < len(inputs)
        while len(made) < len(inputs) and not (made and results.is_spent):
            part = slice(len(made), len(made) + step)
            items = list(call.digests[part]) if role.reads_cache else [_open(payload) for payload in inputs[part]]
            for value in _one_each(self._function(items), len(items)):
                digest = call.digests[len(made)] if call.digests and not role.reads_cache else None
                made.append(
                    self._make_and_cache(value, digest, must_copy) if digest else results.make(value, must_copy)
                )
        return made

    def _enter_scope(self, call: Call) -> bool:
        for number in call.forget:
            self._scopes.pop(number, None)
        view = self._scopes.setdefault(call.scope, _ScopeView())
        if call.shared is not None:
            view.shared = call.shared.deserialize()
        view.feedback |= {
            name: (version, serialized.deserialize()) for name, (version, serialized) in call.feedback.items()
        }
        self._context.shared, self._context.state, self._context.feedback = view.shared, view.state, view.feedback
        return not view.ended

    def _make_and_cache(self, value: Any, digest: str, must_copy: bool) -> Result:
        try:
            value, is_whole = _listed(value)
        except Exception as error:  # noqa: BLE001 - It goes to the driver whole.
            value, is_whole = Raised(fault_of(error)), False
        result = self._results.make(value, must_copy)
        if is_whole and not (result.fault or result.stop):
            try:
                self._cached[digest] = codec.dumps(value)
            except codec.NotPlainError as error:
                self._context.warn(f"some results are not cached, because {error}")
        return result

    def _published(self) -> list[Published]:
        published = []
        for name, value, score in self._context.effects.published:
            if name not in self.role.publishes:
                raise UsageError(f'it publishes "{name}", but no .feedback() names it as a publisher of that')
            serialized = serialize(value)
            published.append(Published(name, Envelope(serialized, serialized.size), score))
        return published

    def _save(self) -> tuple[bytes, dict[str, bytes]]:
        saved = self.role.stage.save()
        files, state = (saved.files, saved.result) if isinstance(saved, Artifacts) else ({}, saved)
        if not isinstance(state, bytes):
            raise UsageError(f"save() must return bytes, not {type(state).__name__}")
        return state, artifact_contents(files)

    def _reply(self, event: Ready | SetupFailed | Returned) -> WorkerReply:
        wrote = take_writes()
        if self._lost_folder and (lost := [path for path in wrote if path.startswith(self._lost_folder)]):
            place = os.path.relpath(Path(min(lost)).parent)
            self._context.warn(f'its files in "{place}" are not on the head node, and go with the job: use Artifacts')
        effects, self._context.effects = self._context.effects, Effects()
        reply = WorkerReply(event, warnings=list(map(str, effects.warnings)), wrote=wrote)
        reply.printed, reply.log = self._printed.take() if self._printed else ("", "")
        reply.figures = json.loads(json.dumps(effects.figures, default=codec.untagged)) if effects.figures else []
        reply.gpu_samples, reply.imported = self._sampler.take() if self._sampler else [], self._imported()
        return reply

    def _imported(self) -> list[str]:
        if len(sys.modules) == len(self._modules):
            return []
        before, self._modules = self._modules, set(sys.modules)
        return list(users_modules(self._modules - before))


def _open(payload: Any) -> Any:
    if isinstance(payload, list):
        return Joined(payload[0].deserialize(), [part.deserialize() for part in payload[1:]])
    return payload.deserialize()


def _one_each(returned: Any, count: int) -> list[Any]:
    if not isinstance(returned, Iterable) or isinstance(returned, str | bytes | Mapping):
        advice = ": add an async function with map()" if hasattr(returned, "__await__") else ""
        raise UsageError(f"a stage must return a list with one result per item, not {type(returned).__name__}{advice}")
    values = list(returned)
    if len(values) != count:
        raise UsageError(
            f"a stage must return one result per item, and gave {len(values)} for {count}: use None or Many(...)"
        )
    return values


def _listed(value: Any) -> tuple[Any, bool]:
    """A result with its generator drained, and whether nothing in it has failed."""
    if isinstance(value, Artifacts):
        result, is_whole = _listed(value.result)
        return Artifacts(dict(value.files), result), is_whole
    if isinstance(value, Split):
        return dataclasses.replace(value, parts=[copy.deepcopy(part) for part in value.parts]), True
    if isinstance(value, Many):
        # A generator may fill one array again and again.
        values = [copy.deepcopy(one) for one in value.values]
        return Many(values), not any(
            isinstance(one.value if isinstance(one, Row) else one, Failed | Raised) for one in values
        )
    return value, True
