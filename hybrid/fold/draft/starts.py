"""Where folding starts from: rough chains, embedded from the predicted distances."""

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.csgraph import shortest_path

from hybrid.fold.draft.backbone import Chain
from hybrid.fold.draft.restraints import Floats, Restraints

STARTS = 8
TRUSTED_DISTANCE = 11.0

# CA–CA distances 1 to 4 residues apart, in Å.
_IN_A_HELIX, _EXTENDED = (3.8, 5.5, 5.3, 6.3), (3.8, 6.6, 9.0, 11.5)


def starting_chains(restraints: Restraints[Floats], padded_length: int, seed: int) -> Chain:
    """`STARTS` rough chains, stacked. Distances cannot tell a fold from its mirror image, so half are mirrored."""
    length = len(restraints.present)
    axes = _embed(restraints)
    random = np.random.default_rng(seed)
    # The fourth and fifth axes hold what the distances leave ambiguous, so each start adds a random mix of them.
    traces = 0.8 * (axes[:3] + random.normal(0, 0.3, (STARTS, 3, 2)) @ axes[3:])
    traces[1::2, 2] *= -1
    traces = np.pad(traces, [(0, 0), (0, 0), (1, 1)], mode="edge") + random.normal(size=(STARTS, 3, length + 2))
    carbonyls = random.normal(size=(STARTS, 3, length + 1))
    padding = [(0, 0), (0, 0), (0, padded_length - length)]
    return Chain(*(np.pad(part, padding).astype(np.float32) for part in (traces, carbonyls)))  # type: ignore[arg-type]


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
