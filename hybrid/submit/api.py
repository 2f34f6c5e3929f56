"""`hybrid.submit.run`: a pipeline of a notebook's or a script's, run as a job."""

import contextlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hybrid.buckets.access import viewed
from hybrid.buckets.urls import public, url_of
from hybrid.cache import private_cache_folder
from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.extras import require_extra
from hybrid.pipelines import Interrupted, Pipeline, Run, RunConfig, build_config
from hybrid.pipelines.graph import require
from hybrid.runs import codec
from hybrid.runs.metrics.history import History, find_runs, read_history
from hybrid.runs.progress.display import Progress
from hybrid.runs.progress.status import Status
from hybrid.submit import call
from hybrid.submit.options import JobOptions, default_out
from hybrid.submit.package import Submission

_MOST_ITEMS = 1_000_000


def run(
    pipeline: Pipeline,
    items: Iterable[Any] = (),
    *,
    address: str,
    shared: Any = None,
    time_limit: float | None = None,
    name: str = "hybrid",
    send: Sequence[str | os.PathLike[str]] = (),
    env: Mapping[str, str] | None = None,
    pip: Sequence[str] = (),
    insecure: bool = False,
    **options: Any,
) -> Run:
    """`Pipeline.run` on a cluster that shares no disk with this machine. Progress is shown here, and Ctrl-C stops it.

    Args:
        pipeline: It is sent with the modules beside the notebook that it uses, and what it has as a `Path`.
        items: At most a million. They are read now, and sent in the same way.
        address: The URL of the cluster's dashboard.
        name, send, env, pip, insecure: As the flags of `hybrid submit`.
        shared, time_limit, options: As for `Pipeline.run`. `out` may be in a bucket; any other is brought back.

    Returns:
        The `Run`, as `Pipeline.run` gives it.

    Example:
        run(Pipeline("twice").map(lambda x: 2 * x), [1, 2], address="http://127.0.0.1:8265").results
    """
    require_extra("cluster", "aiohttp")
    from hybrid.submit.client import SubmittedJob
    from hybrid.submit.jobs_api import JobServer

    pipeline.graph.check()
    config = build_config(RunConfig, options)
    if url_of(config.out):
        require_extra("cloud", "upath")
    require(not isinstance(items, str | bytes | os.PathLike), f"items must be a collection: pass [{items!r:.80}]")
    taken = list(itertools.islice(items, config.limit or _MOST_ITEMS + 1))
    require(len(taken) <= _MOST_ITEMS, f"a job takes at most {_MOST_ITEMS:,} items: let a stage read them from files")
    data, modules, paths = call.packed(call.Call(pipeline, taken, shared, time_limit))
    also = [*modules, *map(Path, [send] if isinstance(send, str | os.PathLike) else send)]
    job_options = JobOptions(f"pipeline {pipeline.name}", name, also, env or {}, [pip] if isinstance(pip, str) else pip)
    server, out = JobServer(address, insecure), config.out or default_out(pipeline.name)
    with tempfile.TemporaryDirectory(dir=private_cache_folder("jobs")) as folder:
        settings = {key: getattr(config, key) for key in options} | {"out": out, "answer": Path(folder, "answer")}
        submission = Submission("hybrid.submit.call:COMMAND", call.COMMAND, settings, data, paths)
        job = SubmittedJob.start(server, submission, job_options, fetch=True)
        say(f"job: {job.name}", config.quiet)
        with contextlib.closing(_Watcher()) as watcher:
            code = job.wait(fetch=True, on_output=watcher.hear)
        return _answer(settings["answer"], code, out, job.name)


class _Watcher:
    def __init__(self) -> None:
        self._progress: Progress | None = None

    def hear(self, line: bytes) -> None:
        if (text := line.decode(errors="replace")).startswith(call.STATUS):
            self._status: Status = codec.decode(json.loads(text.removeprefix(call.STATUS)))
            self._progress = self._progress or Progress(lambda: self._status)
        elif text.strip():
            sys.stdout.write(text)

    def close(self) -> None:
        if self._progress:
            self._progress.close()


def _answer(path: Path, code: int, out: Path, job: str) -> Run:
    if not path.exists():
        raise KeyboardInterrupt if code == 130 else HybridError(f"the job {job} ended with no results; see its output")
    with path.open("rb") as file:
        if "error" in (head := codec.load(file)):
            error = (UsageError if code == 2 else HybridError)(head["error"])
            error.__notes__ = head["notes"]
            raise error
        outcomes = []
        while file.peek(1):
            outcomes.append(codec.load(file))
    history = _history(out)
    found = Run(status=head["status"], outcomes=outcomes, summary=head["summary"], folder=public(out), history=history)
    if found.status == "interrupted":
        raise Interrupted(found)
    return found


def _history(out: Path) -> History:
    """Only the nodes need keys for a bucket."""
    try:
        with viewed(out) as folder:
            runs = find_runs(log) if (log := folder / "events.jsonl").exists() else []
            return read_history(log, runs[-1]) if runs else History()
    except HybridError as error:
        say(f"warning: the run has its results but no timeline, since this machine cannot read {error}")
        return History()
