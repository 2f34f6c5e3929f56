"""From contact odds to what folding needs: a likely distance for each pair and likely torsions for each residue.

The regression coefficients here were fitted to ESM-2 150M on the 13 tuning domains of `benchmarks/draft.py`.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.special import expit

Floats = NDArray[np.floating[Any]]
Field = TypeVar("Field")

# Nearer than this in sequence, the contact head's output means secondary structure and not contact.
MIN_SEPARATION = 5
COUPLING_WEIGHT = 0.6
FARTHEST_TARGET = 18.0

# Ramachandran basins: φ and ψ in degrees, then the concentration (von Mises κ) of each.
BASINS = np.array(
    [
        [-63, -42, 40, 30],  # α helix
        [-90, -5, 9, 7],  # turns and helix ends
        [-120, 135, 6, 7],  # β strand
        [-70, 143, 16, 8],  # polyproline II
        [65, 28, 14, 7],  # left-handed helix
        [90, 180, 5, 4],  # open to glycine alone
    ],
    np.float32,
)

# Per residue: the side chain's size, its hydrophobicity, and the cost of a place in a helix (kcal/mol, after Pace and
# Scholtz 1998, with proline's capped).
# fmt: off
_PROPERTIES = {
    "A": (0.10, 0.4, 0.00), "C": (0.30, 1.0, 0.68), "D": (0.40, -0.4, 0.69), "E": (0.55, -0.5, 0.40),
    "F": (0.85, 1.0, 0.54), "G": (0.00, 0.0, 1.00), "H": (0.70, 0.1, 0.61), "I": (0.55, 1.0, 0.41),
    "K": (0.60, -0.5, 0.26), "L": (0.60, 1.0, 0.21), "M": (0.65, 0.8, 0.24), "N": (0.45, -0.2, 0.65),
    "P": (0.30, 0.0, 1.20), "Q": (0.60, -0.2, 0.39), "R": (0.75, -0.2, 0.21), "S": (0.15, 0.0, 0.50),
    "T": (0.35, 0.2, 0.66), "V": (0.40, 1.0, 0.61), "W": (1.00, 0.8, 0.49), "Y": (0.90, 0.7, 0.53),
    "X": (0.50, 0.0, 0.50),
}
# fmt: on
_SIZE, _HYDROPHOBICITY, _HELIX_COST = range(3)


class Restraints(NamedTuple, Generic[Field]):
    """The first five are [length, length]. Zeros switch a term off, so they serve as padding."""

    distance: Field  # the likely CB–CB distance, in Å
    pull: Field  # the weight against a longer distance
    push: Field  # and against a shorter one
    nearest: Field  # the CB–CB distance at which side chains clash
    bonding: Field  # the weight of a hydrogen bond from the row's N–H to the column's C=O
    basins: Field  # [basin, length]: the probability of each of `BASINS`
    helical: Field  # the certainty that a residue is inside a helix
    glycine: Field
    present: Field


def pad_restraints(restraints: Restraints[Floats], length: int) -> Restraints[Floats]:
    extra = (0, length - len(restraints.present))
    padded = Restraints(*(np.pad(field, extra) for field in restraints))
    return padded._replace(basins=padded.basins[: len(BASINS)])


def with_coevolution(logits: Floats, couplings: Floats) -> Floats:
    """Contact log odds from the language model and the alignment's z-scores together."""
    return logits + COUPLING_WEIGHT * np.clip(couplings, -2, 8) * (separation(len(logits)) >= MIN_SEPARATION)


def separation(length: int) -> NDArray[np.int64]:
    return np.abs(np.subtract.outer(np.arange(length), np.arange(length)))


def make_restraints(sequence: str, logits: Floats) -> Restraints[Floats]:
    apart = separation(len(sequence))
    distant = apart >= MIN_SEPARATION
    distance = _likely_distances(sequence, logits)
    pairing = _strand_pairing(expit(logits) * distant)
    helix = _helix_probability(sequence, logits, pairing)
    size = _per_residue(sequence, _SIZE)
    four_in_a_row = np.lib.stride_tricks.sliding_window_view(np.pad(helix, (1, 2)), 4).min(1)
    neighbourly = np.where(distant, 1 / (1 + (uniform_filter(distance, 3) / 10) ** 4), apart >= 3)
    fields = Restraints(
        distance=np.minimum(distance, FARTHEST_TARGET),
        pull=distant / (1 + (distance / 11) ** 10),
        push=distant * 0.25 / (1 + (distance / 14) ** 4),
        nearest=(apart >= 3) * (4.8 + 0.7 * np.add.outer(size, size)),
        bonding=neighbourly * (1 - _is(sequence, "P"))[:, None],
        basins=_basin_probabilities(sequence, helix, pairing),
        helical=np.clip(2 * four_in_a_row - 1, 0, 1),
        glycine=_is(sequence, "G"),
        present=np.ones(len(sequence)),
    )
    return Restraints(*(field.astype(np.float32) for field in fields))


