"""Alignments that users bring: plain A3M, ColabFold's form for complexes, and a server's multi-query file."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs.fasta import fasta_records
from hybrid.fold.inputs.files import stem
from hybrid.fold.inputs.records import MOST_CHARACTERS, Record, visible
from hybrid.fold.msa import ORDER_TAG, Alignment, Msa, columns, distinct
from hybrid.textio import read_blocks, read_lines

# ColabFold's first line: the lengths of the distinct chains, and the copies of each.
_NUMBERS = r"\d+(?:\s*,\s*\d+)*"
_CHAINS_LINE = re.compile(rf"#\s*(?=\d+\s*[,\s]\s*\d)({_NUMBERS})(?:\s+({_NUMBERS}))?")
# ColabFold's headers number the chains from 101. A server's headers number the queries in the same way.
_NUMBERED_CHAINS = re.compile(r"101( 1\d\d)+( .*)?")
_MOST_RESIDUES = 1_000_000
# HH-suite's predictions, which are not sequences.
_ANNOTATIONS = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)")
_RESIDUE = re.compile("[A-Z]")


class _RowError(UsageError):
    """It fails the file's query, and no other."""


@dataclass(frozen=True)
class _Layout:
    lengths: list[int]
    copies: list[int]

    def split(self, record: Record) -> list[str]:
        """A row's share of each chain."""
        row = record.text.replace(".", "").rstrip("*")
        place = f'{record.path}, line {record.line}: the row "{record.name[:40]}"'
        if stray := re.search("[^A-Za-z-]", row):
            raise _RowError(f"{place} has {stray[0]!a}, which is not an amino acid")
        if (width := len(columns(row))) != sum(self.lengths):
            raise _RowError(f"{place} has {width} columns, not {sum(self.lengths)}; is the file cut off or unaligned?")
        parts = []
        for length in self.lengths[:-1]:
            part = re.match(f"(?:[a-z]*+.){{{length}}}", row)
            assert part
            parts.append(part[0])
            row = row[part.end() :]
        return [*parts, row]


def a3m_records(path: Path) -> Iterator[Record]:
    """The file's query, as a record named after the file, or each of its queries. The homologs are not parsed."""
    try:
        layout, rows = _rows(path)
        if not (first := next(rows, None)):
            return
        rows = itertools.chain([first], rows)
        has_several = not layout and any("\0" in block for block in read_blocks(path))
        firsts = [own[0] for own in _blocks(path, rows)] if has_several else []
        if len(firsts) > 1:
            for part, row in enumerate(firsts, start=1):
                yield _query(Record(path, row.line, f"{stem(path)}_{row.name}", row.header, row.lines, part=part))
        elif layout:
            chains = ":".join(_in_order(layout, _chains(layout, rows), first.header))
            yield _query(Record(path, first.line, stem(path), stem(path), [(first.line, chains)], part=0), True)
        elif _NUMBERED_CHAINS.fullmatch(first.header):
            cause = "holds several chains, and lacks the first line that gives their lengths, such as #120,80 1,1"
            yield Record(path, first.line, stem(path), stem(path), fault=cause)
        else:
            yield _query(Record(path, first.line, stem(path), stem(path), first.lines, first.fault, part=0))
    except _RowError as error:
        yield Record(path, 1, stem(path), stem(path), fault=f"cannot be read: {str(error).removeprefix(f'{path}, ')}")


def _query(record: Record, is_complex: bool = False) -> Record:
    if "-" in record.text or (not is_complex and ":" in record.text):
        record.fault = "must start with the query, without gaps or colons; a complex takes ColabFold's # line"
    return record


def _in_order(layout: _Layout, chains: list[str], header: str) -> list[str]:
    """ColabFold's form keeps a chain's copies together. If the order differs, a file of ours notes it in `header`."""
    grouped = [index for index, copies in enumerate(layout.copies) for _ in range(copies)]
    noted = re.search(rf"{ORDER_TAG}(\d{{1,2}}(,\d{{1,2}})*)", header)
    order = [int(number) - 1 for number in noted[1].split(",")] if noted else grouped
    return [chains[index] for index in (order if sorted(order) == grouped else grouped)]


def _blocks(path: Path, rows: Iterable[Record]) -> list[list[Record]]:
    """Each query's rows. MMseqs2 ends each block with NUL, and a query may have one block for each database."""
    after_nul, is_due = set(), False
    for number, line in enumerate(read_lines(path, MOST_CHARACTERS), start=1):
        before, mark, rest = line.partition(">")
        if mark and (is_due or "\0" in before):
            after_nul.add(number)
        is_due = "\0" in rest if mark else is_due or "\0" in line
    blocks: dict[str, list[Record]] = {}
    own: list[Record] = []
    for row in rows:
        if not blocks or (row.line in after_nul and row.text.isalpha() and row.text.isupper()):
            own = blocks.setdefault(row.text, [])
        own.append(row)
    return list(blocks.values())


