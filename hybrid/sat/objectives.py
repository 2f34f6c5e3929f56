"""Differentiable objectives over a batch of assignments, and the jitted descent on them.

A formula is a sparse 0/1 matrix P of clauses by literals, and a batch is a matrix of literals by candidates. Both
objectives take one sparse product each way: a gather that reduces each clause's literals to one number, and a scatter
of each clause's pull back to its literals. The gradients are written out because automatic differentiation would keep
one array per literal, where these keep one per clause.

Positions are [variable, candidate] in (-1, 1); a positive position means true.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from hybrid.sat.config import Objective
from hybrid.sat.formula import Formula, literal_codes

Groups = tuple[Array, ...]
"""P, as literal codes [width, clause]: one array for each padded clause width."""

EDGE = 0.998
"""Positions stop short of ±1, so a literal's chance of being false can be divided out of a product."""

SHARPNESS = 1.0
"""The inverse temperature of the soft minimum."""

_UNROLLED_WIDTH = 8
_MOMENTUM = 0.5
_WEIGHT_GAIN = 0.15
_AVERAGING = 0.02


class Batch(NamedTuple):
    position: Array
    velocity: Array
    average: Array
    """A moving average of the position. A variable that has stayed on one side is one to be confident of."""
    weights: tuple[Array, ...]
    """[clause, candidate] for each group."""
    best: Array
    """Each candidate's best assignment since `fewest` was reset: the sign is the value, the size is 1 + confidence."""
    fewest: Array
    """[candidate]: how many clauses `best` leaves unsatisfied."""


class Rates(NamedTuple):
    """[candidate]. Candidates differ in these, since no one setting suits all formulas."""

    step: Array
    forgetting: Array


