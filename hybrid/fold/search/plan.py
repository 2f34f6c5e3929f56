"""Where a run's alignments come from, and the stages that get them."""

from pathlib import Path
from typing import Any

from hybrid.cache import private_cache_folder
from hybrid.console import say
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import Pairing
from hybrid.fold.search.config import SearchConfig
from hybrid.fold.search.hits import MAX_HITS, shard_limit
from hybrid.fold.search.sources import Source, find_source
from hybrid.fold.search.stages import Align, Scatter, Target
from hybrid.fold.store import Found, Recipe, Slot, Store
from hybrid.pipelines import Pipeline, Queue, RunSession

# Packed, for a long protein.
_HIT_BYTES = 500
_LEAST_QUEUE, _GIB = 1024, 1 << 30


class SearchPlan:
    def __init__(self, config: SearchConfig, session: RunSession[Any]) -> None:
        self._config, self._source = config, find_source(config, session)
        self._notices = list(self._source.notices)
        self.memory: int = self._source.options.get("memory", 0)
        """What one replica of the search takes."""
        self.gpus: int = self._source.options.get("gpus", 0)
        """What the search keeps from the model."""

    def store(self, folder: Path) -> Store:
        config = self._config
        cache = (config.alignment_cache or private_cache_folder("alignments")) if config.searches else None
        return Store(folder, Recipe(pairing=config.pairing, **self._source.identity), cache, config.force)

    def target(self, query: Query, slot: Slot, store: Store, order: object) -> Target:
        given = read_msa(query.a3m, query.chains, query.part) if query.a3m else None
        own = Found({a3m.chain: a3m.read() for a3m in query.chain_a3ms})
        target = Target(query.chains, slot, given, store.found(slot) | own, order)
        while target.unsearched and self._notices:
            say(self._notices.pop(0), self._config.quiet)
        return target

    def add_stages(self, pipeline: Pipeline, is_last: bool) -> Pipeline:
        return add_stages(pipeline, self._source, self._config.pairing, is_last)


def add_stages(pipeline: Pipeline, source: Source, pairing: Pairing, is_last: bool) -> Pipeline:
    """The queues are sized so that neither limits the searches in flight, or cuts their batches short."""
    shards, batch = source.shards, source.options["batch"]
    # A replica has one call running and one prefetched, and each reserves room for its results.
    in_flight = 2 * batch * source.replicas
    hits = max((shard_limit(shard.count) for shard in shards or ()), default=MAX_HITS)
    # Queries come a batch at a time, so each shard's share of them is a full one.
    lookups = Queue(items=max(_LEAST_QUEUE, in_flight, 2 * batch * len(shards or ())), bytes=_GIB)
    results = Queue(items=_LEAST_QUEUE + in_flight, bytes=_GIB + in_flight * hits * _HIT_BYTES)
    options: dict[str, Any] = {"cache": True, "wait": 5.0, "queue": lookups} | source.options
    return (
        pipeline.stage(Scatter(shards), cpus=0, batch=batch)
        .stage(source.stage, "search", **options)
        .stage(Align(shards, pairing, is_last), replicas="auto", join="scatter", queue=results)
    )
