"""The race. Each formula opens a scope, which the first checked answer closes.

cdcl ───────────────────────────────────┐
GRADIENT ─(best candidates)─▶ walk ─────┼─▶ answer
    ▲─ best assignment ─┘  └▶ guided ───┘
"""

from pathlib import Path
from typing import Any

from hybrid.pipelines import Machine, Pipeline, Queue
from hybrid.sat.budget import Budget
from hybrid.sat.candidate import quality
from hybrid.sat.config import SatConfig
from hybrid.sat.description import description
from hybrid.sat.lanes import BEST, Cdcl, Gradient, Guided, Walk

FORMAT_VERSION = 1
"""Of the verdicts in a run's ledger. No setting changes satisfiability, so a verdict is kept whatever the settings."""


def build(config: SatConfig, local: Machine, time_limit: float | None = None, proofs: Path | None = None) -> Pipeline:
    lanes = frozenset(config.lanes)
    budget, may_refute, has_gradient = Budget(lanes, local), proofs is None, "gradient" in lanes
    size, optional = budget.most_literals, budget.protects_cdcl
    candidates = {"after": "gradient", "batch": 1, "queue": Queue(items=8, keep="best", score=quality)}
    follower: dict[str, Any] = {"optional": optional, **(candidates if has_gradient else {})}

    pipeline = Pipeline("sat", settings=FORMAT_VERSION, boot_after=budget.boot_after).scoped(time_limit=time_limit)
    pipeline.describe(**description(config.lanes))
    if "cdcl" in lanes:
        pipeline.source(Cdcl(proofs, most_literals=size), local=True, weight=None, replicas=budget.local_replicas)
    if has_gradient:
        hands_over = bool(lanes & {"walk", "guided"})
        gradient = Gradient(may_refute, config.objective, config.kernels, hands_over, most_literals=size)
        pipeline.source(gradient, gpus=1, replicas=lambda machine: machine.gpus or 1, optional=optional)
    if "walk" in lanes:
        walk = Walk(may_refute, most_literals=size)
        pipeline.source(walk, local=True, grace=0.5, replicas=budget.local_replicas, **follower)
    if "guided" in lanes:
        pipeline.source(Guided(may_refute, has_gradient, most_literals=size), replicas=budget.replicas, **follower)
    publishers, readers = sorted(lanes & {"gradient", "walk"}), sorted(lanes & {"gradient", "guided"})
    return pipeline.feedback(BEST, publishers, readers) if publishers else pipeline
