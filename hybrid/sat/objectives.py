"""Differentiable objectives over a batch of assignments.

A formula is a sparse 0/1 matrix P of clauses by literals, and a batch is a matrix of literals by candidates. Both
objectives take one sparse product each way: one reduces each clause's literals to a number, and the other sums each
literal's pulls from its clauses. The gradients are written out because automatic differentiation would keep one array
per literal, where these keep one per clause.

Positions are [variable, candidate] in (-1, 1), and never 0; a positive position means true. Arithmetic is in float32,
and what is written to memory has the type of the positions.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from hybrid.sat.matrix import Matrix, reduce_clauses, spread

EDGE = 0.998
"""Positions stop short of ±1, so a literal's chance of being false can be divided out of a product."""

SHARPNESS = 1.0
"""The inverse temperature of the soft minimum."""

_WEIGHT_GAIN = 0.15


def product_force(
    matrix: Matrix, position: Array, weights: tuple[Array, ...], forgetting: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    """The clause-weighted product relaxation, Σ (1 + weight) · Π(chance that a literal is false).

    Unsatisfied clauses first gain weight, and all weights decay. Returns minus twice the gradient, each candidate's
    number of unsatisfied clauses, and the new weights.
    """
    pulls, unsatisfied, updated = [], jnp.zeros(position.shape[1]), []
    for group, weight in zip(matrix.groups, weights, strict=True):
        broken = (reduce_clauses(position, group, lambda truth: truth, "max") < 0).astype(position.dtype)
        weight = weight * (1 - forgetting) + _WEIGHT_GAIN * broken.astype(jnp.float32)
        pulls.append((1 + weight) * reduce_clauses(position, group, lambda truth: (1 - truth) / 2, "prod"))
        unsatisfied += broken.sum(0, jnp.float32)
        updated.append(weight.astype(position.dtype))
    positive, negative = spread(matrix, [pull.astype(position.dtype) for pull in pulls], len(position))
    exact = position.astype(jnp.float32)
    return 2 * (positive / (1 - exact) - negative / (1 + exact)), unsatisfied, tuple(updated)


def softmin_force(matrix: Matrix, position: Array) -> tuple[Array, Array]:
    """TurboSAT's objective (arXiv 2511.07737): minus the soft minimum of each column of PA, with A binarised.

    The gradient passes straight through the binarisation. Returns minus the gradient, and each candidate's number of
    unsatisfied clauses.
    """
    shares, total, unsatisfied = [], jnp.zeros(position.shape[1]), jnp.zeros(position.shape[1])
    for group in matrix.groups:
        counts = reduce_clauses(position, group, lambda truth: (truth > 0).astype(jnp.float32), "sum")
        shares.append(jnp.exp(-SHARPNESS * counts) * (group[0] != 2 * len(position) - 2)[:, None])
        total += shares[-1].sum(0)
        unsatisfied += (counts == 0).sum(0)
    positive, negative = spread(matrix, [share.astype(position.dtype) for share in shares], len(position))
    return (positive - negative) / (total + 1e-30), unsatisfied
