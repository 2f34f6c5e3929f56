"""The energy of a backbone under its restraints, in units of about kT.

`hardness` runs from 0 to 1. A soft chain stretches, passes through itself and feels hydrogen bonds from afar, which
lets it find the fold. A hard one has a real protein's geometry.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hybrid.fold.draft.backbone import CA_SPACING, Atoms, Chain, build_atoms, dot, norm, torsion, unit
from hybrid.fold.draft.restraints import BASINS, Restraints

RELATIVE_DISTANCE_ERROR = 0.22
NEAREST_CA = 5.0
ATOM_RADII = (1.4, 1.85, 1.65, 1.4, 1.85)  # N, CA, C, O, CB
HYDROGEN_BOND_LENGTH = 2.9
COS_N_CA_C = math.cos(math.radians(111))

_ANGLES, _CONCENTRATIONS = np.radians(BASINS[:, :2]), BASINS[:, 2:]
# Multiplied by (cos φ, sin φ, cos ψ, sin ψ), a row gives κ cos(φ − φ₀) + κ cos(ψ − ψ₀) for its basin.
_BASIN_AXES = (_CONCENTRATIONS[..., None] * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=-1)).reshape(-1, 4)


def energy(chain: Chain, restraints: Restraints[Array], hardness: Array) -> Array:
    def ramp(soft: float, hard: float) -> Array:
        return soft * (hard / soft) ** hardness

    atoms = build_atoms(chain)
    clash = ramp(0.05, 1)
    return (
        _side_chains(atoms, restraints, clash)
        + clash * _trace_clashes(atoms, restraints)
        + ramp(0.5, 3.5) * _hydrogen_bonds(atoms, restraints, reach=ramp(3, 2))
        + 1.5 * _helices(atoms, restraints)
        + ramp(1, 0.7) * _ramachandran(atoms, restraints, sharpness=ramp(0.1, 0.7))
        + ramp(0.3, 20) * _strain(chain, atoms, restraints)
    )


def overlap(chain: Chain, restraints: Restraints[Array]) -> Array:
    """Clashes between all atoms of residues that are not neighbours. It costs eight times as much as `energy`."""
    atoms = build_atoms(chain)
    radii = jnp.outer(jnp.array(ATOM_RADII), restraints.present).ravel()
    exists = jnp.concatenate([*[restraints.present] * 4, restraints.present - restraints.glycine])
    residue = jnp.tile(jnp.arange(len(restraints.present)), len(ATOM_RADII))
    limit = (exists[:, None] * exists) * (jnp.abs(residue[:, None] - residue) > 1) * (radii[:, None] + radii)
    points = jnp.concatenate([atoms.n, atoms.ca, atoms.c, atoms.o, atoms.cb], axis=1)
    return _within(points, lambda squared: 5 * jnp.maximum(limit - jnp.sqrt(squared + 0.01), 0) ** 2)


def _side_chains(atoms: Atoms, restraints: Restraints[Array], clash: Array) -> Array:
    """Predicted distances and clashes. The loss is heavy-tailed, so a false contact gives way to the true ones."""

    def pair(squared: Array) -> Array:
        distance = jnp.sqrt(squared + 0.01)
        error = (distance - restraints.distance) / (RELATIVE_DISTANCE_ERROR * restraints.distance + 1e-3)
        weight = jnp.where(error > 0, restraints.pull, restraints.push)
        return weight * jnp.log(1 + error**2) + clash * jnp.maximum(restraints.nearest - distance, 0) ** 2

    return _within(atoms.cb + (atoms.ca - atoms.cb) * restraints.glycine, pair)


def _trace_clashes(atoms: Atoms, restraints: Restraints[Array]) -> Array:
    limit = (restraints.nearest > 0) * NEAREST_CA**2
    return _within(atoms.ca, lambda squared: (jnp.maximum(limit - squared, 0) / (2 * NEAREST_CA)) ** 2)


def _hydrogen_bonds(atoms: Atoms, restraints: Restraints[Array], reach: Array) -> Array:
    """An ideal bond has the O in line with the N–H, and the C=O pointing back. One 6-D distance measures both."""
    donors = jnp.concatenate([_ideal_acceptor(atoms), 1.5 * atoms.amide])
    acceptors = jnp.concatenate([atoms.o, -1.5 * atoms.carbonyl])
    return _between(donors, acceptors, lambda squared: -restraints.bonding / (1 + squared / reach**2) ** 2)


def _helices(atoms: Atoms, restraints: Restraints[Array]) -> Array:
    """Inside a predicted helix the bond's partner is known, four residues back, so it pulls from any distance."""
    gap = _ideal_acceptor(atoms)[:, 4:] - atoms.o[:, :-4]
    certainty = jnp.minimum(restraints.helical[1:-3], restraints.helical[2:-2])
    return (certainty * (jnp.sqrt(1 + dot(gap, gap)) - 1)).sum()


