"""Compares batched proteins with single ones. Annealing amplifies rounding, so we compare forces, not structures."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from hybrid.accelerators.selfcheck import SelfCheck, jax_device, relative_error, require_agreement
from hybrid.fold.draft import esm
from hybrid.fold.draft.energy import energy
from hybrid.fold.draft.model import Problem, make_problem

TOLERANCE = 1e-3
_SEQUENCES = ("NLYIQWLKDGGPSSGRPPPS", "GYDPETGTWG")


def random_problem(length: int, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    noise = rng.normal(-1.5, 1.5, (length, length))
    return make_problem("".join(rng.choice(list("ACDEFGHIKLMNPQRSTVWY"), length)), noise + noise.T, 0 * noise, seed)


def contacts_disagreement(parameters: esm.Parameters) -> float:
    tokens = esm.tokenize(_SEQUENCES, max(map(len, _SEQUENCES)))
    alone = [esm.contact_logits(parameters, row[None])[0] for row in tokens]
    return relative_error(esm.contact_logits(parameters, tokens), alone)


def folding_disagreement() -> float:
    problems = [random_problem(length, seed=0) for length in (20, 31)]
    pairs = [(jax.tree.map(lambda part: part[0], problem.starts), problem.restraints) for problem in problems]
    forces = jax.value_and_grad(lambda chain, restraints: energy(chain, restraints, jax.numpy.ones(())))
    stacked = jax.jit(jax.vmap(forces))(*jax.tree.map(lambda *parts: np.stack(parts), *pairs))
    alone = jax.tree.map(lambda *parts: np.stack(parts), *(jax.jit(forces)(*pair) for pair in pairs))
    return relative_error(jax.tree.leaves(stacked), jax.tree.leaves(alone))


def passes(part: str, disagreement: Callable[[], float], warn: Callable[[str], None], restarts: int) -> bool:
    check = SelfCheck(f"the draft's {part}", jax_device(), ["jax", "jaxlib"], Path(__file__).parent)
    return check.passes(lambda: require_agreement(disagreement(), TOLERANCE), warn, restarts)
