"""A whole run of `fold`: check the inputs, run the pipeline on each distinct query, write the results."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.fold.alphafold.plan import Plan
from hybrid.fold.config import FoldConfig
from hybrid.fold.draft import stages as draft
from hybrid.fold.draft.buckets import MAX_LENGTH
from hybrid.fold.draft.weights import REPOSITORIES, find_checkpoint
from hybrid.fold.inputs.checks import Limits
from hybrid.fold.inputs.queries import Inputs, read_queries
from hybrid.fold.inputs.query import Query
from hybrid.fold.pipeline import build
from hybrid.fold.report import description
from hybrid.fold.resources import AlphaFoldResources, DraftResources
from hybrid.fold.results import FoldResult, Results
from hybrid.fold.search.plan import SearchPlan
from hybrid.fold.search.stages import Target
from hybrid.fold.store import Slot, Store, files_id
from hybrid.pipelines import Input, Outcome, Pipeline, RunSession, build_config, open_run

PathLike = str | os.PathLike[str]

DRAFT_NOTICE = (
    "model: draft (ESM-2 contacts, restrained folding); it shows topology and is far from AlphaFold's accuracy"
)
MAX_WARNINGS = 20


@dataclass(frozen=True)
class _Method:
    pipeline: Pipeline
    identity: Callable[[Query], object] = lambda query: None
    """All that a query's outputs depend on, besides its alignment."""
    order: Callable[[Query, Slot, Store], object] = lambda query, slot, store: None


def predict(inputs: PathLike | Iterable[PathLike] = (), **settings: Any) -> FoldResult:
    """Predict the structures of proteins.

    Args:
        inputs: FASTA, A3M, table or job files, or folders of them.
        settings: The flags of `hybrid run fold`, such as `db`, `weights` and `out`.

    Returns:
        A `FoldResult`, whose `table` has a row for each query. One that cannot be folded gets a failed row.

    >>> from pathlib import Path
    >>> _ = Path("cage.fasta").write_text(">cage\\nNLYIQWLKDGGPSSGRPPPS\\n")
    >>> (row,) = predict("cage.fasta", esm="8M", out="runs/cage", executor="inline", quiet=True).table
    >>> row.status, row.structure
    ('ok', 'structures/cage.pdb')
    """
    return run(build_config(FoldConfig, {"inputs": inputs, **settings}))


def run(config: FoldConfig) -> FoldResult:
    _require(config)
    inputs = _read(config)
    with open_run(config, framework=None if config.search_only else "JAX") as session:
        return _fold(session, inputs)


def _fold(session: RunSession[FoldConfig], inputs: Inputs) -> FoldResult:
    config, groups = session.config, _distinct(inputs.queries)
    search = SearchPlan(config, session)
    method = _choose(session, search, [group[0] for group in groups if not group[0].error])
    if config.is_alphafold and not config.search_only:
        # One bucket after another, so that few shapes are live at once, and the run does not end on a long protein.
        groups.sort(key=lambda group: (not group[0].error, len(group[0].chains) == 1, -group[0].length))
    folder = session.folder("fold", inputs=[*inputs.files, *config.db])
    folder.keep("store")
    store = search.store(folder.path)
    results = Results(folder, store, config)
    slots: dict[int, Slot] = {}

    def items() -> Iterator[Input]:
        for index, (query, *_) in enumerate(groups):
            if not (error := query.error):
                try:
                    slot = slots[index] = store.slot(query, method.identity(query))
                except OSError as cause:
                    error = f"cannot read {query.a3m}: {cause.strerror}"
            if error:
                yield Input(load=partial(_refuse, error), name=query.id, id=error)
                continue
            last = slot.alignment if config.search_only else slot.relaxed if config.relax else slot.outputs
            yield Input(load=partial(_target, query, slot, store, search, method), name=query.id, id=last)

    def settle(outcome: Outcome) -> None:
        assert outcome.index is not None
        if slot := slots.pop(outcome.index, None):
            store.share(slot)
        for query in groups[outcome.index]:
            if outcome.status == "done" and slot:
                results.succeed(query, slot, outcome.values)
            elif outcome.status == "failed":
                results.fail(query, query.error or f'"{query.id}": {outcome.error}')

    try:
        method.pipeline.describe(**description(config, len(groups)))
        method.pipeline.run(items(), config, out=folder, on_result=settle)
    finally:
        result = results.write_table(inputs.queries)
    return result


def _require(config: FoldConfig) -> None:
    require_extra("fold", "pyhmmer")
    if not config.search_only:
        model = ("alphafold", "matplotlib") if config.is_alphafold else ("optax", "huggingface_hub", "safetensors")
        require_extra("fold", "scipy", "gemmi", *model)
        if config.relax:
            require_extra("relax", "openmm")


def _read(config: FoldConfig) -> Inputs:
    limits = Limits() if config.is_alphafold or config.search_only else Limits(MAX_LENGTH, complexes=False)
    limits = replace(limits, is_protein=config.protein, single_sequence=config.single_sequence)
    inputs = read_queries(config.inputs, limits, config.pairs)
    for warning in inputs.warnings[:MAX_WARNINGS]:
        say(f"warning: {warning}")
    if len(inputs.warnings) > MAX_WARNINGS:
        say(f"warning: and {len(inputs.warnings) - MAX_WARNINGS:,} more about the input")
    if config.single_sequence:
        inputs.queries = [replace(query, a3m=None, part=0) for query in inputs.queries]
    return inputs


def _distinct(queries: list[Query]) -> list[list[Query]]:
    """Queries grouped by content. An invalid one has its own group, and is still run so that the summary counts it."""
    groups: dict[object, list[Query]] = {}
    for query in queries:
        groups.setdefault(query if query.error or query.a3m else query.chains, []).append(query)
    return list(groups.values())


def _choose(session: RunSession[FoldConfig], search: SearchPlan, queries: list[Query]) -> _Method:
    config = session.config
    if config.search_only:
        if not config.searches and any(query.unaligned for query in queries):
            raise UsageError("--search-only needs a database to search: give --db FASTA")
        return _Method(build(search, None))
    machine = session.machine
    on_gpu = bool(machine.gpus)
    if config.unified_memory and not on_gpu:
        raise UsageError("--unified-memory is for a GPU, and this run has none: leave it out")
    if config.is_alphafold:
        plan = Plan(config, queries, on_gpu, replicas=(machine.gpus or machine.cpus) if config.executor == "ray" else 1)
        return _Method(build(search, AlphaFoldResources(config, plan, search)), plan.identity, plan.order)
    say(DRAFT_NOTICE, quiet=config.quiet)
    checkpoint = find_checkpoint(config.esm, quiet=config.quiet)
    identity = [draft.VERSION, config.esm if config.esm in REPOSITORIES else files_id([checkpoint]), config.seed]
    return _Method(build(search, DraftResources(config, checkpoint, on_gpu)), lambda query: identity)


def _target(query: Query, slot: Slot, store: Store, search: SearchPlan, method: _Method) -> Target:
    return search.target(query, slot, store, method.order(query, slot, store))


def _refuse(error: str) -> None:
    raise UsageError(error)
