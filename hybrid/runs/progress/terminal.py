"""The progress display in a terminal. rich lays it out, and this module keeps it below whatever else is printed.

The cursor rests above the display, and each frame erases from there down. So text that comes from another process,
as in `hybrid run … | tee log`, is never erased, and a resized window or a killed run leaves the terminal in order.
"""

import contextlib
import io
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, TextIO

from hybrid.console import duration, visible
from hybrid.runs.progress.status import StageStatus, Status

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

_FRAME_SECONDS = 0.25
# Results that come faster than this are not each followed by a frame.
_REDRAW_SECONDS = 0.03
_ERASE_DOWN = "\r\x1b[J"
_BAR = 10
# The order in which columns are dropped when the window is too narrow.
_SPARE_COLUMNS = ("bar", "device", "rate", "replicas", "queue", "done", "busy")


class TerminalDisplay:
    def __init__(self) -> None:
        self._terminal: TextIO = sys.stderr
        self._lock, self._process = threading.RLock(), os.getpid()
        self._frame = ""
        self._is_drawn = self._mid_line = self._is_closed = False
        self._drawn_at = 0.0
        self._streams = {name: _Shared(getattr(sys, name), self) for name in ("stdout", "stderr") if getattr(sys, name)}
        for name, stream in self._streams.items():
            setattr(sys, name, stream)

    def show(self, status: Status) -> float:
        if _is_in_foreground(self._terminal):
            columns, rows = os.get_terminal_size(self._terminal.fileno())
            lines = render(status, (columns or 80) - 1, self._terminal.encoding)[: max((rows or 24) - 2, 1)]
            with self._lock:
                self._frame = "".join(f"\n{line}\x1b[K" for line in lines) + f"\x1b[J\x1b[{len(lines)}A\r"
                self._draw()
        return _FRAME_SECONDS

    def _draw(self) -> None:
        if self._frame and not self._mid_line and not self._is_closed:
            self._send(self._frame)
            self._is_drawn, self._drawn_at = True, time.monotonic()

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._send(_ERASE_DOWN)

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._terminal.write(text)
            self._terminal.flush()

    def write_above(self, stream: TextIO, text: str) -> int:
        if os.getpid() != self._process:  # A fork may have copied the lock while it was held.
            return stream.write(text)
        with self._lock:
            if not text or self._is_closed or (stream.seekable() and not stream.isatty()):
                return stream.write(text)
            self._erase()
            written = stream.write(text)
            stream.flush()
            # A pipe's reader may print to this terminal in a moment, so the display stays away until the next frame.
            if stream.isatty():
                self._mid_line = not text.endswith("\n")
                if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
                    self._draw()
            return written

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._is_closed = True
        for name, stream in self._streams.items():
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.real)


class _Shared:
    """A proxy for stdout or stderr that erases the display before each write."""

    def __init__(self, real: TextIO, display: TerminalDisplay) -> None:
        self.real, self._display = real, display

    def write(self, text: str) -> int:
        return self._display.write_above(self.real, text)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _is_in_foreground(terminal: TextIO) -> bool:
    """A run that was sent to the background must not draw over the shell."""
    try:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # It is not this process's controlling terminal, so there is no job control to respect.
        return True


def render(status: Status, width: int, encoding: str = "utf-8", colour: bool = True) -> list[str]:
    """The lines of one frame, none wider than `width`. All text goes in as `Text`, so none is read as markup."""
    from rich.console import Console

    file = io.TextIOWrapper(io.BytesIO(), encoding, errors="replace")
    console = Console(file=file, width=width, height=1000, force_terminal=colour, force_jupyter=False, highlight=False)
    marks = ("#", "-") if console.options.ascii_only else ("━", "─")
    parts: list[RenderableType] = [_headline(status, width, marks), _stages(status.stages, width, marks)]
    if status.figures:
        parts.append(_text(status.figures, "cyan"))
    with console.capture() as captured:
        for part in parts:
            console.print(part, no_wrap=True, overflow="ellipsis")
    return captured.get().encode(encoding, "replace").decode(encoding).splitlines()


def _text(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(" ".join(visible(text).split()), style, no_wrap=True, overflow="ellipsis")


def _bar(fraction: float, length: int, style: str, marks: tuple[str, str]) -> "Text":
    filled = round(fraction * length)
    return _text("").append(marks[0] * filled, style).append(marks[1] * (length - filled), "bright_black")


def _headline(status: Status, width: int, marks: tuple[str, str]) -> "Text":
    parts = [_text(status.pipeline, "bold"), _text(duration(status.seconds)), _text(status.count), _text(status.left)]
    room = min(24, width - sum(len(part) + 2 for part in parts if part))
    if room < -2 and status.left and status.fraction is not None:
        parts[2] = _text(f"{status.fraction:.0%}")
    if status.fraction is not None and room >= 6:
        parts.insert(2, _bar(status.fraction, room, "green", marks))
    return _text("").append("  ").join(part for part in parts if part)


def _stages(stages: list[StageStatus], width: int, marks: tuple[str, str]) -> "Table":
    from rich.table import Table

    def colour(stage: StageStatus) -> str:
        return "blue" if stage.device == "cpu" else "magenta"

    def when_up(texts: list[str]) -> list["Text"]:
        return [_text(text if stage.replicas or stage.items else "") for stage, text in zip(stages, texts, strict=True)]

    columns = {
        "stage": [_text(stage.name, "bold") for stage in stages],
        "device": [_text(stage.device, colour(stage)) for stage in stages],
        "replicas": when_up([f"{stage.replicas:,}" for stage in stages]),
        "done": when_up([f"{stage.items:,}" for stage in stages]),
        "rate": [_text(stage.rate_text) for stage in stages],
        "queue": [_text(f"{stage.queued:,}" if stage.queued else "") for stage in stages],
        "busy": [_text("" if stage.busy is None else f"{stage.busy:.0%}") for stage in stages],
        "bar": [_text("") if stage.busy is None else _bar(stage.busy, _BAR, colour(stage), marks) for stage in stages],
        "doing": [_text(stage.doing, "yellow") for stage in stages],
    }
    # The least widths keep the columns from shifting as the numbers grow.
    least = {"replicas": 8, "device": 6, "done": 5, "rate": 7, "queue": 5, "busy": 4, "stage": 5}
    widths = {name: max([least.get(name, 0), *map(len, cells)]) for name, cells in columns.items()}
    widths = {name: size for name, size in widths.items() if size}
    for name in _SPARE_COLUMNS:
        if sum(widths.values()) + 2 * (len(widths) - 1) > width:
            widths.pop(name, None)
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bright_black")
    for name, least_width in widths.items():
        is_text = name in ("stage", "device", "bar", "doing")
        heading = name if name in least else ""
        table.add_column(heading, justify="left" if is_text else "right", min_width=None if is_text else least_width)
    for row in zip(*(columns[name] for name in widths), strict=True):
        table.add_row(*row)
    return table
