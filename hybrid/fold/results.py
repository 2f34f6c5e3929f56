"""What a user gets: files named by query id, and a table with one row per query."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from hybrid.errors import HybridError
from hybrid.fold.queries import Query
from hybrid.fold.store import Prediction, Store
from hybrid.runs.folder import RunFolder
from hybrid.runs.progress import say
from hybrid.runs.tables import csv_text


@dataclass(frozen=True)
class Row:
    """A line of `results.csv`. `structure` is relative to the run folder."""

    id: str
    header: str
    length: int
    status: Literal["ok", "failed"]
    confidence: float | None = None
    homologs: int | None = None
    structure: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class FoldResult:
    """`table` is in the order of the input, and `pandas.DataFrame(table)` takes it as it is."""

    folder: Path
    table: list[Row]

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.table if row.status == "failed"]


class Results:
    """Copies each query's files out of the store as soon as they exist, and collects its row."""

    def __init__(self, folder: RunFolder, store: Store) -> None:
        self._folder, self._store = folder, store
        self._rows: dict[str, Row] = {}

    def succeed(self, query: Query, prediction: Prediction) -> None:
        slot = self._store.slot(query.sequence)
        alignment, structure = _file_names(query)
        a3m, pdb = self._store.text(slot.alignment), self._store.text(slot.structure)
        if a3m is None or pdb is None:
            raise HybridError(f"{self._folder.path / 'store'} lost a file during the run; run the same command again")
        self._write(alignment, f">{query.id}\n" + a3m.partition("\n")[2])
        self._write(structure, pdb)
        self._rows[query.id] = Row(
            query.id, query.header, len(query.sequence), "ok", prediction.confidence, prediction.homologs, structure
        )

    def fail(self, query: Query, error: str) -> None:
        say(f"error: {error}")
        # An earlier run's files under this id would pass for this query's. Their content stays in the store.
        for name in _file_names(query):
            (self._folder.path / name).unlink(missing_ok=True)
        self._rows[query.id] = Row(query.id, query.header, len(query.sequence), "failed", error=error)

    def write_table(self, queries: Iterable[Query]) -> FoldResult:
        """Write `results.csv` for those of the queries that are settled. With none, an earlier run's table stays."""
        table = [self._rows[query.id] for query in queries if query.id in self._rows]
        if table:
            self._write("results.csv", csv_text([field.name for field in fields(Row)], map(asdict, table)))
        return FoldResult(self._folder.path, table)

    def _write(self, name: str, text: str) -> None:
        """A file that is already right keeps its date, so that `make` and `rsync` see no change after a resume."""
        path = self._folder.path / name
        if not path.is_file() or path.read_bytes() != text.encode():
            self._folder.write(name, text)


def _file_names(query: Query) -> tuple[str, str]:
    return f"alignments/{query.id}.a3m", f"structures/{query.id}.pdb"
