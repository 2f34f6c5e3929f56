"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# A spreadsheet runs a cell that starts with one of these as a formula, and in East Asia with their wide forms too.
# One whose list separator is not the comma starts a new cell inside ours, quoted or not.
_SIGN = "[-=+@－＝＋＠]"
_FORMULA = re.compile(rf"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*{_SIGN})""")
_MARKED = re.compile(rf"""^'(?=[\t\r])|(?:^|(?<=[;\t\r\n]))'(?=[\s"']*{_SIGN})""")


def _cell(value: Any) -> Any:
    """An apostrophe keeps text from being run. A path, or any other object that is no number, is text too."""
    if value is None or isinstance(value, numbers.Number):
        return value
    return _FORMULA.sub("'", str(value))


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


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    """The rows of a table that `csv_text` wrote, without its apostrophes. A missing file has none."""
    if not path.exists():
        return
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = csv.reader(file)
        columns = next(rows, [])
        for row in filter(lambda cells: len(cells) == len(columns), rows):
            cells = (_MARKED.sub("", cell) for cell in row)
            yield dict(zip(columns, cells, strict=True))
