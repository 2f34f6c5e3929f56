"""What one model predicts with one seed, and its stored form."""

import io
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray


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

    @property
    def ranking(self) -> float:
        """ColabFold's measure, from 0 to 100."""
        return float(self.plddt.mean()) if self.iptm is None else 80 * self.iptm + 20 * self.ptm

    def pack(self) -> bytes:
        packed = io.BytesIO()
        np.savez(packed, **{name: value for name, value in vars(self).items() if value is not None})
        return packed.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        with np.load(io.BytesIO(packed)) as arrays:
            values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
        return cls(**dict.fromkeys(field.name for field in fields(cls)) | values)  # type: ignore[arg-type]
