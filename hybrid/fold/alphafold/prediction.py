"""What one model predicts with one seed, and its stored form."""

import io
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hybrid.fold.alphafold.settings import Rank, Settings


@dataclass(frozen=True)
class Prediction:
    """Residues are in the order of the query's chains."""

    model: int
    seed: int
    positions: NDArray[np.float32]
    """[residue, 37, xyz] in Å, with NaN for the atoms that a residue lacks."""
    plddt: NDArray[np.float32]
    pae: NDArray[np.float32]
    """[residue aligned on, residue scored] in Å."""
    ptm: float
    iptm: float | None
    recycles: int

    def ranking(self, rank: Rank = "auto") -> float:
        """ColabFold's measures, from 0 to 100. A single chain has no ipTM, so its pTM stands in."""
        if rank == "plddt" or (rank == "auto" and self.iptm is None):
            return float(self.plddt.mean())
        if rank == "ptm" or self.iptm is None:
            return 100 * self.ptm
        return 100 * self.iptm if rank == "iptm" else 80 * self.iptm + 20 * self.ptm

    def is_enough(self, settings: Settings) -> bool:
        return settings.stop_at_score is not None and self.ranking(settings.rank) >= settings.stop_at_score

    def pack(self) -> bytes:
        packed = io.BytesIO()
        np.savez(packed, **{name: value for name, value in vars(self).items() if value is not None})
        return packed.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        with np.load(io.BytesIO(packed)) as arrays:
            values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
        return cls(**dict.fromkeys(field.name for field in fields(cls)) | values)  # type: ignore[arg-type]
