"""Queries in CSV, TSV or a workbook, as spreadsheets save them."""

import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.access import here, is_file
from hybrid.buckets.urls import in_same_bucket, is_url
from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.fold.alphafold.settings import MAX_CHAINS
from hybrid.fold.inputs.fasta import fasta_queries
from hybrid.fold.inputs.files import NoQueriesError, clean_header, stem
from hybrid.fold.inputs.records import MOST_CHARACTERS, Record, copy_count, visible
from hybrid.textio import read_lines

# Titles and notes may stand above the header, which has to be among this many lines.
HEADER_LINES = 50
NO_HEADER = 'no column is named "sequence"; start the table with the line id,sequence'

# Each in order of preference. UniProt's downloads have "Entry" and "Sequence".
_ID_TITLES = (
    *("id", "name", "entry", "accession", "header", "proteinid", "sequenceid", "seqid", "identifier", "proteinname"),
    *("gene", "genename", "genesymbol", "symbol", "sample", "sampleid", "construct", "design", "target", "label"),
    *("protein", "sequence"),
)
_SEQUENCE_TITLES = (
    *("proteinsequence", "proteinseq", "aasequence", "aaseq", "aminoacidsequence", "sequenceaa", "seqaa"),
    *("sequence", "seq", "sequences", "sequence1", "seq1", "peptidesequence", "peptide", "aminoacids", "protein"),
)
# nf-core's sample sheets name a file for each query, and call its id "sequence" or "id".
_FILE_TITLE = "fasta"
_FURTHER_CHAIN = re.compile(r"(protein|aa)?seq(uence)?([2-9]|\d\d)")
_COPIES = ("copies", "numcopies", "homooligomer")
_UNUSABLE = re.compile(
    r"(a3m|msa|template)s?(path|file|dir|folder)?|stoichiometry|ligands?|smiles|ccd"
    r"|(heavy|light|vh|vl)(chain)?(seq|sequence)|(seq|sequence|chain)[b-h]"
)
_MOST_UNPACKED = 1 << 30
# In a column titled "protein", a shorter text is more likely a name than a sequence.
_SHORTEST_PROTEIN = 15


@dataclass(frozen=True)
class Layout:
    line: int
    delimiter: str
    titles: tuple[str, ...]
    id: int | None
    sequence: int


def find_layout(path: Path, lines: Sequence[str]) -> Layout | None:
    """The header among a file's first lines."""
    rows = (
        (
            number,
            delimiter,
            next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []),
        )
        for (number, line), delimiter in itertools.product(enumerate(lines, start=1), ",\t;|")
    )
    return _best_layout(path, rows)


def _best_layout(path: Path, rows: Iterable[tuple[int, str, list[str]]]) -> Layout | None:
    """A header with an id column is preferred, since a one-word title above the table can look like a header."""
    layouts = []
    for number, delimiter, cells in rows:
        titles = tuple(re.sub(r"[\W_]", "", cell).lower() for cell in cells)
        is_sheet = _FILE_TITLE in titles and len(titles) > 1 and {*titles} <= {_FILE_TITLE, "", *_ID_TITLES}
        if (sequence := _column(titles, (_FILE_TITLE,) if is_sheet else _SEQUENCE_TITLES)) is not None:
            others = tuple("" if index == sequence else title for index, title in enumerate(titles))
            # Beside a column of proteins, "sequence" holds their genes.
            named = _column(others, _ID_TITLES if is_sheet else _ID_TITLES[:-1])
            layouts.append(Layout(number, delimiter, titles, named, sequence))
    layout = max(layouts, key=lambda found: (found.id is not None, len(found.titles) > 1), default=None)
    if layout and layout.titles.count(layout.titles[layout.sequence]) > 1:
        raise UsageError(f"{path}, line {layout.line}: two columns hold sequences; write a complex as SEQ:SEQ")
    return layout


def _column(titles: tuple[str, ...], wanted: tuple[str, ...]) -> int | None:
    return next((titles.index(title) for title in wanted if title in titles), None)


def table_records(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    # The blank line comes back as an empty row, unless an open quotation swallows it along with the rows before it.
    body = itertools.chain(itertools.islice(lines, layout.line, None), ["\n"])
    rows = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True)
    line = last = layout.line + 1
    try:
        for row in rows:
            if record := _record(path, line, row, layout):
                yield record
            last, line = line, layout.line + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}; is a quotation mark missing?") from error
    if row:
        raise UsageError(f"{path}, line {last}: a quotation mark is never closed")


