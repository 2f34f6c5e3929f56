"""A run's settings and small inputs, packed for a job."""

import functools
import getpass
import hashlib
import io
import json
import os
import re
import socket
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid import registry
from hybrid.buckets.urls import url_of
from hybrid.console import say, visible
from hybrid.errors import UsageError
from hybrid.pipelines import Command
from hybrid.pipelines.worker.imports import needed_files
from hybrid.runs.config import config_fields
from hybrid.runs.config_file import simple
from hybrid.runs.folder import check_run_folder
from hybrid.runs.outputs import Outputs
from hybrid.runs.source import files_of
from hybrid.submit.outputs import files_in
from hybrid.submit.protocol import (
    DATES,
    FILES,
    ORDER,
    SEED,
    STANDARD_INPUT,
    Destination,
    RunOrder,
    history,
    mark,
    marker_of,
    order_text,
)

# Ray's server takes 100 MiB.
MOST_BYTES = 96 << 20
_ENTRY_BYTES = 128
_MOST_LISTED = 200
_LIMIT = f"a job carries {MOST_BYTES >> 20} MiB"


@dataclass(frozen=True)
class Submission:
    """`hybrid run PIPELINE` with some settings."""

    pipeline: str
    command: Command
    settings: Mapping[str, Any]
    """Converted to their fields' types."""
    standard_input: bytes | None = None
    paths: Sequence[Path] = ()
    """Those that a notebook's pipeline holds. Each may be an input or an output."""

    @property
    def quiet(self) -> bool:
        return bool(self.settings.get("quiet"))


@dataclass
class Package:
    archive: bytes
    out: Path | None
    outputs: list[Path]
    """Other paths on this machine that the run may write."""
    kept: str | None
    """Where the head node will keep the run folder, as far as is known here."""


@dataclass
class _Input:
    path: Path
    files: dict[str, Path | bytes] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, source: Path | bytes) -> None:
        self.files[name] = source
        self.size += (
            _ENTRY_BYTES + 2 * len(name) + (len(source) if isinstance(source, bytes) else source.stat().st_size)
        )


def pack(job: str, submission: Submission, also: Sequence[Path], fetch: bool) -> Package:
    """Creates the run folder, if it is to be brought back."""
    try:
        return _Packer(job, submission, fetch).pack(also)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None


