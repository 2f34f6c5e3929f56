"""The wiring of `fold`.

scatter ─▶ search ─▶ align                                                            --search-only
scatter ─▶ search ─▶ featurize ═▶ CONTACTS ─▶ restrain ═▶ PREDICT ─▶ finish           draft
scatter ─▶ search ─▶ align ─▶ featurize ═▶ PREDICT ─▶ finish ─▶ relax                 alphafold2

═▶ is a queue by length bucket.
"""

import itertools
from pathlib import Path
from typing import Any

from hybrid.cluster.machine import Machine
from hybrid.fold.alphafold import stages as alphafold
from hybrid.fold.alphafold.plan import Plan
from hybrid.fold.config import FoldConfig
from hybrid.fold.draft import stages as draft
from hybrid.fold.draft.buckets import MAX_STACK
from hybrid.fold.draft.weights import REPOSITORIES
from hybrid.fold.search import mmseqs
from hybrid.fold.search.database import Shard
from hybrid.fold.search.stages import Align, Scatter, Search
from hybrid.pipelines import Carried, Pipeline, Queue

GIB = 1 << 30
# Parsing a database costs HMMER about as much as one query. MMseqs2 pays for an index, and takes all that it can get.
QUERIES_PER_READING = {"pyhmmer": 16, "mmseqs2": 256}
# One batch is searched while the one before it is folded.
WINDOW = 2 * max(QUERIES_PER_READING.values())
# A batch is cut to the room in the next queue, and one query's hits or features can be many megabytes.
DEEP = Queue(bytes=GIB)


def _search_memory(config: FoldConfig) -> int:
    return mmseqs.MEMORY if config.search == "mmseqs2" else 0


def searching(config: FoldConfig, shards: list[Shard], on_cluster: bool) -> Pipeline:
    """The stages that every run starts with. On a cluster, small databases travel, and nodes must have the rest."""
    sizes = {shard.path: shard.path.stat().st_size for shard in shards}
    paths = sorted(sizes, key=sizes.__getitem__)
    totals = zip(paths, itertools.accumulate(map(sizes.__getitem__, paths)), strict=True)
    carried = {path: Carried(path) for path, total in totals if on_cluster and total <= Carried.MOST_BYTES}
    programs = ["mmseqs"] if shards and config.search == "mmseqs2" else []
    return (
        # Each input's id already covers every setting that its result depends on.
        Pipeline("fold", settings={}, window=WINDOW)
        .stage(Scatter(shards), cpus=0)
        .stage(
            Search(config.search, carried),
            replicas="auto",
            memory=_search_memory(config),
            needs=[*(path for path in paths if path not in carried), *programs],
            key=lambda one: one.shard,
            batch=QUERIES_PER_READING[config.search],
            wait=0.2,
        )
    )


def build_search(search: Pipeline) -> Pipeline:
    return search.stage(Align(), replicas="auto", join="scatter", queue=DEEP)


def build_draft(search: Pipeline, config: FoldConfig, checkpoint: Path, on_gpu: bool) -> Pipeline:
    # Loading holds the weights twice over; JAX and the longest protein's arrays take the rest.
    memory = 2 * checkpoint.stat().st_size + GIB
    # A GPU needs a stack of proteins to be busy. CPU replicas share the work best one protein at a time.
    stacks = config.kernels == "tuned" or (on_gpu and config.kernels == "auto")
    on_card: dict[str, Any] = {"gpus": 0.5, "replicas": "auto", "batch": MAX_STACK if stacks else 1, "queue": DEEP}
    # A worker on another node downloads a size for itself, and has another working directory.
    needs = [] if config.esm in REPOSITORIES else [checkpoint.absolute()]
    contacts = draft.Contacts(str(needs[0].parent) if needs else config.esm, config.kernels)
    return (
        search.stage(draft.Featurize(), replicas="auto", join="scatter", queue=DEEP)
        .stage(contacts, memory=memory, needs=needs, key=draft.Features.bucket, **on_card)
        .stage(draft.Restrain(), replicas="auto")
        .stage(draft.Predict(config.kernels), memory=GIB // 2, key=draft.Restrained.bucket, **on_card)
        .stage(draft.Finish(), replicas="auto")
    )


def build_alphafold(search: Pipeline, config: FoldConfig, plan: Plan) -> Pipeline:
    # The alignment is held as text too, and a complex's in 32 bits for a while.
    memory, featurize_memory = plan.parameter_bytes + 2 * GIB, GIB // 4 + 6 * plan.feature_bytes
    reserved, deep = _search_memory(config) + featurize_memory, Queue(bytes=max(GIB, 2 * plan.feature_bytes))
    predict = alphafold.Predict(plan.weights, config.settings(False), config.kernels, plan.stack, config.unified_memory)

    def replicas(machine: Machine) -> int:
        """One for each GPU. On CPUs, replicas scale better than threads, until the jobs or the memory run out."""
        fitting = sum(max(node.memory - reserved, 0) // memory for node in machine.nodes)
        return max(1, min(plan.jobs, fitting, machine.gpus or machine.cpus))

    def threads(machine: Machine) -> int:
        return 1 if machine.gpus else max(1, machine.cpus // max(replicas(machine), len(machine.nodes)))

    pipeline = (
        search.stage(alphafold.Assign(), name="align", replicas="auto", join="scatter", queue=DEEP)
        .stage(alphafold.Featurize(), replicas="auto", memory=featurize_memory, queue=deep)
        .stage(
            predict,
            gpus=1,
            cpus=threads,
            replicas=replicas,
            memory=memory,
            needs=plan.parameter_files,
            key=alphafold.Featurized.shape,
            batch=plan.batch,
            queue=deep,
        )
        .stage(alphafold.Finish(config.plots, config.relax), replicas="auto", join="align")
    )
    if config.relax:
        pipeline = pipeline.stage(alphafold.Keep(), cpus=0)
        pipeline = pipeline.stage(alphafold.Relax(), after="finish", replicas="auto", batch=1, optional=True, retries=0)
    return pipeline
