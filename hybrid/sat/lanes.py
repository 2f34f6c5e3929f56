"""The lanes as stages. Each reads its formula from the scope, and keeps its search in the scope's state."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.accelerators.selfcheck import Kernels
from hybrid.pipelines import Context, Done, Many, Stop
from hybrid.sat.answer import Model, Verdict
from hybrid.sat.candidate import Candidate, quality
from hybrid.sat.cdcl import PROOF, Answer, Background, Tuning, search_for, verdict_of
from hybrid.sat.config import Objective
from hybrid.sat.formula import Assignment, Formula
from hybrid.sat.pacing import GUIDED_WEIGHT, SLICE_SECONDS, Pace
from hybrid.sat.simplify import complete

BEST = "best"
"""The feedback that carries the best assignment so far."""
SIMPLIFIED = "simplified"
"""The feedback that carries the simplified formula."""

_WORTH_A_RESTART = 0.8
_GPU_HAND_OVER = 8
_GUIDANCE_GRACE_SECONDS = 3.0
_GRADIENT_START_SECONDS = 5.0


@dataclass(kw_only=True)
class Lane:
    literals: float = math.inf
    """What its replicas may hold between them. More would take the memory that Kissat needs."""

    def setup(self, context: Context) -> None:
        self.context = context

    @property
    def formula(self) -> Formula:
        formula: Formula = self.context.shared
        return formula

    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self.context.seed, self.context.replica, self.context.restarts])

    def sits_out(self, copies: int = 1) -> bool:
        if too_large := len(self.formula.literals) * (self.context.replica + copies) > self.literals:
            self.context.warn(f"memory is short for {len(self.formula.literals):,} literals, so fewer solvers run")
        return too_large

    def satisfied(self, values: Assignment, searched: Formula | None = None) -> Stop:
        """`values` is a model of `searched`, or of what a sliced lane is searching."""
        formula = self.formula
        return Stop(
            Verdict(Model.checked(formula, complete(formula, searched or self.context.state["formula"], values)))
        )

    def answered(self, answer: Answer, proof: str | None) -> Stop:
        verdict = verdict_of(self.formula, answer, proof)
        return Stop(verdict) if verdict else Stop()


@dataclass
class Cdcl(Lane):
    """Kissat in a process of its own. Each formula is one item, and so goes to one replica."""

    tuning: Tuning
    assumed: int = 0
    proofs: Path | None = None

    def __call__(self, formulas: list[Formula]) -> list[Stop]:
        search = search_for(formulas[0], self.assumed, self.tuning, self.proofs and self.proofs / PROOF)
        return [self.answered(search.run(), PROOF if self.proofs else None)]


@dataclass
class Follow(Lane):
    """Stands in the race for a search that is already running in the driver."""

    started: Background

    def __call__(self) -> Stop | None:
        if not wait([self.started.answer], SLICE_SECONDS).done:
            return None
        return self.answered(self.started.answer.result(), None)


@dataclass
class _SlicedLane(Lane):
    may_refute: bool = True
    """False when UNSAT needs a proof or a core, which these lanes cannot give."""

    def __call__(self, batch: Sequence[Candidate] = ()) -> Any:
        """It starts at once, and starts again on the simplified formula if that comes and is much smaller."""
        state, formula = self.context.state, self.context.latest(SIMPLIFIED)
        if not formula or formula.clause_count > _WORTH_A_RESTART * self.formula.clause_count:
            formula = self.formula
        if state.get("formula") is not formula:
            if self.sits_out():
                return Done()
            if not formula.widths.all():
                return self.refuted()
            state["formula"], propagated = formula, formula.simplified()
            if propagated.clause_count == 0:
                return self.satisfied(np.zeros(formula.variable_count, np.bool_))
            state.update(self.start(propagated))
        return self.advance(state, max(batch, key=quality, default=None))

    def refuted(self) -> Stop | Done:
        return Stop(Verdict(None)) if self.may_refute else Done()

    def start(self, formula: Formula) -> dict[str, Any]:
        raise NotImplementedError

    def advance(self, state: dict[str, Any], offered: Candidate | None) -> Any:
        raise NotImplementedError


@dataclass
class Gradient(_SlicedLane):
    objective: Objective = "product"
    kernels: Kernels = "auto"
    hands_over: bool = True
    """Whether any lane follows this one."""

    def setup(self, context: Context) -> None:
        from hybrid.accelerators.environment import prepare_jax

        super().setup(context)
        self.device = prepare_jax(context.device, context.warn)
        self.tuned = self.kernels == "tuned"
        if self.kernels == "auto" and self.device == "gpu":
            from hybrid.sat.selfcheck import passes

            self.tuned = passes(self.objective, context.warn, context.restarts)

    def start(self, formula: Formula) -> dict[str, Any]:
        from hybrid.sat.gradient import GradientSearch

        search = GradientSearch(formula, self.generator(), self.objective, tuned=self.tuned)
        return {"search": search, "pace": Pace(steps=search.trips)}

    def advance(self, state: dict[str, Any], offered: Candidate | None) -> Stop | Many | None:
        pace, rival = state["pace"], self.context.latest(BEST)
        keep = 1 if self.device == "cpu" else _GPU_HAND_OVER
        found = pace.slice(lambda steps: state["search"].advance(steps, rival and rival.values, keep))
        best = found[0]
        if best.unsatisfied == 0:
            return self.satisfied(best.values)
        if pace.improved(best.unsatisfied):
            self.context.publish(BEST, best, score=quality(best))
            self.context.record(gradient_unsatisfied=best.unsatisfied)
        self.context.set_weight(pace.weight(rival.unsatisfied if rival else np.inf))
        return Many(found) if self.hands_over else None


@dataclass
class Walk(_SlicedLane):
    def setup(self, context: Context) -> None:
        super().setup(context)
        # The kernels are loaded or compiled here and not in a call, so the work is not lost if the formula ends first.
        from hybrid.sat.walk import load_kernels

        load_kernels()

    def start(self, formula: Formula) -> dict[str, Any]:
        from hybrid.sat.walk import LocalSearch

        return {"search": LocalSearch(formula, self.generator()), "pace": Pace(steps=10_000)}

    def advance(self, state: dict[str, Any], offered: Candidate | None) -> Stop | None:
        search, pace = state["search"], state["pace"]
        best = pace.slice(search.advance)
        if offered and best.unsatisfied:
            best = max(best, search.repair(offered.values, pace.steps // 2 + 1), key=quality)
        if best.unsatisfied == 0:
            return self.satisfied(best.values)
        if pace.improved(best.unsatisfied):
            self.context.publish(BEST, best, score=quality(best))
            self.context.record(walk_unsatisfied=best.unsatisfied)
        self.context.set_weight(pace.weight())
        return None


@dataclass
class Guided(_SlicedLane):
    has_gradient: bool = True
    """Without the gradient lane, guidance is the walk's best assignment or else a random one."""
    _waited = 0.0

    def start(self, formula: Formula) -> dict[str, Any]:
        from hybrid.sat.guided import GuidedSearch

        self.context.set_weight(GUIDED_WEIGHT)
        rng = self.generator()
        return {"search": GuidedSearch(formula, rng), "rng": rng, "allowance": _GUIDANCE_GRACE_SECONDS, "next": None}

    def advance(self, state: dict[str, Any], offered: Candidate | None) -> Stop | Done | None:
        search = state["search"]
        state["next"] = max(filter(None, (offered, state["next"])), key=quality, default=None)
        if offered:
            self._waited = math.inf
        elif self.has_gradient and self._waited < _GRADIENT_START_SECONDS:
            # The scheduler sets no core aside for the gradient lane's start-up, so searching now would slow that down.
            time.sleep(SLICE_SECONDS)
            self._waited += SLICE_SECONDS
            return None
        start = time.perf_counter()
        if not search.assuming and (candidate := state["next"] or self._fallback(state["rng"])):
            search.follow(candidate)
            state["next"] = None
        # Guidance that has not paid off soon gets a third of the time, and plain CDCL the rest.
        assume = search.assuming and state["allowance"] > 0
        while True:
            search.advance(assume)
            if search.model is not None:
                return self.satisfied(search.model)
            if search.refuted:
                return self.refuted()
            seconds = time.perf_counter() - start
            if seconds > SLICE_SECONDS:
                state["allowance"] += -seconds if assume else seconds / 2
                if self.context.replica == 0:
                    self.context.record(guided_conflicts=search.conflicts)
                return None

    def _fallback(self, rng: np.random.Generator) -> Candidate | None:
        if self.has_gradient:
            return None
        if best := self.context.latest(BEST):
            return Candidate.without_confidence(best.values, best.unsatisfied)
        values = rng.random(self.formula.variable_count) < 0.5
        return Candidate.without_confidence(values, self.formula.clause_count)
