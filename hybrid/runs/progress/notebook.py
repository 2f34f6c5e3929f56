"""The progress display in a notebook: one output that is replaced in place. It needs no widgets."""

import importlib
from typing import Any

from hybrid.console import duration
from hybrid.runs.progress.status import Status, progress_line
from hybrid.runs.report.markup import Html, fragment, table, tag

_FRAME_SECONDS = 0.5


class NotebookDisplay:
    def __init__(self) -> None:

        # The output is made here, in the cell's own thread, so that it lands in the cell that runs the pipeline.
        self._handle: Any = importlib.import_module("IPython.display").display(_NOTHING, raw=True, display_id=True)

    def show(self, status: Status) -> float:
        self._handle.update({"text/html": str(_html(status)), "text/plain": progress_line(status)}, raw=True)
        return _FRAME_SECONDS

    def close(self) -> None:
        self._handle.update(_NOTHING, raw=True)


_NOTHING = {"text/html": "", "text/plain": ""}


def _meter(fraction: float | None, colour: str) -> Html:
    if fraction is None:
        return Html()
    return tag("span.meter", tag(f"i.{colour}", style=f"width:{fraction:.0%}"))


def _html(status: Status) -> Html:
    course = " · ".join(filter(None, [duration(status.seconds), status.count, status.left, status.figures]))
    rows = [
        (
            *(stage.name, stage.device, stage.replicas, stage.items, stage.rate_text, stage.queued),
            "" if stage.busy is None else f"{stage.busy:.0%}",
            _meter(stage.busy, "cpu" if stage.device == "cpu" else "gpu"),
            stage.doing,
        )
        for stage in status.stages
    ]
    headings = ("Stage", "Device", ">Replicas", ">Done", ">Rate", ">Queue", ">Busy", "", "")
    return fragment(
        tag("p", tag("b", status.pipeline), " ", _meter(status.fraction, "good"), " ", course), table(headings, rows)
    )
