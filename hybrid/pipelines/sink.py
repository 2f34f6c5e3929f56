"""What the engine asks of a file format. `hybrid.data` has the formats."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Reader(Protocol):
    unit: str
    """What a file is numbered by, such as "row"."""

    def __call__(self, file: Any) -> Iterator[Any]: ...


class Encoder(Protocol):
    """Serves one run. A block is some rows, in whatever form suits the format."""

    def encode(self, values: Sequence[Any]) -> Any:
        """A block, with a row for each value, or all the rows of one that is a table. Raises ValueError."""

    def write(self, blocks: Sequence[Any], path: Path) -> None:
        """Raises ValueError too."""

    def read(self, path: Path, spans: Sequence[tuple[int, int]]) -> Any:
        """A block of some of a file's rows. Each span is a start and a count."""

    def adopt(self, path: Path) -> None:
        """Hears of an earlier run's file that stays in the dataset. Raises ValueError if it does not fit."""

    def is_outdated(self, path: Path) -> bool:
        """Whether a file has other columns than it would get now."""


class Format(Protocol):
    suffix: str

    def encoder(self) -> Encoder: ...


class Sink(NamedTuple):
    format: Format
    folder: str
