"""CaDiCaL under assumptions taken from a candidate's most confident variables."""

from __future__ import annotations

import numpy as np
from pysat.solvers import Cadical195

from hybrid.sat.candidate import Candidate
from hybrid.sat.cdcl import assignment_from
from hybrid.sat.formula import Assignment, Formula

_ASSUMED_SHARE = 0.9
_CONFLICTS_PER_CALL = 1000
_CONFLICTS_PER_CORE = 5
_CONFLICTS_PER_CANDIDATE = 4000


class GuidedSearch:
    """One incremental solver, so that what it learns under one candidate serves the next.

    `model` is set once one is found. `refuted` is set only if the formula is unsatisfiable with no assumptions.
    """

    def __init__(self, formula: Formula, rng: np.random.Generator) -> None:
        self._variable_count, self._rng = formula.variable_count, rng
        self._solver = Cadical195(bootstrap_with=formula.clauses())
        self._assumed: list[int] = []
        self._conflicts = 0
        self.model: Assignment | None = None
        self.refuted = False

    @property
    def assuming(self) -> bool:
        """Whether any of the last candidate is still assumed. If none is, `advance` is plain CDCL."""
        return bool(self._assumed)

    @property
    def conflicts(self) -> int:
        return int(self._solver.accum_stats()["conflicts"])

    def follow(self, candidate: Candidate) -> None:
        """Assume the candidate's most confident variables, most confident first. Ties fall at random."""
        order = np.lexsort((self._rng.random(self._variable_count), -candidate.confidence))
        order = order[: int(_ASSUMED_SHARE * self._variable_count)]
        self._assumed = np.where(candidate.values[order], order + 1, -order - 1).tolist()
        self._conflicts = 0

    def advance(self, assume: bool = True) -> None:
        """Make one short call of the solver, and relax the assumptions if they contradict the formula."""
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

    def _spend(self, conflicts: int) -> None:
        # A candidate that is nearly right is completed quickly, so a slow one is given up for the next.
        self._conflicts += conflicts
        if self._conflicts >= _CONFLICTS_PER_CANDIDATE:
            self._assumed = []
