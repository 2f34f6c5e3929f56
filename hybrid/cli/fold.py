"""`hybrid run fold`"""

from hybrid.cli.flags import parse
from hybrid.fold import FoldConfig
from hybrid.fold.api import run


def main(argv: list[str]) -> int:
    description = "Search databases for each protein's homologs, and fold it with the draft model."
    result = run(parse(FoldConfig, argv, prog="hybrid run fold", description=description))
    width = max(len(row.id) for row in result.table)
    for row in result.table:
        if row.structure:
            figures = f"{row.length:4} residues  {row.homologs:5} homologs  draft confidence {row.confidence:4.1f}"
            print(f"{row.id:{width}}  {figures}  {result.folder / row.structure}")
        else:
            print(f"{row.id:{width}}  failed")
    return 1 if result.failures else 0
