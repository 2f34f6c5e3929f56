"""What a user gets: files named by query id, and a table with one row per query."""

import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from hybrid.buckets.access import entries, here, is_file
from hybrid.buckets.urls import public
from hybrid.console import as_given, say
from hybrid.errors import HybridError, UsageError
from hybrid.fold import interfaces
from hybrid.fold.config import FoldConfig
from hybrid.fold.copied import Copied
from hybrid.fold.inputs.query import CHAIN_NAMES, Query
from hybrid.fold.msa import with_order
from hybrid.fold.report import notebook_html
from hybrid.fold.store import Slot, Store
from hybrid.fold.summary import Relaxation, Summary
from hybrid.pipelines import RunFolder
from hybrid.tables import csv_text

# What follows the id in the names of our own files under models/ID/.
_MODEL_FILE = re.compile(
    r"_((un)?relaxed_rank_\w+_seed_\d+\.pdb|scores_rank_\w+_seed_\d+\.json"
    r"|(predicted_aligned_error_v1|template_domain_names)\.json|interfaces\.csv|(plddt|pae|coverage)\.png)"
)
_OUTPUT = re.compile(rf"structures/\{{id\}}\.pdb|models/\{{id\}}/\{{id\}}{_MODEL_FILE.pattern}")
_RANKED = re.compile(r"_rank_(\d+)_(\w+)\.(pdb|json)$")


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
    chains: int | None = None
    bait: str | None = None
    candidate: str | None = None
    ranking_score: float | None = None
    interface: str | None = None
    ipsae: float | None = None
    pair_iptm: float | None = None
    pdockq: float | None = None
    pdockq2: float | None = None
    lis: float | None = None
    interface_pae: float | None = None
    interface_plddt: float | None = None
    models: int | None = None
    ranking_score_spread: float | None = None
    ipsae_spread: float | None = None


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
        self._copied, self._written = Copied(folder), list[str]()

    def succeed(self, query: Query, slot: Slot, values: Iterable[Summary | Relaxation], relax: bool) -> None:
        config = self._config
        naming = [query.id, query.header, query.chains, query.starts, query.pair]
        settings = [relax, config.search_only, config.keep_models, config.mmcif]
        source = self._copied.source([slot.alignment, slot.outputs, slot.relaxed], [naming, list(values), settings])
        if copied := self._copied.find(source):
            self._rows[query.id] = Row(**copied["row"])
            if not config.search_only:
                self._sweep(query, {*copied["files"]})
            return
        self._written = []
        self._rows[query.id] = row = self._copy(query, slot, values, relax)
        if row.relaxed is not False:
            self._copied.add(source, asdict(row), self._written)

    def _write_file(self, name: str, data: bytes | str) -> None:
        self._folder.write(name, data, per_input=True)
        self._written.append(name)

    def _copy(self, query: Query, slot: Slot, values: Iterable[Summary | Relaxation], relax: bool) -> Row:
        (summary,) = (value for value in values if isinstance(value, Summary))
        if not (a3m := self._store.read(slot.alignment)):
            raise self._lost()
        if len(query.chains) == 1:
            a3m = f">{query.id}\n".encode() + a3m.partition(b"\n")[2]
        self._write_file(f"alignments/{query.id}.a3m", with_order(a3m, query.chains))
        relaxed = structure = None
        scores = {}
        if not self._config.search_only:
            if relax:
                stopped = Relaxation("OpenMM stopped")
                error = next((value for value in values if isinstance(value, Relaxation)), stopped).error
                if not (relaxed := error is None):
                    say(f'warning: "{query.id}" is left unrelaxed: {error}')
            structure = f"structures/{query.id}.pdb"
            files = self._unbundle([slot.outputs, slot.relaxed] if relaxed else [slot.outputs])
            if len(query.chains) > 1:
                scores = _interface_scores(files, query)
            self._sweep(query, self._write(query, files))
            self._convert(query)
        return replace(_row(query, "ok"), relaxed=relaxed, structure=structure, **vars(summary), **scores)

    def fail(self, query: Query, error: str) -> None:
        say(f"error: {error}")
        # An earlier run's files under this id would pass for this query's. Their content stays in the store.
        for name in ("alignments/{}.a3m", "structures/{}.pdb", "structures/{}.cif"):
            self._folder.remove(name.format(query.id))
        self._sweep(query, keep=set())
        self._rows[query.id] = replace(_row(query, "failed"), error=as_given(error))

    def best_pairs(self, count: int) -> set[str]:
        """Their ids. Most pairs that do not bind have an ipSAE of 0, and among those the ranking score decides."""
        scored = [row for row in self._rows.values() if row.bait and row.ipsae is not None]
        return {row.id for row in sorted(scored, key=lambda row: (row.ipsae, row.ranking_score, row.id))[-count:]}

    def write_table(self, queries: Iterable[Query]) -> FoldResult:
        """Write `results.csv` for the queries that have finished or failed. If none has, an older table stays."""
        table = [self._rows[query.id] for query in queries if query.id in self._rows]
        if table:
            columns = [field.name for field in fields(Row)]
            if all((row.chains or 0) <= 1 for row in table):
                del columns[columns.index("chains") :]
            self._folder.write("results.csv", csv_text(columns, map(asdict, table)).encode())
        return FoldResult(public(self._folder.path), table)

    def _unbundle(self, bundles: list[str]) -> dict[str, bytes]:
        """The bundles' files. If two hold the same name, the last wins."""
        files = {}
        for bundle in bundles:
            try:
                with zipfile.ZipFile(here(self._folder.path / bundle)) as archive:
                    for entry in archive.infolist():
                        if not _OUTPUT.fullmatch(entry.filename):
                            place = self._folder.path / bundle
                            raise UsageError(f"{place} holds {entry.filename!r:.80}, which no run writes; delete it")
                        files[entry.filename] = archive.read(entry)
            except (FileNotFoundError, zipfile.BadZipFile) as error:
                raise self._lost() from error
        return files

    def _write(self, query: Query, files: Mapping[str, bytes]) -> set[str]:
        """Return the names that were written."""
        names = {name: name.replace("{id}", query.id) for name in files if self._is_wanted(name)}
        for name, path in names.items():
            data = files[name]
            if query.starts and name.endswith(".pdb"):
                from hybrid.fold.structure import renumbered

                data = renumbered(data.decode(), query.starts).encode()
            self._write_file(path, data)
        return set(names.values())

    def _is_wanted(self, name: str) -> bool:
        kept = self._config.keep_models
        if kept is None or name.startswith("structures/") or name.endswith(".png"):
            return True
        return (int(ranked[1]) if (ranked := _RANKED.search(name)) else 1) <= kept

    def _sweep(self, query: Query, keep: set[str]) -> None:
        """Remove the models of earlier settings, whose ranks would contradict the present ones."""
        for path in entries(self._folder.path / "models" / query.id):
            is_ours = path.name.startswith(query.id) and _MODEL_FILE.fullmatch(path.name, len(query.id))
            if is_ours and f"models/{query.id}/{path.name}" not in keep:
                self._folder.remove(f"models/{query.id}/{path.name}")

    def _convert(self, query: Query) -> None:
        """An mmCIF file that an earlier run asked for is kept up to date too."""
        name = f"structures/{query.id}"
        if self._config.mmcif or is_file(self._folder.path / f"{name}.cif"):
            from hybrid.fold.modelcif import modelcif

            pdb = here(self._folder.path / f"{name}.pdb").read_text()
            text = modelcif(pdb, query.id, query.chains, self._config.is_alphafold)
            self._write_file(f"{name}.cif", text)

    def _lost(self) -> HybridError:
        return HybridError(f"{self._folder.path / 'store'} lost a file during the run; run the same command again")


