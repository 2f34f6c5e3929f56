"""How `rl` shows itself: in the progress display, the verdict, the report and a notebook."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hybrid.console import duration
from hybrid.rl.config import RLConfig
from hybrid.rl.metrics import COLUMNS, Row, is_of_a_term
from hybrid.runs.report import Html, Line, Series, Subject, chart, facts, fragment, tag

# A budget beyond this stands for no end.
_ENDLESS = 2**53
_BEHAVIOUR = ("episode_length", "survival")
_NOT_DRAWN = ("steps", "seconds", "episode_return", "updates", "gradient_steps")
_TITLES = {"kl": "KL divergence", "q": "Q value", "grad_norm": "Gradient norm", "action_std": "Action noise"}
UNITS = {
    "velocity_error": " m/s",
    "turn_error": " rad/s",
    "body_error": " m",
    "joint_error": " rad",
    "final_distance": " m",
}
_MOST_CHARTS = 36


def description(config: RLConfig, steps: int) -> dict[str, Any]:
    """For `Pipeline.describe`."""
    overlap = "--algo appo, which collects while it learns" if config.algo == "ppo" else ""
    learn = overlap or ("fewer --epochs" if config.algo == "appo" else "a lower --update-ratio or more --learners")
    return {
        "goal": {"steps": steps} if steps < _ENDLESS else {},
        "seconds": config.time_limit,
        "setup": {"collect": "building the environments", "learn": "loading torch"},
        "advice": {"learn": learn, "collect": "more --collectors" if config.collectors else overlap},
        "section": section,
    }


def section(subject: Subject) -> Html:
    rows = ({name: float(cell or "nan") for name, cell in cells.items()} for cells in subject.rows("metrics.csv"))
    return _curves(rows, in_full=True)


def training_html(rows: Iterable[Row]) -> str:
    return fragment(_curves(rows, in_full=False))


def evaluation_html(task: str, figures: Mapping[str, Any], measures: Mapping[str, float]) -> str:
    own = {
        title(name): f"{value:.3f}{UNITS.get(name, '')}" for name, value in measures.items() if not is_of_a_term(name)
    }
    return fragment(tag("p", tag("b", task)), facts({**figures, **own}))


def title(column: str) -> str:
    return _TITLES.get(column) or column.replace("_", " ").capitalize()


def _curves(rows: Iterable[Row], in_full: bool) -> Html:
    by_steps: defaultdict[str, Series] = defaultdict(Series)
    by_time, last = Series(), None
    for last in rows:
        by_time.add(last["seconds"], last["episode_return"])
        for name, value in last.items():
            by_steps[name].add(last["steps"], value)
    if last is None:
        return Html()
    returns = by_steps["episode_return"].points()
    figures = {
        "Return": last["episode_return"] if math.isfinite(last["episode_return"]) else "no episode has ended",
        "Best return": max((value for _, value in returns), default=None),
        "Steps": int(last["steps"]),
        "Training time": duration(last["seconds"]),
        "Steps per second": round(last["steps"] / last["seconds"]) if last["seconds"] else None,
    }

    def charts(names: Iterable[str]) -> list[Html]:
        """Of those columns that ever change."""
        lines = {name: by_steps[name].points() for name in names}
        varied = [name for name, points in lines.items() if len({value for _, value in points}) > 1]
        return [chart(title(name), [Line("", lines[name])], x="steps") for name in varied[:_MOST_CHARTS]]

    headline = [
        chart("Return, over the last 50 episodes", [Line("", returns)], x="steps", wide=True),
        chart("Return by training time", [Line("", by_time.points())]),
        charts(name for name in last if name in _BEHAVIOUR or not (name in COLUMNS or is_of_a_term(name))),
    ]
    learner = (
        charts(name for name in last if name in COLUMNS and name not in _BEHAVIOUR + _NOT_DRAWN) if in_full else []
    )
    parts = {
        "Rewards per second, and what ended episodes": charts(filter(is_of_a_term, last)) * in_full,
        "The learner": learner,
    }
    details = [[tag("h3", heading), tag("div.charts", drawn)] for heading, drawn in parts.items() if drawn]
    return tag("div", facts(figures), tag("div.charts", headline), details)
