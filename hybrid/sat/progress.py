"""Progress as the competition's comment lines."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_FIGURES = {
    "parallel_conflicts": "{:,} conflicts in the parallel search",
    "shared_clauses": "{:,} clauses shared",
    "open_cubes": "{:,} cubes open",
    "walk_unsatisfied": "the walk's best leaves {:,} unsatisfied",
    "gradient_unsatisfied": "the gradient's best leaves {:,} unsatisfied",
}
_LONGEST_PAUSE = 60.0


@contextlib.contextmanager
def comment_lines(first_pause: float = 2.0) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Print the figures that the function is given, ever more rarely, until the block ends."""
    began, has_ended = time.monotonic(), threading.Event()
    latest: dict[str, Any] = {}

    def show() -> None:
        while not has_ended.wait(min(max(first_pause, (time.monotonic() - began) / 5), _LONGEST_PAUSE)):
            parts = [text.format(latest[name]) for name, text in _FIGURES.items() if latest.get(name)]
            with contextlib.suppress(BrokenPipeError):
                print(f"c {time.monotonic() - began:.1f} s: {'; '.join(parts) or 'searching'}", flush=True)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield latest.update
    finally:
        has_ended.set()
        thread.join()
