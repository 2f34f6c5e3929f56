"""The race. Each formula opens a scope, which the first checked answer closes.

cdcl ───────────────────────────────────┐
GRADIENT ─(best candidates)─▶ walk ─────┼─▶ answer
    ▲─ best assignment ─┘  └▶ guided ───┘
"""

import math
import os
from pathlib import Path
from typing import Any

from hybrid.cluster.machine import Machine, local_machine
from hybrid.pipelines import Pipeline, Queue
from hybrid.sat.candidate import quality
from hybrid.sat.config import SatConfig
from hybrid.sat.description import description
from hybrid.sat.lanes import BEST, Cdcl, Gradient, Guided, Walk

FORMAT_VERSION = 1
"""Of the verdicts in a run's ledger. No setting changes whether a formula is satisfiable, so none redoes one."""

_MOST_REPLICAS = 8
_BYTES_PER_LITERAL = 120
"""About what one replica of any lane needs."""


def build(config: SatConfig, time_limit: float | None = None, proofs: Path | None = None) -> Pipeline:
    lanes, may_refute = set(config.lanes), proofs is None
    has_gradient = "gradient" in lanes

    def replicas(machine: Machine) -> int:
        """The CPU lanes split the cores evenly. Each replica holds a copy of the formula, hence the cap."""
        return max(1, min(_MOST_REPLICAS, (machine.cpus - has_gradient) // max(1, len(lanes) - has_gradient)))

    here = local_machine(config.cpus, gpus=0)
    if config.cpus and (config.address or os.environ.get("RAY_ADDRESS")):
        # The local lanes have the driver's node alone, however many cores the cluster gives.
        here = local_machine(min(config.cpus, local_machine(gpus=0).cpus), gpus=0)
    # No other lane may cost the answer that Kissat would find, by failing or by taking its memory.
    optional = "cdcl" in lanes
    fitting = here.memory / (_BYTES_PER_LITERAL * replicas(here) * len(lanes)) if optional else math.inf
    follower: dict[str, Any] = {"optional": optional}
    if has_gradient:
        follower.update(after="gradient", batch=1, queue=Queue(items=8, keep="best", score=quality))
    # Booting Ray takes a core for seconds, in which the local lanes answer most easy formulas.
    boot_after = 2.0 if "walk" in lanes else 0.1 if "cdcl" in lanes else 0.0

    pipeline = Pipeline("sat", settings=FORMAT_VERSION, boot_after=boot_after).scoped(time_limit=time_limit)
    pipeline.describe(**description(config.lanes))
    if "cdcl" in lanes:
        pipeline.source(Cdcl(proofs, most_literals=fitting), local=True, weight=None, replicas=replicas(here))
    if has_gradient:
        hands_over = bool(lanes & {"walk", "guided"})
        gradient = Gradient(may_refute, config.objective, config.kernels, hands_over, most_literals=fitting)
        pipeline.source(gradient, gpus=1, replicas=lambda machine: machine.gpus or 1, optional=optional)
    if "walk" in lanes:
        walk = Walk(may_refute, most_literals=fitting)
        pipeline.source(walk, local=True, grace=0.5, replicas=replicas(here), **follower)
    if "guided" in lanes:
        pipeline.source(Guided(may_refute, has_gradient, most_literals=fitting), replicas=replicas, **follower)
    publishers, readers = sorted(lanes & {"gradient", "walk"}), sorted(lanes & {"gradient", "guided"})
    return pipeline.feedback(BEST, publishers, readers) if publishers else pipeline