def read_msa(path: Path, chains: tuple[str, ...], part: int = 0) -> Msa:
    """The whole file, or that `part` of it. `chains` are those of its query, cleaned."""
    declared, found = _rows(path)
    layout = declared or _Layout([len(chains[0])], [1])
    records = _blocks(path, found)[part - 1] if part else list(found)
    if not declared:
        _refuse_a_second_query(records)
    rows = [(record.header, tuple(layout.split(record))) for record in records[0 if declared else 1 :]]
    # If the file lists a chain twice, its first block of columns is used.
    numbers = _in_order(layout, list(map(str, range(len(layout.copies)))), records[0].header)
    listed = [chains[numbers.index(str(index))] for index in range(len(layout.copies))]
    paired: list[list[tuple[str, str]]] = [[] for _ in listed]
    unpaired: list[list[tuple[str, str]]] = [[] for _ in listed]
    for header, parts in dict.fromkeys(rows) if declared else rows:
        present = [index for index, share in enumerate(parts) if _RESIDUE.search(share)]
        if len(present) == 1:
            unpaired[present[0]].append((header, parts[present[0]]))
        elif present:
            # The tabs between the chains' headers are spaces by now, so only headers of one word can be told apart.
            names = header.split() if len(header.split()) == len(parts) else [header] * len(parts)
            for index, share in enumerate(parts):
                paired[index].append((names[index], share))
    places = {chain: listed.index(chain) for chain in distinct(chains)}
    # ColabFold's form starts each block with the query, which an `Alignment` keeps separate from its rows.
    alone = [_alignment(chain, unpaired[at], bool(declared)) for chain, at in places.items()]
    starts_with_query = all(_is_query(chain, paired[at]) for chain, at in places.items())
    together = [_alignment(chain, paired[at], starts_with_query) for chain, at in places.items()]
    return Msa(chains, tuple(alone), tuple(together) if len(places) > 1 else ())


@dataclass(frozen=True)
class ChainA3m:
    """One chain of a screen's pair, which came with an alignment of its own. `span` is the columns that are kept."""

    chain: str
    path: Path
    part: int
    whole: str
    span: tuple[int, int]

    def read(self) -> Alignment:
        return read_msa(self.path, (self.whole,), self.part).unpaired[0].cut(*self.span)


def _refuse_a_second_query(records: list[Record]) -> None:
    """Detects a server's file that has lost its NUL bytes. A 102 directly after 101 is only a numbered homolog."""
    later = (row for row in records[2:] if row.header == "102" and row.text.isupper() and row.text.isalpha())
    if records[0].header == "101" and (second := next(later, None)):
        raise _RowError(f"{second.path}, line {second.line}: a second query starts here; give each a file of its own")


def _rows(path: Path) -> tuple[_Layout | None, Iterator[Record]]:
    lines, start, layout = (line.replace("\0", "") for line in read_lines(path, MOST_CHARACTERS)), [], None
    for line in lines:
        start.append(line)
        if match := _CHAINS_LINE.fullmatch(line.strip()):
            lengths, copies = (
                [int(number[:9]) for number in re.findall(r"\d+", text or "")] for text in match.groups()
            )
            copies = copies or [1] * len(lengths)
            sizes = [length * count for length, count in zip(lengths, copies, strict=False)]
            if len(lengths) != len(copies) or not all(sizes) or sum(sizes) > _MOST_RESIDUES:
                raise _RowError(f"{path}, line {len(start)}: give each chain a length and a number of copies")
            layout = _Layout(lengths, copies)
        elif visible(line)[:1] not in ("", "#"):
            break
    # A title above the first header comes as a record with no line of its own.
    records = (row for row in fasta_records(path, itertools.chain(start, lines)) if row.line)
    rows = (row for row in records if not _ANNOTATIONS.fullmatch(row.name))
    first = list(itertools.islice(rows, 2))
    # HH-suite puts NAME_consensus above the query NAME.
    has_consensus = len(first) == 2 and first[0].name == f"{first[1].name}_consensus"
    return layout, itertools.chain(first[has_consensus:], rows)


def _chains(layout: _Layout, records: Iterable[Record]) -> list[str]:
    """Each chain's first row. Without paired rows, it comes after all the homologs of the earlier chains."""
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
