"""One JSON value on each line."""

import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hybrid.data.listing import lines_of
from hybrid.data.rows import UNREADABLE, as_row, check_batch, in_tables
from hybrid.errors import UsageError
from hybrid.pipelines import Failed, Row, stored_as
from hybrid.runs.codec import as_json, untagged
from hybrid.runs.columnar import row_count
from hybrid.textio import UNDECODED

_AS_TEXT = (bytes, os.PathLike, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)


@stored_as("data:Jsonl")
@dataclass(frozen=True, kw_only=True)
class Jsonl:
    """For `Pipeline.read` and `Pipeline.write`.

    Args:
        batch: Read `pyarrow.Table`s of up to this many rows. By default each line's value is an item.

    >>> Jsonl().suffix
    '.jsonl'
    """

    batch: int | None = None
    unit: ClassVar[str] = "line"
    suffix: ClassVar[str] = ".jsonl"

    def __post_init__(self) -> None:
        check_batch(self.batch)

    def __call__(self, file: Any) -> Iterator[Row]:
        yield from in_tables(_rows(file), self.batch)

    def encoder(self) -> "_Encoder":
        if self.batch:
            raise UsageError("batch is for reading: write(Jsonl())")
        return _Encoder()


def _rows(file: Any) -> Iterator[Row]:
    is_first = True
    for number, line in enumerate(lines_of(file), start=1):
        if not line.strip():
            continue
        if is_first and line.strip() in ("[", "{", "[{"):
            raise UsageError(f"{file} is JSON over several lines; it needs one whole value on each line")
        is_first = False
        try:
            yield Row(number, Failed(UNREADABLE) if UNDECODED in line else json.loads(line))
        except (ValueError, RecursionError) as error:
            yield Row(number, Failed(f"it is not JSON: {getattr(error, 'msg', error)}"))


def _as_data(value: Any) -> Any:
    plain = value.value if isinstance(value, enum.Enum) else untagged(value)
    if isinstance(plain, str) and not isinstance(value, (*_AS_TEXT, enum.Enum)):
        raise ValueError(f"a {type(value).__name__} has no form in JSON")
    return plain


class _Encoder:
    def encode(self, values: Sequence[Any]) -> list[bytes]:
        rows = (row for value in values for row in ([as_row(value)] if row_count(value) is None else untagged(value)))
        try:
            return [f"{as_json(row, _as_data)}\n".encode() for row in rows]
        except RecursionError:
            raise ValueError("a row holds itself") from None

    def write(self, blocks: Sequence[list[bytes]], path: Path) -> None:
        path.write_bytes(b"".join(line for block in blocks for line in block))

    def read(self, path: Path, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        lines = path.read_bytes().splitlines(keepends=True)
        return [line for start, count in spans for line in lines[start : start + count]]

    def adopt(self, path: Path) -> None: ...

    def is_outdated(self, path: Path) -> bool:
        return False
