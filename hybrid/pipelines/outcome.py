"""What goes into a run and what comes out of it."""

import reprlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hybrid.runs.wording import duration

if TYPE_CHECKING:
    from hybrid.runs.history import History

RunStatus = Literal["done", "partial", "failed", "interrupted"]

_SHOWN_OUTCOMES = 10


@dataclass(frozen=True)
class Input:
    """An item with a name for messages, an `id` of its content for resume, or a `load` that makes it when needed."""

    value: Any = None
    _: KW_ONLY
    name: str | None = None
    id: str | None = None
    load: Callable[[], Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What became of one input. With no `index`, it is a result or a failure of a source's item."""

    index: int | None
    name: str
    status: Literal["done", "failed", "dropped", "timeout"]
    values: tuple[Any, ...] = ()
    error: str | None = None
    traceback: str | None = None
    stage: str | None = None
    seconds: float = 0.0
    resumed: bool = False


@dataclass(frozen=True, kw_only=True)
class Run:
    status: RunStatus
    outcomes: list[Outcome] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    """As in `summary.json`."""
    folder: Path | None
    history: "History" = field(repr=False, compare=False)
    """What the report draws."""

    @property
    def results(self) -> list[Any]:
        return [value for outcome in self.outcomes for value in outcome.values]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    def _repr_html_(self) -> str:
        from hybrid.runs.report import fragment, table, tag
        from hybrid.runs.report.page import badge, figure_charts, stage_table
        from hybrid.runs.report.timeline import timeline

        shown = sorted(self.outcomes, key=lambda outcome: outcome.status != "failed")[:_SHOWN_OUTCOMES]
        rows = [(one.name, one.status, one.error or ", ".join(map(reprlib.repr, one.values[:5]))) for one in shown]
        more = len(self.outcomes) - len(shown)
        return fragment(
            tag("p", tag("b", self.summary["pipeline"]), " ", badge(self.status), " ", duration(self.history.now)),
            tag("p", self.summary["verdict"]["text"]),
            timeline(self.history) if self.history.tracks else None,
            stage_table(self.history),
            figure_charts(self.history),
            table(("Input", "Status", "Result"), rows) if rows else None,
            tag("p.note", f"and {more:,} more in .outcomes") if more else None,
        )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. Its state is saved, and `run` holds what was finished."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
