"""What a run says on stderr: single lines, and its progress while it lasts."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from hybrid.runs.wording import visible

if TYPE_CHECKING:
    from hybrid.runs.status import Status

# A run that is over sooner shows no progress, and does not pay for importing what draws it.
_PATIENCE_SECONDS = 0.7
_FIRST_LINE_SECONDS = 2.0
# A long run prints less often, so that its log stays readable.
_LINE_SECONDS = 5.0, 60.0


def say(text: str, quiet: bool = False) -> None:
    """Print a line. Control characters in a user's text are shown, not sent to the terminal."""
    if not quiet:
        # One write, so that a line from another thread cannot come between the text and its end.
        print(visible(text) + "\n", end="", file=sys.stderr, flush=True)


def hush_libraries() -> None:
    """In a notebook, importing Ray or tqdm asks the user to install widgets, which nothing here needs."""
    if _is_notebook():
        import logging

        warnings.filterwarnings("ignore", "IProgress not found")
        logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)


def _is_notebook() -> bool:
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")


class Display(Protocol):
    def show(self, status: "Status") -> float:
        """Returns the seconds until it wants the next."""

    def close(self) -> None: ...


class Progress:
    """Shows `read()` from its own thread, so the driver never waits for it and a long inline call cannot stop it."""

    def __init__(self, read: Callable[[], "Status"]) -> None:
        self._read, self._closed = read, threading.Event()
        self._display = _choose_display()
        self._thread = threading.Thread(target=self._keep_showing, name="hybrid-progress", daemon=True)
        self._thread.start()

    def _keep_showing(self) -> None:
        pause = _FIRST_LINE_SECONDS if isinstance(self._display, Lines) else _PATIENCE_SECONDS
        while not self._closed.wait(pause):
            try:
                pause = self._display.show(self._read())
            except (OSError, ValueError):  # The terminal has gone, and the run need not go with it.
                return

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join(0.5)
            self._display.close()


class Lines:
    """For a log file."""

    def show(self, status: "Status") -> float:
        say(progress_line(status))
        return min(max(_LINE_SECONDS[0], status.seconds / 10), _LINE_SECONDS[1])

    def close(self) -> None:
        pass


def progress_line(status: "Status") -> str:
    stages = []
    for stage in status.stages:
        facts = []
        if stage.replicas:
            facts = [f"{stage.replicas} {stage.device}", f"{stage.items:,} done", stage.rate_text]
            facts += [f"{stage.busy:.0%} busy" if stage.busy is not None else ""]
        facts += [f"{stage.queued:,} queued" if stage.queued else "", stage.doing]
        if any(facts):
            stages.append(f"{stage.name}: {', '.join(filter(None, facts))}")
    course = ", ".join(filter(None, [status.count, status.left, status.figures]))
    return f"[{status.seconds:4.0f} s] " + (" | ".join(filter(None, [course, *stages])) or "reading the input")


def _choose_display() -> Display:
    if _is_notebook():
        from hybrid.runs.notebook import NotebookDisplay

        return NotebookDisplay()
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown"):
        from hybrid.runs.terminal import TerminalDisplay

        return TerminalDisplay()
    return Lines()