def _ideal_acceptor(atoms: Atoms) -> Array:
    return atoms.n + HYDROGEN_BOND_LENGTH * atoms.amide


def _ramachandran(atoms: Atoms, restraints: Restraints[Array], sharpness: Array) -> Array:
    """This term and the chirality of CB are what tell a fold from its mirror image."""
    phi, psi = torsion(atoms.previous_c, atoms.n, atoms.ca, atoms.c), torsion(atoms.n, atoms.ca, atoms.c, atoms.next_n)
    closeness = _BASIN_AXES @ jnp.concatenate([phi, psi]) - _CONCENTRATIONS.sum(1, keepdims=True)
    peaks = (restraints.basins + 1e-6) * np.sqrt(_CONCENTRATIONS.prod(1, keepdims=True))
    return -(restraints.present * jnp.log((peaks * jnp.exp(sharpness * closeness)).sum(0) + 1e-12)).sum()


def _strain(chain: Chain, atoms: Atoms, restraints: Restraints[Array]) -> Array:
    """The two things that rigid planes leave free: the length of each step, and the angle at each CA."""
    stretch = norm(jnp.diff(chain.trace)) - CA_SPACING
    bend = dot(unit(atoms.n - atoms.ca), unit(atoms.c - atoms.ca)) - COS_N_CA_C
    real_step = jnp.concatenate([jnp.ones(1), restraints.present])
    return (real_step * stretch**2).sum() + 3 * (restraints.present * bend**2).sum()


def _within(points: Array, pair: Callable[[Array], Array]) -> Array:
    """The sum of `pair(squared distances)` over unordered pairs. By symmetry, only one side needs differentiating."""
    total, slopes = _pair_slopes(points, points, pair)
    return total / 2 + _linearised(points, points, slopes)


def _between(rows: Array, columns: Array, pair: Callable[[Array], Array]) -> Array:
    total, slopes = _pair_slopes(rows, columns, pair)
    return total + _linearised(rows, columns, slopes.T) + _linearised(columns, rows, slopes)


def _pair_slopes(rows: Array, columns: Array, pair: Callable[[Array], Array]) -> tuple[Array, Array]:
    rows, columns = jax.lax.stop_gradient((rows, columns))
    squared = sum((row[:, None] - column) ** 2 for row, column in zip(rows, columns, strict=True))
    values, slopes = jax.jvp(pair, (squared,), (jnp.ones_like(squared),))
    return values.sum(), slopes


def _linearised(points: Array, others: Array, slopes: Array) -> Array:
    """A term whose value is zero and whose gradient with respect to `points` is that of the pair sum.

    `slopes` [other, point] are the derivatives by squared distance. The gradient is then one small matrix product,
    where reverse-mode differentiation would write out and then reduce an array of pairs for each coordinate.
    """
    fixed, others = jax.lax.stop_gradient((points, others))
    sums = jnp.matmul(jnp.concatenate([others, jnp.ones_like(others[:1])]), slopes, precision="highest")
    return ((points - fixed) * 2 * (fixed * sums[-1] - sums[:-1])).sum()
