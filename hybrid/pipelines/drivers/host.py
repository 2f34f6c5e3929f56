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

from hybrid.cluster.frameworks import cap_gpu_memory
from hybrid.cluster.machine import is_short_of_memory
from hybrid.cluster.needs import first_problem
from hybrid.cluster.utilisation import Sample, Sampler
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.drivers.blueprint import Blueprint, Role
from hybrid.pipelines.drivers.packing import PackingError, Router, pack
from hybrid.pipelines.scheduler.messages import (
    Call,
    Fault,
    Parcel,
    Published,
    Ready,
    ReplicaId,
    Result,
    Returned,
    SetupFailed,
    WorkerEvent,
)
from hybrid.pipelines.stage import Artifacts, Context, Done, Effects, Failed, Joined, Many, Split, Stop
from hybrid.runs.content import content_id
from hybrid.runs.files import as_bytes
from hybrid.runs.folder import check_artifact_name
from hybrid.runs.plain import untagged

_MOST_PRINTED = 1 << 16
_MEMORY_SECONDS = 0.5
_PLAIN = Router({}, {})


@dataclass
class Report:
    """An event for the scheduler, with what only the run folder and the user care about."""

    event: WorkerEvent
    figures: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    printed: str = ""
    gpu_samples: list[Sample] = field(default_factory=list)
    state: bytes | None = None
    state_files: dict[str, bytes] = field(default_factory=dict)
    is_short_of_memory: bool = False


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
    is_plain = isinstance(error, UsageError | HybridError | PackingError)
    message = str(error) if is_plain else f"{type(error).__name__}: {error}"
    return Fault(message, "".join(traceback.format_exception(error)), isinstance(error, UsageError))


class Host:
    """`own_process` is false inline. Without `copy`, a report must be sent before the next call."""

    def __init__(self, own_process: bool, copy: bool) -> None:
        self._own_process, self._copy = own_process, copy
        self._scopes: dict[int, _ScopeView] = {}
        self._printed = io.StringIO()
        self._memory_checked = -math.inf
        if own_process:
            sys.stdout, sys.stderr = _Capture(sys.stdout, self._printed), _Capture(sys.stderr, self._printed)

    def setup(
        self, blueprint: Blueprint, replica: ReplicaId, state: bytes | None, rendezvous: tuple[str, int] | None = None
    ) -> Report:
        place = blueprint.place
        self._sampler = Sampler(math.ceil(place.gpus)) if place.gpus else None
        self._context = Context(
            replica=replica.number,
            replicas=place.most * place.members,
            rendezvous=rendezvous,
            restarts=replica.restarts,
            threads=place.threads,
            device=place.device,
            seed=blueprint.seed,
        )
        try:
            if self._own_process:
                if 0 < place.gpus < 1:
                    cap_gpu_memory(place.gpus)
                blueprint.surroundings.enter()
            if problem := first_problem(blueprint.needs):
                raise UsageError(f"node {socket.gethostname()} {problem}")
            self.role: Role = blueprint.role.unpack(writable=True)
            if hasattr(self.role.stage, "setup"):
                self.role.stage.setup(self._context)
            if state is not None:
                self.role.stage.restore(state)
            return self._report(Ready(replica, self._published()))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
            return self._report(SetupFailed(replica, fault_of(error)))

    def call(self, call: Call) -> Report:
        began = time.perf_counter()
        event = Returned(call.replica, 0.0)
        if call.inputs is not None:
            try:
                event.results = self._run(call, call.inputs)
                event.published, event.weight = self._published(), self._context.effects.weight
                if any(one.stop or one.done or (one.fault and self.role.is_source) for one in event.results):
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
        report = self._report(event)
        report.state, report.state_files = state, files
        if time.monotonic() - self._memory_checked >= _MEMORY_SECONDS:
            self._memory_checked, report.is_short_of_memory = time.monotonic(), is_short_of_memory()
        return report

    def _run(self, call: Call, inputs: list[Any]) -> list[Result]:
        for number in call.forget:
            self._scopes.pop(number, None)
        view = self._scopes.setdefault(call.scope, _ScopeView())
        if call.shared is not None:
            view.shared = call.shared.unpack()
        view.feedback |= {name: (version, packed.unpack()) for name, (version, packed) in call.feedback.items()}
        if view.ended:
            # This call was sent before the driver knew. Running it would take a stage past its own stop.
            return []
        self._context.shared, self._context.state, self._context.feedback = view.shared, view.state, view.feedback

        role = self.role
        returned = role.stage([_open(one) for one in inputs]) if role.takes_batch else role.stage()
        values = [returned] if role.is_source else _one_each(returned, len(inputs))
        return [self._result(value) for value in values]

    def _result(self, value: Any) -> Result:
        contents: dict[str, bytes] = {}
        try:
            while isinstance(value, Artifacts):
                contents |= _contents(value.files)
                value = value.result
            result = self._interpret(value)
        except (PackingError, ValueError) as error:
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
            return Result([] if value.value is None else [_PLAIN.parcel(value.value, self._copy)], stop=True)
        if isinstance(value, Done):
            if not role.is_source:
                raise PackingError("only a source may return Done")
            return Result(done=True)
        if role.carries_parts:
            if isinstance(value, Many | Split):
                raise PackingError(f"a part of a join must give one value, not {type(value).__name__}")
            return Result([role.outputs.parcel(value, self._copy)])
        if value is None:
            return Result()
        if isinstance(value, Split) != (role.whole is not None):
            raise PackingError("a stage must return Split if, and only if, a later stage joins it")
        if role.whole:
            return Result([self._part(part) for part in value.parts], role.whole.parcel(value.whole))
        if isinstance(value, Many):
            # A generator may fill one array again and again.
            return Result([role.outputs.parcel(one) for one in value.values])
        return Result([role.outputs.parcel(value, self._copy)])

    def _part(self, value: Any) -> Parcel:
        parcel = self.role.outputs.parcel(value)
        parcel.digest = content_id(value)
        return parcel

    def _published(self) -> list[Published]:
        published = []
        for name, value, score in self._context.effects.published:
            if name not in self.role.publishes:
                raise UsageError(f'it publishes "{name}", but no .feedback() names it as a publisher of that')
            packed = pack(value)
            published.append(Published(name, Parcel(packed, packed.size), score))
        return published

    def _save(self) -> tuple[bytes, dict[str, bytes]]:
        saved = self.role.stage.save()
        files, state = (saved.files, saved.result) if isinstance(saved, Artifacts) else ({}, saved)
        if not isinstance(state, bytes):
            raise UsageError(f"save() must return bytes, not {type(state).__name__}")
        return state, _contents(files)

    def _report(self, event: Ready | SetupFailed | Returned) -> Report:
        effects, self._context.effects = self._context.effects, Effects()
        printed = self._printed.getvalue()
        self._printed.seek(0)
        self._printed.truncate()
        figures = json.loads(json.dumps(effects.figures, default=untagged)) if effects.figures else []
        samples = self._sampler.take() if self._sampler else []
        return Report(event, figures, [str(text) for text in effects.warnings], printed, samples)


def _open(payload: Any) -> Any:
    if isinstance(payload, list):
        return Joined(payload[0].unpack(), [part.unpack() for part in payload[1:]])
    return payload.unpack()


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
            raise PackingError(f"the artifact {name!r} must be bytes or text, not {type(data).__name__}")
    return {str(name): as_bytes(data) for name, data in files.items()}
