"""Where a run's alignments come from, and the stages that get them."""

import itertools
from pathlib import Path
from typing import Any

from hybrid.cache import private_cache_folder
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.query import Query
from hybrid.fold.search import mmseqs
from hybrid.fold.search.config import SearchConfig
from hybrid.fold.search.database import plan_shards
from hybrid.fold.search.stages import Align, Lookup, Scatter, Search, Target
from hybrid.fold.store import Slot, Store, files_id
from hybrid.pipelines import Carried, Pipeline, Queue, RunSession

# For HMMER, parsing a database costs about as much as one query. MMseqs2 builds an index, so it wants large batches.
QUERIES_PER_READING = {"pyhmmer": 16, "mmseqs2": 256}


class SearchPlan:
    def __init__(self, config: SearchConfig, session: RunSession[Any]) -> None:
        self._config, self._shards, self._on_cluster = config, plan_shards(config.db), session.on_cluster
        if self._shards and config.search == "mmseqs2" and not session.on_cluster:
            mmseqs.find_program()
        self.memory = mmseqs.MEMORY if config.search == "mmseqs2" else 0
        """What one replica of the search takes."""

    def store(self, folder: Path) -> Store:
        config, shards = self._config, self._shards
        search = [config.search, files_id(shard.path for shard in shards)] if shards else None
        cache = (config.alignment_cache or private_cache_folder("alignments")) if shards else None
        return Store(folder, search, cache, config.force)

    def target(self, query: Query, slot: Slot, store: Store, order: object) -> Target:
        given = read_msa(query.a3m, query.chains, query.part) if query.a3m else None
        own = {a3m.chain: a3m.read() for a3m in query.chain_a3ms}
        return Target(query.chains, slot, given, store.alignments(slot) | own, order)

    def add_stages(self, pipeline: Pipeline, is_last: bool) -> Pipeline:
        """On a cluster, small databases are sent with the stage, and the nodes must already have the rest."""
        program, shards = self._config.search, self._shards
        sizes = {shard.path: shard.path.stat().st_size for shard in shards}
        paths = sorted(sizes, key=sizes.__getitem__)
        totals = zip(paths, itertools.accumulate(map(sizes.__getitem__, paths)), strict=True)
        carried = {path: Carried(path) for path, total in totals if self._on_cluster and total <= Carried.MOST_BYTES}
        programs = ["mmseqs"] if shards and program == "mmseqs2" else []
        return (
            pipeline.stage(Scatter(shards), cpus=0)
            .stage(
                Search(program, carried),
                replicas="auto",
                key=Lookup.key,
                cache="memory",
                memory=self.memory,
                needs=[*(path for path in paths if path not in carried), *programs],
                batch=QUERIES_PER_READING[program],
                wait=0.2,
            )
            .stage(Align(is_last), replicas="auto", join="scatter", queue=Queue(bytes=1 << 30))
        )
