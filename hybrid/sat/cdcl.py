"""Unguided, complete solvers. Each runs to its end in one call, which only killing the process can cut short."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pysolvers  # type: ignore[import-not-found]
from pysat.solvers import Cadical195, Cadical300, Kissat404

from hybrid.sat.drat import write_text_proof
from hybrid.sat.formula import Assignment, Formula

# CaDiCaL's defaults, then the options behind its own --sat and --unsat.
_CADICAL_OPTIONS: tuple[dict[str, int], ...] = (
    {},
    {"stabilizeonly": 1, "elimeffort": 10, "subsumeeffort": 60},
    {"stabilize": 0, "walk": 0},
)


def solve_unguided(formula: Formula, variant: int = 0, seed: int = 0) -> Assignment | None:
    """A model, or None if there is none. Variant 0 is stock Kissat on the clauses as given; the others differ."""
    turn, kind = divmod(variant, 1 + len(_CADICAL_OPTIONS))
    # Kissat aborts the process on a second solve, so each formula gets a fresh solver.
    solver = Cadical300() if kind else Kissat404()
    if kind:
        solver.configure({**_CADICAL_OPTIONS[kind - 1], "seed": (seed + turn) % 2**30, "phase": 1 - turn % 2})
    # python-sat cannot set Kissat's options, but the order of the clauses decides its first variable order.
    solver.append_formula(_shuffled(formula, [seed, turn]) if turn else formula.clauses())
    return assignment_from(solver.get_model(), formula.variable_count) if solver.solve() else None


def solve_with_proof(formula: Formula, proof: Path, variant: int = 0, seed: int = 0) -> Assignment | None:
    """A model, or None after writing a DRAT proof that there is none."""
    if not formula.widths.all():
        proof.write_text("0\n")
        return None
    turn, kind = divmod(variant, len(_CADICAL_OPTIONS))
    solver = Cadical195(with_proof=True)
    solver.configure({**_CADICAL_OPTIONS[kind], "seed": (seed + turn) % 2**30, "phase": 1 - turn % 2})
    solver.append_formula(formula.clauses())
    if solver.solve():
        return assignment_from(solver.get_model(), formula.variable_count)
    # get_proof() would decode the whole proof byte by byte into a Python list, so its file is read directly.
    pysolvers.flushpr(solver.prfp)
    solver.prfile.seek(0)
    with proof.open("wb") as text:
        write_text_proof(solver.prfile, formula.names, text)
    return None


def assignment_from(model: list[int], variable_count: int) -> Assignment:
    """python-sat's models stop at the highest variable that the solver saw."""
    literals = np.array(model, np.int32)
    values = np.zeros(variable_count, np.bool_)
    values[literals[literals > 0] - 1] = True
    return values


def _shuffled(formula: Formula, seed: list[int]) -> Iterator[list[int]]:
    for clause in np.random.default_rng(seed).permutation(formula.clause_count):
        yield formula.literals[formula.starts[clause] : formula.starts[clause + 1]].tolist()
