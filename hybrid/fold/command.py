"""`hybrid run fold`"""

from pathlib import Path

from hybrid.fold.api import run as fold
from hybrid.fold.colabfold_flags import refuse_colabfolds
from hybrid.fold.config import FoldConfig
from hybrid.fold.report import section
from hybrid.fold.results import Row
from hybrid.pipelines import Command


def run(config: FoldConfig) -> int:
    result = fold(config)
    width = max((len(row.id) for row in result.table), default=0)
    for row in result.table:
        print(f"{row.id:{width}}  {'failed' if row.status == 'failed' else _describe(row, result.folder)}")
    is_excused = config.exit_zero and len(result.failures) < len(result.table)
    return 1 if result.failures and not is_excused else 0


def _rewrite_flags(argv: list[str]) -> list[str]:
    """Rewrite `--pairs A B` as `--pairs A --pairs B`, since the parser takes one path for each use of a flag."""
    refuse_colabfolds(argv)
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
    scores = {"pTM": row.ptm, "ipTM": row.iptm, "ipSAE": row.ipsae}
    figures += [f"{name} {value:.2f}" for name, value in scores.items() if value is not None]
    return "  ".join([*figures, str(folder / (row.structure or f"alignments/{row.id}.a3m"))])


COMMAND = Command(
    config=FoldConfig,
    run=run,
    description="Search databases for each protein's homologs, and fold it with AlphaFold2 or the draft model.",
    section=section,
    rewrite_flags=_rewrite_flags,
    paths=["esm"],
    on_cluster=["alignment_cache"],
)