def _row(query: Query, status: Literal["ok", "failed"]) -> Row:
    bait, candidate = (query.pair.bait, query.pair.candidate) if query.pair else (None, None)
    chains = len(query.chains) or None
    return Row(query.id, query.header, query.length, status, chains=chains, bait=bait, candidate=candidate)


def _interface_scores(files: dict[str, bytes], query: Query) -> dict[str, Any]:
    """A complex's columns. A bundle from release 0.1 has no table of interfaces, so `files` gains one here."""
    if interfaces.TABLE not in files:
        rows: list[interfaces.Interface] = []
        for name in files:
            if (ranked := _RANKED.search(name)) and ranked[3] == "json":
                scores = json.loads(files[name])
                pdb = files[f"models/{{id}}/{{id}}_unrelaxed_rank_{ranked[1]}_{ranked[2]}.pdb"].decode()
                found = interfaces.directions(pdb, scores["pae"])
                rows += interfaces.interfaces(
                    int(ranked[1]), ranked[2], 0.8 * scores["iptm"] + 0.2 * scores["ptm"], found
                )
        files[interfaces.TABLE] = interfaces.table_text(rows).encode()
    return interfaces.columns(
        files[interfaces.TABLE].decode(), CHAIN_NAMES[: query.pair.bait_chains if query.pair else 0]
    )
