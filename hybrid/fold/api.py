"""A whole run of `fold`: check the inputs, run the pipeline on each distinct sequence, write the results."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from hybrid.cluster.frameworks import require_extra
from hybrid.errors import UsageError
from hybrid.fold.buckets import MAX_LENGTH
from hybrid.fold.config import FoldConfig
from hybrid.fold.database import plan_shards
from hybrid.fold.pipeline import build
from hybrid.fold.queries import Query, read_queries
from hybrid.fold.results import FoldResult, Results
from hybrid.fold.stages import Target
from hybrid.fold.store import Store, files_id
from hybrid.fold.weights import REPOSITORIES, find_checkpoint
from hybrid.pipelines import Input, Outcome
from hybrid.runs.config import build_config
from hybrid.runs.folder import RunFolder, default_folder
from hybrid.runs.progress import say

PathLike = str | os.PathLike[str]

DRAFT_NOTICE = (
    "model: draft (ESM-2 contacts, restrained folding); it shows topology and is far from AlphaFold's accuracy"
)
MAX_WARNINGS = 20


def predict(inputs: PathLike | Iterable[PathLike], **settings: Any) -> FoldResult:
    """Fold the proteins in FASTA files or folders. `settings` are the fields of `FoldConfig`.

    A query that cannot be folded gets a failed row and raises nothing.

    >>> predict("queries.fasta", db="uniref90.fasta", out="runs/a").table[0].confidence  # doctest: +SKIP
    """
    return run(build_config(FoldConfig, {"inputs": inputs, **settings}))


def run(config: FoldConfig) -> FoldResult:
    require_extra("fold", "jax", "optax", "scipy", "pyhmmer", "gemmi", "huggingface_hub", "safetensors")
    inputs = read_queries(config.inputs, MAX_LENGTH)
    shards = plan_shards(config.db)
    with RunFolder.open(config.out or default_folder("fold"), "fold", config) as folder:
        for warning in inputs.warnings[:MAX_WARNINGS]:
            say(f"warning: {warning}")
        if len(inputs.warnings) > MAX_WARNINGS:
            say(f"warning: and {len(inputs.warnings) - MAX_WARNINGS:,} more about the input")
        say(DRAFT_NOTICE, quiet=config.quiet)
        checkpoint = find_checkpoint(config.esm, quiet=config.quiet)
        weights = config.esm if config.esm in REPOSITORIES else files_id([checkpoint])
        store = Store(folder.path, files_id(shard.path for shard in shards), f"{weights} {config.seed}")
        results = Results(folder, store)
        groups = _distinct(inputs.queries)

        def settle(outcome: Outcome) -> None:
            assert outcome.index is not None
            for query in groups[outcome.index]:
                if outcome.status == "done":
                    results.succeed(query, outcome.values[0])
                elif outcome.status == "failed":
                    results.fail(query, query.error or f'"{query.id}": {outcome.error}')

        items = (_input(group[0], store) for group in groups)
        pipeline = build(config, shards, checkpoint)
        try:
            pipeline.run(items, config, out=folder, on_result=settle)
        finally:
            result = results.write_table(inputs.queries)
    return result


def _distinct(queries: list[Query]) -> list[list[Query]]:
    """Queries grouped by sequence. A bad one stands alone, and goes through the run so that the summary counts it."""
    groups: dict[str | Query, list[Query]] = {}
    for query in queries:
        groups.setdefault(query if query.error else query.sequence, []).append(query)
    return list(groups.values())


def _input(query: Query, store: Store) -> Input:
    return Input(
        load=partial(_target, query, store), name=query.id, id=query.error or store.slot(query.sequence).structure
    )


def _target(query: Query, store: Store) -> Target:
    if query.error:
        raise UsageError(query.error)
    return Target(query.sequence, store.slot(query.sequence), store.alignment(query.sequence))
