"""Line charts in SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybrid.console import shortened
from hybrid.runs.metrics.series import Point
from hybrid.runs.report.markup import Html, tag

_COLOURS = 6
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_CLOCK_STEPS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_FEW_POINTS = 40


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    """Finite, in the order of x, and at most a few thousand: `Series` makes such a list."""
    steps: bool = False
    """A value holds until the next."""
    band: Sequence[tuple[float, float]] = ()
    """The least and the most at each point, to shade."""


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round values from `low` to `high`."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def time_ticks(seconds: float, most: int) -> list[tuple[float, str]]:
    if seconds < 150:
        return [(tick, f"{tick:g} s") for tick in ticks(0, seconds, most)]
    step = next((step for step in _CLOCK_STEPS if step * most >= seconds), 86400 * math.ceil(seconds / most / 86400))
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    return [(tick, f"{tick // unit} {name}") for tick in range(0, int(seconds) + 1, step)]


def compact(value: float) -> str:
    scale, suffix = next((pair for pair in _SUFFIXES if pair[0] <= abs(value) < 1e15), (1, ""))
    return f"{value / scale:.4g}{suffix}"


def path(points: Sequence[Point], steps: bool = False) -> str:
    """The `d` of an SVG path through points that are already in pixels."""
    moves = (f"H{x:.1f}V{y:.1f}" if steps else f"L{x:.1f} {y:.1f}" for x, y in points[1:])
    return f"M{points[0][0]:.1f} {points[0][1]:.1f}{''.join(moves)}"


def chart(title: str, lines: Sequence[Line], *, x: str = "seconds", log: bool = False, wide: bool = False) -> Html:
    """`x` names the horizontal axis. `log` suits counts that fall towards 0, which it can show."""
    # A line keeps its colour from one chart to the next, even if one before it is empty.
    drawn = {index: line for index, line in enumerate(lines) if line.points}
    if not drawn:
        return Html()
    width, height = 684 if wide else 330, 200
    left, right, top, bottom = 44, width - 16, 8, height - 34
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    ys += tuple(end for line in lines for ends in line.band for end in ends)
    reach = max(*xs, 1e-9)
    warp, low, high, marks = _vertical(min(ys), max(ys), log)

    def place(point: Point) -> Point:
        return left + point[0] / reach * (right - left), bottom - (warp(point[1]) - low) / (high - low) * (bottom - top)

    parts = []
    for value in marks:
        y = place((0, value))[1]
        parts += [tag("path.grid", d=f"M{left} {y:.1f}H{right}"), _label(compact(value), left - 6, y + 4, "end")]
    most = width // 70
    along = time_ticks(reach, most) if x == "seconds" else [(tick, compact(tick)) for tick in ticks(0, reach, most)]
    parts += [_label(text, place((value, ys[0]))[0], bottom + 15, "middle") for value, text in along]
    parts.append(_label("time" if x == "seconds" else x, (left + right) / 2, height - 3, "middle"))
    for index, line in drawn.items():
        points, colour = [place(point) for point in line.points], f"c{index % _COLOURS}"
        if line.band:
            lows, highs = (
                [place((x, ends[side])) for (x, _), ends in zip(line.points, line.band, strict=True)] for side in (0, 1)
            )
            parts.append(tag(f"path.band.{colour}", d=path(lows + highs[::-1])))
        parts.append(tag(f"path.line.{colour}", d=path(points, line.steps)))
        dots = points if len(points) <= _FEW_POINTS and not line.steps else points[-1:]
        parts += [tag(f"circle.{colour}", cx=dot[0], cy=dot[1], r=2.5) for dot in dots]
    keys = [key(f"c{index % _COLOURS}", line.name) for index, line in drawn.items() if line.name]
    drawing = tag("svg", parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
    return tag("figure.wide" if wide else "figure", tag("figcaption", tag("b", shortened(title, 60)), keys), drawing)


def key(colour: str, name: str) -> Html:
    return tag("span.key", tag(f"i.{colour}"), shortened(name, 40))


def _label(text: str, x: float, y: float, anchor: str) -> Html:
    return tag("text.faint", text, x=x, y=y, text_anchor=anchor)


def _vertical(least: float, most: float, log: bool) -> tuple[Callable[[float], float], float, float, list[float]]:
    """The scale, its two ends, and the values to mark."""
    if log and least >= 0 and most >= 20:
        decades = math.ceil(math.log10(most))
        return math.log1p, 0, math.log1p(10**decades), [0, *(10**n for n in range(0, decades + 1, decades // 7 + 1))]
    low = 0 if 0 <= least <= most / 2 or (log and least >= 0) else least
    margin = max((most - low) * 0.05, abs(most) * 1e-3) or 1
    low, high = low - margin if low else 0, most + margin
    return float, low, high, ticks(low, high, 5)
