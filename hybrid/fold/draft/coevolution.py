"""Contact evidence from an alignment: columns that mutate together, by inverse covariance (Dauparas et al. 2019)."""

import string

import numpy as np
from numpy.typing import NDArray

from hybrid.fold.msa import Alignment

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
GAP = len(RESIDUES)

MAX_ROWS = 2048
MIN_EFFECTIVE_ROWS = 10
SAME_CLUSTER_IDENTITY = 0.8
SHRINKAGE = 4.5
# Columns handled at a time, so that the [20 × length, 20 × length] precision matrix is never held whole.
BLOCK_COLUMNS = 64

_WITHOUT_INSERTIONS = str.maketrans("", "", string.ascii_lowercase)
_CODES = np.full(128, GAP, np.uint8)
_CODES[list(RESIDUES.encode())] = range(GAP)


def coupling_scores(alignment: Alignment) -> NDArray[np.float32]:
    """The z-score of each pair of columns' coupling: [length, length]. All zero if the alignment is too shallow."""
    length = len(alignment.query)
    scores = np.zeros((length, length), np.float32)
    rows = dict.fromkeys(row.translate(_WITHOUT_INSERTIONS) for row in (alignment.query, *alignment.rows))
    codes = _CODES[np.frombuffer("".join(list(rows)[:MAX_ROWS]).encode(), np.uint8)].reshape(-1, length)
    one_hot = np.eye(GAP + 1, dtype=np.float32)[codes].reshape(len(codes), -1)
    weights = 1 / (one_hot @ one_hot.T >= SAME_CLUSTER_IDENTITY * length).sum(1, dtype=np.float32)
    effective = float(weights.sum())
    if effective < MIN_EFFECTIVE_ROWS:
        return scores

    # With covariance XᵀX + λI, the off-diagonal of the inverse is a multiple of Xᵀ(XXᵀ + λI)⁻¹X (Woodbury). That takes
    # a solve of the size of the alignment's depth, where the direct inverse is of 21 times the length.
    x = (one_hot - weights @ one_hot / effective) * np.sqrt(weights / effective)[:, None]
    inverse = np.linalg.inv(x @ x.T + SHRINKAGE / effective**0.5 * np.eye(len(x), dtype=np.float32))
    residues = x.reshape(len(x), length, GAP + 1)[:, :, :GAP].reshape(len(x), -1)
    solved = inverse @ residues
    for start in range(0, length, BLOCK_COLUMNS):
        block = (residues[:, start * GAP : (start + BLOCK_COLUMNS) * GAP].T @ solved).reshape(-1, GAP, length, GAP)
        scores[start : start + BLOCK_COLUMNS] = np.sqrt(np.einsum("iajb,iajb->ij", block, block))

    np.fill_diagonal(scores, 0)
    scores -= np.outer(scores.sum(0), scores.sum(0)) / max(float(scores.sum()), 1e-12)
    np.fill_diagonal(scores, 0)
    return np.asarray((scores - scores.mean()) / max(float(scores.std()), 1e-12))
