"""What goes into a run and what comes out of it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

RunStatus = Literal["done", "partial", "failed", "interrupted"]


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

    @property
    def results(self) -> list[Any]:
        return [value for outcome in self.outcomes for value in outcome.values]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. Its state is saved, and `run` holds what was finished."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
