"""`hybrid report`"""

from dataclasses import dataclass
from pathlib import Path

from hybrid import registry
from hybrid.cli.flags import parse
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import write_atomically
from hybrid.pipelines import Command
from hybrid.runs.config import Positional
from hybrid.runs.metrics.bottleneck import judge
from hybrid.runs.report.timeline import timeline_file
from hybrid.runs.report.writing import Report


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    run: Positional[Path]
    """A run folder. The run may be live, or may have been killed."""
    to: Path | None = None
    """Write this file instead of RUN/report.html. A name that ends in .svg gets the timeline alone."""

    def __post_init__(self) -> None:
        if self.to and self.to.suffix.lower() not in (".html", ".svg"):
            raise UsageError(f"--to {self.to}: the name must end in .html or .svg")


def main(argv: list[str]) -> int:
    config = parse(ReportConfig, argv, prog="hybrid report", description="Write a run's report, and print its path.")
    report = Report.of(config.run)
    history = report.subject.history
    if config.to and config.to.suffix.lower() == ".svg":
        write_atomically(path := config.to, timeline_file(history) + "\n")
    else:
        # A folder may be a stranger's, so only the section of a pipeline that is installed is run.
        command = registry.find_pipeline(report.pipeline) if history.section else None
        section = command.section if isinstance(command, Command) else None
        path = report.write(section, config.to)
    say(f"{report.status}: {judge(history).text}")
    print(path)
    return 0
