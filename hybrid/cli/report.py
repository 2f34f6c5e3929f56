"""`hybrid report`"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid import registry
from hybrid.buckets.access import put, viewed
from hybrid.buckets.urls import Local, Unfetched, named, url_of
from hybrid.cli.flags import parse
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import write_atomically
from hybrid.pipelines import Command
from hybrid.runs.config import Positional
from hybrid.runs.folder import pipeline_of
from hybrid.runs.metrics.bottleneck import judge
from hybrid.runs.report import History, Html, Subject, tag
from hybrid.runs.report.page import document
from hybrid.runs.report.timeline import timeline_file
from hybrid.runs.report.writing import Report


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    run: Positional[Unfetched[tuple[Path, ...]]]
    """A run folder, which may be live or may have been killed. Several of rl's are compared, in comparison.html."""
    to: Local[Path | None] = None
    """Write this file instead of RUN/report.html. A name that ends in .svg gets the timeline alone."""

    def __post_init__(self) -> None:
        if not self.run:
            raise UsageError("RUN is required")
        if self.to and self.to.suffix.lower() not in (".html", ".svg"):
            raise UsageError(f"--to {self.to}: the name must end in .html or .svg")


def main(argv: list[str]) -> int:
    config = parse(ReportConfig, argv, prog="hybrid report", description="Write a run's report, and print its path.")
    with contextlib.ExitStack() as stack:
        runs = {run.resolve(): run for run in config.run}.values()
        viewing = replace(config, run=tuple(stack.enter_context(viewed(run)) for run in runs))
        print(named(_compare(viewing) if len(config.run) > 1 else _report(viewing)))
    return 0


def _report(config: ReportConfig) -> Path:
    report = Report.of(config.run[0])
    history = report.subject.history
    if config.to and config.to.suffix.lower() == ".svg":
        write_atomically(path := config.to, timeline_file(history) + "\n")
    else:
        # A folder may be a stranger's, so only the section of a pipeline that is installed is run.
        command = registry.find_pipeline(report.pipeline) if history.section else None
        section = command.section if isinstance(command, Command) else None
        path = report.write(section, config.to)
        if url_of(path):
            put(path, path.read_bytes())
    say(f"{report.status}: {judge(history).text}")
    return path


def _compare(config: ReportConfig) -> Path:
    folders, path = config.run, config.to or Path("comparison.html")
    pipeline, *others = dict.fromkeys(map(pipeline_of, folders))
    if others:
        raise UsageError(f"these are runs of {pipeline} and of {others[0]}; compare those of one pipeline")
    if path.suffix.lower() == ".svg":
        raise UsageError(f"--to {path}: a comparison is a page, so its name must end in .html")
    command = registry.find_pipeline(pipeline)
    if not isinstance(command, Command) or not command.compare:
        raise UsageError(f"{pipeline} does not compare runs; name one folder")
    section = Html(command.compare([Subject(folder, History()) for folder in folders]))
    write_atomically(path, document(pipeline, [tag("h1", f"{len(folders)} runs of {pipeline}"), section]))
    return path