class _Packer:
    def __init__(self, job: str, submission: Submission, fetch: bool) -> None:
        self._submission, self._command, self._fetch = submission, submission.command, fetch
        # A user's own pipeline does not say which of its paths are outputs, so any may be.
        self._is_users = submission.pipeline not in registry.PIPELINES
        self._order = RunOrder(job, submission.pipeline, {}, str(Path.cwd()))
        self._out = _located(out) if (out := submission.settings.get("out")) and not url_of(out) else None
        self._needed: list[_Input] = []
        self._optional: dict[Path, _Input] = {}
        self._outputs: list[Path] = []
        self._sent: dict[str, Path | bytes] = {}
        self._room = MOST_BYTES

    def pack(self, also: Sequence[Path]) -> Package:
        command, order, fields = self._command, self._order, config_fields(self._command.config)
        settings = dict(self._submission.settings)
        order.pipeline = self._code(self._submission.pipeline)
        self._needed += [self._gather(_located(path), is_model=True) for path in also]
        for path in map(_located, self._submission.paths):
            self._outputs.append(path)
            if path.exists():
                self._needed.append(self._gather(path, is_model=True))
            else:
                self._make_room_for(path)
        if self._submission.standard_input is not None:
            self._needed.append(call := _Input(Path("the pipeline with its items")))
            call.add(STANDARD_INPUT, self._submission.standard_input)
        for name, value in sorted(settings.items(), key=lambda pair: pair[0] in command.outputs):
            if name in command.code:
                settings[name] = self._code(value)
            elif value and (fields[name].kind is Path or name in command.paths):
                settings[name] = _each(value, functools.partial(self._path, name, fields[name].flag))
        for given in self._needed:
            if not self._take(given):
                raise UsageError(f"{_relative(given.path)} is too large to send: {_LIMIT} in all")
        if self._out and self._fetch:
            order.out = self._destination(self._out)
        for given in sorted(self._optional.values(), key=lambda given: given.size):
            if not self._take(given):
                self._leave(given.path)
        order.settings = {name: simple(_each(value, self._final)) for name, value in settings.items()}
        if self._out and order.out and order.out.history[0]:
            sent_inputs = (given.path for given in (*self._needed, *self._optional.values()))
            inner = (path for path in sent_inputs if self._out in path.parents and str(path) not in order.left)
            order.out.inputs = [str(path.relative_to(self._out)) for path in inner]
            order.out.is_seeded = self._take(_seed(self._out))
        sent = (name.removeprefix(FILES) for name in self._sent if name.startswith(FILES) and not name.endswith("/"))
        if names := sorted(_relative(Path(name)) for name in sent):
            more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
            say(f"sending {visible(', '.join(names[:_MOST_LISTED]))}{more}", self._submission.quiet)
        archive = self._zip()
        if self._out and order.out and not (order.out.is_new and settings.get("dry_run")):
            self._out.mkdir(parents=True, exist_ok=True)
            (self._out / order.out.marker).touch()
        kept = order.out.kept if order.out else order.settings["out"] if self._out else None
        return Package(archive, self._out if order.out else None, self._outputs, kept)

    def _code(self, target: str) -> str:
        file, _, name = (f"{target}:" if target.endswith(".py") else target).rpartition(":")
        is_module = not file.endswith(".py")
        path = files_of(file, Path.cwd()).get(file) if is_module else Path(file).expanduser().resolve()
        if path is None or (is_module and file.startswith("hybrid.")):
            return target
        if not path.is_file():
            raise UsageError(f"{file}: no such Python file")
        self._needed.append(code := _Input(path))
        entries, folder = (files_of(file, Path.cwd()).values(), Path.cwd()) if is_module else ([path], path.parent)
        for module in needed_files(entries, folder):
            code.add(f"{FILES}{module}", module)
        return target if is_module else f"{_relative(path)}:{name}".removesuffix(":")

    def _path(self, setting: str, flag: str, value: Path | str) -> Any:
        """What the job is given in place of a path. An `_Input` is a placeholder until we know if it fits."""
        if url := url_of(value):
            return url
        command, path = self._command, _located(Path(value))
        if setting in command.on_cluster or (not self._fetch and setting in ("out", *command.outputs)):
            self._order.on_head.append(setting)
            return value
        if setting == "out":
            return _relative(path)
        if str(value) == "-" and setting in command.outputs:
            raise UsageError(f"{flag} -: a job's standard output is its log; name a file, which is brought back")
        if str(value) == "-":
            self._needed.append(stream := _Input(Path("standard input")))
            stream.add(STANDARD_INPUT, sys.stdin.buffer.read(MOST_BYTES + 1))
            return value
        if setting in command.outputs:
            if not path.parent.is_dir() or path.is_dir():
                raise UsageError(f"{flag} {value}: name a file in a folder that exists on this machine")
            if path in self._optional:
                raise UsageError(f"{flag} {value}: this is an input; name another file")
        elif not path.exists():
            if isinstance(value, str) or value.is_absolute():
                return value
            if not self._is_users:
                raise UsageError(f"{value}: no such file or folder; give one that is on the cluster by its full path")
        if setting in command.outputs or self._is_users:
            self._outputs.append(path)
        if setting in command.outputs or not path.exists():
            self._make_room_for(path)
            return _relative(path)
        if path not in self._optional:
            self._optional[path] = self._gather(path, is_model=setting in command.models)
        return self._optional[path]

    def _make_room_for(self, output: Path) -> None:
        if output.parent.is_dir():
            self._sent[f"{FILES}{output.parent}/"] = b""

    def _final(self, value: Any) -> Any:
        if not isinstance(value, _Input):
            return value
        return str(value.path) if str(value.path) in self._order.left else f"./{_relative(value.path)}"

    def _gather(self, path: Path, is_model: bool) -> _Input:
        """Stops counting once it is clear that there is too much."""
        found, mode = _Input(path), path.stat().st_mode
        if stat.S_ISDIR(mode):
            found.add(f"{FILES}{path}/", b"")
            for file in self._walk(path, set()):
                found.add(f"{FILES}{file}", file)
                if found.size > MOST_BYTES:
                    break
        elif stat.S_ISREG(mode):
            for file in (path, *(registry.companions(path) if is_model else ())):
                found.add(f"{FILES}{file}", file)
        else:
            # A pipe must be sent, since the cluster cannot have a copy of it.
            with path.open("rb") as stream:
                found.add(f"{FILES}{path}", stream.read(MOST_BYTES + 1))
            self._needed.append(found)
        return found

    def _walk(self, folder: Path, above: set[Path]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            return
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name == "__pycache__" or path == self._out:
                continue
            if path.is_dir():
                yield from self._walk(path, above | {real})
            elif path.is_file():
                yield path

    def _take(self, given: _Input) -> bool:
        new = _Input(given.path)
        for name in given.files.keys() - self._sent.keys():
            new.add(name, given.files[name])
        if new.size > self._room:
            return False
        self._room -= new.size
        self._sent |= given.files
        return True

    def _leave(self, path: Path) -> None:
        self._order.left[str(path)] = path.stat().st_size if path.is_file() else None
        say(f"not sending {path}, since {_LIMIT}: the cluster must have it there", self._submission.quiet)

    def _destination(self, out: Path) -> Destination:
        if out == Path.cwd() or out in Path.cwd().parents:
            raise UsageError(f"--out {_relative(out)}: a job's run folder cannot hold the working folder; name another")
        if out.exists():
            check_run_folder(Path(_relative(out)))
        owner = f"{user_name()}@{socket.gethostname()}:{out}"
        kept = re.sub(r"[^\w.-]", "_", out.name)[:60] + "-" + hashlib.sha256(os.fsencode(owner)).hexdigest()[:10]
        return Destination(str(out), kept, marker_of(self._order.job), not out.exists(), mark(history(out)))

    def _zip(self) -> bytes:
        entries = {ORDER: order_text(self._order).encode(), f"{FILES}{Path.cwd()}/": b"", **self._sent}
        entries = {name.replace("//", "/"): source for name, source in entries.items()}
        files = ((name, file) for name, file in entries.items() if isinstance(file, Path) and name.startswith(FILES))
        return zipped(entries | {DATES: json.dumps({name: file.stat().st_mtime_ns for name, file in files}).encode()})


def _seed(out: Path) -> _Input:
    """A run folder, with those of its hidden files that a run wrote."""
    found, outputs = _Input(out), Outputs(out)
    for name, file in files_in(out):
        if "/." not in f"/{name}" or outputs.is_a_runs(name):
            found.add(f"{SEED}/{name}", file)
        if found.size > MOST_BYTES:
            break
    return found


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have only a number.
        return str(os.getuid())


def zipped(entries: Mapping[str, Path | bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, source in entries.items():
            if re.search(r"[\\\ud800-\udfff]", name):
                shown = ascii(name.removeprefix(FILES))
                raise UsageError(f"{shown}: Ray cannot send a name that has a backslash or is not UTF-8; rename it")
            if isinstance(source, bytes):
                archive.writestr(name, source)
            else:
                archive.write(source, name)
    return packed.getvalue()


def _each(value: Any, change: Any) -> Any:
    return [change(part) for part in value] if isinstance(value, list | tuple) else change(value)


def _located(path: Path) -> Path:
    """The absolute path. Symlinks are resolved only if a ".." passes through one."""
    plain = Path(os.path.normpath(path.absolute()))
    return plain if os.path.realpath(plain) == os.path.realpath(path) else Path(os.path.realpath(path))


def _relative(path: Path) -> str:
    return os.path.relpath(path)
