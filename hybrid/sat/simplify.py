"""Simplifying a formula once for all lanes, and carrying a model of the result back."""

from __future__ import annotations

import numpy as np
from pysat.solvers import Cadical300

from hybrid.errors import HybridError
from hybrid.sat.cdcl import assignment_from, take_proof
from hybrid.sat.formula import Assignment, Formula


def simplify(formula: Formula, assumed: int = 0, with_proof: bool = False) -> tuple[Formula, bytes]:
    """One round of CaDiCaL's variable elimination, subsumption and probing, with its steps as binary DRAT.

    Variables keep their numbers, and the last `assumed` clauses stay as they are. Every clause of the result follows
    from `formula`, and each of its models can be completed to one of `formula`.
    """
    base, assumptions = formula.without_units(assumed)
    with Cadical300(with_proof=with_proof) as solver:
        solver.append_formula(base.clauses())
        status, clauses = solver.process(freeze=[abs(literal) for literal in assumptions])
        steps = take_proof(solver) if with_proof else b""
    kept = [[]] if status == 20 else clauses
    return formula.with_clauses([*kept, *([literal] for literal in assumptions)]), steps


def complete(formula: Formula, simplified: Formula, values: Assignment) -> Assignment:
    """A model of `formula` from one of `simplified`. Only the eliminated variables are left to search for."""
    if not formula.count_unsatisfied(values):
        return values
    kept = np.unique(np.abs(simplified.literals))
    with Cadical300() as solver:
        solver.append_formula([literal] for literal in np.where(values[kept - 1], kept, -kept).tolist())
        solver.append_formula(formula.clauses())
        if not solver.solve():
            raise HybridError("a model of the simplified formula cannot be completed; please report this formula")
        return assignment_from(solver.get_model(), formula.variable_count)
