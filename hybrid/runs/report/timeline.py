"""The timeline: a row for each replica, with each stage's queue below its rows, and each GPU's utilisation."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from hybrid.console import counted, shortened
from hybrid.runs.metrics.history import History, Track
from hybrid.runs.metrics.series import Coverage, Series, bin_width
from hybrid.runs.report.charts import path, time_ticks
from hybrid.runs.report.markup import Html, asset, tag

_WIDTH, _LEFT, _RIGHT = 1040, 132, 1020
_MOST_ROWS, _MOST_ROWS_PER_STAGE, _MOST_GPUS = 96, 16, 32
_SHADES = 4
_STRIP, _GAP, _LEAST_HEIGHT = 18, 14, 26


class _Drawing:
    def __init__(self, history: History) -> None:
        self._history = history
        self._extent = max(history.now, 1e-3)
        self._bin = bin_width(self._extent)
        self.parts: list[Html] = []
        self.colours: set[str] = set()
        self.y = 26.0

    def x(self, seconds: float) -> float:
        return _LEFT + min(seconds / self._extent, 1) * (_RIGHT - _LEFT)

    def stage(self, name: str, most_rows: int) -> None:
        history = self._history
        tracks = [track for (stage, _), track in sorted(history.tracks.items()) if stage == name]
        per_row = max(1, math.ceil(len(tracks) / most_rows))
        groups = [tracks[first : first + per_row] for first in range(0, len(tracks), per_row)]
        pitch = 24 if len(groups) == 1 else max(6, min(16, 96 // max(len(groups), 1)))
        is_accelerated = history.specs.get(name, {}).get("wants_gpu") or history.device(name) != "cpu"
        replicas = counted(len(tracks), "replica") if tracks else "not started"
        if tracks and history.members(name) > 1:
            replicas = f"a gang of {history.members(name)}"
        self.parts += [
            tag("text.name", shortened(name, 16), tag("title", name), x=0, y=self.y + 11),
            tag("text.faint", f"{history.device(name)}, {replicas}", x=0, y=self.y + 25),
        ]
        for row, group in enumerate(groups):
            which = f"replica {row}" if per_row == 1 else f"the mean of {counted(len(group), 'replica')}"
            marks = self._row(group, self.y + row * pitch, pitch - (2 if pitch > 8 else 1), bool(is_accelerated))
            self.parts.append(tag("g", tag("title", f"{name}, {which}"), marks))
        self.y += max(len(groups) * pitch, _LEAST_HEIGHT)
        queue = history.queues.get(name, Series())
        if deepest := max((items for _, items in queue.points()), default=0):
            self.strip(queue, deepest, "queue", f"queue, up to {deepest:,.0f}")
        self.y += _GAP

    def _row(self, tracks: Sequence[Track], top: float, height: int, is_accelerated: bool) -> list[Html]:
        middle, colour = top + height / 2, "gpu" if is_accelerated else "cpu"
        self.colours.add(colour)
        layers = {
            "idle": [track.up for track in tracks],
            "starting": [track.starting for track in tracks],
            colour: [track.busy for track in tracks],
            "cold": [track.cold for track in tracks],
        }
        marks = [
            tag(f"path.span.{name}.s{shade}", d=moves, stroke_width=height)
            for name, coverages in layers.items()
            for shade, moves in self._spans(coverages, middle).items()
        ]
        for lost in itertools.islice((time for track in tracks for time in track.losses), 100):
            marks.append(tag("path.lost", d=f"M{self.x(lost):.1f} {top - 2:.1f}v{height + 4}"))
        return marks

    def _spans(self, coverages: Sequence[Coverage], y: float) -> dict[int, str]:
        """For each shade, the stretches in which that share of the time was covered."""
        total: Iterable[float] = coverages[0].seconds(self._extent)
        for coverage in coverages[1:]:
            total = list(map(operator.add, total, coverage.seconds(self._extent)))
        scale = _SHADES / self._bin / len(coverages)
        # However short a call was, it leaves a mark.
        shades = (min(_SHADES, max(round(seconds * scale), 1)) if seconds else 0 for seconds in total)
        moves: dict[int, list[str]] = {}
        begin = 0
        for shade, bins in itertools.groupby(shades):
            end = begin + sum(1 for _ in bins)
            if shade:
                moves.setdefault(shade, []).append(
                    f"M{self.x(begin * self._bin):.1f} {y:g}H{self.x(end * self._bin):.1f}"
                )
            begin = end
        return {shade: "".join(parts) for shade, parts in moves.items()}

    def strip(self, series: Series, most: float, colour: str, label: str) -> None:
        floor = self.y + _STRIP
        points = [(self.x(time), floor - min(value / most, 1) * _STRIP) for time, value in series.points()]
        outline = path([(points[0][0], floor), *points, (points[-1][0], floor)], steps=True)
        self.parts += [tag(f"path.area.{colour}", d=outline), tag("text.faint", label, x=0, y=floor - 5)]
        self.y = floor + 3

    def gpu(self, name: str, utilisation: Series, memory: Series) -> None:
        self.y += _GAP / 2
        self.parts.append(tag("path.grid", d=f"M{_LEFT} {self.y:g}H{_RIGHT}M{_LEFT} {self.y + _STRIP:g}H{_RIGHT}"))
        self.parts.append(tag("text.name", shortened(name, 16), tag("title", name), x=0, y=self.y - 1))
        self.strip(utilisation, 100, "gpu", f"0–100%, {max(size for _, size in memory.points()):.1f} GiB")
        self.y += _GAP

    def axis(self) -> list[Html]:
        marks = []
        for seconds, label in time_ticks(self._extent, 12):
            marks.append(tag("path.grid", d=f"M{self.x(seconds):.1f} 18V{self.y - _GAP + 4:g}"))
            marks.append(tag("text.faint", label, x=self.x(seconds), y=11, text_anchor="middle"))
        return marks

    def legend(self) -> None:
        history, x = self._history, float(_LEFT)
        keys = {
            "starting": ("starting", True),
            "cpu": ("CPU stage at work", "cpu" in self.colours),
            "gpu": ("accelerator stage at work", "gpu" in self.colours),
            "cold": ("first call, compiling", bool(history.cold_seconds)),
            "idle": ("idle", True),
            "bad": ("worker lost", any(track.losses for track in history.tracks.values())),
        }
        for colour, (label, is_used) in keys.items():
            if is_used:
                self.parts.append(tag(f"path.span.{colour}", d=f"M{x:g} {self.y + 6:g}h14", stroke_width=10))
                self.parts.append(tag("text.faint", label, x=x + 20, y=self.y + 10))
                x += 44 + 5.6 * len(label)
        self.y += 16


def _draw(history: History) -> tuple[list[Html], float]:
    drawing = _Drawing(history)
    names = list(dict.fromkeys([*history.specs, *(stage for stage, _ in history.tracks)]))
    for name in names:
        drawing.stage(name, max(1, min(_MOST_ROWS_PER_STAGE, _MOST_ROWS // len(names))))
    for name, (utilisation, memory) in sorted(history.gpus.items())[:_MOST_GPUS]:
        if utilisation.last and memory.last:
            drawing.gpu(name, utilisation, memory)
    axis = drawing.axis()
    drawing.legend()
    return [*axis, *drawing.parts], drawing.y


def timeline(history: History) -> Html:
    parts, height = _draw(history)
    label = "When each replica was starting, at work and idle"
    return tag(
        "div.scroll", tag("svg.timeline", parts, viewBox=f"0 0 {_WIDTH} {height:g}", role="img", aria_label=label)
    )


def timeline_file(history: History) -> str:
    """The same drawing as a file of its own, with a background, so that it can be read on any page."""
    parts, height = _draw(history)
    box = {"x": -20, "y": -16, "width": _WIDTH + 30, "height": round(height) + 32}
    return tag(
        "svg.hybrid.picture",
        tag("style", asset("parts.css")),
        tag("rect.paper", rx=8, **box),
        parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=" ".join(map(str, box.values())),
        width=box["width"],
        height=box["height"],
    )
