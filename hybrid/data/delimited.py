"""CSV and its relatives. Cells stay text unless their column is given a type, since a guess would change `007`."""

import csv
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hybrid.console import shortened
from hybrid.data.listing import LONGEST_LINE, lines_of
from hybrid.data.rows import UNREADABLE, check_batch, in_tables
from hybrid.errors import UsageError
from hybrid.pipelines import Failed, Row
from hybrid.textio import UNDECODED

_DELIMITERS = ",\t;|"


@dataclass(frozen=True, kw_only=True)
class Csv:
    """For `Pipeline.read`. The first line names the columns.

    Args:
        types: For some columns, a function that converts their text, such as `int`. An empty cell becomes None.
        delimiter: By default the one of comma, tab, semicolon and `|` that the first line has.
        quotes: Whether `"` encloses a cell. Many TSV files use it as any other character.
        batch: Read `pyarrow.Table`s of up to this many rows. By default each row is a dict.

    >>> Csv(types={"legs": int}).unit
    'line'
    """

    types: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    delimiter: str | None = None
    quotes: bool = True
    batch: int | None = None
    unit: ClassVar[str] = "line"

    def __post_init__(self) -> None:
        check_batch(self.batch)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise UsageError(f"a delimiter is one character, not {self.delimiter!r}")
        if bool in self.types.values():
            raise UsageError('bool would read "false" as True; give a function such as lambda text: text == "true"')

    def __call__(self, file: Any) -> Iterator[Row]:
        yield from in_tables(self._rows(file), self.batch)

    def _rows(self, file: Any) -> Iterator[Row]:
        csv.field_size_limit(LONGEST_LINE)
        lines = lines_of(file)
        number, header = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
        delimiter = self.delimiter
        if header.lower().startswith("sep=") and len(header.rstrip("\n")) == len("sep=,"):  # Excel's own mark.
            number, delimiter, header = number + 1, delimiter or header[4], next(lines, "")
        if not header:
            return
        reader = csv.reader(
            itertools.chain([header], lines),
            delimiter=delimiter or _delimiter(file, header),
            strict=True,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
        )
        start = number + 1
        try:
            names = self._names(file, next(reader))
            start = number + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Row(start, self._row(names, cells))
                start = number + reader.line_num + 1
        except csv.Error as error:
            # Where the later rows begin can no longer be told.
            raise UsageError(
                f"{file}, line {start}: {error}; is a quotation mark missing? If no cell is quoted, give quotes=False"
            ) from None

    def _names(self, file: Any, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        if any(UNDECODED in name or "\0" in name for name in names):
            raise UsageError(f"{file}: {UNREADABLE}")
        if repeated := next((name for name in names if name and names.count(name) > 1), None):
            raise UsageError(f'{file}: two columns are called "{repeated}"')
        if missing := [name for name in self.types if name not in names]:
            raise UsageError(f'{file} has no column "{missing[0]}"; it has {shortened(", ".join(names), 200)}')
        return names

    def _row(self, names: list[str], cells: list[str]) -> dict[str, Any] | Failed:
        if len(cells) < len(names) - (not names[-1]) or any(cells[len(names) :]):
            return Failed(f"it has {len(cells)} cells, and the header has {len(names)}")
        if any(UNDECODED in cell for cell in cells):
            return Failed(UNREADABLE)
        named = enumerate(zip(names, cells, strict=False), start=1)
        row: dict[str, Any] = {name or f"column {place}": cell for place, (name, cell) in named if name or cell}
        for name, convert in self.types.items():
            try:
                row[name] = convert(row[name]) if row[name].strip() else None
            except (ValueError, ArithmeticError) as error:
                return Failed(f'column "{name}": {shortened(str(error), 120)}')
        return row


def _delimiter(file: Any, header: str) -> str:
    unquoted = "".join(header.split('"')[::2])
    found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
    if len(found) > 1:
        raise UsageError(f"{file}: its header has both {found[0]!r} and {found[1]!r}; give Csv(delimiter=…)")
    return found[0] if found else ","
