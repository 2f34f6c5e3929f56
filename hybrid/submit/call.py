"""A call of `Pipeline.run` that is made on a cluster's head node: what is sent, what runs there, and what comes back.

The call is a pickle, as the cluster runs the sender's code anyway. The answer is not: the sender runs none of its.
"""

import io
import json
import linecache
import os
import pickle
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from hybrid.buckets.urls import named
from hybrid.data.listing import RemoteFile
from hybrid.errors import HybridError, UsageError
from hybrid.files import write_atomically
from hybrid.pipelines import Command, Interrupted, Outcome, Pipeline, RunConfig
from hybrid.pipelines.worker.imports import imported_by_main, needed_files
from hybrid.pipelines.worker.usercode import main_folder, send_to_workers
from hybrid.runs import codec
from hybrid.runs.config import run_config
from hybrid.runs.progress.display import DISPLAY
from hybrid.runs.progress.status import Status
from hybrid.runs.secrets import looks_secret

STATUS = "hybrid status: "
"""It begins a line of stdout that the sender draws as progress."""


@dataclass(frozen=True)
class Call:
    pipeline: Pipeline
    items: list[Any]
    shared: Any
    time_limit: float | None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what a resumed run needs of a notebook, and the files that the call names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: dict[str, type] = {}
        self.sources: dict[str, list[str]] = {}
        self.files: dict[Path, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, RemoteFile) and (name := _secret_option(value.storage_options)):
            raise UsageError(
                f"files(…, {name}=…) is a secret, and Ray would keep it on every node: give them their own"
            )
        if isinstance(value, Path) and (value.exists() or value.absolute().is_relative_to(Path.cwd())):
            if Path.cwd().is_relative_to(value.resolve()):
                raise UsageError(f"the pipeline has the Path {value}, which holds the working folder; name its files")
            self.files[value] = None
            return Path, (os.path.relpath(value),)
        if isinstance(value, type) and value.__module__ == "__main__":
            self.classes[value.__qualname__] = value
        if isinstance(value, types.FunctionType) and value.__module__ == "__main__":
            self.sources[value.__code__.co_filename] = linecache.getlines(value.__code__.co_filename)
        return super().reducer_override(value)


def _secret_option(options: dict[str, Any]) -> str | None:
    for name, value in options.items():
        if looks_secret(name, str(value)) or (isinstance(value, dict) and _secret_option(value)):
            return name
    return None


def packed(call: Call) -> tuple[bytes, list[Path], list[Path]]:
    """With the modules that must go with it, and the paths on this machine that it holds."""
    folder = main_folder()
    modules = needed_files(imported_by_main(folder), folder) if folder else []
    pickler = _Pickler(body := io.BytesIO())
    try:
        pickler.dump(call)
        pickler.dump((dict(pickler.classes), dict(pickler.sources)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"the pipeline or an item cannot be pickled ({error}): make such things in setup()") from None
    head = {
        "python": _python(),
        "folder": folder and os.path.relpath(folder),
        "modules": [*map(os.path.relpath, modules)],
    }
    return f"{json.dumps(head)}\n".encode() + body.getvalue(), list(modules), list(pickler.files)


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _unpacked(file: Any) -> Call:
    head = json.loads(file.readline())
    if head["python"] != _python():
        raise UsageError(f"the cluster has Python {_python()}, and the sender {head['python']}: use the same")
    if head["folder"]:
        send_to_workers([Path(name).resolve() for name in head["modules"]], Path(head["folder"]).resolve())
    unpickler = pickle.Unpickler(file)
    try:
        call, (classes, sources) = unpickler.load(), unpickler.load()
    except ImportError as error:
        raise UsageError(f"the head node lacks a package ({error}): install it there, or name it in pip=") from None
    vars(sys.modules["__main__"]).update(classes)
    linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})
    return call  # type: ignore[no-any-return]


class _Relay:
    def show(self, status: Status) -> float:
        print(f"\n{STATUS}{json.dumps(codec.encode(status))}\n", end="", flush=True)
        return min(max(1.0, status.seconds / 100), 30.0)

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class CallConfig(RunConfig):
    answer: Path


def _run(config: CallConfig) -> int:
    common = run_config(config)
    DISPLAY.set(_Relay())
    code = 0
    try:
        call = _unpacked(sys.stdin.buffer)
        try:
            run = call.pipeline.run(call.items, common, shared=call.shared, time_limit=call.time_limit)
        except Interrupted as interrupt:
            run, code = interrupt.run, 130
        data = codec.dumps({"status": run.status, "summary": run.summary})
        data += b"".join(_outcome(outcome, named(config.out)) for outcome in run.outcomes)
    except HybridError as error:
        code = 2 if isinstance(error, UsageError) else 1
        data = codec.dumps({"error": str(error), "notes": getattr(error, "__notes__", [])})
    write_atomically(config.answer, data)
    return code


def _outcome(outcome: Outcome, out: str) -> bytes:
    try:
        return codec.dumps(outcome)
    except codec.NotPlainError as error:
        advice = f"return plain data, or write files to {out} with Artifacts"
        raise UsageError(f"the results of {outcome.name} cannot be sent back, because {error}: {advice}") from None


COMMAND = Command(config=CallConfig, run=_run, outputs=["answer"])
