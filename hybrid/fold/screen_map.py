"""A screen at a glance: each bait against each candidate, coloured by ipSAE."""

from collections.abc import Container, Mapping, Sequence

from hybrid.console import shortened
from hybrid.runs.report import Html, tag

_MOST_NAMES = 50
_STYLE = Html(
    ".hybrid .map table{width:auto;border-collapse:separate;border-spacing:1px}"
    ".hybrid .map :is(th,td){padding:0;border:0;font-size:11px;font-weight:400;white-space:nowrap}"
    ".hybrid .map td{min-width:18px;height:18px;text-align:center;color:#777}"
    ".hybrid .map thead th{writing-mode:sideways-lr;text-align:left;padding:4px 0;vertical-align:middle}"
    ".hybrid .map tbody th{text-align:right;padding-right:6px}"
)


def screen_map(pairs: Sequence[Mapping[str, str]], viewable: Container[str]) -> Html:
    """`pairs` are rows of `results.csv`, best first, so the strongest pair is at the top left."""
    found = {(row["bait"], row["candidate"]): row for row in pairs}
    baits, candidates = (list(dict.fromkeys(row[side] for row in pairs)) for side in ("bait", "candidate"))

    def cell(bait: str, candidate: str) -> Html:
        # Of a pair and its mirror, only one is folded.
        if not (row := found.get((bait, candidate)) or found.get((candidate, bait))):
            return tag("td")
        if not row["ipsae"]:
            return tag("td", "×", title=f"{row['id']}: failed")
        share = float(row["ipsae"])
        return tag(
            "td",
            style=f"background:color-mix(in srgb,#00441b {share:.0%},#f0f8ee)",
            title=f"{row['id']}: ipSAE {share:.2f}",
            data_view=row["id"] if row["id"] in viewable else None,
        )

    columns = candidates[:_MOST_NAMES]
    head = tag("thead", tag("tr", tag("td"), [tag("th", shortened(name, 24)) for name in columns]))
    lines = [
        tag("tr", tag("th", shortened(bait, 24)), [cell(bait, candidate) for candidate in columns])
        for bait in baits[:_MOST_NAMES]
    ]
    cut = f" Each side shows its best {_MOST_NAMES}." if max(len(baits), len(candidates)) > _MOST_NAMES else ""
    return tag(
        "div.map",
        tag("style", _STYLE),
        tag("div.scroll", tag("table", head, tag("tbody", lines))),
        tag("p.note", f"Baits down, candidates across. ipSAE: pale 0, dark 1.{cut}"),
    )
