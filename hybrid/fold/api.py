"""A whole run of `fold`: check the inputs, run the pipeline on each distinct query, write the results."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hybrid.console import counted, say
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.fold.alphafold.plan import Plan
from hybrid.fold.alphafold.settings import Rank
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
    config: FoldConfig
    groups: list[list[Query]]
    """Each holds queries of the same content."""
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
    config, queries = session.config, inputs.queries
    search = SearchPlan(config, session)
    # With a shortlist too, so that what only its second pass needs is missed before the first.
    whole = _choose(config, session, search, queries)
    folder = session.folder("fold", inputs=[*inputs.files, *config.db])
    folder.keep("store")
    store = search.store(folder.path)
    results = Results(folder, store, config)

    def fold(method: _Method) -> None:
        method.pipeline.describe(**description(method.config, len(method.groups)))
        work = _Pass(method, search, store, results)
        method.pipeline.run(work.items(), config, out=folder, on_result=work.settle)

    try:
        if config.shortlist and not config.search_only:
            pairs = [query for query in queries if query.pair]
            say(f"first pass: {counted(len(pairs), 'pair')} with model {min(config.models)}", quiet=config.quiet)
            fold(_choose(config.first_pass, session, search, pairs))
            best = results.best_pairs(config.shortlist)
            if rest := [query for query in queries if query.id in best or not query.pair]:
                say(f"second pass: the best {counted(len(best), 'pair')} by ipSAE", quiet=config.quiet)
                fold(_choose(config, session, search, rest))
        else:
            fold(whole)
    finally:
        result = results.write_table(queries)
    # Once every query has its alignment, the shards' hits are of no more use.
    if not (result.failures or config.limit):
        folder.clear_cache()
    return result


class _Pass:
    """One run of the pipeline: its inputs, and what becomes of their outcomes."""

    def __init__(self, method: _Method, search: SearchPlan, store: Store, results: Results) -> None:
        self._method, self._search, self._store, self._results = method, search, store, results
        self._slots: dict[int, Slot] = {}

    def items(self) -> Iterator[Input]:
        config = self._method.config
        for index, (query, *_) in enumerate(self._method.groups):
            if not (error := query.error):
                try:
                    slot = self._slots[index] = self._store.slot(query, self._method.identity(query))
                except OSError as cause:
                    error = f"cannot read {cause.filename}: {cause.strerror}"
            if error:
                yield Input(load=partial(_refuse, error), name=query.id, id=error)
                continue
            last = slot.alignment if config.search_only else slot.relaxed if config.relax else slot.outputs
            yield Input(load=partial(self._target, query, slot), name=query.id, id=last)

    def _target(self, query: Query, slot: Slot) -> Target:
        return self._search.target(query, slot, self._store, self._method.order(query, slot, self._store))

    def settle(self, outcome: Outcome) -> None:
        assert outcome.index is not None
        if slot := self._slots.pop(outcome.index, None):
            self._store.share(slot, outcome.resumed)
        for query in self._method.groups[outcome.index]:
            if outcome.status == "done" and slot:
                self._results.succeed(query, slot, outcome.values, self._method.config.relax)
            elif outcome.status == "failed":
                self._results.fail(query, query.error or f'"{query.id}": {outcome.error}')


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
    inputs = read_queries(config.inputs, limits, config.pairs, config.library)
    for warning in inputs.warnings[:MAX_WARNINGS]:
        say(f"warning: {warning}")
    if len(inputs.warnings) > MAX_WARNINGS:
        say(f"warning: and {len(inputs.warnings) - MAX_WARNINGS:,} more about the input")
    if config.single_sequence:
        inputs.queries = [replace(query, a3m=None, part=0, chain_a3ms=()) for query in inputs.queries]
    return inputs


def _distinct(queries: list[Query]) -> list[list[Query]]:
    """Queries grouped by content. An invalid one has its own group, and is still run so that the summary counts it."""
    groups: dict[object, list[Query]] = {}
    for query in queries:
        groups.setdefault(query if query.error or query.a3m else (query.chains, query.chain_a3ms), []).append(query)
    return list(groups.values())


def _choose(config: FoldConfig, session: RunSession[FoldConfig], search: SearchPlan, queries: list[Query]) -> _Method:
    groups = _distinct(queries)
    queries = [query for query, *_ in groups if not query.error]
    if config.search_only:
        if not config.searches and any(query.unaligned for query in queries):
            raise UsageError("--search-only needs a database to search: give --db or --msa-server")
        return _Method(config, groups, build(search, None))
    machine = session.machine
    on_gpu = bool(machine.gpus)
    if config.unified_memory and not on_gpu:
        raise UsageError("--unified-memory is for a GPU, and this run has none: leave it out")
    if config.is_alphafold:
        plan = Plan(config, queries, on_gpu, replicas=(machine.gpus or machine.cpus) if config.executor == "ray" else 1)
        # One bucket after another, so that few shapes are live at once, and the run does not end on a long protein.
        groups.sort(key=lambda group: (not group[0].error, len(group[0].chains) == 1, -group[0].length))
        pipeline = build(search, AlphaFoldResources(config, plan, search))
        return _Method(config, groups, pipeline, partial(_ranked_identity, plan, config.rank), plan.order)
    say(DRAFT_NOTICE, quiet=config.quiet)
    checkpoint = find_checkpoint(config.esm, quiet=config.quiet)
    identity = [draft.VERSION, config.esm if config.esm in REPOSITORIES else files_id([checkpoint]), config.seed]
    return _Method(config, groups, build(search, DraftResources(config, checkpoint, on_gpu)), lambda query: identity)


def _ranked_identity(plan: Plan, rank: Rank, query: Query) -> object:
    return plan.identity(query) if rank == "auto" else [plan.identity(query), rank]


def _refuse(error: str) -> None:
    raise UsageError(error)
