"""The wiring of `fold`: scatter ─▶ search ─▶ featurize ═(by length bucket)═▶ PREDICT ─▶ finish."""

import os
from pathlib import Path

from hybrid.cluster.machine import local_machine
from hybrid.fold.buckets import MAX_STACK, length_bucket
from hybrid.fold.config import FoldConfig
from hybrid.fold.database import Shard
from hybrid.fold.stages import Features, Featurize, Finish, Lookup, Predict, Scatter, Search
from hybrid.fold.weights import REPOSITORIES
from hybrid.pipelines import Pipeline

# Parsing a database costs about as much as searching it for one query.
QUERIES_PER_READING = 16


def build(config: FoldConfig, shards: list[Shard], checkpoint: Path) -> Pipeline:
    # Loading holds the weights twice over; JAX and the longest protein's arrays take the rest.
    memory = 2 * checkpoint.stat().st_size + 2**30
    # A GPU needs a stack of proteins to be busy. CPU replicas share the work best one protein at a time.
    on_cluster = config.address or os.environ.get("RAY_ADDRESS")
    batch = MAX_STACK if on_cluster or local_machine(config.cpus, config.gpus).gpus else 1
    # A worker on another node downloads a size for itself, and has another working directory.
    esm = config.esm if config.esm in REPOSITORIES else str(checkpoint.parent.absolute())
    return (
        # Each input's id already covers every setting that its result depends on.
        Pipeline("fold", settings={})
        .stage(Scatter(shards), cpus=0)
        .stage(Search(), replicas="auto", key=_shard, batch=QUERIES_PER_READING, wait=0.2)
        .stage(Featurize(), replicas="auto", join="scatter")
        .stage(Predict(esm), gpus=1, replicas="auto", memory=memory, key=_bucket, batch=batch)
        .stage(Finish())
    )


def _shard(lookup: Lookup) -> Shard:
    return lookup.shard


def _bucket(features: Features) -> int:
    return length_bucket(len(features.sequence))
