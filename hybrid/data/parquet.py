"""Parquet, through pyarrow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

from hybrid.buckets import access
from hybrid.data.listing import opened
from hybrid.data.rows import as_tables, check_batch
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.pipelines import Row, stored_as

_ROWS_AT_ONCE = 256
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@stored_as("data:Parquet")
@dataclass(frozen=True, kw_only=True)
class Parquet:
    """For `Pipeline.read` and `Pipeline.write`.

    Args:
        columns: Those to read; all by default.
        batch: Read `pyarrow.Table`s of this many rows. By default each row is a dict.

    >>> Parquet(columns=["text"], batch=1024).batch
    1024
    """

    columns: Sequence[str] | None = None
    batch: int | None = None
    unit: ClassVar[str] = "row"
    suffix: ClassVar[str] = ".parquet"

    def __post_init__(self) -> None:
        require_extra("data", "pyarrow")
        check_batch(self.batch)
        if isinstance(self.columns, str):
            raise UsageError(f"columns is a list: give [{self.columns!r}]")

    def __call__(self, file: Any) -> Iterator[Row]:
        import pyarrow
        import pyarrow.parquet

        number = 1
        with opened(file) as content:
            try:
                parquet = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
                names = parquet.schema_arrow.names
                more = {name: text for name, text in _partition(file).items() if name not in names}
                if missing := [name for name in self.columns or () if name not in (*names, *more)]:
                    raise UsageError(f'{file} has no column "{missing[0]}"; it has {", ".join(names[:20])}')
                for batch in parquet.iter_batches(self.batch or _ROWS_AT_ONCE, columns=self.columns, use_threads=False):
                    for name in [name for name in more if name in (self.columns or more)]:
                        batch = batch.append_column(name, pyarrow.array([more[name]] * len(batch), pyarrow.string()))
                    if self.batch:
                        yield Row(number, pyarrow.table(batch))
                    else:
                        yield from (Row(place, row) for place, row in enumerate(batch.to_pylist(), start=number))
                    number += len(batch)
            except pyarrow.ArrowInvalid as error:
                raise UsageError(f"{file} is not Parquet, or is cut off or damaged: {error}") from None

    def encoder(self) -> "_Encoder":
        if self.columns or self.batch:
            raise UsageError("columns and batch are for reading: write(Parquet())")
        return _Encoder()


class _Encoder:
    """Keeps one schema for the whole dataset, which widens as columns and types turn up."""

    def __init__(self) -> None:
        import pyarrow

        self._schema = pyarrow.schema([])

    def adopt(self, path: Path) -> None:
        try:
            self._schema = _widened(self._schema, [_schema_of(path)])
        except TypeError as error:
            raise ValueError(str(error)) from None

    def encode(self, values: Sequence[Any]) -> list[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            tables = list(as_tables(values))
            schema = _widened(self._schema, [table.schema for table in tables])
            if schema != self._schema:
                # Some types, such as a struct with no fields, have no form in Parquet.
                pyarrow.parquet.write_table(schema.empty_table(), pyarrow.BufferOutputStream())
            tables = [_fitted(table, schema) for table in tables]
        except (pyarrow.ArrowException, TypeError, OverflowError) as error:
            raise ValueError(str(error)) from None
        self._schema = schema
        return tables

    def write(self, blocks: Sequence[list[Any]], path: Path) -> None:
        import pyarrow
        import pyarrow.parquet

        tables = [_fitted(table, self._schema) for block in blocks for table in block]
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path)

    def read(self, path: Path, spans: Sequence[tuple[int, int]]) -> list[Any]:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(path).read()
        return [table.slice(start, count) for start, count in spans]

    def is_outdated(self, path: Path) -> bool:
        import pyarrow
        import pyarrow.parquet

        # Parquet stores some types as others, so both schemas take the same way.
        pyarrow.parquet.write_table(self._schema.empty_table(), empty := pyarrow.BufferOutputStream())
        return bool(_schema_of(path) != pyarrow.parquet.read_schema(empty.getvalue()))


def _schema_of(path: Path) -> Any:
    import pyarrow.parquet

    with access.opened(path) as file:
        return pyarrow.parquet.read_schema(file)


def _partition(file: Any) -> dict[str, str | None]:
    """The columns that Hive and Spark keep in folders' names, as in `year=2020/`."""
    pairs = (folder.partition("=") for folder in str(file).split("/")[:-1])
    return {name: None if text == _NO_VALUE else unquote(text) for name, is_pair, text in pairs if is_pair}


def _widened(schema: Any, others: list[Any]) -> Any:
    import pyarrow

    unified = pyarrow.unify_schemas([schema, *others], promote_options="permissive")
    return pyarrow.schema(field.with_nullable(True) for field in unified)


def _fitted(table: Any, schema: Any) -> Any:
    import pyarrow

    if table.schema == schema:
        return table
    present = set(table.column_names)
    columns = [table[name] if name in present else pyarrow.nulls(len(table)) for name in schema.names]
    return pyarrow.table([column.cast(kind) for column, kind in zip(columns, schema.types, strict=True)], schema=schema)
