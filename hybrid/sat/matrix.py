"""A formula as a sparse 0/1 matrix P of clauses by literals, in padded arrays, and the products with P and Pᵀ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from hybrid.sat.formula import Formula, literal_codes

Indices = NDArray[np.int32]

# XLA fuses one gather per column into a single loop, but compiles slowly if there are many.
_UNROLLED_WIDTH = 8
_REST_SLOTS = 2
_CACHED_VALUES = 2 << 20
_PAIRWISE: dict[str, Callable[[Array, Array], Array]] = {"max": jnp.maximum, "prod": jnp.multiply, "sum": jnp.add}


class Occurrences(NamedTuple):
    """Pᵀ, so that the product with it is a gather too. A scatter reads and writes its target, and on a GPU locks it.

    Each array is [slot, list] of row numbers in a table, whose last row is 0 and fills the empty slots.
    """

    clauses: Any
    """Each literal's first few clauses, in the column that its code numbers."""
    overflow: tuple[Any, ...]
    """A tree that sums the rest. The first level lists clauses, and each later level lists sums from the one before."""
    rest: Any
    """Each literal's sums in the last level."""


class Matrix(NamedTuple):
    groups: tuple[Any, ...]
    """P, as literal codes [width, clause]: one array for each padded clause width."""
    occurrences: Occurrences | None = None


def padded(size: int) -> int:
    """Round up to one of four sizes per doubling, so that formulas of like size share one compiled program."""
    unit = max(64, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit


def group_clauses(formula: Formula) -> tuple[int, tuple[Indices, ...]]:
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


def list_occurrences(variables: int, groups: Sequence[Indices]) -> Occurrences:
    """Clauses are numbered through the groups in turn. The variable that is held true gets no list."""
    codes = np.concatenate([group.T.ravel() for group in groups])
    widths = np.concatenate([np.full(group.shape[1], len(group), np.int32) for group in groups])
    order = np.argsort(codes, kind="stable")[: np.count_nonzero(codes < 2 * variables - 2)]
    owners, rows = codes[order], np.repeat(np.arange(len(widths), dtype=np.int32), widths)[order]
    # Slightly more slots than the average literal needs. Sizes go in coarse steps, since each costs a compile.
    slots = 4 * int(np.ceil(len(codes) / (2 * variables) / 4))
    is_first, zero = _ranks(owners) < slots, len(widths)
    clauses = _lists(owners[is_first], rows[is_first], (slots, 2 * variables), zero)
    owners, rows, overflow = owners[~is_first], rows[~is_first], list[Indices]()
    while not overflow or _ranks(owners).max(initial=0) >= _REST_SLOTS:
        starts = _ranks(owners) % _UNROLLED_WIDTH == 0
        owners, least = owners[starts], max(64, variables // 2 >> 2 * len(overflow))
        count = least << (len(owners) // least).bit_length()
        overflow.append(_lists(np.cumsum(starts, dtype=np.int32) - 1, rows, (_UNROLLED_WIDTH, count), zero))
        rows, zero = np.arange(len(owners), dtype=np.int32), count - 1
    return Occurrences(clauses, tuple(overflow), _lists(owners, rows, (_REST_SLOTS, 2 * variables), zero))


def _lists(owners: Indices, rows: Indices, shape: tuple[int, int], zero: int) -> Indices:
    lists = np.full(shape, zero, np.int32)
    lists[_ranks(owners), owners] = rows
    return lists


def _ranks(owners: Indices) -> NDArray[np.int64]:
    """How many equal values come before each of a sorted array's."""
    counts = np.bincount(owners)
    return np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def reduce_clauses(
    position: Array, group: Array, term: Callable[[Array], Array], how: Literal["max", "prod", "sum"]
) -> Array:
    """[clause, candidate]: `term` of each literal's truth (± its variable's position), reduced over the clause."""
    truths = jnp.stack([position, -position], 1).reshape(-1, position.shape[1])

    def terms(codes: Array) -> Array:
        if position.dtype == jnp.float16:
            # A table of literals would save arithmetic but add memory traffic, which is what limits a GPU.
            return term(_rows(position, codes >> 1) * (1 - 2 * (codes & 1))[..., None])
        if how == "sum":
            # Without the barrier, XLA works a literal's term out again for each of its clauses.
            return _rows(jax.lax.optimization_barrier(term(truths)), codes)  # type: ignore[no-untyped-call]
        # XLA stores a gather that two reductions share. That is the faster way only while it fits in a cache.
        fits = group.size * position.shape[1] <= _CACHED_VALUES
        return term(_rows(truths, codes)) if fits else _rows(term(truths), codes)

    if len(group) <= _UNROLLED_WIDTH:
        return functools.reduce(_PAIRWISE[how], map(terms, group))
    return jnp.asarray(getattr(terms(group), how)(axis=0))


def spread(matrix: Matrix, by_clause: Sequence[Array], variables: int) -> tuple[Array, Array]:
    """The sums of each group's values over the clauses of every positive literal, and of every negative one."""
    if matrix.occurrences is None:
        sums = jnp.zeros((2 * variables, by_clause[0].shape[1]))
        for group, values in zip(matrix.groups, by_clause, strict=True):
            for codes in group if len(group) <= _UNROLLED_WIDTH else [group]:
                sums = sums.at[codes].add(values, mode="promise_in_bounds")
        return sums[0::2], sums[1::2]
    clauses, overflow, rest = matrix.occurrences
    table = jnp.concatenate([*by_clause, jnp.zeros_like(by_clause[0][:1])])
    # A literal may be in more clauses than float16 can count, so these sums stay wide.
    tail = functools.reduce(_sum_lists, overflow, table)
    positive, negative = (
        _sum_lists(table, clauses[:, sign::2]) + _sum_lists(tail, rest[:, sign::2]) for sign in (0, 1)
    )
    return positive, negative


def _rows(table: Array, numbers: Array) -> Array:
    return table.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.float32)


def _sum_lists(table: Array, lists: Array) -> Array:
    if len(lists) <= 2 * _UNROLLED_WIDTH:
        return functools.reduce(jnp.add, (_rows(table, numbers) for numbers in lists))
    return _rows(table, lists).sum(0)
