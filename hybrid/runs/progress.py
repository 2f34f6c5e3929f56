"""What a run says on stderr."""

import re
import sys
from collections.abc import Mapping
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, quiet: bool = False) -> None:
    """Print a line. Control characters in a user's text are shown, not sent to the terminal."""
    if not quiet:
        print(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), file=sys.stderr, flush=True)


def _number(value: Any) -> str:
    if isinstance(value, int) or (isinstance(value, float) and abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def progress_line(seconds: float, stages: Mapping[str, Mapping[str, Any]], figures: Mapping[str, Any]) -> str:
    """`stages` is as in `summary.json`, and `figures` holds the pipeline's own numbers."""
    parts = []
    for name, stage in stages.items():
        active = sum(stage[f"{state}_seconds"] for state in ("busy", "starved", "blocked", "waiting"))
        busy = f"{stage['items']:,} ({stage['busy_seconds'] / active:.0%} busy)" if active else "starting"
        parts.append(f"{name} {busy}")
    own = ", ".join(f"{name.replace('_', ' ')} {_number(value)}" for name, value in figures.items())
    return f"[{seconds:4.0f} s] " + ", ".join(parts) + (f" | {own}" if own else "")
