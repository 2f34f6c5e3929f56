"""Choosing the run that a folder's report is about, and writing the page."""

import contextlib
import dataclasses
import math
import time
from pathlib import Path

from hybrid.files import write_atomically
from hybrid.runs.folder import pipeline_of
from hybrid.runs.metrics.history import History, PastRun, find_runs, read_history
from hybrid.runs.metrics.liveness import state_of
from hybrid.runs.report.page import Section, Subject, page

# Searching a longer log for earlier runs would keep somebody waiting who has pressed Ctrl-C.
_QUICK_LOG_BYTES = 100_000_000


@dataclasses.dataclass(frozen=True)
class Report:
    pipeline: str
    status: str
    """Of the latest run: as in `summary.json`, or "running" or "killed"."""
    subject: Subject
    runs: list[PastRun]

    @classmethod
    def of(cls, folder: Path, latest: History | None = None, seconds: float = math.inf) -> "Report":
        """`latest` saves reading the run that has just ended. After `seconds`, optional parts are skipped."""
        pipeline, log, deadline = pipeline_of(folder), folder / "events.jsonl", time.monotonic() + seconds
        runs = []
        if log.exists() and (seconds == math.inf or log.stat().st_size < _QUICK_LOG_BYTES):
            runs = find_runs(log)
        drawn = latest = latest or (read_history(log, runs[-1]) if runs else History())
        # A resumed run that found everything done has no times worth showing.
        if not latest.tracks and latest.status == "done":
            with contextlib.suppress(TimeoutError):
                earlier = (read_history(log, run, deadline) for run in reversed(runs[:-1]))
                drawn = next((history for history in earlier if history.tracks), latest)
        return cls(pipeline, state_of(latest, log), Subject(folder, drawn, deadline), runs)

    def write(self, section: Section | None, path: Path | None = None) -> Path:
        path = path or self.subject.folder / "report.html"
        write_atomically(path, page(self.pipeline, self.status, self.subject, section, self.runs))
        return path