def padded(size: int) -> int:
    """Round up to one of four sizes per doubling, so that formulas of like size share one compiled program."""
    unit = max(64, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit


def group_clauses(formula: Formula) -> tuple[int, tuple[NDArray[np.int32], ...]]:
    """The padded number of variables, and P.

    The last variable is held true: its negation fills short clauses, and clauses of it alone fill each group.
    """
    variables = padded(formula.variable_count + 1)
    true, false = 2 * variables - 2, 2 * variables - 1
    codes, widths = literal_codes(formula.literals), formula.widths
    wide = 2 ** np.ceil(np.log2(widths)).astype(np.int32)
    padded_widths = np.where(widths <= _UNROLLED_WIDTH, np.maximum(widths, 2), wide)
    groups = []
    for width in np.unique(padded_widths).tolist():
        members = np.flatnonzero(padded_widths == width)
        count = padded(len(members)) if width <= _UNROLLED_WIDTH else 1 << (len(members) - 1).bit_length()
        column = np.arange(width, dtype=np.int32)[:, None]
        present = codes.take(formula.starts[members] + column, mode="clip")
        group = np.full((width, count), true, np.int32)
        group[:, : len(members)] = np.where(column < widths[members], present, false)
        groups.append(group)
    return variables, tuple(groups)


def product_force(
    groups: Groups, position: Array, weights: tuple[Array, ...], forgetting: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    """The clause-weighted product relaxation, Σ weight · Π(chance that a literal is false).

    Unsatisfied clauses first gain weight, and all weights decay towards one. Returns minus twice the gradient, each
    candidate's number of unsatisfied clauses, and the new weights.
    """
    false = _by_literal(1 - position, 1 + position) / 2
    pull, unsatisfied, updated = jnp.zeros_like(false), jnp.zeros(position.shape[1]), []
    for group, weight in zip(groups, weights, strict=True):
        broken = (_reduce(false, group, jnp.minimum, jnp.min) > 0.5).astype(jnp.float32)
        weight = weight + _WEIGHT_GAIN * broken - forgetting * (weight - 1)
        pull = _spread(pull, group, weight * _reduce(false, group, jnp.multiply, jnp.prod))
        unsatisfied += broken.sum(0)
        updated.append(weight)
    return _by_variable(pull / false), unsatisfied, tuple(updated)


def softmin_force(groups: Groups, position: Array) -> tuple[Array, Array]:
    """TurboSAT's objective (arXiv 2511.07737): minus the soft minimum of each column of PA, with A binarised.

    The gradient passes straight through the binarisation. Returns minus the gradient, and each candidate's number of
    unsatisfied clauses.
    """
    true = (position > 0).astype(jnp.float32)
    assignment = _by_literal(true, 1 - true)
    pull, total, unsatisfied = jnp.zeros_like(assignment), jnp.zeros(true.shape[1]), jnp.zeros(true.shape[1])
    for group in groups:
        counts = _reduce(assignment, group, jnp.add, jnp.sum)
        share = jnp.exp(-SHARPNESS * counts) * (group[0] != len(assignment) - 2)[:, None]
        pull = _spread(pull, group, share)
        total += share.sum(0)
        unsatisfied += (counts == 0).sum(0)
    return _by_variable(pull) / (total + 1e-30), unsatisfied


@functools.partial(jax.jit, static_argnames="objective", donate_argnames="batch")
def descend(groups: Groups, batch: Batch, rates: Rates, steps: int, objective: Objective) -> Batch:
    """Take `steps` steps of projected gradient descent with momentum, noting each candidate's best assignment."""
    held_true = (jnp.arange(len(batch.position)) == len(batch.position) - 1)[:, None]
    lowest = jnp.where(held_true, EDGE, -EDGE)

    def step(_: int, batch: Batch) -> Batch:
        position, weights = batch.position, batch.weights
        if objective == "product":
            force, unsatisfied, weights = product_force(groups, position, weights, rates.forgetting)
        else:
            force, unsatisfied = softmin_force(groups, position)
            force = jnp.where(held_true, 0, force)
            force /= jnp.abs(force).max(0) + 1e-30
        velocity = _MOMENTUM * batch.velocity + force
        side = jnp.where(position > 0, 1.0, -1.0)
        return Batch(
            position=jnp.clip(position + rates.step * velocity, lowest, EDGE),
            velocity=velocity,
            average=batch.average + _AVERAGING * (position - batch.average),
            weights=weights,
            best=jnp.where(unsatisfied < batch.fewest, 1.5 * side + batch.average / 2, batch.best),
            fewest=jnp.minimum(unsatisfied, batch.fewest),
        )

    start = batch._replace(position=jnp.clip(batch.position, lowest, EDGE), fewest=jnp.full_like(batch.fewest, jnp.inf))
    result: Batch = jax.lax.fori_loop(0, steps, step, start)
    return result


@functools.partial(jax.jit, donate_argnames="batch")
def restart(batch: Batch, chosen: Array, centre: Array, attraction: Array, seed: int) -> Batch:
    """Start the `chosen` candidates again, at random positions drawn towards `centre` [variable] by `attraction`."""
    noise = jax.random.uniform(jax.random.key(seed, impl="rbg"), batch.position.shape, minval=-0.5, maxval=0.5)
    return batch._replace(
        position=jnp.where(chosen, noise + attraction * centre[:, None], batch.position),
        velocity=jnp.where(chosen, 0, batch.velocity),
        average=jnp.where(chosen, 0, batch.average),
        weights=tuple(jnp.where(chosen, 1, weight) for weight in batch.weights),
    )


def _by_literal(positive: Array, negative: Array) -> Array:
    return jnp.stack([positive, negative], 1).reshape(-1, positive.shape[1])


def _by_variable(by_literal: Array) -> Array:
    pairs = by_literal.reshape(-1, 2, by_literal.shape[1])
    return pairs[:, 0] - pairs[:, 1]


def _reduce(
    table: Array, group: Array, pairwise: Callable[[Array, Array], Array], whole: Callable[..., Array]
) -> Array:
    # XLA fuses one gather per column into a single loop, but compiles slowly if there are many.
    if len(group) <= _UNROLLED_WIDTH:
        return functools.reduce(pairwise, (table.at[codes].get(mode="promise_in_bounds") for codes in group))
    return whole(table.at[group].get(mode="promise_in_bounds"), axis=0)


def _spread(pull: Array, group: Array, by_clause: Array) -> Array:
    for codes in group if len(group) <= _UNROLLED_WIDTH else [group]:
        pull = pull.at[codes].add(by_clause, mode="promise_in_bounds")
    return pull
