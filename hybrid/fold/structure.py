"""A predicted backbone, and its PDB file."""

from dataclasses import dataclass

import gemmi
import numpy as np
from numpy.typing import NDArray

ATOM_NAMES = ("N", "CA", "C", "O", "CB")
REMARKS = (
    "DRAFT MODEL: ESM-2 CONTACTS AND RESTRAINED FOLDING, BY HYBRID.",
    "IT SHOWS THE TOPOLOGY AND IS FAR LESS ACCURATE THAN ALPHAFOLD.",
    "THE B-FACTOR COLUMN HOLDS CONFIDENCE, FROM 0 TO 100.",
)


@dataclass(frozen=True)
class Structure:
    sequence: str
    coordinates: NDArray[np.float32]
    """[residue, atom, xyz] in Å, with atoms as in `ATOM_NAMES`. Glycine's CB is a placeholder."""
    confidence: NDArray[np.float32]
    """Each residue's predicted CA lDDT, from 0 to 100."""

    def pdb(self) -> str:
        # A PDB coordinate has eight columns, which an uncentred chain of a thousand residues could overflow.
        centred = self.coordinates - self.coordinates[:, 1].mean(0)
        chain = gemmi.Chain("A")
        for index, letter in enumerate(self.sequence):
            residue = gemmi.Residue()
            residue.name = gemmi.expand_one_letter(letter, gemmi.ResidueKind.AA)
            residue.seqid, residue.het_flag = gemmi.SeqId(index + 1, " "), "A"
            for name, position in zip(ATOM_NAMES[: 4 if letter == "G" else 5], centred[index].tolist(), strict=False):
                atom = gemmi.Atom()
                atom.name, atom.element, atom.pos = name, gemmi.Element(name[0]), gemmi.Position(*position)
                atom.occ, atom.b_iso = 1.0, float(self.confidence[index])
                residue.add_atom(atom)
            chain.add_residue(residue)
        model = gemmi.Model(1)
        model.add_chain(chain)
        structure = gemmi.Structure()
        structure.add_model(model)
        structure.setup_entities()
        structure.raw_remarks = [f"REMARK 220 {text}" for text in REMARKS]
        return structure.make_pdb_string()
