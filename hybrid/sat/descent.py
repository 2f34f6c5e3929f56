"""Projected gradient descent with momentum on a batch of candidates. All of it runs on JAX's device."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hybrid.sat.config import Objective
from hybrid.sat.matrix import Matrix
from hybrid.sat.objectives import EDGE, product_force, softmin_force

_MOMENTUM = 0.5
_AVERAGING = 0.02
# Both fit in float16. A position of 0 would make a variable and its negation look true at once.
_LEAST_POSITION, _MOST_VELOCITY = 2.0**-14, 2.0**15


class Batch(NamedTuple):
    """Each field is [variable, candidate], unless its own docstring says otherwise."""

    position: Array
    velocity: Array
    average: Array
    """A moving average of the position. A variable that has stayed on one side is one to be confident of."""
    weights: tuple[Array, ...]
    """[clause, candidate] for each group: what each clause has gained over its initial weight of 1."""
    best: Array
    """Each candidate's best assignment since `fewest` was reset: the sign is the value, the size is 1 + confidence."""
    fewest: Array
    """[candidate]: how many clauses `best` leaves unsatisfied."""


class Rates(NamedTuple):
    """[candidate]. Candidates differ in these, since no one setting suits all formulas."""

    step: Array
    forgetting: Array


@functools.partial(jax.jit, static_argnames=("variables", "clauses", "size", "dtype"))
def first_batch(seed: int, variables: int, clauses: tuple[int, ...], size: int, dtype: Any) -> Batch:
    zeros = jnp.zeros((variables, size), dtype)
    weights = tuple(jnp.zeros((count, size), dtype) for count in clauses)
    return Batch(
        projected(_noise(seed, zeros.shape), dtype), zeros, zeros, weights, zeros, jnp.full(size, jnp.inf, "f")
    )


@functools.partial(jax.jit, static_argnames=("steps", "objective"), donate_argnames="batch")
def descend(matrix: Matrix, batch: Batch, rates: Rates, steps: int, objective: Objective) -> Batch:
    """Take `steps` steps, noting each candidate's best assignment.

    `steps` is compiled in. Otherwise a GPU would have to tell the host after each step whether to go on.
    """
    dtype = batch.position.dtype

    def step(_: int, batch: Batch) -> Batch:
        weights = batch.weights
        if objective == "product":
            force, unsatisfied, weights = product_force(matrix, batch.position, weights, rates.forgetting)
        else:
            force, unsatisfied = softmin_force(matrix, batch.position)
            force = jnp.where(_held_true(force), 0, force)
            force /= jnp.abs(force).max(0) + 1e-30
        position, velocity, average = (array.astype(jnp.float32) for array in batch[:3])
        velocity = jnp.clip(_MOMENTUM * velocity + force, -_MOST_VELOCITY, _MOST_VELOCITY)
        assignment = jnp.where(position > 0, 1.5, -1.5) + average / 2
        return Batch(
            position=projected(position + rates.step * velocity, dtype),
            velocity=velocity.astype(dtype),
            average=(average + _AVERAGING * (position - average)).astype(dtype),
            weights=weights,
            best=jnp.where(unsatisfied < batch.fewest, assignment.astype(dtype), batch.best),
            fewest=jnp.minimum(unsatisfied, batch.fewest),
        )

    result: Batch = jax.lax.fori_loop(0, steps, step, batch)
    return result


@functools.partial(jax.jit, static_argnames="keep")
def leaders(best: Array, fewest: Array, keep: int) -> tuple[Array, Array, Array]:
    """The `keep` best candidates' assignments [keep, variable] and their counts, and `fewest` reset."""
    order = jnp.argsort(fewest)[:keep]
    return best[:, order].T, fewest[order], jnp.full_like(fewest, jnp.inf)


@functools.partial(jax.jit, donate_argnames="batch")
def restart(batch: Batch, chosen: Array, centre: Array, attraction: Array, seed: int) -> Batch:
    """Start the `chosen` candidates again, at random positions drawn towards `centre` [variable] by `attraction`."""
    position = projected(_noise(seed, batch.position.shape) + attraction * centre[:, None], batch.position.dtype)
    return batch._replace(
        position=jnp.where(chosen, position, batch.position),
        velocity=jnp.where(chosen, 0, batch.velocity),
        average=jnp.where(chosen, 0, batch.average),
        weights=tuple(jnp.where(chosen, 0, weight) for weight in batch.weights),
    )


def _noise(seed: int, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(jax.random.key(seed, impl="rbg"), shape, minval=-0.5, maxval=0.5)


def _held_true(by_variable: Array) -> Array:
    return (jnp.arange(len(by_variable)) == len(by_variable) - 1)[:, None]


def projected(position: Array, dtype: Any) -> Array:
    """`position` clipped to ±EDGE and kept away from 0. The last variable, which pads clauses, is held true."""
    size = jnp.clip(jnp.abs(position), _LEAST_POSITION, EDGE)
    return jnp.where(_held_true(position), EDGE, jnp.where(position < 0, -size, size)).astype(dtype)
