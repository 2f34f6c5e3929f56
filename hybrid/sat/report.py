"""How `sat` shows itself in the report and in a notebook."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.console import duration, shortened
from hybrid.runs.report import History, Html, Line, Series, Subject, chart, facts, fragment, table, tag

_TONES = {"SAT": "good", "UNSAT": "cpu", "UNKNOWN": "warn"}
_METHODS = {
    "cdcl": "Kissat. It runs in one call, and tells nothing until it answers.",
    "parallel": "CDCL workers that share clauses, and split into cubes what that does not finish.",
    "exchange": "Simplifies the formula, passes clauses on, and deals cubes. It gives the workers' UNSAT.",
    "gradient": "Gradient descent on a relaxation.",
    "walk": "Local search.",
    "guided": "CDCL from the best candidates.",
}
_NOTEBOOK_ROWS = 20
_MODEL_COLUMNS, _MODEL_ROWS = 100, 20


def results_and_lanes(subject: Subject) -> Html:
    rows = list(subject.rows("results.csv"))
    answers = _answer(rows[0]) if len(rows) == 1 else _answers(rows, len(rows), sortable=True) if rows else None
    return tag("div", answers, _lanes(subject.history) if subject.history.tracks else None)


def answer_html(row: Mapping[str, Any], literals: Sequence[int] | None, variables: int | None) -> str:
    """`literals` is the start of the model, and `variables` is the model's whole length."""
    return fragment(_answer(row, variables), _model(literals, variables) if literals and variables else None)


def answers_html(rows: Sequence[Mapping[str, Any]]) -> str:
    more = len(rows) - _NOTEBOOK_ROWS
    return fragment(_answers(rows, _NOTEBOOK_ROWS), tag("p.note", f"and {more:,} more") if more > 0 else None)


def _badge(status: str) -> Html:
    return tag(f"span.badge.{_TONES.get(status, 'bad')}", status)


def _answer(row: Mapping[str, Any], variables: int | None = None) -> Html:
    figures = {"Answer": row["status"], "Found by": row["found_by"] or None, "Time": duration(float(row["seconds"]))}
    return tag("div", tag("p", tag("b", row["file"])), facts(figures | {"Variables": variables}), row["error"])


def _answers(rows: Sequence[Mapping[str, Any]], most: int, sortable: bool = False) -> Html:
    solved, counts = Series(), Counter(row["status"] for row in rows)
    for count, seconds in enumerate(sorted(float(row["seconds"]) for row in rows if row["found_by"]), start=1):
        solved.add(seconds, count)
    cactus = chart("Formulas answered within a time", [Line("", [(0, 0), *solved.points()], steps=True)], wide=True)
    lines = (
        (
            [shortened(row["file"], 200), tag("p.note", shortened(row["error"], 300)) if row["error"] else None],
            *(_badge(row["status"]), row["found_by"], f"{float(row['seconds']):.2f}"),
        )
        for row in rows[:most]
    )
    return tag(
        "div",
        facts({"Formulas": len(rows), **{status: counts[status] or None for status in (*_TONES, "ERROR")}}),
        cactus if solved.last else None,
        table(("File", "Answer", "Found by", ">Seconds"), lines, sortable=sortable, rest="results.csv has all."),
    )


def _lanes(history: History) -> Html:
    is_single = history.description.total == 1

    def line(lane: str, figure: str, steps: bool) -> Line:
        stage = "exchange" if lane == "parallel" else lane
        points = history.figures.get((stage, f"{lane}_{figure}"), Series()).points()
        if points and steps:
            # Extend the line to the end of the run, where the winning lane's count drops to 0.
            points.append((history.now, 0 if is_single and history.winners[lane] else points[-1][1]))
        return Line(lane, points, steps)

    unsatisfied = [line(lane, "unsatisfied", steps=True) for lane in ("walk", "gradient")]
    fewest = {point.name: int(min(value for _, value in point.points)) for point in unsatisfied if point.points}
    rows = [
        (
            *(
                tag("b", lane),
                _METHODS.get(lane),
                duration(stage["busy_seconds"]) if stage["replicas"] else "not started",
            ),
            *([fewest.get(lane)] if is_single else []),
            history.winners[lane],
        )
        for lane, stage in history.stages.items()
    ]
    headings = ("Lane", "Method", ">At work", *([">Fewest unsatisfied"] if is_single else []), ">Answers")
    charts = [
        chart("Fewest unsatisfied clauses", unsatisfied, log=True, wide=True),
        chart("Conflicts", [line(lane, "conflicts", steps=False) for lane in ("parallel", "guided")]),
    ]
    return tag("div", tag("h3", "The lanes"), table(headings, rows), tag("div.charts", charts) if any(charts) else None)


def _model(literals: Sequence[int], variables: int) -> Html:
    """A square for each variable, in rows."""
    shown = list(itertools.islice(literals, _MODEL_COLUMNS * _MODEL_ROWS))
    squares = {"cpu": "", "starting": ""}
    for index, literal in enumerate(shown):
        row, column = divmod(index, _MODEL_COLUMNS)
        squares["cpu" if literal > 0 else "starting"] += f"M{7 * column} {7 * row + 3}h6"
    paths = [tag(f"path.span.{colour}", d=moves, stroke_width=6) for colour, moves in squares.items()]
    box = f"0 0 {7 * _MODEL_COLUMNS} {7 * -(-len(shown) // _MODEL_COLUMNS)}"
    caption = f"Variables 1 to {len(shown):,}{f' of {variables:,}' if variables > len(shown) else ''}; blue is true."
    return tag("figure.wide", tag("svg", paths, viewBox=box), tag("p.note", caption))
