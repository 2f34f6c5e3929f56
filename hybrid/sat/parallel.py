"""The parallel search as two stages: the workers, and the exchange between them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybrid.pipelines import Done, Stop
from hybrid.sat import native
from hybrid.sat.exchange import Exchange
from hybrid.sat.lanes import SIMPLIFIED, Lane
from hybrid.sat.pacing import HEAD_START_SECONDS
from hybrid.sat.worker import KissatWorker, Plan, Report, Worker

BOARD = "board"
"""The feedback that carries shared clauses and cubes."""
_PROOF = "parallel.drat"
_POLL_SECONDS = 0.02


@dataclass
class Parallel(Lane):
    plan: Plan
    waits: bool = False
    """Leave a formula to Kissat at first, since most are easy."""

    def __call__(self) -> Report | Stop | Done | None:
        context, state = self.context, self.context.state
        # The exchange holds a copy of the formula too.
        if self.sits_out(copies=2):
            return Done()
        if self.waits and time.monotonic() < state.setdefault("from", time.monotonic() + HEAD_START_SECONDS):
            time.sleep(_POLL_SECONDS)
            return None
        simplified, board = context.latest(SIMPLIFIED), context.latest(BOARD)
        if not board:
            # The first report has the exchange simplify the formula.
            time.sleep(_POLL_SECONDS)
            return Report(context.replica)
        if state.get("exchange") != board.exchange:
            kind = Worker if context.replica < self.plan.workers else KissatWorker
            state.update(worker=kind(simplified, context.replica, self.plan), exchange=board.exchange)
            if problem := native.problem():
                context.warn(f"the workers race without sharing clauses, since {problem}")
        worker: Worker | KissatWorker = state["worker"]
        found = worker.advance(board)
        if isinstance(found, np.ndarray):
            return self.satisfied(found, simplified)
        if context.replica == 0:
            context.set_weight((self.plan.workers + self.plan.kissats) * worker.weight)
        if found and found.serial.bit_count() == 1:
            context.record(imported_clauses=worker.imported)
        return found


@dataclass
class Hub(Lane):
    """It alone may call the formula unsatisfiable, since it alone has the whole proof."""

    plan: Plan
    proofs: Path | None = None

    def __call__(self, reports: Sequence[Report]) -> list[Stop | None]:
        # It is put back only if all goes well, since an error may leave a hole in its proof.
        exchange = self.context.state.pop("exchange", None) or self._start()
        for report in reports:
            exchange.hear(report)
        self.context.state["exchange"] = exchange
        if exchange.refuted:
            return [self.answered(exchange.refuted, _PROOF if self.proofs else None), *[None] * (len(reports) - 1)]
        self.context.publish(BOARD, exchange.board)
        if exchange.conflicts:
            cubes = {"open_cubes": len(exchange.cubes.open)} if exchange.cubes else {}
            self.context.record(parallel_conflicts=exchange.conflicts, shared_clauses=exchange.shared, **cubes)
        return [None] * len(reports)

    def _start(self) -> Exchange:
        exchange = Exchange(self.formula, self.plan, self.proofs and self.proofs / _PROOF)
        self.context.publish(SIMPLIFIED, exchange.formula)
        return exchange
