"""A protein backbone as CA positions, with a rotatable peptide plane between each two neighbours.

Moving a CA moves only its neighbours' atoms, so descent is far better conditioned than in torsion angles, where one
step swings half the chain. The planes are rigid and CB is built on the L side, so bond lengths and chirality hold by
construction. Vectors have shape [3, n], which keeps the long axis last for SIMD. Lengths are in Å.
"""

import cmath
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


def _step(length: float, degrees: float) -> complex:
    return cmath.rect(length, math.radians(degrees))


# A trans peptide (Engh and Huber 1991), drawn in the complex plane from the first CA.
_C = _step(1.525, 0)
_O = _C + _step(1.231, 180 - 120.8)
_N = _C + _step(1.329, 116.2 - 180)
_NEXT_CA = _N + _step(1.458, 116.2 - 121.7)
CA_SPACING = abs(_NEXT_CA)
_TO_PLANE_AXES = CA_SPACING / _NEXT_CA


class Chain(NamedTuple):
    """What the optimiser moves. One extra CA at either end gives the end residues their outer planes."""

    trace: Array  # [3, length + 2]
    carbonyl: Array  # [3, length + 1]: roughly where each plane's C=O points


class Atoms(NamedTuple):
    """Each [3, length]. `amide` and `carbonyl` are unit vectors along a residue's N–H and C=O."""

    n: Array
    ca: Array
    c: Array
    o: Array
    cb: Array
    previous_c: Array
    next_n: Array
    amide: Array
    carbonyl: Array


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(0)


def cross(a: Array, b: Array) -> Array:
    # Written component by component, this and `dot` take XLA several times as long to compile.
    return jnp.roll(a * jnp.roll(b, -1, 0) - jnp.roll(a, -1, 0) * b, -1, 0)


def norm(a: Array) -> Array:
    return jnp.sqrt(dot(a, a) + 1e-6)


def unit(a: Array) -> Array:
    return a / norm(a)


def plane_axes(chain: Chain) -> tuple[Array, Array]:
    """Each peptide plane's unit vectors: towards the next CA, and across, towards the O."""
    along = unit(jnp.diff(chain.trace))
    return along, unit(chain.carbonyl - along * dot(chain.carbonyl, along))


def build_atoms(chain: Chain) -> Atoms:
    along, across = plane_axes(chain)

    def in_plane(offset: complex) -> Array:
        offset *= _TO_PLANE_AXES
        return offset.real * along + offset.imag * across

    c = chain.trace[:, :-1] + in_plane(_C)
    o = chain.trace[:, :-1] + in_plane(_O)
    n = chain.trace[:, 1:] + in_plane(_N - _NEXT_CA)
    ca = chain.trace[:, 1:-1]
    from_n, to_c = ca - n[:, :-1], c[:, 1:] - ca
    cb = ca + 1.53 * unit(-0.583 * cross(from_n, to_c) + 0.568 * from_n - 0.541 * to_c)
    return Atoms(n[:, :-1], ca, c[:, 1:], o[:, 1:], cb, c[:, :-1], n[:, 1:], -across[:, :-1], across[:, 1:])


def with_exact_spacing(chain: Chain) -> Chain:
    """Set every CA–CA step to its ideal length, which closes each peptide bond exactly."""
    steps = CA_SPACING * unit(jnp.diff(chain.trace))
    return chain._replace(trace=jnp.cumsum(jnp.concatenate([chain.trace[:, :1], steps], axis=1), axis=1))


def torsion(a: Array, b: Array, c: Array, d: Array) -> Array:
    """The cosine and sine of the dihedral angle a–b–c–d: [2, n]."""
    first, second = cross(b - a, c - b), cross(c - b, d - c)
    cos, sin = dot(first, second), norm(c - b) * dot(b - a, second)
    return jnp.stack([cos, sin]) / jnp.sqrt(cos**2 + sin**2 + 1e-2)
