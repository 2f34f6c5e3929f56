"""The driver's account of a run: its event log, its messages, its summary and its report."""

import contextlib
import json
import math
import os
import shlex
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from hybrid.buckets.access import remove
from hybrid.buckets.urls import named, public, url_of
from hybrid.console import counted, hush_libraries, say
from hybrid.files import JsonLines
from hybrid.pipelines.driver.resume import Resume
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Outcome, Run, RunStatus
from hybrid.pipelines.scheduler.messages import Call, Finish, Lost
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.runs.folder import FORMAT_VERSION, RunFolder
from hybrid.runs.metrics.bottleneck import judge
from hybrid.runs.metrics.history import Description, History
from hybrid.runs.metrics.thinning import Thinning
from hybrid.runs.progress.display import Progress
from hybrid.runs.progress.status import Gauge
from hybrid.runs.secrets import hide

_SYNC_SECONDS = 1.0
_COUNT_SECONDS = 0.2
# The counts that a killed run leaves behind are at most this old: the first, or a tenth of the run, or the second.
_CHECKPOINT_SECONDS = 1.0, 30.0
# For the parts of a report that can be left out, when somebody is waiting for the run to stop.
_HURRIED_REPORT_SECONDS = 0.25
_MOST_WARNINGS = 100


class Recorder:
    def __init__(
        self,
        graph: Graph,
        description: Description,
        folder: RunFolder | None,
        quiet: bool,
        secrets: Sequence[str],
        resume: Resume | None,
        history: History,
    ) -> None:
        self.secrets, self._resume = secrets, resume
        self.has_read_all = False
        self.on_record: Callable[[dict[str, Any]], object] | None = None
        self.watched = resume.watched if resume else ()
        self.bucket = url_of(folder.path) if folder else None
        self._complete_summary: dict[str, Any] | None = None
        """Set if the run has finished every one of its inputs."""
        self._summary_mode: int | None = None
        self._graph, self._folder, self._quiet = graph, folder, quiet
        hush_libraries()
        self._began = time.monotonic()
        self._thinning = Thinning()
        self._outcomes: list[Outcome] = []
        self._counts: Counter[str] = Counter(done=0, failed=0, dropped=0, timeout=0, resumed=0)
        self._description, self._history = description, history
        self._progress: Progress | None = None
        self._is_hurried = False
        self._warned: set[str] = set()
        self._synced = self._checkpointed = 0.0
        self._events = JsonLines(folder.path / "events.jsonl") if folder else None
        if folder:
            self.note(f"run folder: {folder.path}")
            # If this run is killed, the last one's summary must not stand for it.
            with contextlib.suppress(FileNotFoundError):
                self._summary_mode = (folder.path / "summary.json").stat().st_mode
                remove(folder.path / "summary.json")
        if resume and resume.starts_again:
            self.note(resume.explanation)

    @property
    def failed_inputs(self) -> int:
        return self._counts["failed"]

    def now(self) -> float:
        return time.monotonic() - self._began

    def log(self, event: str, **fields: Any) -> None:
        if event == "kill":
            self._cut(fields["stage"], fields["replica"])
        record = {
            "t": round(self.now(), 4),
            "event": event,
            **(hide(fields, self.secrets) if self.secrets else fields),
        }
        self._history.add(record)
        if self._events and (kept := self._thinning.keep(record)):
            self._events.append(kept)

    def _cut(self, stage: str, replica: int) -> None:
        """A call that never returns, such as that of a lane that lost, took its time all the same."""
        track = self._history.tracks[stage, replica]
        if track.calls:
            seconds = round(self.now() - track.calling_since, 4)
            self.log("cut", stage=stage, replica=replica, seconds=seconds, cold=track.calls[0])

    def started(self, time_limit: float | None) -> None:
        """Called once `start` is logged."""
        self.log(
            "description",
            **self._description.record(),
            section=getattr(self._description.section, "__module__", ""),
            limit=time_limit and float(time_limit),
            scope_limit=self._graph.scope_limit and float(self._graph.scope_limit),
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        if self._folder and self._events:
            self._events.flush()
            self._folder.at_close = self._before_unlocking
        if not self._quiet:
            gauge = Gauge(self._graph.name, self._history)
            self._progress = Progress(lambda: gauge.read(self.now()))

    def sent(self, call: Call) -> None:
        self._history.sent(self.now(), call.replica.stage, call.replica.number, call.cold)

    def note(self, text: str) -> None:
        say(text, self._quiet)

    def warn(self, text: str, **details: Any) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            say(f"warning: {text}")
            self.log("warning", text=text, **details)

    def count(self, outcome: Outcome, is_row: bool, is_kept: bool) -> None:
        """Of an input, or of one of its rows that failed. One that `is_kept` goes into the `Run`."""
        self._counts["bad_rows" if is_row else outcome.status] += 1
        self._counts["resumed"] += outcome.resumed and not is_row
        if is_kept:
            self._outcomes.append(outcome)
        if self._graph.scoped and outcome.index is not None and not outcome.resumed:
            seconds = round(outcome.seconds, 4)
            self.log("scope", input=outcome.name, status=outcome.status, stage=outcome.stage, seconds=seconds)
        if outcome.status == "failed":
            self.log(
                "failure", input=outcome.name, stage=outcome.stage, error=outcome.error, traceback=outcome.traceback
            )

    def hear(self, reply: WorkerReply) -> None:
        """Record what a worker says, before the scheduler acts on it."""
        event = reply.event
        stage, replica = event.replica.stage, event.replica.number
        if isinstance(event, Lost):
            self._history.tracks[stage, replica].calls.popleft()
        if reply.imported and self._resume:
            self._resume.imported(reply.imported)
        if reply.wrote and self._resume:
            self._resume.wrote(reply.wrote)
        if reply.printed:
            say(reply.printed.rstrip("\n"), self._quiet)
        for text in reply.warnings:
            self.warn(text, stage=stage)
        for figures in reply.figures:
            self.log("figures", stage=stage, replica=replica, figures=figures)
            if self.on_record:
                self.on_record(figures)
        for gpu in dict.fromkeys(sample.gpu for sample in reply.gpu_samples):
            now, own = self.now(), (sample for sample in reply.gpu_samples if sample.gpu == gpu)
            samples = [(round(max(now - sample.age, 0), 2), sample.percent, sample.gibibytes) for sample in own]
            self.log("gpu", gpu=gpu, samples=samples)

    def tick(self, stages: Callable[[], dict[str, dict[str, Any]]]) -> None:
        now = self.now()
        is_due = now - self._synced >= _SYNC_SECONDS
        if is_due or now - self._history.counted_at >= _COUNT_SECONDS:
            self._history.count(now, stages(), dict(self._counts))
            # The first minute has more samples, or a short run would have hardly any.
            if is_due or now < 60:
                self.log("queues", items={name: stage["queued"] for name, stage in self._history.stages.items()})
        if is_due:
            self._synced = now
            if now - self._checkpointed >= min(max(_CHECKPOINT_SECONDS[0], now / 10), _CHECKPOINT_SECONDS[1]):
                self._checkpoint(stages())
            if self._events:
                self._events.flush()

    def _checkpoint(self, stages: Mapping[str, Mapping[str, Any]], **more: bool) -> None:
        """Log what the report of a live or killed run would otherwise lack."""
        self._checkpointed = now = self.now()
        calling = [
            (*place, round(track.calling_since, 4))
            for place, track in self._history.tracks.items()
            if track.calls and now - track.calling_since > _SYNC_SECONDS / 2
        ]
        self.log("progress", stages=stages, outcomes=dict(self._counts), calling=calling, **more)

    def finish(self, end: Finish, stages: dict[str, dict[str, Any]], cut_short: bool, folder: RunFolder | None) -> Run:
        """`cut_short` says that the run ended with inputs left."""
        if self._progress:
            self._progress.close()
        self._is_hurried = end.ending in ("interrupted", "timeout")
        for place in list(self._history.tracks):
            self._cut(*place)
            self._history.tracks[place].calls.clear()
        self._checkpoint(stages, is_last=True)
        verdict = judge(self._history)
        status: RunStatus = "done"
        if end.ending == "interrupted":
            status = "interrupted"
        elif end.ending == "failed" or (self._counts["failed"] and not self._counts["done"] + self._counts["timeout"]):
            status = "failed"
        elif self._counts["failed"] or self._counts["bad_rows"] or (cut_short and end.ending == "timeout"):
            status = "partial"
        summary = {
            "format_version": FORMAT_VERSION,
            "pipeline": self._graph.name,
            "status": status,
            "wall_seconds": round(self.now(), 3),
            "outcomes": dict(self._counts),
            "stages": stages,
            "verdict": asdict(verdict),
        }
        if end.fault:
            summary["error"] = end.fault.message
            self.log("failure", input=None, stage=end.stage, error=end.fault.message, traceback=end.fault.traceback)
        self.log("end", status=status, verdict=verdict.text)
        # After a failure the error is what matters, and the time of an instant answer needs no explaining.
        if status != "failed" and (self._folder or self.now() >= 1):
            self.note(verdict.text)
        if self._folder:
            self._write_summary(summary)
            # An input that has not finished has claimed none of its earlier files.
            is_complete = self.has_read_all and not any(self._counts[name] for name in ("failed", "dropped", "timeout"))
            self._complete_summary = summary if is_complete and end.ending == "finished" else None
        self._outcomes.sort(key=lambda outcome: (outcome.index is None, outcome.index or 0))
        path = public(folder.path) if folder else None
        return Run(status=status, outcomes=self._outcomes, summary=summary, folder=path, history=self._history)

    def _write_summary(self, summary: dict[str, Any]) -> None:
        assert self._folder
        written = self._folder.write_own("summary.json", json.dumps(hide(summary, self.secrets), indent=2) + "\n")
        if self._summary_mode is not None:
            with contextlib.suppress(OSError):  # The file system has no modes.
                written.chmod(self._summary_mode)

    def _before_unlocking(self) -> None:
        """By now the pipeline has written its own files too."""
        assert self._folder
        if self._complete_summary and (stale := self._folder.outputs.stale()):
            self._complete_summary["stale"] = stale
            self._write_summary(self._complete_summary)
            self.note(
                f"stale: {counted(len(stale), 'file')} of inputs that this run does not have, such as {stale[0]}; "
                f"hybrid clean {shlex.quote(named(self._folder.path))} lists them"
            )
        self._write_report()

    def _write_report(self) -> None:
        """Called as the folder closes, when the caller has written its own files too."""
        assert self._folder
        try:
            from hybrid.runs.report.writing import Report

            seconds = _HURRIED_REPORT_SECONDS if self._is_hurried else math.inf
            path = Report.of(self._folder.path, self._history, seconds).write(self._description.section)
        except Exception as error:  # noqa: BLE001 - The run's results are safe, and are worth more than its report.
            say(f"warning: no report was written: {error}")
        else:
            self.note(f"report: {path}")

    def close(self) -> None:
        if self._progress:
            self._progress.close()
        if self._events:
            self._events.close()
