"""What a user gets: files named by query id, and a table with one row per query."""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.fold.config import FoldConfig
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import with_order
from hybrid.fold.report import notebook_html
from hybrid.fold.store import Slot, Store
from hybrid.fold.summary import Relaxation, Summary
from hybrid.pipelines import RunFolder
from hybrid.tables import csv_text

# What follows the id in the names of our own files under models/ID/.
_MODEL_FILE = re.compile(
    r"_((un)?relaxed_rank_\w+_seed_\d+\.pdb|scores_rank_\w+_seed_\d+\.json"
    r"|predicted_aligned_error_v1\.json|(plddt|pae|coverage)\.png)"
)
_OUTPUT = re.compile(rf"structures/\{{id\}}\.pdb|models/\{{id\}}/\{{id\}}{_MODEL_FILE.pattern}")


@dataclass(frozen=True, slots=True)
class Row:
    """A line of `results.csv`. `structure` is relative to the run folder."""

    id: str
    header: str
    length: int
    status: Literal["ok", "failed"]
    confidence: float | None = None
    ptm: float | None = None
    iptm: float | None = None
    homologs: int | None = None
    paired: int | None = None
    model: str | None = None
    relaxed: bool | None = None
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

    def _repr_html_(self) -> str:
        return notebook_html(self.folder, [asdict(row) for row in self.table])


class Results:
    """Copies each query's files out of the store as soon as they exist, and collects its row."""

    def __init__(self, folder: RunFolder, store: Store, config: FoldConfig) -> None:
        self._folder, self._store, self._config = folder, store, config
        self._rows: dict[str, Row] = {}

    def succeed(self, query: Query, slot: Slot, values: Iterable[Summary | Relaxation]) -> None:
        (summary,) = (value for value in values if isinstance(value, Summary))
        if not (a3m := self._store.read(slot.alignment)):
            raise self._lost()
        if len(query.chains) == 1:
            a3m = f">{query.id}\n".encode() + a3m.partition(b"\n")[2]
        self._folder.write(f"alignments/{query.id}.a3m", with_order(a3m, query.chains), per_input=True)
        relaxed = structure = None
        if not self._config.search_only:
            if self._config.relax:
                stopped = Relaxation("OpenMM stopped")
                error = next((value for value in values if isinstance(value, Relaxation)), stopped).error
                if not (relaxed := error is None):
                    say(f'warning: "{query.id}" is left unrelaxed: {error}')
            structure = f"structures/{query.id}.pdb"
            self._sweep(query, self._unbundle(query, [slot.relaxed, slot.outputs] if relaxed else [slot.outputs]))
            self._convert(query)
        self._rows[query.id] = Row(
            query.id, query.header, query.length, "ok", relaxed=relaxed, structure=structure, **vars(summary)
        )

    def fail(self, query: Query, error: str) -> None:
        say(f"error: {error}")
        # An earlier run's files under this id would pass for this query's. Their content stays in the store.
        for name in ("alignments/{}.a3m", "structures/{}.pdb", "structures/{}.cif"):
            self._folder.remove(name.format(query.id))
        self._sweep(query, keep=set())
        self._rows[query.id] = Row(query.id, query.header, query.length, "failed", error=error)

    def write_table(self, queries: Iterable[Query]) -> FoldResult:
        """Write `results.csv` for the queries that have finished or failed. If none has, an older table stays."""
        table = [self._rows[query.id] for query in queries if query.id in self._rows]
        if table:
            self._folder.write(
                "results.csv", csv_text([field.name for field in fields(Row)], map(asdict, table)).encode()
            )
        return FoldResult(self._folder.path, table)

    def _unbundle(self, query: Query, bundles: list[str]) -> set[str]:
        """Write the bundles' files and return their names. If two bundles hold the same name, the first wins."""
        names = set()
        for bundle in bundles:
            try:
                with zipfile.ZipFile(self._folder.path / bundle) as archive:
                    for entry in archive.infolist():
                        name = entry.filename.replace("{id}", query.id)
                        if not _OUTPUT.fullmatch(entry.filename):
                            place = self._folder.path / bundle
                            raise UsageError(f"{place} holds {entry.filename!r:.80}, which no run writes; delete it")
                        if name not in names:
                            self._folder.write(name, archive.read(entry), per_input=True)
                        names.add(name)
            except (FileNotFoundError, zipfile.BadZipFile) as error:
                raise self._lost() from error
        return names

    def _sweep(self, query: Query, keep: set[str]) -> None:
        """Remove the models of earlier settings, whose ranks would contradict the present ones."""
        for path in (self._folder.path / "models" / query.id).glob(f"{query.id}_*"):
            if _MODEL_FILE.fullmatch(path.name, len(query.id)) and f"models/{query.id}/{path.name}" not in keep:
                self._folder.remove(f"models/{query.id}/{path.name}")

    def _convert(self, query: Query) -> None:
        """An mmCIF file that an earlier run asked for is kept up to date too."""
        name = f"structures/{query.id}"
        if self._config.mmcif or (self._folder.path / f"{name}.cif").exists():
            from hybrid.fold.structure import mmcif

            pdb = (self._folder.path / f"{name}.pdb").read_text()
            self._folder.write(f"{name}.cif", mmcif(pdb, query.id, query.chains), per_input=True)

    def _lost(self) -> HybridError:
        return HybridError(f"{self._folder.path / 'store'} lost a file during the run; run the same command again")
