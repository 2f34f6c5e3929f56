"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def _cell(value: Any) -> Any:
    # A spreadsheet runs a cell that starts with one of these as a formula. An apostrophe keeps it text.
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))):
        return "'" + value
    return value


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any] | Sequence[Any]]) -> str:
    """A table with a header. Pass numbers as numbers: text such as "-1" gets an apostrophe."""
    text = io.StringIO()
    for row in (columns, *rows):
        cells = [row.get(column) for column in columns] if isinstance(row, Mapping) else row
        line = io.StringIO()
        # The writer quotes a carriage return only if its own line ending has one.
        csv.writer(line, lineterminator="\r\n").writerow(map(_cell, cells))
        text.write(line.getvalue().removesuffix("\r\n") + "\n")
    return text.getvalue()
