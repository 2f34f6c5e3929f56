"""Messages on stderr, and numbers, times and users' text as people read them."""

import math
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

# Control characters, the marks that reverse the direction of text, and what no encoding can write.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

STANDS_FOR: dict[str, str] = {}
"""The folders that hold copies of what is in a bucket, each with its URL."""


def as_given(text: str) -> str:
    """With URLs in the place of their copies' paths."""
    for folder, url in tuple(STANDS_FOR.items()):
        text = text.replace(folder, url)
    return text


def visible(text: str) -> str:
    """Text whose control characters are shown, not obeyed. Tabs and line ends stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return shortened(str(value), 40)
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}" if abs(value) < 1e300 else "∞"
    return f"{value:.0f}" if 100 <= abs(value) < 1000 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "unknown"
    if seconds < 9.95:
        return f"{seconds:.2f} s" if 0 < seconds < 0.95 else f"{seconds:.1f} s"
    if seconds < 119.5:
        return f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60:02} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def say(text: str, quiet: bool = False) -> None:
    """Print a line. Control characters in a user's text are shown, not sent to the terminal."""
    if not quiet:
        # One write, so that a line from another thread cannot come between the text and its end.
        print(visible(as_given(text)) + "\n", end="", file=sys.stderr, flush=True)


def hush_libraries() -> None:
    """In a notebook, importing Ray or tqdm asks the user to install widgets, which nothing here needs."""
    if is_notebook():
        import logging

        warnings.filterwarnings("ignore", "IProgress not found")
        logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)


def is_notebook() -> bool:
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")
