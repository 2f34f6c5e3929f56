"""Restrained folding: embed the predicted distances, then anneal several starts in both hands and rank them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.linalg import eigh
from scipy.sparse.csgraph import shortest_path

from hybrid.fold.draft.backbone import Chain, build_atoms, plane_axes, with_exact_spacing
from hybrid.fold.draft.energy import energy, overlap
from hybrid.fold.draft.restraints import Floats, Restraints


class Schedule(NamedTuple):
    steps: int
    step_size: float  # Å
    momentum: float


ANNEALING = Schedule(steps=800, step_size=0.7, momentum=0.95)
POLISHING = Schedule(steps=80, step_size=0.1, momentum=0.8)
STARTS = 8
TRUSTED_DISTANCE = 11.0

# CA–CA distances 1 to 4 residues apart, in Å.
_IN_A_HELIX, _EXTENDED = (3.8, 5.5, 5.3, 6.3), (3.8, 6.6, 9.0, 11.5)


def starting_chains(restraints: Restraints[Floats], padded_length: int, seed: int) -> Chain:
    """`STARTS` rough chains, stacked. Distances cannot tell a fold from its mirror image, so half are mirrored."""
    length = len(restraints.present)
    axes = _embed(restraints)
    random = np.random.default_rng(seed)
    # The axes that three dimensions leave out hold what the distances do not settle, so each start mixes them in anew.
    traces = 0.8 * (axes[:3] + random.normal(0, 0.3, (STARTS, 3, 2)) @ axes[3:])
    traces[1::2, 2] *= -1
    traces = np.pad(traces, [(0, 0), (0, 0), (1, 1)], mode="edge") + random.normal(size=(STARTS, 3, length + 2))
    carbonyls = random.normal(size=(STARTS, 3, length + 1))
    padding = [(0, 0), (0, 0), (0, padded_length - length)]
    return Chain(*(jnp.asarray(np.pad(part, padding).astype(np.float32)) for part in (traces, carbonyls)))


def _embed(restraints: Restraints[Floats]) -> Floats:
    """Classical scaling of shortest paths through the trusted distances: [5, length], longest axis first."""
    length = len(restraints.present)
    graph = np.where((restraints.pull > 0) & (restraints.distance < TRUSTED_DISTANCE), restraints.distance, 0)
    for offset, (helix, extended) in enumerate(zip(_IN_A_HELIX, _EXTENDED, strict=True), start=1):
        first = np.arange(length - offset)
        helical = (restraints.helical[first] + restraints.helical[first + offset]) / 2
        graph[first, first + offset] = extended + (helix - extended) * helical
    squared = shortest_path(graph, directed=False) ** 2
    gram = (squared.mean(0) + squared.mean(1, keepdims=True) - squared.mean() - squared) / 2
    values, vectors = eigh(gram, subset_by_index=(max(length - 5, 0), length - 1))
    return np.pad((vectors * np.sqrt(np.maximum(values, 0))).T[::-1], [(0, 5 - len(values)), (0, 0)])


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