def workbook_records(path: Path) -> Iterator[Record]:
    """From every sheet that has a header. A formula gives the value that was saved with it."""
    import openpyxl

    has_table = False
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About styles and the like, which are not read.
            if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED:
                raise UsageError(f"{path} is over the limit of {_MOST_UNPACKED >> 30} GiB unpacked; save it as CSV")
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs save too small a size, which would lose rows.
                cells = (
                    ["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True)
                )
                start = list(itertools.islice(rows := enumerate(cells, start=1), HEADER_LINES))
                if layout := _best_layout(path, ((number, "", row) for number, row in start)):
                    has_table, body = True, itertools.chain(start[layout.line :], rows)
                    yield from filter(None, (_record(path, number, row, layout) for number, row in body))
    except (OSError, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise UsageError(f"cannot read {path} as a workbook: {error}") from error
    if not has_table:
        raise NoQueriesError(f"{path}: {NO_HEADER}")


def _record(path: Path, line: int, row: list[str], layout: Layout) -> Record | None:
    """A row with no id is named after the file and its line."""
    cells = [*row, *[""] * len(layout.titles)]
    text, title = visible(cells[layout.sequence]), layout.titles[layout.sequence]
    is_comment = not text and cells[0].lstrip().startswith(("#", "```"))
    # Joining tables with `cat` repeats their header, and "sequence" is a valid peptide.
    if not any(map(visible, row)) or is_comment or re.sub(r"[\W_]", "", text[:40]).lower() == title:
        return None
    header = ("" if layout.id is None else clean_header(cells[layout.id])) or f"{stem(path)}_{line}"
    record = Record(path, line, header.removeprefix(">"), header, is_cell=title != _FILE_TITLE)
    if title == _FILE_TITLE:
        _add_file(record, cells[layout.sequence].strip())
    else:
        record.add_chains([(line, piece) for piece in cells[layout.sequence].strip().splitlines()])
    if title == "protein" and 0 < len(text) < _SHORTEST_PROTEIN:
        record.fault = f'has "{text}", which may be a name; if it is a peptide, call its column "sequence"'
    _add_other_columns(
        record, {title: cell for title, cell in zip(layout.titles, cells, strict=False) if visible(cell)}
    )
    if layout.delimiter and any(map(visible, row[len(layout.titles) :])):
        record.fault = f"has more cells than the header; quote a cell that holds {layout.delimiter!r}"
    return record


def _add_other_columns(record: Record, cells: dict[str, str]) -> None:
    for title, cell in cells.items():
        if _FURTHER_CHAIN.fullmatch(title):
            record.add_chains([(record.line, cell)])
        elif _UNUSABLE.fullmatch(title):
            hint = "an alignment is an input of its own, as NAME.a3m, and a complex is written SEQ:SEQ"
            record.fault = f'fills the column "{title}", which cannot be used; {hint}'
    if copies := next((cells[title].strip() for title in _COPIES if title in cells), None):
        if not (count := copy_count(copies)):
            record.fault = f'has "{shortened(copies, 20)}" copies; give a number from 1 to {MAX_CHAINS}'
        unit = list(record.lines)
        for _ in range(count - 1 if count else 0):
            record.add_chains(unit)


def _add_file(record: Record, name: str) -> None:
    """All the records of the file are one complex, as they are to nf-core."""
    try:
        if is_url(name) and not in_same_bucket(name, record.path):
            raise UsageError("a table may name a URL only in the bucket that it is in")
        places = [here(name)] if is_url(name) else (record.path.parent / name, Path(name))
        found = next((path for path in places if name and is_file(path)), None)
        if not found:
            raise UsageError("there is no such file beside the table or in the working folder")
        for chain in itertools.islice(fasta_queries(found, read_lines(found, MOST_CHARACTERS), False), MAX_CHAINS + 1):
            if chain.fault:
                raise UsageError(f"at its line {chain.line} it {chain.fault}")
            record.add_chains([(record.line, text) for _, text in chain.lines])
    except (UsageError, OSError, ValueError) as error:
        record.fault = f'names "{shortened(name, 80)}": {shortened(str(error), 200)}'
