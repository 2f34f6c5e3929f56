"""Several runs' learning curves in one page. Runs that differ only in their seed are one curve, with their range."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from hybrid.buckets.access import here
from hybrid.buckets.urls import named
from hybrid.console import duration, shortened
from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.metrics import COLUMNS
from hybrid.rl.report import title
from hybrid.runs.report import Html, Line, Subject, chart, table, tag

# These change where or for how long a run trains, or are in the task's resolved settings.
_NOT_THE_METHOD = {"seed", "out", "steps", "time_limit", "target_return", "checkpoint_every", "keep_checkpoints"}
_NOT_THE_METHOD |= {
    "cpus",
    "gpus",
    "address",
    "executor",
    "quiet",
    "item_timeout",
    "collectors",
    "set",
    "terms",
    "terrain",
}
_POINTS, _MOST_CHARTS, _MOST_NAMED = 120, 36, 6


@dataclass(frozen=True, eq=False)
class _Run:
    name: str
    method: dict[str, Any]
    curves: dict[str, Array]

    @classmethod
    def read(cls, subject: Subject) -> "_Run":
        if not (rows := list(subject.rows("metrics.csv"))):
            raise UsageError(f"{subject.folder} has no metrics.csv yet, so there is no curve to compare")
        config = yaml.safe_load(here(subject.folder / "config.yaml").read_bytes())
        method = {name: value for name, value in config.items() if name not in _NOT_THE_METHOD}
        curves = {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]}
        return cls(named(subject.folder), method | ExportedPolicy(subject.folder).info.get("settings", {}), curves)


def comparison(subjects: Sequence[Subject]) -> Html:
    runs, groups = [_Run.read(subject) for subject in subjects], dict[str, list[_Run]]()
    for run in runs:
        groups.setdefault(json.dumps(run.method, sort_keys=True), []).append(run)
    names = dict.fromkeys(name for run in runs for name in run.method)
    differing = [name for name in names if len({json.dumps(run.method.get(name)) for run in runs}) > 1]
    labelled = {f"{number}: {group[0].name}": group for number, group in enumerate(groups.values(), start=1)}

    def row(label: str, group: list[_Run]) -> list[Any]:
        settings = [f"{name}={group[0].method.get(name)}" for name in differing[:_MOST_NAMED]]
        more = [f"and {len(differing) - _MOST_NAMED} more"] * (len(differing) > _MOST_NAMED)
        returns, steps, seconds = (
            [run.curves[name][-1] for run in group] for name in ("episode_return", "steps", "seconds")
        )
        spread = f"{min(returns):,.1f} to {max(returns):,.1f}" if len(group) > 1 else ""
        runs = shortened(", ".join([label, *(run.name for run in group[1:])]), 300)
        return [
            runs,
            ", ".join(settings + more),
            len(group),
            float(np.mean(returns)),
            spread,
            int(min(steps)),
            duration(max(seconds)),
        ]

    def drawn(y: str, x: str, wide: bool = False) -> Html:
        return chart(title(y), [_line(label, group, x, y) for label, group in labelled.items()], x=x, wide=wide)

    own = dict.fromkeys(name for run in runs for name in run.curves if name not in COLUMNS)
    charts = [drawn("episode_return", "steps", wide=True), drawn("episode_return", "seconds")]
    charts += [drawn(name, "steps") for name in ["episode_length", "survival", *own][:_MOST_CHARTS]]
    return tag(
        "div",
        table(
            ("Runs", "What differs", ">Seeds", ">Final return", ">Range", ">Steps", ">Time"),
            map(row, labelled, labelled.values()),
        ),
        tag("p.note", "A line is the mean over seeds, and its band their range, as far as every seed has trained."),
        tag("div.charts", charts),
    )


def _line(label: str, group: Iterable[_Run], x: str, y: str) -> Line:
    curves = []
    for run in group:
        is_known = np.isfinite(values := run.curves.get(y, np.full_like(run.curves[x], math.nan)))
        if not is_known.any():
            return Line(label, [])
        curves.append((run.curves[x][is_known], values[is_known]))
    first, last = max(xs[0] for xs, _ in curves), min(xs[-1] for xs, _ in curves)
    along = np.unique(np.linspace(first, last, _POINTS * (first <= last)))
    ys = np.array([np.interp(along, *curve) for curve in curves])
    band = list(zip(ys.min(0).tolist(), ys.max(0).tolist(), strict=True)) if len(curves) > 1 else []
    return Line(label, list(zip(along.tolist(), ys.mean(0).tolist(), strict=True)), band=band)
