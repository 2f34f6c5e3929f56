"""Building HTML. Every string is escaped unless it is an `Html`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import escape

from hybrid.console import number, visible

PAGE_ROWS = 25
"""`table.js` shows this many rows at a time."""

_VOID = {"img", "input", "br"}


class Html(str):
    """Markup that is safe to put in a page as it is."""

    __slots__ = ()


def join(parts: Iterable[Any]) -> Html:
    """`Html` is kept as it is, None is dropped, lists are joined recursively, and anything else is escaped."""
    return Html("".join(_markup(part) for part in parts))


def _markup(part: Any) -> str:
    if isinstance(part, Html):
        return part
    if isinstance(part, list | tuple):
        return join(part)
    return "" if part is None else str(escape(visible(str(part))))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """An element. `name` may carry classes, as in "p.note", and `text_anchor` stands for `text-anchor`.

    >>> print(tag("p.note", "a < b"))
    <p class="note">a &lt; b</p>
    """
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None} | attributes
    pairs = "".join(
        f' {key.replace("_", "-")}="{_markup(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in given.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>" + ("" if name in _VOID else f"{join(children)}</{name}>"))


def facts(values: Mapping[str, Any]) -> Html:
    """A row of large figures, each under its name. Those that are None are left out."""
    shown = [(name, _value(value)) for name, value in values.items() if value is not None]
    return tag("dl.facts", [tag("div", tag("dt", name), tag("dd", value)) for name, value in shown])


def _value(value: Any) -> Any:
    return number(value) if isinstance(value, int | float) else value


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    *,
    sortable: bool = False,
    rest: str = "",
    most_bytes: int = 5_000_000,
) -> Html:
    """A heading that starts with ">" is of a column of numbers. A sortable table has pages and a filter too.

    Rows stop once they fill `most_bytes`, with a note that ends in `rest`, which should say where to find them all.
    """
    opens = ["<td class=n>" if heading.startswith(">") else "<td>" for heading in headings]
    lines: list[str] = []
    size, note = 0, None
    for row in rows:
        # End tags are optional here, and would add a third to a long table.
        line = "<tr>" + "".join(start + _markup(_value(cell)) for start, cell in zip(opens, row, strict=True))
        if (size := size + len(line.encode())) > most_bytes:
            note = tag("p.note", f"Only the first {len(lines):,} rows fit in this page. {rest}")
            break
        lines.append(line)
    head = tag(
        "thead",
        tag("tr", [tag("th.n", heading[1:]) if heading[:1] == ">" else tag("th", heading) for heading in headings]),
    )
    shown = PAGE_ROWS if sortable else len(lines)
    # A browser lays out nothing in a template, so a long table costs little until its rows are asked for.
    later = tag("template", Html("".join(lines[shown:]))) if sortable else None
    grid = tag("div.scroll", tag("table", head, tag("tbody", Html("".join(lines[:shown])))))
    return tag("div.sortable" if sortable else "div", grid, later, note)


@functools.cache
def asset(name: str) -> Html:
    return Html(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def fragment(*children: Any) -> Html:
    """Markup with its own style, for a notebook. It takes its text and background colours from the page."""
    return tag("div.hybrid", tag("style", asset("parts.css")), *children)
