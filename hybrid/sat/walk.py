"""Local search on one formula: a few strategies, of which those nearest to a model get the most time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.sat import flips
from hybrid.sat.candidate import Candidate
from hybrid.sat.formula import Assignment, Formula

_BREAKS = np.arange(64.0)
_BASE_BY_WIDTH = {4: 2.85, 5: 3.7, 6: 5.1, 7: 5.4}
_FIRST_PATIENCE_PER_VARIABLE = 20_000


def load_kernels() -> None:
    """Compile the inner loops, or load them from numba's cache."""
    formula = Formula.from_clauses([[1]])
    clauses, state = flips.index_clauses(formula), flips.blank_state(formula, np.random.default_rng(0))
    flips.prepare(clauses, state, False)
    flips.probsat(clauses, state, _BREAKS, 0)
    flips.paws(clauses, state, 1, 0)


@dataclass
class _Walker:
    state: flips.State
    chances: NDArray[np.float64] | None = None
    """probSAT's chance of a flip by the number of clauses that it breaks. None for PAWS."""
    patience: int = 0
    """PAWS's number of weight raises between decays."""
    credit: float = 0.0
    record: float = np.inf
    stalled: int = 0
    restarts: int = 0


class LocalSearch:
    """Search `formula`, which must be `simplified` and have no empty clause.

    probSAT with its authors' constants is best on random formulas, and a greedier one or PAWS on many others, such as
    graph colouring. Nothing tells beforehand which applies, so each has its own walk.
    """

    def __init__(self, formula: Formula, rng: np.random.Generator) -> None:
        self._clauses, self._rng = flips.index_clauses(formula), rng
        width = min(7, round(len(formula.literals) / formula.clause_count))
        tuned = _BASE_BY_WIDTH[width] ** -_BREAKS if width > 3 else (0.9 + _BREAKS) ** -2.06
        self._walkers = [
            _Walker(flips.blank_state(formula, rng), chances=tuned),
            _Walker(flips.blank_state(formula, rng), patience=4),
            _Walker(flips.blank_state(formula, rng), chances=10.0**-_BREAKS),
            _Walker(flips.blank_state(formula, rng), patience=20),
        ]
        self._spare = flips.blank_state(formula, rng)
        self.flips = 0

    def advance(self, steps: int) -> Candidate:
        """Carry on the walk whose turn it is, and return the best assignment that it has met since it started."""
        walker = min(self._walkers, key=lambda walker: walker.credit)
        patience = _FIRST_PATIENCE_PER_VARIABLE * len(walker.state.values) << walker.restarts
        if walker.record == np.inf or walker.stalled > patience:
            self._start(walker, walker.state, self._rng.random(len(walker.state.values)) < 0.5)
            walker.restarts, walker.stalled = walker.restarts + (walker.stalled > 0), 0
        before = walker.state.counters[flips.FEWEST]
        found = self._run(walker, walker.state, steps)
        walker.stalled = 0 if found.unsatisfied < before else walker.stalled + steps
        walker.record = min(walker.record, found.unsatisfied)
        lag = (walker.record + 1) / (self._leader.record + 1)
        # The tuned probSAT trails early on large random formulas and wins late, so it keeps a large share.
        walker.credit += min(8, max(1 / 3, lag / 8) if walker is self._walkers[0] else lag**2)
        return found

    def repair(self, values: Assignment, steps: int) -> Candidate:
        """Walk from `values` with the leading strategy. A result that beats that strategy's own walk replaces it."""
        walker = self._leader
        self._start(walker, self._spare, values)
        found = self._run(walker, self._spare, steps)
        if walker.record == np.inf or found.unsatisfied < walker.state.counters[flips.FEWEST]:
            walker.state, self._spare = self._spare, walker.state
            walker.record, walker.stalled = min(walker.record, found.unsatisfied), 0
        return found

    @property
    def _leader(self) -> _Walker:
        return min(self._walkers, key=lambda walker: walker.record)

    def _start(self, walker: _Walker, state: flips.State, values: Assignment) -> None:
        state.values[:] = values
        flips.prepare(self._clauses, state, walker.chances is None)

    def _run(self, walker: _Walker, state: flips.State, steps: int) -> Candidate:
        before = int(state.counters[flips.FLIPS])
        if walker.chances is None:
            # A weighted step costs about two of probSAT's.
            flips.paws(self._clauses, state, walker.patience, steps // 2 + 1)
        else:
            flips.probsat(self._clauses, state, walker.chances, steps)
        self.flips += int(state.counters[flips.FLIPS]) - before
        return Candidate.without_confidence(state.best > 0, int(state.counters[flips.FEWEST]))
