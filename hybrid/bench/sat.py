"""The gradient lane, on random 3-SAT near the threshold."""

from functools import partial

import jax
import numpy as np

from hybrid.accelerators.environment import prepare_jax
from hybrid.accelerators.selfcheck import memory_of
from hybrid.bench.measures import Busy, Kernel, Setup, Timing, busy, compiled, seconds_per_call
from hybrid.sat import selfcheck, solve
from hybrid.sat.config import Objective
from hybrid.sat.descent import descend
from hybrid.sat.gradient import GradientSearch

_CALLS = 8


def _descent(objective: Objective, setup: Setup) -> Kernel:
    prepare_jax(setup.device)
    variables = 40_000 if setup.on_gpu else 4000
    formula = selfcheck.random_formula(variables, {3: int(4.2 * variables)})
    plain, tuned = (GradientSearch(formula, np.random.default_rng(0), objective, tuned=on) for on in (False, True))

    def timing(search: GradientSearch) -> Timing:
        program, seconds = compiled(descend, search.matrix, search.batch, search.rates, search.trips, objective)

        def steps() -> None:
            for _ in range(_CALLS):
                search.batch = program(search.matrix, search.batch, search.rates)
            jax.block_until_ready(search.batch)  # type: ignore[no-untyped-call]

        return Timing(_CALLS * search.trips / seconds_per_call(steps), seconds, memory_of(program))

    case, note = (
        f"{variables:,} variables, {tuned.size} candidates",
        "" if setup.on_gpu else "a CPU runs the plain path",
    )
    timings = timing(plain), timing(tuned)
    return Kernel(case, "steps", *timings, selfcheck.disagreement(formula, objective), selfcheck.TOLERANCE, note)


def _pipeline(setup: Setup) -> Busy:
    # So far past the threshold, no lane finds a model or a refutation in the time.
    formula, options = selfcheck.random_formula(4000, {3: 18_000}), setup.run_options("sat")
    solve(formula.clauses(), lanes="gradient,guided", timeout=40 if setup.on_gpu else 20, **options)
    return busy("the gradient and guided lanes, 4,000 variables", options["out"], "gradient")


SECTIONS = {"product": partial(_descent, "product"), "softmin": partial(_descent, "softmin"), "pipeline": _pipeline}
