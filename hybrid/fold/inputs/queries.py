"""Queries from the paths that users give. Each file is parsed into records, which are then checked and given ids."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs import files
from hybrid.fold.inputs.a3m import a3m_records
from hybrid.fold.inputs.checks import NEAREST_RESIDUE, Limits, check
from hybrid.fold.inputs.fasta import fasta_queries
from hybrid.fold.inputs.files import NoQueriesError, stem, suffix
from hybrid.fold.inputs.ids import distinct_ids, safe_id
from hybrid.fold.inputs.jobs import job_records
from hybrid.fold.inputs.query import MAX_QUERIES, Query
from hybrid.fold.inputs.records import MOST_CHARACTERS, Record, visible
from hybrid.fold.inputs.screens import Library, pair_up
from hybrid.fold.inputs.tables import HEADER_LINES, NO_HEADER, find_layout, table_records, workbook_records
from hybrid.textio import read_blocks, read_lines

_OTHER_FORMATS = (".sto", ".pdb", ".cif", ".xls", ".ods")
_ROW = re.compile(r"\n[^\n#]*?[A-Za-z]{2}")
_READINGS = str.maketrans(NEAREST_RESIDUE)


@dataclass
class Inputs:
    queries: list[Query] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def read_queries(
    paths: Iterable[Path], limits: Limits | None = None, pairs: tuple[Path, ...] = (), library: tuple[Path, ...] = ()
) -> Inputs:
    """The records of the given files and of those directly inside the given folders; then each bait with each prey."""
    limits, inputs = limits or Limits(), Inputs()
    queries = _read(paths, limits, inputs)
    if pairs:
        baits, candidates = _sides(pairs, library, limits, inputs)
        queries += pair_up(baits, candidates, limits)
    if not queries:
        raise UsageError("no input: name at least one FASTA, CSV, TSV or A3M file, or a folder of them")
    return Inputs(_renamed(queries), list(dict.fromkeys(inputs.warnings)), inputs.files)


def _sides(pairs: tuple[Path, ...], library: tuple[Path, ...], limits: Limits, inputs: Inputs) -> list[list[Query]]:
    """A screen's baits, and its candidates. With a library, a .txt file is a list of the library's names."""
    lists = [path for path in pairs if library and suffix(path) == ".txt"]
    if library and not lists:
        raise UsageError("--library holds the proteins that a list names, and neither file of --pairs is a .txt list")
    # A protein may be too long to fold whole, and most of a library's are never used.
    unused = Inputs(files=inputs.files)
    proteins = Library(_read(library, replace(limits, residues=MOST_CHARACTERS), unused))
    inputs.files += lists
    sides = [proteins.read_list(path) if path in lists else _read([path], limits, inputs) for path in pairs]
    inputs.warnings += [text for text in unused.warnings if any(f'"{name}"' in text for name in proteins.used)]
    return [_renamed(side) for side in sides]


def _read(paths: Iterable[Path], limits: Limits, inputs: Inputs) -> list[Query]:
    found = list({file.resolve(): file for path in paths for file in _files(path, limits, inputs.warnings)}.values())
    _refuse_too_many(found)
    inputs.files += found
    queries: list[Query] = []
    empty = []
    for file in found:
        before = len(queries)
        for record in _records(file, limits):
            if len(queries) == MAX_QUERIES:
                raise _too_many(file)
            queries.append(_query(record, limits, inputs.warnings))
        if len(queries) == before:
            empty.append(file)
            queries.append(Query(safe_id(stem(file)), stem(file), (), f"{file} holds no sequence"))
    if found and len(empty) == len(found):
        is_table = suffix(empty[0]) in (*files.TABLE_SUFFIXES, ".xlsx")
        form = "a row of id,sequence" if is_table else 'a ">name" line and then the residues'
        raise UsageError(f"{empty[0]} holds no sequence; a query is {form}")
    return queries


def _files(path: Path, limits: Limits, warnings: list[str]) -> list[Path]:
    if not files.is_folder(path):
        if suffix(path) in _OTHER_FORMATS:
            raise UsageError(
                f"{path}: queries are read from FASTA, tables, A3M or job files, not from {suffix(path)} files"
            )
        return [path]
    entries = files.folder_entries(path)
    found = [entry for entry in entries if _is_for_us(entry, limits)]
    if not found:
        raise UsageError(f"{path} holds no file of queries; names must end in {', '.join(files.SUFFIXES)}")
    if skipped := sorted(set(entries) - set(found)):
        others = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warnings.append(f"{path}: skipped {skipped[0].name}{others}, not named as FASTA, CSV, TSV or A3M")
    return found


def _is_for_us(entry: Path, limits: Limits) -> bool:
    if suffix(entry) not in (*files.SUFFIXES, *files.UNSURE_SUFFIXES) or files.is_folder(entry):
        return False
    with contextlib.suppress(NoQueriesError):
        return suffix(entry) in files.SUFFIXES or next(_records(entry, limits), None) is not None
    return False


def _refuse_too_many(found: list[Path]) -> None:
    """Counting takes a fiftieth of the time that reading does. A pipe can be read only once, so it is not counted."""
    total = 0
    for file in found:
        if suffix(file) in (".a3m", *files.UNSURE_SUFFIXES) or not file.is_file():
            continue
        for block in read_blocks(file):
            is_table = suffix(file) in files.TABLE_SUFFIXES and "\n>" not in block
            # Empty rows and notes are not counted, and neither is each block's first line, which may be the header.
            rows = len(_ROW.findall(block)) if is_table else f"\n{block}".count("\n>")
            if (total := total + rows) > MAX_QUERIES:
                raise _too_many(file)


def _too_many(file: Path) -> UsageError:
    return UsageError(f"{file}: a run takes at most {MAX_QUERIES:,} queries; is this a database, for --db?")


def _records(path: Path, limits: Limits) -> Iterator[Record]:
    """A table is known by its header, because spreadsheets save TSV as .txt."""
    if suffix(path) == ".a3m":
        return a3m_records(path)
    if suffix(path) == ".xlsx":
        return workbook_records(path)
    if suffix(path) in files.JOB_SUFFIXES:
        return job_records(path, limits.single_sequence)
    lines = read_lines(path, MOST_CHARACTERS + 1)
    start = list(itertools.islice(lines, HEADER_LINES))
    files.require_text(path, "".join(line[:256] for line in start))
    above = list(itertools.takewhile(lambda line: not visible(line[:100]).startswith(">"), start))
    has_headers, is_named = len(above) < len(start), suffix(path) in files.TABLE_SUFFIXES
    layout = find_layout(path, above) if is_named or not has_headers else None
    # "SEQ" alone on a line may be the end of a bare sequence.
    if layout and (is_named or len(layout.titles) > 1 or layout.line == 1):
        return table_records(path, itertools.chain(start, lines), layout)
    if is_named and not has_headers and any(map(visible, start)):
        raise UsageError(f"{path}: {NO_HEADER}")
    return fasta_queries(path, itertools.chain(start, lines), limits.single_sequence)


def _query(record: Record, limits: Limits, warnings: list[str]) -> Query:
    name, checked = safe_id(record.name), check(record, limits)
    place = f'{record.path}, line {checked.line}: "{name}"'
    if checked.fault:
        return Query(name, record.header, checked.chains, f"{place} {checked.fault}")
    if unusual := sorted(set("".join(checked.chains)) & set(NEAREST_RESIDUE)):
        readings = (f"{letter} as {'unknown' if letter == 'X' else NEAREST_RESIDUE[letter]}" for letter in unusual)
        warnings.append(f"{place}: reading {', '.join(readings)}")
    chains = tuple(chain.translate(_READINGS) for chain in checked.chains)
    return Query(name, record.header, chains, a3m=None if record.part is None else record.path, part=record.part or 0)


def _renamed(queries: list[Query]) -> list[Query]:
    ids = distinct_ids([query.id for query in queries])
    return [query if name == query.id else replace(query, id=name) for query, name in zip(queries, ids, strict=True)]
