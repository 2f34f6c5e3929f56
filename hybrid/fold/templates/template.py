"""A chain of a known structure, before and after it is aligned to a query's chain."""

from dataclasses import dataclass
from datetime import date

import numpy as np
from numpy.typing import NDArray

# The network reads this many for each chain.
MAX_TEMPLATES = 4


@dataclass(frozen=True)
class KnownChain:
    name: str
    """As in 1abc_A."""
    sequence: str
    """With the residues that have no coordinates."""
    atoms: NDArray[np.int32]
    """Each atom's place: 37 × its residue's index, plus its type's index in AlphaFold's order."""
    coordinates: NDArray[np.float32]
    """[atom, xyz] in Å."""
    released: date | None

    def positions(self) -> NDArray[np.float32]:
        """[residue, 37, xyz], with NaN for missing atoms."""
        positions = np.full((37 * len(self.sequence), 3), np.nan, np.float32)
        positions[self.atoms] = self.coordinates
        return positions.reshape(-1, 37, 3)


@dataclass(frozen=True)
class Template:
    """It has a row for each residue of the query's chain."""

    name: str
    residues: str
    """The aligned residue's letter, or a gap."""
    positions: NDArray[np.float32]
    """[residue, 37, xyz] in Å, with NaN for missing atoms."""
