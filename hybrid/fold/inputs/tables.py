"""Queries in CSV or TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs.fasta import Record, visible
from hybrid.fold.inputs.textfiles import clean_header, stem

# Titles and notes may stand above the header, which has to be among this many lines.
HEADER_LINES = 50

# Each in order of preference. UniProt's downloads have "Entry" and "Sequence".
_ID_TITLES = ("id", "name", "entry", "accession", "header", "proteinid", "sequenceid", "seqid", "identifier")
_SEQUENCE_TITLES = ("sequence", "seq", "sequences", "proteinsequence", "aasequence", "aminoacidsequence")


@dataclass(frozen=True)
class Layout:
    line: int
    delimiter: str
    titles: tuple[str, ...]
    id: int | None
    sequence: int


def find_layout(path: Path, lines: Sequence[str]) -> Layout | None:
    """The header among a file's first lines. One that has an id column is preferred, since a title may be one word."""
    layouts = []
    for (number, line), delimiter in itertools.product(enumerate(lines, start=1), ",\t;|"):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
        titles = tuple(re.sub(r"[\W_]", "", cell).lower() for cell in cells)
        if (sequence := _column(titles, _SEQUENCE_TITLES)) is not None:
            layouts.append(Layout(number, delimiter, titles, _column(titles, _ID_TITLES), sequence))
    layout = max(layouts, key=lambda one: (one.id is not None, len(one.titles) > 1), default=None)
    if layout and layout.titles.count(layout.titles[layout.sequence]) > 1:
        raise UsageError(f"{path}, line {layout.line}: two columns hold sequences; write a complex as SEQ:SEQ")
    return layout


def _column(titles: tuple[str, ...], wanted: tuple[str, ...]) -> int | None:
    return next((titles.index(title) for title in wanted if title in titles), None)


def table_records(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    """A row with no id is named after the file and its line."""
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


def _record(path: Path, line: int, row: list[str], layout: Layout) -> Record | None:
    cells = [*row, *[""] * len(layout.titles)]
    header = "" if layout.id is None else clean_header(cells[layout.id].replace("\ufeff", ""))
    text = visible(cells[layout.sequence])
    is_comment = not text and cells[0].lstrip().startswith(("#", "```"))
    # Joining tables with `cat` repeats their header, and "sequence" is a valid peptide.
    if not any(map(visible, row)) or is_comment or text.lower() == layout.titles[layout.sequence]:
        return None
    header = header or f"{stem(path)}_{line}"
    record = Record(path, line, header.removeprefix(">"), header, [(line, text)])
    if any(map(visible, row[len(layout.titles) :])):
        record.fault = f"has more cells than the header; quote a cell that holds {layout.delimiter!r}"
    return record
