"""What a pipeline knows about itself that the engine cannot measure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid.runs.report import Subject


@dataclass(frozen=True, kw_only=True)
class Description:
    """For the progress display, the verdict and the report. It changes no result."""

    unit: str = "inputs"
    """What the inputs are, in the plural."""
    total: int | None = None
    """How many there are, where `items` has no length."""
    goal: Mapping[str, float] = field(default_factory=dict)
    """The run ends when a recorded figure rises to its value here."""
    seconds: float | None = None
    """The stages end the run this long after start-up, at the latest."""
    lowest: Sequence[str] = ()
    """Figures that are shown as their lowest so far in the scope, and not as their latest."""
    setup: Mapping[str, str] = field(default_factory=dict)
    """What a stage's `setup` is doing, as in "loading the model"."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """What would help if a stage is the bottleneck or wins a race, besides hardware, as in "a smaller --size"."""
    section: Callable[["Subject"], str] | None = None
    """Makes the pipeline's own part of the report."""

    def record(self) -> dict[str, Any]:
        """As `events.jsonl` keeps it."""
        return {
            "unit": str(self.unit),
            "total": None if self.total is None else int(self.total),
            "goal": {name: float(value) for name, value in self.goal.items()},
            "seconds": None if self.seconds is None else float(self.seconds),
            "lowest": list(self.lowest),
            "setup": dict(self.setup),
            "advice": dict(self.advice),
        }
