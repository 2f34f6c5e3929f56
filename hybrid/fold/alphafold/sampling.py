"""Three steps of AlphaFold's alignment sampling, with the same results and no compile for each protein.

`alphafold-colabfold` runs them through `jax.jit`, and nearly every alignment has a new shape. That costs half a second
a protein, and the executables pile up in the worker.
"""

from typing import Any

import numpy as np
from alphafold.model.tf import np_backend, random_philox
from numpy.typing import NDArray

Array = NDArray[Any]

_ROWS_AT_ONCE = 1024
_DRAWS_AT_ONCE = 4096

# The library's own, which the tests compare with.
COMPILED_NEAREST, COMPILED_SUMS = np_backend._jit_cluster_assign, np_backend._jit_cluster_sums
COMPILED_DRAW = random_philox._categorical_inner


def install() -> None:
    np_backend._jit_cluster_assign, np_backend._jit_cluster_sums = nearest_clusters, cluster_sums
    random_philox._categorical_inner = draw


def nearest_clusters(msa: Array, msa_mask: Array, extra: Array, extra_mask: Array) -> Array:
    """For each extra row, the first of the cluster centres with which it shares most residues."""

    def one_hot(rows: Array, mask: Array) -> Array:
        residues = (rows[..., None] == np.arange(21)) & (mask[..., None] > 0)
        return np.asarray(residues, np.float32).reshape(len(rows), -1)

    msa, msa_mask, extra, extra_mask = map(np.asarray, (msa, msa_mask, extra, extra_mask))
    centres = one_hot(msa, msa_mask).T
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(extra), _ROWS_AT_ONCE))
    nearest = [(one_hot(extra[part], extra_mask[part]) @ centres).argmax(1) for part in parts]
    return np.concatenate(nearest).astype(np.int32)


def cluster_sums(*arrays: Array) -> tuple[Array, Array, Array]:
    """For each cluster and column: its extra rows; all its rows' residues, by type; and their deletions."""
    nearest, msa, extra, mask, extra_deletions, deletions = map(np.asarray, arrays)
    cells = nearest[:, None].astype(np.int64) * msa.shape[1] + np.arange(msa.shape[1])

    def total(places: Array, weights: Array, shape: tuple[int, ...]) -> Array:
        return np.bincount(places.ravel(), weights.ravel(), int(np.prod(shape))).reshape(shape).astype(np.float32)

    residues = total(cells * 23 + extra, mask, (*msa.shape, 23)) + (msa[..., None] == np.arange(23))
    return total(cells, mask, msa.shape), residues, total(cells, mask * extra_deletions, msa.shape) + deletions


def draw(logits: Array, uniforms: Array) -> Array:
    """The library's own function, in pieces of one shape: numpy would round its exponentials differently."""
    padding = ((0, -len(logits) % _DRAWS_AT_ONCE), (0, 0))
    pieces = (np.pad(array, padding).reshape(-1, _DRAWS_AT_ONCE, array.shape[1]) for array in (logits, uniforms))
    return np.concatenate([COMPILED_DRAW(*piece) for piece in zip(*pieces, strict=True)])[: len(logits)]
