"""A screen's pairs, and the lists that choose its baits and candidates from a library of proteins."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.fold.alphafold.settings import MAX_CHAINS
from hybrid.fold.inputs import files
from hybrid.fold.inputs.a3m import ChainA3m
from hybrid.fold.inputs.checks import Limits
from hybrid.fold.inputs.ids import safe_id
from hybrid.fold.inputs.query import MAX_QUERIES, Pair, Query
from hybrid.fold.inputs.records import MOST_CHARACTERS, copy_count, visible
from hybrid.textio import read_lines

_UNIPROT = re.compile(r"(?:sp|tr)\|([^|\s]+)\|(\S+)")
# Word processors turn a range's hyphen into a dash.
_RANGE = re.compile(r"([0-9]{1,9})[-–]([0-9]{1,9})")
_LONGEST_LINE = 2000
_FORM = "write NAME, NAME:2 for two copies, or NAME:10-200 for a range of residues"


class _EntryError(Exception):
    """It fails one line of a list."""


def pair_up(baits: list[Query], candidates: list[Query], limits: Limits) -> list[Query]:
    """Each bait with each candidate, but not also the other way round. A bad record fails once, not with each."""
    if len(baits) * len(candidates) > MAX_QUERIES:
        raise UsageError(f"--pairs: {len(baits):,} × {len(candidates):,} is over the limit of {MAX_QUERIES:,} queries")
    baits, candidates = ([_by_chain(query) for query in side] for side in (baits, candidates))
    queries = list(dict.fromkeys(query for query in baits + candidates if query.error))
    numbers: dict[object, int] = {}
    good = (
        [(numbers.setdefault(replace(query, header=""), len(numbers)), query) for query in side if not query.error]
        for side in (baits, candidates)
    )
    paired = set()
    for (first, bait), (second, candidate) in itertools.product(*good):
        if (second, first) not in paired:
            paired.add((first, second))
            query = _joined([bait, candidate], "_and_", " and ")
            fault = limits.fault(query.chains)
            pair = Pair(bait.id, candidate.id, len(bait.chains))
            queries.append(replace(query, pair=pair, error=fault and f'"{query.id}" {fault}'))
    return queries


def _by_chain(query: Query) -> Query:
    """The query, with its A3M file as its chain's own, so that it can be joined to another."""
    if query.error or not query.a3m:
        return query
    if len(set(query.chains)) > 1:
        return replace(
            query, error=f"{query.a3m} aligns several chains; for --pairs, give each chain an A3M of its own"
        )
    chain = query.chains[0]
    return replace(
        query, a3m=None, part=0, chain_a3ms=(ChainA3m(chain, query.a3m, query.part, chain, (0, len(chain))),)
    )


def _joined(parts: list[Query], in_id: str, in_header: str) -> Query:
    """One complex of all the parts' chains. A chain that comes with two alignments keeps the first."""
    own: dict[str, ChainA3m] = {}
    for a3m in itertools.chain.from_iterable(part.chain_a3ms for part in parts):
        own.setdefault(a3m.chain, a3m)
    starts = tuple(start for part in parts for start in part.starts or [1] * len(part.chains))
    return Query(
        in_id.join(part.id for part in parts),
        in_header.join(part.header for part in parts),
        tuple(chain for part in parts for chain in part.chains),
        chain_a3ms=tuple(own.values()),
        starts=starts if max(starts) > 1 else (),
    )


