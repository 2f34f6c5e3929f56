"""How `fold` shows itself: in the progress display, the verdict, the report and a notebook."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hybrid.console import shortened
from hybrid.fold.config import FoldConfig
from hybrid.fold.pictures import BANDS, Backbone, confidence_plot, error_plot, structure_picture
from hybrid.runs.report import Html, Subject, facts, fragment, table, tag

Cells = Mapping[str, str]
"""A row of `results.csv`."""

# With fewer, MMseqs2 does not earn back the time that it takes to build its index.
_MANY_QUERIES = 100
_PICTURE_BYTES = 2_000_000
_CARDS, _NOTEBOOK_ROWS, _HURRIED_ROWS = 4, 12, 1000
_STYLE = Html(
    ".hybrid td .structure{width:56px;height:56px;margin:-3px 0}.hybrid td .confidence{width:150px;height:32px}"
    ".hybrid figure .confidence{height:44px}.hybrid figure .structure{max-width:260px;margin:auto}"
    ".hybrid figure img{margin-top:8px;image-rendering:pixelated}.hybrid figure .note{font-size:12px}"
)
_DRAFT = "The draft model shows topology, and is far from AlphaFold's accuracy. Its confidence is its own, not pLDDT."


def description(config: FoldConfig, total: int) -> dict[str, Any]:
    """For `Pipeline.describe`."""
    if config.is_alphafold:
        stage, model, cheaper = "predict", "AlphaFold2's parameters", "fewer --models or --recycles"
    else:
        stage, model, cheaper = "contacts", "ESM-2", "" if config.esm == "8M" else "a smaller --esm"
    advice = {
        stage: cheaper and f"{cheaper}, at a cost in accuracy",
        "search": "--search mmseqs2" if config.search == "pyhmmer" and total >= _MANY_QUERIES else "",
        "finish": "--no-plots" if config.is_alphafold and config.plots else "",
        "relax": "leaving out --relax",
    }
    unit = "alignments" if config.search_only else "structures"
    return {
        "unit": unit,
        "total": total,
        "setup": {stage: f"loading {model}"},
        "advice": advice,
        "section": section,
    }


def section(subject: Subject) -> Html:
    rows = list(subject.rows("results.csv"))
    if subject.history.status is None:
        # The table is written as a run ends, and until then only the files tell what is finished.
        listed = {row["id"] for row in rows}
        names = sorted(path.stem for path in (subject.folder / "structures").glob("*.pdb"))
        rows += [
            {"id": name, "status": "ok", "structure": f"structures/{name}.pdb"} for name in names if name not in listed
        ]
    most = len(rows) if subject.deadline == math.inf else _HURRIED_ROWS
    return _results(subject.folder, rows, most, lambda: subject.is_late, in_report=True) if rows else Html()


def notebook_html(folder: Path, rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]
    more = len(rows) - _NOTEBOOK_ROWS
    results = _results(folder, cells, _NOTEBOOK_ROWS, lambda: False, in_report=False)
    return fragment(results, tag("p.note", f"and {more:,} more in .table") if more > 0 else None)


def _confidence(row: Cells) -> float:
    return float(row.get("confidence") or -1)


def _results(folder: Path, rows: Sequence[Cells], most: int, is_late: Callable[[], bool], in_report: bool) -> Html:
    """The most confident come first, and get pictures for as long as there is room and time."""
    rows = sorted(rows, key=lambda row: (row["status"] != "ok", -_confidence(row)))
    structures = [row for row in rows if row.get("structure")]
    pictures: dict[str, tuple[Html, Html]] = {}
    size = 0
    for row in structures[:most]:
        if size > _PICTURE_BYTES or is_late():
            break
        if backbone := Backbone.read(folder / row["structure"]):
            pictures[row["id"]] = structure_picture(backbone), confidence_plot(backbone)
            size += sum(map(len, pictures[row["id"]]))
    is_draft = any(row.get("model") == "draft" for row in rows)
    name = "pLDDT" if any(row.get("ptm") for row in rows) else "Confidence"
    scores = [_confidence(row) for row in rows if row.get("confidence")]
    figures = {
        "Queries": len(rows),
        "Structures": len(structures) or None,
        "Failed": sum(row["status"] == "failed" for row in rows) or None,
        f"Median {name.replace('C', 'c')}": f"{statistics.median(scores):.1f}" if scores else None,
        "At 70 or above": f"{sum(score >= 70 for score in scores) / len(scores):.0%}" if scores else None,
    }
    keys = [tag("span.key", tag("i", style=f"background:{colour}"), band) for band, colour in BANDS.items()]
    cards = [_card(folder, row, *pictures[row["id"]], is_late) for row in structures[:_CARDS] if row["id"] in pictures]
    unpictured = tag("p.note", f"{len(pictures):,} of the {len(structures):,} structures have pictures here.")
    return tag(
        "div",
        tag("style", _STYLE),
        facts(figures),
        tag("p.note", _DRAFT) if is_draft else None,
        [tag("div.cards", cards), tag("p.keys", tag("span.key", f"{name} by residue:"), keys)] if cards else None,
        _table(rows[:most], pictures, name, in_report),
        tag("p.note", f"hybrid report lists all {len(rows):,}.") if in_report and most < len(rows) else None,
        unpictured if in_report and len(pictures) < len(structures) else None,
    )


def _card(folder: Path, row: Cells, structure: Html, plot: Html, is_late: Callable[[], bool]) -> Html:
    score = f" {_confidence(row):.1f}" if row.get("confidence") else ""
    caption = tag("figcaption", tag("b", shortened(row["id"], 22)), tag("span.note", score))
    errors = folder / "models" / row["id"] / f"{row['id']}_predicted_aligned_error_v1.json"
    image = error_plot(errors) if row.get("ptm") and not is_late() else None
    key = tag("p.note", "Aligned error: dark 0 Å, pale 30") if image else None
    return tag("figure", caption, structure, plot, image, key)


def _table(rows: Sequence[Cells], pictures: Mapping[str, tuple[Html, Html]], name: str, in_report: bool) -> Html:
    numbers = {"length": "Length", "homologs": "Homologs", "ptm": "pTM", "iptm": "ipTM", "confidence": name}
    numbers = {column: heading for column, heading in numbers.items() if any(row.get(column) for row in rows)}
    # A long table has shorter headers and fewer links, so that all its rows fit in the page.
    is_long = len(rows) > 5000
    longest = 40 if is_long else 160

    def cells(row: Cells) -> list[Any]:
        query: str = row["id"]
        if in_report and row.get("structure") and (not is_long or query in pictures):
            query = tag("a", query, href=f"structures/{quote(query, errors='replace')}.pdb")
        about: list[Any] = [shortened(row.get("header", "").removeprefix(row["id"] + " "), longest)]
        about = [] if about == [row["id"]] else about
        if row["status"] == "failed":
            about = [tag("span.badge.bad", "failed"), " ", shortened(row.get("error", ""), 2 * longest)]
        structure, plot = pictures.get(row["id"], ("", ""))
        values = [row.get(number, "") for number in numbers]
        return [structure, query, about, *values, plot] if pictures else [query, about, *values]

    headings = ["Query", "Header", *(f">{heading}" for heading in numbers.values())]
    headings = ["", *headings, ""] if pictures else headings
    lines = map(cells, rows)
    if not in_report:
        return table(headings, lines)
    # The pictures have a budget of their own.
    room = 5_000_000 + sum(len(part) for pair in pictures.values() for part in pair)
    return table(headings, lines, sortable=True, rest="results.csv has all.", most_bytes=room)
