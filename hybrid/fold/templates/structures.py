"""The protein chains of a PDB or mmCIF file."""

import contextlib
import itertools
import re
from datetime import date, datetime

import gemmi
import numpy as np
from alphafold.common.residue_constants import atom_order, restypes

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.fold.templates.template import KnownChain

# Amber's and CHARMM's names for protonation states and bridged cysteine.
_FORCE_FIELD_NAMES = dict.fromkeys(("HID", "HIE", "HIP", "HSD", "HSE", "HSP"), "H") | {
    "CYX": "C",
    "CYM": "C",
    "ASH": "D",
    "GLH": "E",
    "LYN": "K",
}
_ATOM_SYNONYMS = {("M", "SE"): "SD", ("I", "CD"): "CD1"}
# A longer jump in the numbering is more likely to mark a fusion partner than a missing loop.
_LONGEST_LOOP = 100
# In Å. Consecutive CA atoms are 3.8 apart.
_CHAIN_BREAK = 4.3
_MMCIF_START = re.compile(r"^[ \t]*data_", re.IGNORECASE | re.MULTILINE)
_MMCIF_DATES = ("_pdbx_audit_revision_history.revision_date", "_database_PDB_rev.date")
_PDB_DATE = re.compile(r"^REVDAT.{7}(\d\d-[A-Z]{3}-\d\d)", re.MULTILINE)


def read_chains(text: str, entry: str, only: str | None = None) -> list[KnownChain]:
    """The first model's protein chains, or `only` the one of that name. Raises UsageError if there is none."""
    try:
        if _MMCIF_START.search(text):
            blocks = gemmi.cif.read_string(text)
            block = next((block for block in blocks if block.find_values("_atom_site.Cartn_x")), blocks[0])
            structure = gemmi.make_structure_from_block(block)
            days = [(gemmi.cif.as_string(day), "%Y-%m-%d") for tag in _MMCIF_DATES for day in block.find_values(tag)]
        else:
            # Old files have the entry's id in the columns of the element and charge.
            structure = gemmi.read_pdb_string(text, max_line_length=72)
            days = [(day, "%d-%b-%y") for day in _PDB_DATE.findall(text)]
        structure.merge_chain_parts()
        structure.setup_entities()
        structure.assign_label_seq_id(force=False)
    except (RuntimeError, ValueError, IndexError) as error:
        raise UsageError(f"it is not a valid PDB or mmCIF file: {shortened(str(error).splitlines()[0], 200)}") from None
    chains = []
    for chain in structure[0] if len(structure) else ():
        if only in (None, chain.name) and (residues := list(filter(_is_in_protein, chain.first_conformer()))):
            sequence, places = _sequence(structure, residues)
            name = f"{entry}_{chain.name or 'A'}"
            chains.append(KnownChain(name, sequence, *_atoms(residues, places, sequence), _earliest(days)))
    if not chains:
        raise UsageError(f"it has no protein chain {only}" if only else "it has no protein atoms")
    return chains


def _earliest(days: list[tuple[str, str]]) -> date | None:
    """An entry's first revision is its release."""
    dates = []
    for day, form in days:
        with contextlib.suppress(ValueError):
            dates.append(datetime.strptime(day, form).date())
    return min(dates, default=None)


def _is_in_protein(residue: gemmi.Residue) -> bool:
    """A TER record at a chain break makes gemmi take the rest of the chain for ligands, so its word is not enough."""
    kind = gemmi.find_tabulated_residue(residue.name)
    is_modified = kind.is_amino_acid() and not kind.is_standard()
    is_linked = residue.het_flag != "H" or residue.entity_type == gemmi.EntityType.Polymer or is_modified
    has_backbone = all(residue.find_atom(name, "*") for name in ("N", "CA", "C"))
    return is_linked and (kind.is_amino_acid() or has_backbone)


def _letter(name: str) -> str:
    """A modified residue gets its parent's."""
    kind = gemmi.find_tabulated_residue(name)
    letter = _FORCE_FIELD_NAMES.get(name) or (kind.one_letter_code.upper() if kind.is_amino_acid() else "X")
    return letter if letter in restypes else "X"


def _sequence(structure: gemmi.Structure, residues: list[gemmi.Residue]) -> tuple[str, list[int]]:
    """The chain's whole sequence, and each residue's index in it. With no SEQRES, a missing loop is a run of X."""
    entity = next((entity for entity in structure.entities if residues[0].subchain in entity.subchains), None)
    letters = [_letter(gemmi.Entity.first_mon(name)) for name in entity.full_sequence] if entity else []
    places = [(residue.label_seq or 0) - 1 for residue in residues]
    if not all(a < b for a, b in itertools.pairwise([-1, *places, len(letters)])):
        places = list(itertools.accumulate(itertools.starmap(_step, itertools.pairwise(residues)), initial=0))
        letters = ["X"] * (places[-1] + 1)
    # Editing a model leaves its SEQRES out of date.
    for place, residue in zip(places, residues, strict=True):
        letters[place] = _letter(residue.name)
    return "".join(letters), places


def _step(before: gemmi.Residue, after: gemmi.Residue) -> int:
    """Schemes such as Kabat's skip numbers where the chain is whole."""
    jump, ends = (after.seqid.num or 0) - (before.seqid.num or 0), [end.find_atom("CA", "*") for end in (before, after)]
    is_whole = all(ends) and ends[0].pos.dist(ends[1].pos) < _CHAIN_BREAK
    return jump if 1 < jump <= _LONGEST_LOOP and not is_whole else 1


def _atoms(residues: list[gemmi.Residue], places: list[int], sequence: str) -> tuple[np.ndarray, np.ndarray]:
    """As AlphaFold reads them: the most occupied of an atom's alternatives, and arginine's NH1 the nearer to CD."""
    atoms: dict[int, list[float]] = {}
    for place, residue in zip(places, residues, strict=True):
        letter, found = sequence[place], dict[str, gemmi.Position]()
        for atom in sorted(residue, key=lambda atom: -atom.occ):
            found.setdefault(_ATOM_SYNONYMS.get((letter, atom.name), atom.name), atom.pos)
        if letter == "R" and {"CD", "NH1", "NH2"} <= found.keys():
            found["NH1"], found["NH2"] = sorted((found["NH1"], found["NH2"]), key=found["CD"].dist)
        atoms |= {37 * place + atom_order[name]: at.tolist() for name, at in found.items() if name in atom_order}
    return np.array(list(atoms), np.int32), np.array(list(atoms.values()), np.float32).reshape(-1, 3)
