"""What a stage returned, in the scheduler's terms. Outputs that do not fit in one call wait here as streams."""

import hashlib
import itertools
import math
import operator
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hybrid.buckets.urls import is_input_copy
from hybrid.errors import HybridError, UsageError
from hybrid.files import as_bytes
from hybrid.pipelines.scheduler.messages import Envelope, Fault, Result
from hybrid.pipelines.stage import Artifacts, Done, Failed, Many, Row, Split, Stop
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError
from hybrid.pipelines.worker.spec import Role
from hybrid.runs.folder import check_artifact_name

_PLAIN = EnvelopeMaker({}, {})
_STREAM_SECONDS = 0.05
_END = object()


@dataclass(frozen=True)
class Raised:
    """Stands for the result of an item that raised by itself."""

    fault: Fault


class Miss:
    """What a cache's reader gives for an item that it cannot read."""


def fault_of(error: BaseException) -> Fault:
    is_plain = isinstance(error, UsageError | HybridError | SerializationError)
    message = str(error) if is_plain else f"{type(error).__name__}: {error}"
    if isinstance(error, FileNotFoundError) and is_input_copy(error.filename):
        message += "; a node has a copy only of what its stage `needs`: list it there, or read it by hybrid.data.files"
    return Fault(message, "".join(traceback.format_exception(error)), isinstance(error, UsageError))


def artifact_contents(files: Mapping[str, bytes | str]) -> dict[str, bytes]:
    for name, data in files.items():
        try:
            check_artifact_name(str(name))
        except ValueError as error:
            raise SerializationError(str(error)) from None
        if not isinstance(data, bytes | str):
            raise SerializationError(f"the artifact {name!r} must be bytes or text, not {type(data).__name__}")
    return {str(name): as_bytes(data) for name, data in files.items()}


@dataclass
class _Stream:
    values: Iterator[Any]
    next_number: int = 0


class ResultMaker:
    """Call `begin` for each call. A budget keeps a call from holding much memory, or the next stage waiting."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count()
        self.begin(0)

    def begin(self, items: int) -> None:
        outputs, size = self._role.room or (math.inf, math.inf)
        self._outputs_left, self._bytes_left = outputs + items - 1, size
        self._seconds_left = _STREAM_SECONDS if self._role.room else math.inf

    @property
    def is_spent(self) -> bool:
        return self._outputs_left <= 0 or self._bytes_left <= 0 or self._seconds_left <= 0

    def make(self, value: Any, copy: bool) -> Result:
        """Without `copy`, the result must be sent before the stage runs again."""
        contents: dict[str, bytes] = {}
        try:
            return _with_files(self._interpret(self._unpack(value, contents), contents, copy), contents)
        except SerializationError as error:
            return Result(fault=fault_of(error))

    def resume(self, number: int) -> Result:
        contents: dict[str, bytes] = {}
        return _with_files(self._pull(self._streams.pop(number), contents), contents)

    def abandon(self, number: int) -> None:
        del self._streams[number]

    def _unpack(self, value: Any, contents: dict[str, bytes]) -> Any:
        while isinstance(value, Artifacts):
            contents |= (files := artifact_contents(value.files))
            self._bytes_left -= sum(map(len, files.values()))
            value = value.result
        return value

    def _wrap(self, value: Any, copy: bool = True) -> Envelope:
        envelope = self._role.outputs.wrap(value, copy)
        self._outputs_left -= 1
        self._bytes_left -= envelope.size
        return envelope

    def _interpret(self, value: Any, contents: dict[str, bytes], copy: bool) -> Result:
        role = self._role
        if isinstance(value, Raised):
            return Result(fault=value.fault, may_retry=True)
        if isinstance(value, Miss):
            return Result(is_miss=True)
        if isinstance(value, Failed):
            return Result(fault=Fault(str(value.reason)))
        if isinstance(value, Stop):
            return Result([] if value.value is None else [_PLAIN.wrap(value.value, copy)], stop=True)
        if isinstance(value, Done):
            if not role.is_source:
                raise SerializationError("only a source may return Done")
            return Result(done=True)
        if role.carries_parts:
            if isinstance(value, Many | Split):
                raise SerializationError(f"a part of a join must give one value, not {type(value).__name__}")
            return Result([self._wrap(value, copy)])
        if value is None:
            return Result()
        if isinstance(value, Split) != (role.whole is not None):
            raise SerializationError("a stage must return Split if, and only if, a later stage joins it")
        if role.whole:
            return Result([self._wrap(part) for part in value.parts], role.whole.wrap(value.whole))
        if isinstance(value, Many):
            return self._pull(_Stream(iter(value.values)), contents)
        return Result([self._wrap(value, copy)])

    def _pull(self, stream: _Stream, contents: dict[str, bytes]) -> Result:
        outputs: list[Envelope] = []
        bad_rows: list[tuple[int | None, Fault]] = []
        try:
            while not self.is_spent or not operator.length_hint(stream.values, 1):
                began = time.perf_counter()
                if (value := next(stream.values, _END)) is _END:
                    return Result(outputs, bad_rows=bad_rows)
                self._seconds_left -= time.perf_counter() - began
                row, value = (value.number, value.value) if isinstance(value, Row) else (None, value)
                number = max(row or 0, stream.next_number)
                stream.next_number = number + 1
                has_files, value = isinstance(value, Artifacts), self._unpack(value, contents)
                if isinstance(value, Failed | Raised):
                    bad_rows.append((row, value.fault if isinstance(value, Raised) else Fault(str(value.reason))))
                    self._outputs_left -= 1
                elif value is not None or not has_files:
                    # It is copied, since a generator may fill one array again and again.
                    outputs.append(self._wrap(value))
                    outputs[-1].number = number
        except (Exception, SystemExit) as error:
            if not self._role.room and not isinstance(error, SerializationError):
                raise
            contents.clear()
            return Result(fault=fault_of(error), may_retry=not isinstance(error, SerializationError))
        self._streams[key := next(self._numbers)] = stream
        return Result(outputs, bad_rows=bad_rows, stream=key, next_number=stream.next_number)


def _with_files(result: Result, contents: dict[str, bytes]) -> Result:
    if contents:
        result.contents = contents
        result.files = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    return result
