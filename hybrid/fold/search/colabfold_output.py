"""What ColabFold's search writes, here or on a server: a block of A3M for each chain, and a table of PDB chains."""

import re
from collections.abc import Iterable

from hybrid.fold.inputs.files import clean_header
from hybrid.fold.msa import Alignment, columns

MAX_TEMPLATE_HITS = 20

_ROW = re.compile("[A-Za-z-]+")
_PDB_CHAIN = re.compile("([0-9A-Za-z]{4})_([0-9A-Za-z]{1,8})")


def read_alignment(chain: str, blocks: Iterable[str], names_only: bool = False) -> Alignment:
    """The homologs in one block for each database. Raises ValueError unless each is an alignment of `chain`."""
    headers, rows = [], []
    for block in blocks:
        records = [record.partition("\n") for record in f"\n{block}".split("\n>")[1:]]
        if not records or "".join(records[0][2].split()) != chain:
            raise ValueError(f"the alignment of {chain[:20]}… starts with another sequence")
        for header, _, lines in records[1:]:
            header, row = clean_header(header), "".join(lines.split())
            if not _ROW.fullmatch(row) or len(columns(row)) != len(chain):
                raise ValueError(f'the row "{header[:40]}" is not aligned to {chain[:20]}…')
            headers.append(header.partition(" ")[0] if names_only else header)
            rows.append(row)
    return Alignment(chain, tuple(headers), tuple(rows))


def best_pdb_chains(names: Iterable[str]) -> list[tuple[str, str]]:
    """The entry and chain of the first names, such as 1abc_A. They go into paths, so any other raises ValueError."""
    chains = []
    for name in list(dict.fromkeys(names))[:MAX_TEMPLATE_HITS]:
        if not (match := _PDB_CHAIN.fullmatch(name)):
            raise ValueError(f'the template "{name[:40]}" is not named like a chain of the PDB, such as 1abc_A')
        chains.append((match[1].lower(), match[2]))
    return chains
