"""Compares the gradient lane's tuned path with its plain one."""

import math
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from hybrid.accelerators.selfcheck import SelfCheck, jax_device, relative_error, require_agreement
from hybrid.sat.config import Objective
from hybrid.sat.descent import descend
from hybrid.sat.formula import Formula
from hybrid.sat.gradient import GradientSearch

TOLERANCE = 0.01
"""float16 has three digits."""


def random_formula(variables: int, clauses: dict[int, int], seed: int = 0) -> Formula:
    """`clauses` gives the number of each width."""
    rng = np.random.default_rng(seed)
    shapes = [(count, width) for width, count in clauses.items()]
    tables = (rng.integers(1, variables + 1, shape) * rng.choice([-1, 1], shape) for shape in shapes)
    return Formula.from_clauses([clause for table in tables for clause in table.tolist()]).simplified()


def disagreement(formula: Formula, objective: Objective, size: int | None = None) -> float:
    """The paths' relative error after one step from one start. Infinite if their unsatisfied counts differ."""
    plain, tuned = (GradientSearch(formula, np.random.default_rng(0), objective, size, on) for on in (False, True))
    start = jax.tree.map(lambda array: array.astype(np.float32).copy(), tuned.batch)
    theirs = descend(plain.matrix, start, plain.rates, 1, objective)
    ours = descend(tuned.matrix, tuned.batch, tuned.rates, 1, objective)
    # The last variable is held true, so the force on it means nothing.
    first, second = ([batch.position, batch.velocity[:-1], batch.best, *batch.weights] for batch in (ours, theirs))
    return relative_error(first, second) if np.array_equal(ours.fewest, theirs.fewest) else math.inf


def passes(objective: Objective, warn: Callable[[str], None], restarts: int = 0) -> bool:
    def trial() -> None:
        require_agreement(disagreement(random_formula(200, {3: 800, 12: 40}), objective, size=32), TOLERANCE)

    check = SelfCheck("the gradient lane", jax_device(), ["jax", "jaxlib"], Path(__file__).parent, objective)
    return check.passes(trial, warn, restarts)