def _likely_distances(sequence: str, logits: Floats) -> Floats:
    """Log distance is linear in a pair's own odds, its surroundings' odds and the number of contacts that it shares."""
    apart = separation(len(sequence))
    distant = (apart >= MIN_SEPARATION).astype(float)
    odds = np.clip(logits, -6, 4)

    def blurred(width: float) -> Floats:
        return np.asarray(gaussian_filter(odds * distant, width) / np.maximum(gaussian_filter(distant, width), 1e-6))

    touching = expit(logits) * distant + 0.7 * (apart == 1) + 0.5 * (apart == 2)
    own = 0.046 * _per_residue(sequence, _SIZE) - 0.045 * _per_residue(sequence, _HYDROPHOBICITY)
    evidence = 0.045 * odds + 0.088 * blurred(1) - 0.061 * blurred(2.5) + 0.172 * np.log(touching @ touching + 0.01)
    return np.asarray(np.maximum(np.exp(2.08 - evidence + np.add.outer(own, own)), 4.6))


def _strand_pairing(contacts: Floats) -> Floats:
    """How surely each residue is on a ladder of contacts, parallel or antiparallel."""
    padded = np.pad(contacts, 1)
    rungs = np.maximum(padded[2:, 2:] * padded[:-2, :-2], padded[2:, :-2] * padded[:-2, 2:])
    return _smooth(np.cbrt(contacts * rungs).max(1), 1.2)


def _helix_probability(sequence: str, logits: Floats, pairing: Floats) -> Floats:
    """In a helix, residues 3 and 4 apart attend to each other; in a strand, residues 2 apart do."""
    length = len(sequence)

    def band(offset: int) -> Floats:
        if offset >= length:
            return np.full(length, -12.0)
        odds = np.clip(np.diagonal(logits, offset), -12, 4)
        return _smooth(np.interp(np.arange(length), np.arange(length - offset) + offset / 2, odds), 1)

    from_map = 0.47 * band(3) + 0.35 * band(4) - 0.44 * band(2) - 3 * pairing
    from_residues = (
        0.64 * _is(sequence, "AE")
        - 1.9 * _is(sequence, "G")
        - 2.5 * _is(sequence[1:] + "X", "P")
        - 0.42 * _smooth(_per_residue(sequence, _HELIX_COST), 1.5)
    )
    return np.asarray(expit(2.95 + from_map + from_residues))


def _basin_probabilities(sequence: str, helix: Floats, pairing: Floats) -> Floats:
    regular = np.clip(1.3 * _smooth(helix, 1) - 0.25, 0.15, 0.95)
    strand = np.minimum(0.4 + 0.5 * pairing + 0.15 * _is(sequence, "VIFYT"), 0.9) * (1 - _is(sequence, "P"))
    left = 0.6 * _is(sequence, "G") + 0.12 * _is(sequence, "N") + 0.05 * _is(sequence, "D")
    left += 0.02 * _is(sequence, "KQRH") + 0.01 * (1 - _is(sequence, "PVI"))
    weights = np.stack(
        [
            helix * regular,
            helix * (1 - regular),
            (1 - helix) * strand,
            (1 - helix) * (1 - strand),
            (1 - 0.7 * helix) * left,
            (1 - helix) * 0.35 * _is(sequence, "G"),
        ]
    )
    return np.asarray(weights / weights.sum(0))


def _per_residue(sequence: str, column: int) -> Floats:
    return np.array([_PROPERTIES[letter][column] for letter in sequence])


def _is(sequence: str, letters: str) -> Floats:
    return np.array([letter in letters for letter in sequence], float)


def _smooth(values: Floats, width: float) -> Floats:
    return np.asarray(gaussian_filter(values, width, mode="nearest"))
