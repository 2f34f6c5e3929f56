"""How `fold` shows itself: in the progress display, the verdict, the report and a notebook."""

import math
import statistics
from collections.abc import Collection, Container, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hybrid.buckets.access import entries, here
from hybrid.console import shortened
from hybrid.fold.config import FoldConfig
from hybrid.fold.pictures import BANDS, Backbone, confidence_plot, error_plot, structure_picture
from hybrid.fold.screen_map import screen_map
from hybrid.fold.search.prebuilt import is_fasta
from hybrid.fold.viewer import option, viewer
from hybrid.runs.report import Html, Subject, facts, fragment, table, tag

Cells = Mapping[str, str]
"""A row of `results.csv`."""

# With fewer, MMseqs2 does not earn back the time that it takes to build its index.
_MANY_QUERIES = 100
_PICTURE_BYTES = _VIEWER_BYTES = 2_000_000
_CARDS, _NOTEBOOK_ROWS, _HURRIED_ROWS = 4, 12, 1000
_STYLE = Html(
    ".hybrid td .structure{width:56px;height:56px;margin:-3px 0}.hybrid td .confidence{width:150px;height:32px}"
    ".hybrid figure .confidence{height:44px}.hybrid figure .structure{max-width:260px;margin:auto}"
    ".hybrid figure img{margin-top:8px;image-rendering:pixelated}.hybrid figure .note{font-size:12px}"
    ".hybrid [data-view]{cursor:pointer}.hybrid .viewer .toggle-item:has(#objectSelect){display:none}"
)
_SCORES = {"length": "Length", "homologs": "Homologs", "ptm": "pTM", "iptm": "ipTM", "ipsae": "ipSAE"}
_SCREEN_SCORES = {
    "ipsae": "ipSAE",
    "ipsae_spread": "±",
    "ranking_score": "Ranking",
    "pair_iptm": "Pair ipTM",
    "pdockq": "pDockQ",
    "lis": "LIS",
    "interface_pae": "iPAE",
    "interface_plddt": "ipLDDT",
    "models": "Models",
}
_DRAFT = "The draft model shows topology, and is far from AlphaFold's accuracy. Its confidence is its own, not pLDDT."


def description(config: FoldConfig, total: int) -> dict[str, Any]:
    """For `Pipeline.describe`."""
    if config.is_alphafold:
        stage, model, cheaper = "predict", "AlphaFold2's parameters", "fewer --models or --recycles"
    else:
        stage, model, cheaper = "contacts", "ESM-2", "" if config.esm == "8M" else "a smaller --esm"
    advice = {
        stage: cheaper and f"{cheaper}, at a cost in accuracy",
        "search": "hybrid index on --db" if total >= _MANY_QUERIES and any(map(is_fasta, config.db)) else "",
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
        names = sorted(path.stem for path in entries(subject.folder / "structures") if path.suffix == ".pdb")
        rows += [
            {"id": name, "status": "ok", "structure": f"structures/{name}.pdb"} for name in names if name not in listed
        ]
    most = len(rows) if subject.deadline == math.inf else _HURRIED_ROWS
    return _results(subject.folder, rows, most, subject) if rows else Html()


def notebook_html(folder: Path, rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]
    more = len(rows) - _NOTEBOOK_ROWS
    results = _results(folder, cells, _NOTEBOOK_ROWS, None)
    return fragment(results, tag("p.note", f"and {more:,} more in .table") if more > 0 else None)


def _confidence(row: Cells) -> float:
    return float(row.get("confidence") or -1)


def _order(row: Cells) -> tuple[bool, float, float, float]:
    """A screen's pairs lead, by their interfaces."""
    ipsae, ranking = (float(row.get(name) or -1) if row.get("bait") else -2 for name in ("ipsae", "ranking_score"))
    return row["status"] != "ok", -ipsae, -ranking, -_confidence(row)


def _results(folder: Path, rows: Sequence[Cells], most: int, subject: Subject | None) -> Html:
    """The best come first, and are drawn for as long as there is room and time. A notebook has no `subject`."""
    rows = sorted(rows, key=_order)
    structures, pairs = [row for row in rows if row.get("structure")], [row for row in rows if row.get("bait")]
    pictures, options = _drawings(folder, structures[:most], subject, _CARDS if pairs else most)
    name = "pLDDT" if any(row.get("ptm") for row in rows) else "Confidence"
    keys = [tag("span.key", tag("i", style=f"background:{colour}"), band) for band, colour in BANDS.items()]
    cards = [
        _card(folder, row, *pictures[row["id"]], options, subject)
        for row in structures[:_CARDS]
        if row["id"] in pictures
    ]
    gallery = [
        [tag("div.cards", cards), tag("p.keys", tag("span.key", f"{name} by residue:"), keys)] if cards else None,
        viewer(subject, options, len(structures)) if subject and options else None,
    ]
    scores = _SCREEN_SCORES if pairs else _SCORES | {"confidence": name}
    listing = [
        _table(rows[:most], {} if pairs else pictures, options, scores, subject is not None),
        tag("p.note", f"hybrid report lists all {len(rows):,}.") if subject and most < len(rows) else None,
    ]
    is_scored = any(row.get("ipsae") for row in pairs)
    return tag(
        "div",
        tag("style", _STYLE),
        facts(_figures(rows, name)),
        tag("p.note", _DRAFT) if any(row.get("model") == "draft" for row in rows) else None,
        [listing, screen_map(pairs, options), gallery] if is_scored else [gallery, listing],
    )


def _figures(rows: Sequence[Cells], name: str) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "Queries": len(rows),
        "Structures": sum(bool(row.get("structure")) for row in rows) or None,
        "Failed": sum(row["status"] == "failed" for row in rows) or None,
    }
    if rows[0].get("bait") and rows[0]["ipsae"]:
        return figures | {"Best pair": shortened(rows[0]["id"], 40), "Its ipSAE": f"{float(rows[0]['ipsae']):.2f}"}
    if scores := [_confidence(row) for row in rows if row.get("confidence")]:
        figures[f"Median {name.replace('C', 'c')}"] = f"{statistics.median(scores):.1f}"
        figures["At 70 or above"] = f"{sum(score >= 70 for score in scores) / len(scores):.0%}"
    return figures


