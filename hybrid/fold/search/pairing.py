"""Pairing the homologs of a complex's chains by species, as AlphaFold-Multimer does (Evans et al. 2021, 2.1)."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Sequence

from hybrid.fold.msa import Alignment, Msa, Pairing, columns

# With more homologs than this, a species says little about which of them interact.
MAX_PER_SPECIES = 600

_TAXON = re.compile(r"\b(?:OX|TaxID)=(\d+)")
_MNEMONIC = re.compile(r"(?:sp|tr)\|[\w-]+\|[A-Za-z0-9]+_([A-Za-z0-9]{1,5})\b")
# UniRef gives these to a cluster whose members have no closer ancestor: root, and cellular organisms.
_NO_SPECIES = ("1", "131567")


def species(header: str) -> str | None:
    """UniProt's OX=, UniRef's TaxID=, or else the end of a UniProt entry's name."""
    match = _TAXON.search(header) or _MNEMONIC.match(header)
    return match[1] if match and match[1] not in _NO_SPECIES else None


def pair(alignments: Sequence[Alignment]) -> tuple[Alignment, ...]:
    """Within a species, each chain's nth most similar homolog goes with the others' nth.

    Rows that hold the most chains come first, and among them those of the best hits.
    """
    groups = [_by_species(alignment) for alignment in alignments]
    rows: list[list[int | None]] = []
    for name in sorted(set().union(*groups)):
        sizes = [len(group[name]) for group in groups if name in group]
        if len(sizes) > 1 and max(sizes) <= MAX_PER_SPECIES:
            rows += [[group[name][rank] if name in group else None for group in groups] for rank in range(min(sizes))]
    rows.sort(key=lambda row: (row.count(None), math.prod(index + 1 for index in row if index is not None)))
    return tuple(_select(alignment, [row[chain] for row in rows]) for chain, alignment in enumerate(alignments))


def restrict(msa: Msa, pairing: Pairing) -> Msa:
    """The rows that `pairing` asks for. Copies of one chain have no pairs to choose, and keep all of theirs."""
    if len(msa.unpaired) == 1 or pairing == Pairing():
        return msa
    empty = tuple(Alignment(alignment.query) for alignment in msa.unpaired)
    paired = empty if pairing.mode == "unpaired" else msa.paired or empty
    if pairing.strategy == "complete":
        rows = enumerate(zip(*(alignment.rows for alignment in paired), strict=True))
        kept = [index for index, parts in rows if all(part.strip("-") for part in parts)]
        paired = tuple(
            Alignment(chain.query, tuple(chain.headers[i] for i in kept), tuple(chain.rows[i] for i in kept))
            for chain in paired
        )
    return Msa(msa.chains, empty if pairing.mode == "paired" else msa.unpaired, paired)


def _by_species(alignment: Alignment) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, header in enumerate(alignment.headers):
        if name := species(header):
            groups[name].append(index)

    def differences(index: int) -> int:
        return sum(map(operator.ne, alignment.query, columns(alignment.rows[index])))

    return {name: sorted(group, key=differences) if len(group) > 1 else group for name, group in groups.items()}


def _select(alignment: Alignment, indices: list[int | None]) -> Alignment:
    headers = ("none" if index is None else alignment.headers[index].split()[0] for index in indices)
    rows = ("-" * len(alignment.query) if index is None else alignment.rows[index] for index in indices)
    return Alignment(alignment.query, tuple(headers), tuple(rows))
