"""Alignments that users bring: plain A3M, and ColabFold's form for complexes."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs.fasta import Record, fasta_records, visible
from hybrid.fold.inputs.textfiles import open_text, stem
from hybrid.fold.msa import Alignment, Msa, columns, distinct

# ColabFold's first line: the lengths of the distinct chains, and the copies of each.
_CHAINS_LINE = re.compile(r"#\s*(\d+(?:,\d+)*)\s+(\d+(?:,\d+)*)\s*")
_MOST_RESIDUES = 1_000_000
# HH-suite's predictions and consensus, which are not sequences.
_ANNOTATIONS = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)|.*_consensus")
_RESIDUE = re.compile("[A-Z]")


@dataclass(frozen=True)
class _Layout:
    lengths: list[int]
    copies: list[int]

    def split(self, record: Record) -> list[str]:
        """A row's share of each chain."""
        row = record.text.replace(".", "").rstrip("*")
        place = f'{record.path}, line {record.line}: the row "{record.name[:40]}"'
        if stray := re.search("[^A-Za-z-]", row):
            raise UsageError(f"{place} has {stray[0]!a}, which is not an amino acid")
        if (width := len(columns(row))) != sum(self.lengths):
            raise UsageError(f"{place} has {width} columns, not {sum(self.lengths)}; is the file cut off or unaligned?")
        parts = []
        for length in self.lengths[:-1]:
            part = re.match(f"(?:[a-z]*+.){{{length}}}", row)
            assert part
            parts.append(part[0])
            row = row[part.end() :]
        return [*parts, row]


def a3m_records(path: Path) -> Iterator[Record]:
    """The file's query, as one record named after the file. Only as much is read as that takes."""
    query = Record(path, 1, stem(path), stem(path), is_alignment=True)
    with open_text(path, allow_nul=True) as file:
        try:
            layout, records = _rows(path, file)
            if not (first := next(records, None)):
                return
            query.line, query.lines = first.line, first.lines
            if layout:
                chains = _chains(layout, itertools.chain([first], records))
                text = ":".join(chain for chain, n in zip(chains, layout.copies, strict=True) for _ in range(n))
                query.lines = [(first.line, text)]
            if "-" in query.text or (not layout and ":" in query.text):
                query.fault = "must start with the query, without gaps or colons; a complex takes ColabFold's # line"
        except UsageError as error:
            query.fault = f"cannot be read: {str(error).removeprefix(f'{path}, ')}"
    yield query


def read_msa(path: Path, chains: tuple[str, ...]) -> Msa:
    """The whole file. `chains` are those of its query, cleaned."""
    with open_text(path, allow_nul=True) as file:
        declared, records = _rows(path, file)
        layout = declared or _Layout([len(chains[0])], [1])
        if not declared:
            next(records, None)
        rows = [(record.header, tuple(layout.split(record))) for record in records]
    # A chain's first column of the file speaks for it, if the file lists it twice.
    listed = [chains[start] for start in itertools.accumulate(layout.copies[:-1], initial=0)]
    paired: list[list[tuple[str, str]]] = [[] for _ in listed]
    unpaired: list[list[tuple[str, str]]] = [[] for _ in listed]
    for header, parts in dict.fromkeys(rows) if declared else rows:
        present = [index for index, part in enumerate(parts) if _RESIDUE.search(part)]
        if len(present) == 1:
            unpaired[present[0]].append((header, parts[present[0]]))
        elif present:
            # The tabs between the chains' headers are spaces by now, so only headers of one word can be told apart.
            names = header.split() if len(header.split()) == len(parts) else [header] * len(parts)
            for index, part in enumerate(parts):
                paired[index].append((names[index], part))
    places = {chain: listed.index(chain) for chain in distinct(chains)}
    # ColabFold's form starts each block with the query, which an `Alignment` holds apart.
    alone = [_alignment(chain, unpaired[at], bool(declared)) for chain, at in places.items()]
    starts_with_query = all(_is_query(chain, paired[at]) for chain, at in places.items())
    together = [_alignment(chain, paired[at], starts_with_query) for chain, at in places.items()]
    return Msa(chains, tuple(alone), tuple(together) if len(places) > 1 else ())


def _rows(path: Path, file: Iterable[str]) -> tuple[_Layout | None, Iterator[Record]]:
    lines, start, layout = (line.replace("\0", "") for line in file), [], None
    for line in lines:
        start.append(line)
        if match := _CHAINS_LINE.fullmatch(line.strip()):
            lengths, copies = ([int(number[:9]) for number in group.split(",")] for group in match.groups())
            sizes = [length * count for length, count in zip(lengths, copies, strict=False)]
            if len(lengths) != len(copies) or not all(sizes) or sum(sizes) > _MOST_RESIDUES:
                raise UsageError(f"{path}, line {len(start)}: give each chain a length and a number of copies")
            layout = _Layout(lengths, copies)
        elif visible(line)[:1] not in ("", "#"):
            break
    records = fasta_records(path, itertools.chain(start, lines))
    # A title above the first header comes as a record with a fault.
    return layout, (record for record in records if not record.fault and not _ANNOTATIONS.fullmatch(record.name))


def _chains(layout: _Layout, records: Iterable[Record]) -> list[str]:
    """Each chain's first row. Without paired rows, a later chain's comes after the homologs of those before it."""
    chains = [""] * len(layout.lengths)
    for record in records:
        parts = map(columns, layout.split(record))
        chains = [chain or (part if _RESIDUE.search(part) else "") for chain, part in zip(chains, parts, strict=True)]
        if all(chains):
            break
    return chains


def _is_query(chain: str, rows: list[tuple[str, str]]) -> bool:
    # Unusual letters in the file's query have been replaced in `chain`.
    return bool(rows) and all(a == b or a in "UOBZJ" for a, b in zip(columns(rows[0][1]), chain, strict=True))


def _alignment(chain: str, rows: list[tuple[str, str]], may_start_with_query: bool) -> Alignment:
    rows = rows[may_start_with_query and _is_query(chain, rows) :]
    return Alignment(chain, tuple(header for header, _ in rows), tuple(row for _, row in rows))
