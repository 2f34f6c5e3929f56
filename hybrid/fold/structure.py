"""A predicted structure, and its PDB file."""

import math
from dataclasses import dataclass

import gemmi
import numpy as np
from numpy.typing import NDArray

from hybrid.fold.inputs.query import CHAIN_NAMES

# A PDB coordinate has eight columns.
_LARGEST_COORDINATE = 999


@dataclass(frozen=True)
class Structure:
    chains: tuple[str, ...]
    atom_names: tuple[str, ...]
    coordinates: NDArray[np.float32]
    """[residue, atom, xyz] in Å, with NaN for the atoms that a residue lacks."""
    confidence: NDArray[np.float32]
    """Each residue's predicted CA lDDT, from 0 to 100."""
    remarks: tuple[str, ...] = ()

    def pdb(self) -> str:
        coordinates = self.coordinates
        if np.nanmax(np.abs(coordinates)) > _LARGEST_COORDINATE:
            coordinates = coordinates - np.nanmean(coordinates, axis=(0, 1))
        residues = zip(coordinates.tolist(), self.confidence.tolist(), strict=True)
        model = gemmi.Model(1)
        for name, sequence in zip(CHAIN_NAMES, self.chains, strict=False):
            chain = gemmi.Chain(name)
            for number, letter in enumerate(sequence, start=1):
                chain.add_residue(self._residue(number, letter, *next(residues)))
            model.add_chain(chain)
        structure = gemmi.Structure()
        structure.add_model(model)
        structure.setup_entities()
        structure.raw_remarks = [f"REMARK 220 {text}" for text in self.remarks]
        return structure.make_pdb_string()

    def _residue(self, number: int, letter: str, positions: list[list[float]], confidence: float) -> gemmi.Residue:
        residue = gemmi.Residue()
        residue.name = gemmi.expand_one_letter(letter, gemmi.ResidueKind.AA)
        residue.seqid, residue.het_flag = gemmi.SeqId(number, " "), "A"
        residue.entity_type = gemmi.EntityType.Polymer
        for name, position in zip(self.atom_names, positions, strict=True):
            if not math.isnan(position[0]):
                atom = gemmi.Atom()
                atom.name, atom.element, atom.pos = name, gemmi.Element(name[0]), gemmi.Position(*position)
                atom.occ, atom.b_iso = 1.0, confidence
                residue.add_atom(atom)
        return residue


def renumbered(pdb: str, starts: tuple[int, ...]) -> str:
    """Each chain counted from its own start, where it was counted from 1."""
    structure = gemmi.read_pdb_string(pdb)
    for chain, start in zip(structure[0], starts, strict=True):
        for residue in chain:
            residue.seqid = gemmi.SeqId(start - 1 + (residue.seqid.num or 0), " ")
    return structure.make_pdb_string()
