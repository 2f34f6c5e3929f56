"""`hybrid run fold`"""

from pathlib import Path

from hybrid.cli.flags import parse
from hybrid.fold import FoldConfig, Row
from hybrid.fold.api import run


def main(argv: list[str]) -> int:
    description = "Search databases for each protein's homologs, and fold it with AlphaFold2 or the draft model."
    result = run(parse(FoldConfig, spell_out_pairs(argv), prog="hybrid run fold", description=description))
    width = max(len(row.id) for row in result.table)
    for row in result.table:
        print(f"{row.id:{width}}  {'failed' if row.status == 'failed' else _describe(row, result.folder)}")
    return 1 if result.failures else 0


def spell_out_pairs(argv: list[str]) -> list[str]:
    """A flag takes one path each time that it is given, and `--pairs BAITS CANDIDATES` has two."""
    if argv.count("--pairs") != 1:
        return argv
    second = argv.index("--pairs") + 2
    if second >= len(argv) or argv[second].startswith("-"):
        return argv
    return [*argv[:second], "--pairs", *argv[second:]]


def _describe(row: Row, folder: Path) -> str:
    figures = [f"{row.length:4} residues", f"{row.homologs:5} homologs"]
    if row.confidence is not None:
        figures.append(f"{'draft confidence' if row.ptm is None else 'pLDDT'} {row.confidence:4.1f}")
    figures += [f"{name} {value:.2f}" for name, value in (("pTM", row.ptm), ("ipTM", row.iptm)) if value is not None]
    return "  ".join([*figures, str(folder / (row.structure or f"alignments/{row.id}.a3m"))])
