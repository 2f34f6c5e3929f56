"""The worker's side of a replica: it calls the stage and puts what came of it in the scheduler's terms."""

import hashlib
import io
import json
import math
import socket
import sys
import time
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybrid.accelerators.environment import cap_gpu_memory
from hybrid.cluster.gpu_monitor import Sample, Sampler
from hybrid.cluster.machine import is_short_of_memory
from hybrid.cluster.requirements import first_problem
from hybrid.errors import HybridError, UsageError
from hybrid.files import as_bytes
from hybrid.pipelines.scheduler.messages import (
    Call,
    Envelope,
    Fault,
    Published,
    Ready,
    ReplicaId,
    Result,
    Returned,
    SetupFailed,
    WorkerEvent,
)
from hybrid.pipelines.stage import Artifacts, Context, Done, Effects, Failed, Joined, Many, Split, Stop
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError, serialize
from hybrid.pipelines.worker.spec import Role, WorkerSpec
from hybrid.runs.codec import untagged
from hybrid.runs.fingerprint import value_id
from hybrid.runs.folder import check_artifact_name
from hybrid.runs.source import users_modules
from hybrid.runs.writes import take_writes, watch_writes

_MOST_PRINTED = 1 << 16
_MEMORY_SECONDS = 0.5
_PLAIN = EnvelopeMaker({}, {})


@dataclass
class WorkerReply:
    """An event for the scheduler, with what only the run folder and the user care about."""

    event: WorkerEvent
    figures: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    printed: str = ""
    gpu_samples: list[Sample] = field(default_factory=list)
    state: bytes | None = None
    state_files: dict[str, bytes] = field(default_factory=dict)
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


class _Capture:
    """Keeps what a stage prints for the driver to show, and is the real stream in every other way."""

    def __init__(self, stream: Any, text: io.StringIO) -> None:
        self._stream, self._text = stream, text

    def write(self, text: str) -> int:
        return self._text.write(text) if self._text.tell() < _MOST_PRINTED else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def fault_of(error: BaseException) -> Fault:
    is_plain = isinstance(error, UsageError | HybridError | SerializationError)
    message = str(error) if is_plain else f"{type(error).__name__}: {error}"
    return Fault(message, "".join(traceback.format_exception(error)), isinstance(error, UsageError))


