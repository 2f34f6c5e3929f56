"""Queries from files and folders. A bad record becomes a query that says what is wrong with it."""

import itertools
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.alphafold.settings import MAX_CHAINS, MAX_LENGTH
from hybrid.fold.inputs.a3m import a3m_records
from hybrid.fold.inputs.fasta import Record, fasta_records, visible
from hybrid.fold.inputs.ids import distinct_ids, safe_id
from hybrid.fold.inputs.tables import HEADER_LINES, find_layout, table_records
from hybrid.fold.inputs.textfiles import file_status, open_text, stem, suffix

TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".fst", ".pep", ".seq", *TABLE_SUFFIXES, ".a3m")
MAX_QUERIES = 1_000_000

_OTHER_FORMATS = (".sto", ".pdb", ".cif", ".json", ".xlsx", ".xls", ".ods")
_NEAREST_RESIDUE = {"U": "C", "O": "K", "B": "D", "Z": "E", "J": "L", "X": "X"}
_SHORTEST_DNA = 20


@dataclass(frozen=True, slots=True)
class Query:
    """One protein or complex. `id` is safe as a file name and unique in the run."""

    id: str
    header: str
    chains: tuple[str, ...]
    error: str | None = None
    a3m: Path | None = None
    """The file that holds its alignment, if it came as one."""

    @property
    def length(self) -> int:
        return sum(map(len, self.chains))


@dataclass(frozen=True)
class Limits:
    residues: int = MAX_LENGTH
    complexes: bool = True

    def fault(self, chains: tuple[str, ...]) -> str | None:
        if len(chains) > 1 and not self.complexes:
            return f"is a complex of {len(chains)} chains, which the draft model cannot fold; use --model alphafold2"
        if len(chains) > MAX_CHAINS:
            return f"has {len(chains):,} chains and the limit is {MAX_CHAINS}"
        if (length := sum(map(len, chains))) > self.residues:
            return f"has {length:,} residues and the limit is {self.residues:,}; fold its domains one by one"
        return None


@dataclass
class Inputs:
    queries: list[Query] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_queries(paths: Iterable[Path], limits: Limits | None = None, pairs: tuple[Path, ...] = ()) -> Inputs:
    """The records of the given files and of those directly inside the given folders; then each bait with each prey."""
    limits, warnings = limits or Limits(), list[str]()
    queries = _read(paths, limits, warnings)
    if pairs:
        baits, candidates = (_read([path], limits, warnings) for path in pairs)
        queries += _screen(baits, candidates, limits)
    if not queries:
        raise UsageError("no input: name at least one FASTA, CSV, TSV or A3M file, or a folder of them")
    return Inputs(_renamed(queries), list(dict.fromkeys(warnings)))


def _renamed(queries: list[Query]) -> list[Query]:
    ids = distinct_ids([query.id for query in queries])
    return [query if name == query.id else replace(query, id=name) for query, name in zip(queries, ids, strict=True)]


def _read(paths: Iterable[Path], limits: Limits, warnings: list[str]) -> list[Query]:
    files = {file.resolve(): file for path in paths for file in _files(path, warnings)}
    queries: list[Query] = []
    empty = []
    for file in files.values():
        before = len(queries)
        for record in _records(file):
            if len(queries) == MAX_QUERIES:
                raise UsageError(f"{file}: a run takes at most {MAX_QUERIES:,} queries; is this a database, for --db?")
            queries.append(_query(record, limits, warnings))
        if len(queries) == before:
            empty.append(file)
            queries.append(Query(safe_id(stem(file)), stem(file), (), f"{file} holds no sequence"))
    if files and len(empty) == len(files):
        form = "a row of id,sequence" if suffix(empty[0]) in TABLE_SUFFIXES else 'a ">name" line and then the residues'
        raise UsageError(f"{empty[0]} holds no sequence; a query is {form}")
    return queries


def _screen(baits: list[Query], candidates: list[Query], limits: Limits) -> list[Query]:
    """A bad record fails once, and not once for each partner."""
    if aligned := next((query.a3m for query in baits + candidates if query.a3m), None):
        raise UsageError(f"--pairs {aligned}: give sequences, in FASTA or a table; pairs are aligned by searching --db")
    if len(baits) * len(candidates) > MAX_QUERIES:
        raise UsageError(f"--pairs: {len(baits):,} × {len(candidates):,} is over the limit of {MAX_QUERIES:,} queries")
    queries = list(dict.fromkeys(query for query in baits + candidates if query.error))
    good = ([query for query in _renamed(side) if not query.error] for side in (baits, candidates))
    for bait, candidate in itertools.product(*good):
        name, chains = f"{bait.id}_and_{candidate.id}", bait.chains + candidate.chains
        fault = limits.fault(chains)
        queries.append(Query(name, f"{bait.header} and {candidate.header}", chains, fault and f'"{name}" {fault}'))
    return queries


