"""`hybrid status`"""

import shutil
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid.buckets.access import viewed
from hybrid.buckets.urls import Unfetched
from hybrid.cli.flags import parse
from hybrid.console import counted, shortened, visible
from hybrid.runs.config import Positional
from hybrid.runs.folder import pipeline_of
from hybrid.runs.metrics.bottleneck import judge
from hybrid.runs.metrics.history import History, find_runs, read_events
from hybrid.runs.metrics.liveness import state_of
from hybrid.runs.progress.status import Gauge
from hybrid.runs.progress.terminal import render

_MOST_PROBLEMS = 5


@dataclass(frozen=True, kw_only=True)
class StatusConfig:
    run: Positional[Unfetched[Path]]
    """A run folder. The run may be live, finished or killed."""


def main(argv: list[str]) -> int:
    folder = parse(StatusConfig, argv, prog="hybrid status", description="Show how far a run has got.").run
    with viewed(folder) as folder:
        return _show(folder)


def _show(folder: Path) -> int:
    pipeline, log, history = pipeline_of(folder), folder / "events.jsonl", History()
    if not (runs := find_runs(log) if log.exists() else []):
        print(f"{visible(pipeline)} has not started")
        return 0
    gauge = Gauge(pipeline, history)
    for event in read_events(log, runs[-1]):
        history.add_stored(event)
        if event["event"] == "progress":
            gauge.count()
    state = state_of(history, log)
    is_live = state == "running"
    status = gauge.read(max(history.now, time.time() - history.start["time"]) if is_live else history.now)
    if not is_live:
        status = replace(status, left="", stages=[replace(stage, doing="") for stage in status.stages])
    print(f"running on {visible(history.start.get('host', ''))}" if is_live else state)
    print(
        *render(status, shutil.get_terminal_size((120, 0)).columns, sys.stdout.encoding, sys.stdout.isatty()), sep="\n"
    )
    for problem in sorted(history.problems.values(), key=lambda each: (each.kind, -each.count))[:_MOST_PROBLEMS]:
        place = f' in "{problem.stage}"' if problem.stage else ""
        print(
            visible(f"{counted(problem.count, problem.kind)}{place}: {shortened(' '.join(problem.text.split()), 200)}")
        )
    if history.status:
        print(visible(judge(history).text))
    return 0