class StageRunner:
    """`own_process` is false inline. Without `copy`, a report must be sent before the next call."""

    def __init__(self, own_process: bool, copy: bool) -> None:
        self._own_process, self._copy = own_process, copy
        self._scopes: dict[int, _ScopeView] = {}
        self._printed = io.StringIO()
        self._memory_checked = -math.inf
        self._modules = set(sys.modules)
        if own_process:
            sys.stdout, sys.stderr = _Capture(sys.stdout, self._printed), _Capture(sys.stderr, self._printed)

    def setup(
        self,
        worker_spec: WorkerSpec,
        replica: ReplicaId,
        state: bytes | None,
        rendezvous: tuple[str, int] | None = None,
    ) -> WorkerReply:
        resources = worker_spec.resources
        watch_writes(worker_spec.watched)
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
            if problem := first_problem(worker_spec.needs):
                raise UsageError(f"node {socket.gethostname()} {problem}")
            self.role: Role = worker_spec.role.deserialize(writable=True)
            if hasattr(self.role.stage, "setup"):
                self.role.stage.setup(self._context)
            if state is not None:
                self.role.stage.restore(state)
            return self._reply(Ready(replica, self._published()))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
            return self._reply(SetupFailed(replica, fault_of(error)))

    def call(self, call: Call) -> WorkerReply:
        began = time.perf_counter()
        event = Returned(call.replica, 0.0)
        if call.inputs is not None:
            try:
                event.results = self._run(call, call.inputs)
                event.published, event.weight = self._published(), self._context.effects.weight
                if any(
                    result.stop or result.done or (result.fault and self.role.is_source) for result in event.results
                ):
                    self._scopes[call.scope].ended = True
            except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
                event.results, event.fault = (), fault_of(error)
        state = None
        files: dict[str, bytes] = {}
        if call.save and not event.fault:
            try:
                state, files = self._save()
            except Exception as error:  # noqa: BLE001 - It goes to the driver whole.
                event.save_fault = fault_of(error)
        event.seconds = time.perf_counter() - began
        reply = self._reply(event)
        reply.state, reply.state_files = state, files
        if time.monotonic() - self._memory_checked >= _MEMORY_SECONDS:
            self._memory_checked, reply.is_short_of_memory = time.monotonic(), is_short_of_memory()
        return reply

    def _run(self, call: Call, inputs: list[Any]) -> list[Result]:
        for number in call.forget:
            self._scopes.pop(number, None)
        view = self._scopes.setdefault(call.scope, _ScopeView())
        if call.shared is not None:
            view.shared = call.shared.deserialize()
        view.feedback |= {
            name: (version, serialized.deserialize()) for name, (version, serialized) in call.feedback.items()
        }
        if view.ended:
            # This call was sent before the driver knew. Running it would take a stage past its own stop.
            return []
        self._context.shared, self._context.state, self._context.feedback = view.shared, view.state, view.feedback

        role = self.role
        returned = role.stage([_open(payload) for payload in inputs]) if role.takes_batch else role.stage()
        values = [returned] if role.is_source else _one_each(returned, len(inputs))
        return [self._result(value) for value in values]

    def _result(self, value: Any) -> Result:
        contents: dict[str, bytes] = {}
        try:
            while isinstance(value, Artifacts):
                contents |= _contents(value.files)
                value = value.result
            result = self._interpret(value)
        except (SerializationError, ValueError) as error:
            return Result(fault=fault_of(error))
        if contents:
            result.contents = contents
            result.files = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        return result

    def _interpret(self, value: Any) -> Result:
        role = self.role
        if isinstance(value, Failed):
            return Result(fault=Fault(str(value.reason)))
        if isinstance(value, Stop):
            return Result([] if value.value is None else [_PLAIN.wrap(value.value, self._copy)], stop=True)
        if isinstance(value, Done):
            if not role.is_source:
                raise SerializationError("only a source may return Done")
            return Result(done=True)
        if role.carries_parts:
            if isinstance(value, Many | Split):
                raise SerializationError(f"a part of a join must give one value, not {type(value).__name__}")
            return Result([role.outputs.wrap(value, self._copy)])
        if value is None:
            return Result()
        if isinstance(value, Split) != (role.whole is not None):
            raise SerializationError("a stage must return Split if, and only if, a later stage joins it")
        if role.whole:
            return Result([self._part(part) for part in value.parts], role.whole.wrap(value.whole))
        if isinstance(value, Many):
            # A generator may fill one array again and again.
            return Result([role.outputs.wrap(item) for item in value.values])
        return Result([role.outputs.wrap(value, self._copy)])

    def _part(self, value: Any) -> Envelope:
        envelope = self.role.outputs.wrap(value)
        envelope.digest = value_id(value)
        return envelope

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
        return state, _contents(files)

    def _reply(self, event: Ready | SetupFailed | Returned) -> WorkerReply:
        effects, self._context.effects = self._context.effects, Effects()
        printed = self._printed.getvalue()
        self._printed.seek(0)
        self._printed.truncate()
        figures = json.loads(json.dumps(effects.figures, default=untagged)) if effects.figures else []
        samples = self._sampler.take() if self._sampler else []
        return WorkerReply(
            event,
            figures,
            [str(text) for text in effects.warnings],
            printed,
            samples,
            imported=self._imported(),
            wrote=take_writes(),
        )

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
        raise UsageError(f"a stage must return a list with one result per item, not {type(returned).__name__}")
    values = list(returned)
    if len(values) != count:
        raise UsageError(
            f"a stage must return one result per item, and gave {len(values)} for {count}: use None or Many(...)"
        )
    return values


def _contents(files: Mapping[str, bytes | str]) -> dict[str, bytes]:
    for name, data in files.items():
        check_artifact_name(str(name))
        if not isinstance(data, bytes | str):
            raise SerializationError(f"the artifact {name!r} must be bytes or text, not {type(data).__name__}")
    return {str(name): as_bytes(data) for name, data in files.items()}
