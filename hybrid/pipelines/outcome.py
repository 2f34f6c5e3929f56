"""What goes into a run and what comes out of it."""

import reprlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hybrid.console import duration

if TYPE_CHECKING:
    from hybrid.runs.metrics.history import History

RunStatus = Literal["done", "partial", "failed", "interrupted", "planned"]

_SHOWN_OUTCOMES = 10


@dataclass(frozen=True)
class Input:
    """One of a run's items, with more said about it.

    Args:
        value: The item.
        name: What messages call it.
        id: Stands for its content when a run is resumed, in place of a digest of the item and of the files it names.
        load: Makes the item, in place of `value`. With an `id`, it is called only if the item has to be done.

    >>> Input(load=lambda: Path("scan.tif").read_bytes(), id="scan 7, version 2", name="scan 7").name
    'scan 7'
    """

    value: Any = None
    _: KW_ONLY
    name: str | None = None
    id: str | None = None
    load: Callable[[], Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What became of one input.

    Attributes:
        index: Its position among the inputs. None for a result or a failure of a source's item.
        name: What messages call it.
        status: `done`, `failed`, `dropped` or `timeout`. In a dry run, one that would be done is `pending`.
        values: What the last stages made of it.
        error, traceback: Why it failed.
        stage: The stage that failed it, or that stopped its scope.
        seconds: From its admission to its end.
        resumed: It was read from an earlier run's ledger.
        reason: Why it is `pending`.
    """

    index: int | None
    name: str
    status: Literal["done", "failed", "dropped", "timeout", "pending"]
    values: tuple[Any, ...] = ()
    error: str | None = None
    traceback: str | None = None
    stage: str | None = None
    seconds: float = 0.0
    resumed: bool = False
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """What `Pipeline.run` returns.

    Attributes:
        status: `done`; `partial` if some inputs failed or ran out of time; `failed`; `interrupted`; or `planned`.
        outcomes: One for each input, in order. With `on_result`, only the failures.
        results: The values of those outcomes.
        failures: The outcomes that failed.
        summary: As in `summary.json`.
        folder: The run folder, if there is one.
    """

    status: RunStatus
    outcomes: list[Outcome] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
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

        if self.status == "planned":
            return fragment(
                table(("Input", "Would be done because"), [(row.name, row.reason) for row in self.outcomes])
            )
        shown = sorted(self.outcomes, key=lambda outcome: outcome.status != "failed")[:_SHOWN_OUTCOMES]
        rows = [
            (outcome.name, outcome.status, outcome.error or ", ".join(map(reprlib.repr, outcome.values[:5])))
            for outcome in shown
        ]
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
