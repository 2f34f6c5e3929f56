"""The race. Each formula opens a scope, which the first checked answer closes.

cdcl ───────────────────────────────────────────┐
parallel ─(learnt clauses)─▶ exchange ──────────┤
    ▲─(simplified formula, clauses, cubes)─┘    ├─▶ answer
GRADIENT ─(best candidates)─▶ walk ─────────────┤
    ▲─(best assignment)─┘  └▶ guided ───────────┘
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid.pipelines import INPUT, Pipeline, Queue, RunSession
from hybrid.sat.budget import Budget
from hybrid.sat.candidate import quality
from hybrid.sat.cdcl import Background, Tuning
from hybrid.sat.config import SatConfig
from hybrid.sat.description import description
from hybrid.sat.lanes import BEST, SIMPLIFIED, Cdcl, Follow, Gradient, Guided, Walk
from hybrid.sat.parallel import BOARD, Hub, Parallel
from hybrid.sat.worker import Plan

FORMAT_VERSION = 1
"""Of the verdicts in a run's ledger. No setting changes satisfiability, so a verdict is kept whatever the settings."""


@dataclass(frozen=True, kw_only=True)
class Race:
    """What is asked of the race, besides its config."""

    tuning: Tuning
    time_limit: float | None = None
    at_once: int = 1
    assumed: int = 0
    """The formula's last clauses are this many assumptions, of which a core is wanted."""
    proofs: Path | None = None
    started: Background | None = None
    """The cdcl lane, if it is already at work in this process."""


def build(session: RunSession[SatConfig], race: Race) -> Pipeline:
    config, local = session.config, session.local_machine
    lanes = config.lanes_on(session.machine)
    budget = Budget(lanes, local, session.machine, race.at_once)
    # Kissat must answer even if another lane fails.
    optional = "cdcl" in lanes
    may_refute = not (race.proofs or (race.assumed and lanes & {"cdcl", "parallel"}))
    candidates = {"after": "gradient", "batch": 1, "queue": Queue(items=8, keep="best", score=quality)}
    follower: dict[str, Any] = {"optional": optional, **(candidates if "gradient" in lanes else {})}

    pipeline = Pipeline("sat", settings=FORMAT_VERSION, boot_after=budget.boot_after).describe(**description(lanes))
    pipeline.scoped(race.time_limit, race.at_once, focused=sorted(lanes - {"cdcl", "walk"}))
    if race.started:
        pipeline.source(Follow(race.started), "cdcl", local="thread", weight=None)
    elif "cdcl" in lanes:
        cdcl = Cdcl(race.tuning, race.assumed, race.proofs)
        # If another lane wins, Kissat may go on for as long as it would take to start a new process.
        pipeline.stage(cdcl, after=INPUT, local=True, weight=None, grace=0.25, batch=1, replicas=race.at_once)
    if "parallel" in lanes:
        cores = budget.replicas("parallel")
        plan = Plan.for_cores(cores, config.seed, race.assumed, with_proof=bool(race.proofs))
        workers = Parallel(plan, literals=budget.literals("parallel"), waits=not race.started and "cdcl" in lanes)
        pipeline.source(workers, local=not session.on_cluster, grace=2, replicas=cores, optional=optional)
        # Clauses may be dropped, but a proof's lemmas may not.
        reports = Queue(keep="all" if race.proofs else "newest")
        hub: dict[str, Any] = {"cpus": 0, "grace": 1, "batch": cores, "queue": reports}
        pipeline.stage(Hub(plan, race.proofs), "exchange", local=True, optional=optional, **hub)
    if "gradient" in lanes:
        hands_over, size = bool(lanes & {"walk", "guided"}), budget.literals("gradient")
        gradient = Gradient(may_refute, config.objective, config.kernels, hands_over, literals=size)
        pipeline.source(gradient, gpus=1, replicas=lambda machine: machine.gpus or 1, optional=optional)
    if "walk" in lanes:
        walk = Walk(may_refute, literals=budget.literals("walk"))
        pipeline.source(walk, local=True, grace=0.5, replicas=budget.replicas("walk"), **follower)
    if "guided" in lanes:
        guided = Guided(may_refute, "gradient" in lanes, literals=budget.literals("guided"))
        pipeline.source(guided, replicas=budget.replicas("guided"), **follower)
    if "parallel" in lanes:
        pipeline.feedback(BOARD, "exchange", "parallel").feedback(SIMPLIFIED, "exchange", sorted(lanes - {"cdcl"}))
    publishers, readers = sorted(lanes & {"gradient", "walk"}), sorted(lanes & {"gradient", "guided"})
    return pipeline.feedback(BEST, publishers, readers) if publishers else pipeline