def _files(path: Path, warnings: list[str]) -> list[Path]:
    if not _is_folder(path):
        if suffix(path) in _OTHER_FORMATS:
            raise UsageError(f"{path}: queries are read from FASTA, CSV, TSV or A3M, not from {suffix(path)} files")
        return [path]
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    files = [entry for entry in entries if suffix(entry) in SUFFIXES and not _is_folder(entry)]
    if not files:
        raise UsageError(f"{path} holds no file of queries; names must end in {', '.join(SUFFIXES)}")
    if skipped := sorted(set(entries) - set(files)):
        others = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warnings.append(f"{path}: skipped {skipped[0].name}{others}, not named as FASTA, CSV, TSV or A3M")
    return files


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(file_status(path).st_mode)


def _records(path: Path) -> Iterator[Record]:
    """A table is known by its header, because spreadsheets save TSV as .txt."""
    if suffix(path) == ".a3m":
        yield from a3m_records(path)
        return
    with open_text(path) as file:
        start = list(itertools.islice(file, HEADER_LINES))
        lines = itertools.chain(start, file)
        above = list(itertools.takewhile(lambda line: not visible(line).startswith(">"), start))
        has_headers, is_named = len(above) < len(start), suffix(path) in TABLE_SUFFIXES
        layout = find_layout(path, above) if is_named or not has_headers else None
        # "SEQ" alone on a line may be the end of a bare sequence.
        if layout and (is_named or len(layout.titles) > 1 or layout.line == 1):
            yield from table_records(path, lines, layout)
        elif is_named and not has_headers and any(map(visible, start)):
            raise UsageError(f'{path}: no column is named "sequence"; start the table with the line id,sequence')
        else:
            yield from fasta_records(path, lines)


def _query(record: Record, limits: Limits, warnings: list[str]) -> Query:
    name = safe_id(record.name)
    parts = record.text.split(":")
    chains = tuple(re.sub("[^A-Za-z]", "", part).upper() for part in parts)
    if fault := _fault(record, chains, limits):
        line, cause = fault
        return Query(name, record.header, chains, f'{record.path}, line {line}: "{name}" {cause}')
    place = f'{record.path}, line {record.line}: "{name}"'
    if unusual := sorted(set("".join(chains)) & set(_NEAREST_RESIDUE)):
        readings = (f"{letter} as {'unknown' if letter == 'X' else _NEAREST_RESIDUE[letter]}" for letter in unusual)
        warnings.append(f"{place}: reading {', '.join(readings)}")
    if any(len(chain) >= _SHORTEST_DNA and set(chain) <= set("ACGTUN") and len(set(chain)) > 2 for chain in chains):
        warnings.append(f"{place} looks like DNA or RNA; it is folded as a protein, so translate it first if it is")
    chains = tuple(chain.translate(str.maketrans(_NEAREST_RESIDUE)) for chain in chains)
    return Query(name, record.header, chains, a3m=record.path if record.is_alignment else None)


def _fault(record: Record, chains: tuple[str, ...], limits: Limits) -> tuple[int, str] | None:
    """The line and the cause, if the record cannot be folded."""
    if record.fault:
        return record.line, record.fault
    # A stop may end each chain.
    if stray := re.search(r"[^A-Za-z:*]|\*(?=[A-Za-z])", record.text):
        ends = itertools.accumulate(len(part) for _, part in record.lines)
        line = next(line for (line, _), end in zip(record.lines, ends, strict=True) if end > stray.start())
        shown = stray[0] if stray[0].isprintable() else ascii(stray[0]).strip("'")
        meaning = "a stop inside the sequence" if shown == "*" else "not an amino acid"
        return line, f'has "{shown}" at position {stray.end()}, which is {meaning}'
    if not any(chains):
        return record.line, "has no sequence"
    if not all(chains):
        return record.line, "has an empty chain; a colon goes between two sequences"
    if any(set(chain) == {"X"} for chain in chains):
        return record.line, "has a chain of unknown residues alone"
    return (record.line, cause) if (cause := limits.fault(chains)) else None
