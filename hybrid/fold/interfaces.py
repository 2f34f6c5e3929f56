"""How sure AlphaFold2 is of the interface between each two chains of a complex.

Scores are computed from a model's files, rounded as they are there, so that other tools get the same from them.
"""

import csv
import io
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hybrid.tables import csv_text

if TYPE_CHECKING:
    import gemmi

Array = NDArray[np.float64]

TABLE = "models/{id}/{id}_interfaces.csv"

CONTACT_ANGSTROMS = 8.0
IPSAE_CUTOFF, LIS_CUTOFF = 15.0, 12.0


@dataclass(frozen=True)
class Direction:
    """The scores with the model aligned on chain `aligned` and the error taken at chain `scored`."""

    aligned: str
    scored: str
    ipsae: float
    """Dunbrack 2025: a TM-score over the residue pairs with a low PAE, so that disordered parts do not dilute it."""
    pair_iptm: float
    """ipTM as if the two chains were alone, from the PAE."""
    pdockq: float
    """Bryant et al. 2022."""
    pdockq2: float
    """Zhu et al. 2023."""
    lis: float
    """The local interaction score of Kim et al. 2024."""
    contacts: int
    pae: float | None
    plddt: float | None


@dataclass(frozen=True)
class Interface:
    """A line of `ID_interfaces.csv`: two chains of one model, over both directions."""

    rank: int
    model: str
    ranking_score: float
    interface: str
    ipsae: float
    pair_iptm: float
    pdockq: float
    pdockq2: float
    lis: float
    contacts: int
    interface_pae: float | None
    interface_plddt: float | None


def directions(pdb: str, pae: Sequence[Sequence[float]]) -> list[Direction]:
    """`pae` is [residue aligned on, residue scored] in Å. The PDB file's B-factors are pLDDT."""
    import gemmi

    errors, model = np.asarray(pae, float), gemmi.read_pdb_string(pdb)[0]
    atoms = [_contact_atom(residue) for chain in model for residue in chain]
    positions, plddt = np.array([atom.pos.tolist() for atom in atoms]), np.array([atom.b_iso for atom in atoms])
    ends = [0, *itertools.accumulate(len(chain) for chain in model)]
    spans = {chain.name: slice(*span) for chain, span in zip(model, itertools.pairwise(ends), strict=True)}
    found = []
    for (aligned, rows), (scored, columns) in itertools.permutations(spans.items(), 2):
        block = errors[rows, columns]
        touching = np.linalg.norm(positions[rows, None] - positions[columns], axis=-1) <= CONTACT_ANGSTROMS
        confidence = np.append(plddt[rows][touching.any(1)], plddt[columns][touching.any(0)])
        found.append(_direction(aligned, scored, block, block[touching], confidence))
    return found


def _contact_atom(residue: "gemmi.Residue") -> "gemmi.Atom":
    return residue.find_atom("CB", "*") or residue.sole_atom("CA")


def _direction(aligned: str, scored: str, errors: Array, at_contacts: Array, confidence: Array) -> Direction:
    is_low, local = errors < IPSAE_CUTOFF, errors[errors <= LIS_CUTOFF]
    counts = is_low.sum(1)
    by_residue = (_tm(errors, _d0(counts)[:, None]) * is_low).sum(1) / np.maximum(counts, 1)
    contacts = len(at_contacts)
    plddt = float(confidence.mean()) if contacts else 0.0
    return Direction(
        aligned,
        scored,
        ipsae=float(by_residue.max()),
        pair_iptm=float(_tm(errors, _d0(sum(errors.shape))).mean(1).max()),
        pdockq=_sigmoid(plddt * np.log10(contacts), 0.724, 152.611, 0.052, 0.018) if contacts else 0.0,
        pdockq2=_sigmoid(plddt * _tm(at_contacts, 10.0).mean(), 1.31, 84.733, 0.075, 0.005) if contacts else 0.0,
        lis=float(1 - local.mean() / LIS_CUTOFF) if len(local) else 0.0,
        contacts=contacts,
        pae=float(at_contacts.mean()) if contacts else None,
        plddt=plddt if contacts else None,
    )


def _tm(errors: Array, d0: Array | float) -> Array:
    return 1 / (1 + (errors / d0) ** 2)


def _d0(residues: Any) -> Array:
    """The TM-score's scale in Å. Its floor is 1, which it reaches under 27 residues."""
    return np.asarray(np.maximum(1.24 * np.cbrt(residues - 15) - 1.8, 1.0))


def _sigmoid(x: float, height: float, middle: float, slope: float, floor: float) -> float:
    return float(height / (1 + np.exp(slope * (middle - x))) + floor)


def json_keys(found: Iterable[Direction]) -> dict[str, dict[str, float]]:
    """What ColabFold adds to a complex's scores file."""
    named = {f"{direction.aligned}-{direction.scored}": direction for direction in found}
    return {
        "ipsae": {name: round(direction.ipsae, 6) for name, direction in named.items()},
        "pdockq": {name: round(direction.pdockq, 4) for name, direction in named.items() if name[0] < name[-1]},
        "pdockq2": {name: round(direction.pdockq2, 4) for name, direction in named.items()},
    }


def interfaces(rank: int, model: str, ranking_score: float, found: Iterable[Direction]) -> Iterator[Interface]:
    """As each score's authors do, take the better direction, but the mean for LIS and the PAE."""
    pairs: dict[frozenset[str], list[Direction]] = {}
    for direction in found:
        pairs.setdefault(frozenset((direction.aligned, direction.scored)), []).append(direction)
    for there, back in pairs.values():
        yield Interface(
            rank,
            model,
            round(ranking_score, 4),
            f"{there.aligned}-{there.scored}",
            ipsae=round(max(there.ipsae, back.ipsae), 4),
            pair_iptm=round(max(there.pair_iptm, back.pair_iptm), 4),
            pdockq=round(there.pdockq, 4),
            pdockq2=round(max(there.pdockq2, back.pdockq2), 4),
            lis=round((there.lis + back.lis) / 2, 4),
            contacts=there.contacts,
            interface_pae=None if there.pae is None or back.pae is None else round((there.pae + back.pae) / 2, 2),
            interface_plddt=None if there.plddt is None else round(there.plddt, 1),
        )


def table_text(rows: Iterable[Interface]) -> str:
    return csv_text([field.name for field in fields(Interface)], map(asdict, rows))


def columns(table: str, bait_chains: str = "") -> dict[str, Any]:
    """For `results.csv`: the best model's strongest interface, and the spread over all models.

    With `bait_chains`, only an interface between one of them and another chain counts. Otherwise a bait that is a
    dimer would lead the screen with every candidate.
    """
    by_model: dict[str, list[Mapping[str, str]]] = {}
    for row in csv.DictReader(io.StringIO(table)):
        if not bait_chains or sum(chain in bait_chains for chain in row["interface"].split("-")) == 1:
            by_model.setdefault(row["model"], []).append(row)
    strongest = [
        max(rows, key=lambda row: (float(row["ipsae"]), float(row["pair_iptm"]))) for rows in by_model.values()
    ]
    best = strongest[0]
    scores = ("ranking_score", "ipsae", "pair_iptm", "pdockq", "pdockq2", "lis", "interface_pae", "interface_plddt")
    spreads = {
        f"{name}_spread": round(statistics.pstdev(float(row[name]) for row in strongest), 4)
        for name in ("ranking_score", "ipsae")
        if len(strongest) > 1
    }
    values = {name: float(best[name]) for name in scores if best[name]}
    return {"interface": best["interface"], "models": len(strongest), **values, **spreads}
