"""What the progress display and the verdict need to know of the race."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid.runs.report import Subject


def description(lanes: Iterable[str]) -> dict[str, Any]:
    """For `Pipeline.describe`."""
    lanes = sorted(lanes)
    # Advice to keep only the guided lane must keep the gradient lane too, which supplies its candidates.
    alone = {lane: "gradient,guided" if lane == "guided" and "gradient" in lanes else lane for lane in lanes}
    return {
        "unit": "formulas",
        "lowest": ("gradient_unsatisfied", "walk_unsatisfied"),
        "setup": {"gradient": "loading JAX", "walk": "loading or compiling its kernels"},
        "advice": {
            lane: f"--lanes {kept}, on formulas of this kind"
            for lane, kept in alone.items()
            if len(kept.split(",")) < len(lanes)
        },
        "section": section,
    }


def section(subject: Subject) -> str:
    # An easy formula is answered in a fraction of a second, and with no run folder it needs no drawing code.
    from hybrid.sat.report import results_and_lanes

    return results_and_lanes(subject)
