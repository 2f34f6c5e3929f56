"""CaDiCaL guided by a candidate: first it tries to repair it, and then it searches a small cube taken from it."""

from __future__ import annotations

import numpy as np
from pysat.solvers import Cadical300

from hybrid.sat import native
from hybrid.sat.candidate import Candidate
from hybrid.sat.cdcl import assignment_from
from hybrid.sat.formula import Assignment, Formula

_ASSUMED_SHARE = 0.9
_CONFLICTS_PER_CALL = 1000
_CONFLICTS_PER_CORE = 5
_CONFLICTS_PER_REPAIR = 4000
CUBE_SIZE = 8
_CONFLICTS_PER_CUBE = 20_000


class GuidedSearch:
    """One incremental solver, so that what it learns under one candidate serves the next.

    A candidate that is nearly right is repaired quickly under many assumptions. Failing that, its most confident
    variables are a cube and the rest are the first phases, as in TurboSAT. That gets a longer budget.

    `model` is set once one is found. `refuted` is set only if the formula is unsatisfiable with no assumptions.
    """

    def __init__(self, formula: Formula, rng: np.random.Generator) -> None:
        self._variable_count, self._rng = formula.variable_count, rng
        self._solver = Cadical300()
        self._solver.configure({"lucky": 0})
        self._solver.append_formula(formula.clauses())
        self._port = None if native.problem() else native.Port(self._solver)
        is_free = np.zeros(formula.variable_count, np.bool_)
        is_free[np.abs(formula.literals) - 1] = True
        is_free[np.abs(formula.literals[formula.starts[:-1][formula.widths == 1]]) - 1] = False
        self._free = np.flatnonzero(is_free)
        self._assumed: list[int] = []
        self._phases: list[int] = []
        """The candidate, most confident first, until its cube is begun."""
        self._conflicts_left = 0
        self.model: Assignment | None = None
        self.refuted = False

    @property
    def assuming(self) -> bool:
        """Whether the last candidate is still followed. If not, `advance` is plain CDCL."""
        return bool(self._assumed or self._phases)

    @property
    def conflicts(self) -> int:
        return int(self._solver.accum_stats()["conflicts"])

    def follow(self, candidate: Candidate) -> None:
        """Assume the candidate's most confident variables, most confident first. Ties fall at random."""
        order = self._free[np.lexsort((self._rng.random(len(self._free)), -candidate.confidence[self._free]))]
        self._phases = np.where(candidate.values[order], order + 1, -order - 1).tolist()
        self._assumed, self._conflicts_left = self._phases[: int(_ASSUMED_SHARE * len(order))], _CONFLICTS_PER_REPAIR

    def advance(self, assume: bool = True) -> None:
        """Make one short call of the solver, and relax the assumptions if they contradict the formula."""
        forced = self._begin_cube() if assume and self._phases and not self._assumed else []
        assumed = self._assumed if assume else []
        self._solver.conf_budget(_CONFLICTS_PER_CALL)
        satisfiable = self._solver.solve_limited(assumptions=assumed)
        if satisfiable:
            self.model = assignment_from(self._solver.get_model(), self._variable_count)
        elif not assumed:
            self.refuted = satisfiable is False
        elif satisfiable is None:
            self._spend(_CONFLICTS_PER_CALL)
        else:
            # Even an empty core only clears the assumptions: a call without any must confirm the refutation.
            core = set(self._solver.get_core() or ())
            blamed = [literal for literal in assumed if literal in core]
            dropped = set(blamed[len(blamed) // 2 :] or assumed)
            self._assumed = [literal for literal in assumed if literal not in dropped]
            self._spend(_CONFLICTS_PER_CORE)
        if self._port:
            self._port.release_phases(forced)

    def _begin_cube(self) -> list[int]:
        """Returns the phases that are forced for one call, after which the solver's saved phases carry them on."""
        phases, self._phases = self._phases, []
        self._assumed, self._conflicts_left = phases[:CUBE_SIZE], _CONFLICTS_PER_CUBE
        if self._port:
            self._solver.set_phases(phases)
        return phases

    def _spend(self, conflicts: int) -> None:
        self._conflicts_left -= conflicts
        if self._conflicts_left <= 0:
            self._assumed = []