class Library:
    """Proteins, known by id, by the first word of their header, and by UniProt's accession and entry name."""

    def __init__(self, proteins: Iterable[Query]) -> None:
        self._named: dict[str, list[Query]] = {}
        self.used: set[str] = set()
        for protein in proteins:
            uniprot = _UNIPROT.match(protein.header)
            for name in {protein.id, *protein.header.split()[:1], *(uniprot.groups() if uniprot else ())}:
                self._named.setdefault(name, []).append(protein)

    def read_list(self, path: Path) -> list[Query]:
        """A query for each line, such as `P78344:2:10-200`. `+` joins several proteins into one bait or candidate."""
        queries: list[Query] = []
        for number, line in enumerate(read_lines(path, MOST_CHARACTERS), start=1):
            files.require_text(path, line)
            # Spaces and tabs set fields apart too, as in columns that are pasted from a spreadsheet.
            text = re.sub(r"\s*([-–+;])\s*", r"\1", line[:_LONGEST_LINE].partition("#")[0].replace('"', ""))
            if not (entry := visible(":".join(text.split())).strip(":,;")):
                continue
            if len(queries) == MAX_QUERIES or entry.startswith(">"):
                cause = "this is FASTA" if entry.startswith(">") else f"a list takes at most {MAX_QUERIES:,} lines"
                raise UsageError(f"{path}, line {number}: {cause}; with --library, a .txt file lists names")
            try:
                if len(line) > _LONGEST_LINE:
                    raise _EntryError(f"it has over {_LONGEST_LINE:,} characters; {_FORM}")
                query = _joined([self._part(text) for text in re.split("[+;]", entry)], "_", " + ")
                queries.append(replace(query, id=safe_id(query.id)))
            except _EntryError as error:
                queries.append(Query(safe_id(entry), shortened(entry, 200), (), f"{path}, line {number}: {error}"))
        if not queries:
            raise UsageError(f"{path} names no protein; {_FORM}")
        return queries

    def _part(self, text: str) -> Query:
        name, *fields = re.split("[:,]", text)
        protein = self._find(name)
        ranges = [(int(match[1]), int(match[2])) for field in fields if (match := _RANGE.fullmatch(field))]
        others = [field for field in fields if field and not _RANGE.fullmatch(field)]
        if len(others) > 1 or not (copies := copy_count(others[0]) if others else 1):
            raise _EntryError(f'cannot read "{shortened(text, 60)}"; {_FORM}, with at most {MAX_CHAINS} copies')
        if len(ranges) > MAX_CHAINS:
            raise _EntryError(f'"{name}" has {len(ranges):,} ranges and the limit is {MAX_CHAINS}')
        whole = _joined([*self._fragments(protein, name, ranges)] * copies if ranges else [protein] * copies, "", "")
        notes = [f"{first}-{last}" for first, last in ranges] + [f"x{copies}"] * (copies > 1)
        return replace(whole, id="_".join([safe_id(name), *notes]), header=" ".join([protein.header, *notes]))

    def _find(self, name: str) -> Query:
        found = self._named.get(name, [])
        if not found:
            raise _EntryError(f'--library has no protein called "{shortened(name, 60)}"')
        if len({protein.chains for protein in found}) > 1:
            raise _EntryError(f'--library has {len(found)} different proteins called "{name}"')
        # A library may hold a proteome's FASTA file and the alignments of some of its proteins.
        protein = _by_chain(max(found, key=lambda protein: bool(protein.a3m)))
        if protein.error:
            raise _EntryError(protein.error)
        self.used.add(protein.id)
        return protein

    @staticmethod
    def _fragments(protein: Query, name: str, ranges: list[tuple[int, int]]) -> Iterator[Query]:
        """Each range is a chain of its own, since joining them would put distant residues side by side."""
        if len(protein.chains) > 1:
            raise _EntryError(f'"{name}" has {len(protein.chains)} chains, and a range needs a single one')
        for first, last in ranges:
            if not 1 <= first <= last <= protein.length:
                raise _EntryError(f'"{name}" has residues 1 to {protein.length:,}, so {first}-{last} is no range of it')
            chain = protein.chains[0][first - 1 : last]
            if not chain.strip("X"):
                raise _EntryError(f'"{name}" has only unknown residues at {first}-{last}')
            own = tuple(replace(a3m, chain=chain, span=(first - 1, last)) for a3m in protein.chain_a3ms)
            yield Query("", "", (chain,), chain_a3ms=own, starts=(first,))
