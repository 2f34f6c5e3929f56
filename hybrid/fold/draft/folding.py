"""Restrained folding: anneal several starts, half of them mirrored, and rank them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from hybrid.fold.draft.backbone import Chain, build_atoms, plane_axes, with_exact_spacing
from hybrid.fold.draft.energy import energy, overlap
from hybrid.fold.draft.restraints import Restraints


class Schedule(NamedTuple):
    steps: int
    step_size: float  # Å
    momentum: float


ANNEALING = Schedule(steps=800, step_size=0.7, momentum=0.95)
POLISHING = Schedule(steps=80, step_size=0.1, momentum=0.8)


@jax.jit
@jax.vmap
def fold(starts: Chain, restraints: Restraints[Array]) -> Array:
    """Anneal [protein, start] chains under [protein] restraints, and free the best of its atomic clashes.

    Returns [protein, start, residue, atom, xyz], lowest energy first. The atoms are N, CA, C, O and CB.
    """

    def annealed(chain: Chain, progress: Array) -> Array:
        return energy(chain, restraints, jnp.minimum(progress / 0.85, 1))

    def polished(chain: Chain, _: Array) -> Array:
        return energy(chain, restraints, jnp.ones(())) + overlap(chain, restraints)

    chains, energies = jax.vmap(lambda start: _descend(annealed, start, ANNEALING))(starts)
    ranked = jax.tree.map(lambda part: part[jnp.argsort(energies)], chains)
    best, _ = _descend(polished, jax.tree.map(lambda part: part[0], ranked), POLISHING)
    return jax.vmap(_coordinates)(jax.tree.map(lambda part, first: part.at[0].set(first), ranked, best))


def _descend(loss: Callable[[Chain, Array], Array], start: Chain, schedule: Schedule) -> tuple[Chain, Array]:
    """Adam on `loss(chain, progress)`. Its long steps shake the chain as heat would, until they die away at the end."""
    optimiser = optax.scale_by_adam(b1=schedule.momentum, b2=0.95, eps=0.01)

    def step(state: tuple[Chain, optax.OptState], progress: Array) -> tuple[tuple[Chain, optax.OptState], Array]:
        chain, moments = state
        value, gradient = jax.value_and_grad(loss)(chain, progress)
        direction, moments = optimiser.update(gradient, moments)
        size = schedule.step_size * jnp.clip((1 - progress) / 0.3, 0.005, 1)
        chain = Chain(chain.trace - size * direction.trace, chain.carbonyl - size / 2 * direction.carbonyl)
        return (chain._replace(carbonyl=plane_axes(chain)[1]), moments), value

    (chain, _), values = jax.lax.scan(step, (start, optimiser.init(start)), jnp.linspace(0, 1, schedule.steps))
    return chain, values[-1]


def _coordinates(chain: Chain) -> Array:
    atoms = build_atoms(with_exact_spacing(chain))
    return jnp.stack([atoms.n, atoms.ca, atoms.c, atoms.o, atoms.cb]).transpose(2, 0, 1)
