"""What a run says on stderr: single lines, and its progress while it lasts."""

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from hybrid.console import is_notebook, say
from hybrid.runs.progress.status import progress_line

if TYPE_CHECKING:
    from hybrid.runs.progress.status import Status

# A run that is over sooner shows no progress, and does not pay for importing what draws it.
_PATIENCE_SECONDS = 0.7
_FIRST_LINE_SECONDS = 2.0
# A long run prints less often, so that its log stays readable.
_LINE_SECONDS = 5.0, 60.0


class Display(Protocol):
    def show(self, status: "Status") -> float:
        """Returns the seconds to wait before the next call."""

    def close(self) -> None: ...


DISPLAY: ContextVar[Display | None] = ContextVar("display", default=None)
"""It takes the place of the one that suits the terminal."""


class Progress:
    """Shows `read()` from its own thread, so the driver never waits for it and a long inline call cannot stop it."""

    def __init__(self, read: Callable[[], "Status"]) -> None:
        self._read, self._closed = read, threading.Event()
        self._display = DISPLAY.get() or _choose_display()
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


def _choose_display() -> Display:
    if is_notebook():
        from hybrid.runs.progress.notebook import NotebookDisplay

        return NotebookDisplay()
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown"):
        from hybrid.runs.progress.terminal import TerminalDisplay

        return TerminalDisplay()
    return Lines()
