import gemmi
import numpy as np
from alphafold.common.residue_constants import atom_types

from hybrid.fold.alphafold.relax import relax
from hybrid.fold.structure import Structure


def test_relaxing_mends_the_bonds_of_a_shaken_structure_and_moves_it_back(data):
    residues = list(gemmi.read_structure(str(data / "fold/structures/1GUU_A.pdb"))[0][0])
    pieces = residues[6:18], residues[24:34]
    true = np.full((22, 37, 3), np.nan, np.float32)
    for index, residue in enumerate([*pieces[0], *pieces[1]]):
        for atom in residue:
            true[index, atom_types.index(atom.name)] = atom.pos.tolist()
    chains = tuple(gemmi.one_letter_code([residue.name for residue in piece]) for piece in pieces)
    shaken = true + np.random.default_rng(0).normal(0, 0.15, true.shape).astype(np.float32)
    relaxed = relax(Structure(chains, tuple(atom_types), shaken, np.full(22, 70.0))).coordinates

    def bond_error(coordinates):
        return np.abs(np.linalg.norm(coordinates[:, 0] - coordinates[:, 1], axis=1) - 1.46).max()

    assert bond_error(relaxed) < 0.05 < 0.2 < bond_error(shaken)
    assert np.linalg.norm(relaxed[:, 1] - true[:, 1], axis=1).mean() < 0.25
    ends = np.flatnonzero(np.isfinite(relaxed[:, atom_types.index("OXT"), 0]))
    assert list(ends) == [11, 21]