def _drawings(
    folder: Path, rows: Sequence[Cells], subject: Subject | None, most_pictures: int
) -> tuple[dict[str, tuple[Html, Html]], dict[str, Html]]:
    """By id: the still pictures, and the structures for the viewer."""
    pictures: dict[str, tuple[Html, Html]] = {}
    options: dict[str, Html] = {}
    picture_bytes = viewer_bytes = 0
    for row in rows:
        wants_picture = picture_bytes <= _PICTURE_BYTES and len(pictures) < most_pictures
        wants_option = subject is not None and viewer_bytes <= _VIEWER_BYTES
        if not (wants_picture or wants_option) or (subject and subject.is_late):
            break
        if backbone := Backbone.read(here(folder / row["structure"])):
            if wants_picture:
                pictures[row["id"]] = structure_picture(backbone), confidence_plot(backbone)
                picture_bytes += sum(map(len, pictures[row["id"]]))
            if wants_option:
                options[row["id"]] = option(row["id"], backbone)
                viewer_bytes += len(options[row["id"]])
    return pictures, options


def _card(
    folder: Path, row: Cells, structure: Html, plot: Html, viewable: Container[str], subject: Subject | None
) -> Html:
    score = f" {_confidence(row):.1f}" if row.get("confidence") else ""
    caption = tag("figcaption", tag("b", shortened(row["id"], 22)), tag("span.note", score))
    errors = folder / "models" / row["id"] / f"{row['id']}_predicted_aligned_error_v1.json"
    image = error_plot(here(errors)) if row.get("ptm") and not (subject and subject.is_late) else None
    key = tag("p.note", "Aligned error: dark 0 Å, pale 30") if image else None
    return tag("figure", caption, structure, plot, image, key, data_view=row["id"] if row["id"] in viewable else None)


def _table(
    rows: Sequence[Cells],
    pictures: Mapping[str, tuple[Html, Html]],
    viewable: Collection[str],
    scores: Mapping[str, str],
    in_report: bool,
) -> Html:
    scores = {column: heading for column, heading in scores.items() if any(row.get(column) for row in rows)}
    # A long table has shorter headers and fewer links, so that all its rows fit in the page.
    is_long = len(rows) > 5000
    longest = 40 if is_long else 160

    def cells(row: Cells) -> list[Any]:
        query: str = row["id"]
        if in_report and row.get("structure") and (not is_long or query in viewable):
            query = tag("a", query, href=f"structures/{quote(query, errors='replace')}.pdb")
        header = row.get("header", "").removeprefix(row["id"] + " ")
        about: list[Any] = [] if header.replace(" and ", "_and_") == row["id"] else [shortened(header, longest)]
        if row["status"] == "failed":
            about = [tag("span.badge.bad", "failed"), " ", shortened(row.get("error", ""), 2 * longest)]
        structure, plot = pictures.get(row["id"], ("", ""))
        if row["id"] in viewable:
            structure = tag("a", structure or "3D", data_view=row["id"], title="Show in 3D")
        values = [row.get(column, "") for column in scores]
        return [*[structure] * bool(pictures or viewable), query, about, *values, *[plot] * bool(pictures)]

    headings = ["Query", "Header", *(f">{heading}" for heading in scores.values())]
    headings = [*[""] * bool(pictures or viewable), *headings, *[""] * bool(pictures)]
    lines = map(cells, rows)
    if not in_report:
        return table(headings, lines)
    # The pictures have a budget of their own.
    room = 5_000_000 + sum(len(part) for pair in pictures.values() for part in pair)
    return table(headings, lines, sortable=True, rest="results.csv has all.", most_bytes=room)
