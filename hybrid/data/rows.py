"""Between Python's rows and Arrow's tables."""

import dataclasses
import datetime
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.pipelines import Failed, Row
from hybrid.runs import columnar

UNREADABLE = "it is not UTF-8; save the file as that"
_SIMPLE = {type(None), bool, int, float, str, bytes}


def check_batch(batch: int | None) -> None:
    if batch is not None:
        require_extra("data", "pyarrow")
        if not isinstance(batch, int) or batch < 1:
            raise UsageError(f"batch must be at least 1 row, not {batch}")


def as_row(value: Any) -> dict[str, Any]:
    """Anything but a dict, a dataclass or a named tuple is one column, `value`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return value if isinstance(value, dict) else {"value": value}


def _for_arrow(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return value
    if columnar.is_plain_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if columnar.is_a(value, "pandas", "Series"):
        return value.tolist()
    if getattr(value, "ndim", 1) != 1:
        return [_for_arrow(part) for part in value] if value.ndim else value[()]
    if isinstance(value, dict) and not value:
        return None  # Parquet has no form for it.
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        return {str(name): _for_arrow(part) for name, part in as_row(value).items()}
    if isinstance(value, list | tuple):
        return [_for_arrow(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_tables(values: Sequence[Any]) -> Iterator[Any]:
    import pyarrow

    for is_table, group in itertools.groupby(values, lambda value: columnar.row_count(value) is not None):
        if not is_table:
            # `Table.from_pylist` would take its columns from the first row alone.
            rows = pyarrow.array(plain := [_for_arrow(as_row(value)) for value in group])
            if rows.null_count:
                raise ValueError("a row has no columns")
            for name in [field.name for field in rows.type if pyarrow.types.is_temporal(field.type)]:
                # Arrow would cut them all down to the first one's kind.
                cells = (row[name] for row in plain if row.get(name) is not None)
                if len({(type(cell) is datetime.date, getattr(cell, "tzinfo", None) is None) for cell in cells}) > 1:
                    raise ValueError(f'column "{name}" mixes dates and times, or times with and without a zone')
            yield pyarrow.Table.from_struct_array(rows)
        for table in group if is_table else ():
            if columnar.is_arrow(table):
                yield pyarrow.table(table)
            else:
                yield pyarrow.Table.from_pandas(table, preserve_index=any(table.index.names))


def in_tables(rows: Iterable[Row], batch: int | None) -> Iterator[Row]:
    """Rows that failed go on alone. A table never spans a gap in the numbers, so that each row's can be told."""
    if batch is None:
        yield from rows
        return
    held: list[Row] = []
    for row in rows:
        if held and (isinstance(row.value, Failed) or len(held) == batch or row.number != held[-1].number + 1):
            yield from _table_of(held)
            held = []
        if isinstance(row.value, Failed):
            yield row
        else:
            held.append(row)
    yield from _table_of(held)


def _table_of(rows: list[Row]) -> Iterator[Row]:
    """Rows whose types do not go together make several tables."""
    try:
        yield from [Row(rows[0].number, table) for table in as_tables([row.value for row in rows])]
    except (ValueError, TypeError, OverflowError) as error:
        if len(rows) == 1:
            yield Row(rows[0].number, Failed(f"it does not fit in a table: {error}"))
        else:
            yield from _table_of(rows[: len(rows) // 2])
            yield from _table_of(rows[len(rows) // 2 :])
