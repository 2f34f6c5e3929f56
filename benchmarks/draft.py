"""The draft model's accuracy against experimental structures, with and without an alignment.

    python benchmarks/draft.py FOLDER --db DATABASE.fasta

FOLDER holds `domains.fasta` and `structures/ID.pdb`. Its first, third, fifth … domains are the ones that the model's
constants were tuned on, so the others are reported apart. With `--scored RUN`, an existing run is scored instead.
"""

import argparse
import tempfile
from pathlib import Path

import gemmi
import numpy as np
from scipy.spatial.distance import cdist
from tmtools import tm_align

import hybrid.fold
from hybrid.fold.draft.confidence import lddt
from hybrid.fold.inputs.queries import read_queries

BONDS = {("N", "CA"): 1.458, ("CA", "C"): 1.525, ("C", "O"): 1.231, ("CA", "CB"): 1.53}
PEPTIDE_BOND = 1.329


def read_backbone(path):
    """Each atom name's [residue, xyz], with NaN where it is missing; and the mean B-factor."""
    chain = gemmi.read_structure(str(path))[0][0]
    residues = [residue for residue in chain if all(residue.find_atom(name, "*") for name in ("N", "CA", "C"))]
    atoms = {}
    for name in ("N", "CA", "C", "O", "CB"):
        found = [residue.find_atom(name, "*") for residue in residues]
        atoms[name] = np.array([atom.pos.tolist() if atom else [np.nan] * 3 for atom in found])
    return atoms, np.mean([residue.find_atom("CA", "*").b_iso for residue in residues])


def score(model_path, native_path, sequence):
    (model, confidence), (native, _) = read_backbone(model_path), read_backbone(native_path)
    tm, mirrored = (tm_align(model["CA"] * [hand, 1, 1], native["CA"], sequence, sequence) for hand in (1, -1))
    errors = [np.linalg.norm(model[a] - model[b], axis=1) - ideal for (a, b), ideal in BONDS.items()]
    errors.append(np.linalg.norm(model["C"][:-1] - model["N"][1:], axis=1) - PEPTIDE_BOND)
    n, c, cb = (model[name] - model["CA"] for name in ("N", "C", "CB"))
    points, residue = np.concatenate(list(model.values())), np.tile(np.arange(len(sequence)), len(model))
    return {
        "tm": tm.tm_norm_chain2,
        "lddt": 100 * lddt(model["CA"], native["CA"]).mean(),
        "confidence": confidence,
        "mirrored": mirrored.tm_norm_chain2 > tm.tm_norm_chain2,
        "bond_error": np.nanmax(np.abs(np.concatenate(errors))),
        "d_residues": ((np.cross(n, c) * cb).sum(1) < 0).sum(),
        "clashes": ((cdist(points, points) < 2.2) & (residue[:, None] - residue > 1)).sum(),
    }


def report(title, run, folder):
    queries = read_queries([folder / "domains.fasta"]).queries
    scores = [score(run / f"structures/{q.id}.pdb", folder / f"structures/{q.id}.pdb", q.chains[0]) for q in queries]
    column = {name: np.array([one[name] for one in scores]) for name in scores[0]}
    tm = column["tm"]
    print(f"\n{title}: " + " ".join(f"{query.id} {value:.2f}" for query, value in zip(queries, tm, strict=True)))
    print(f"  mean TM-align    {tm.mean():.3f} (tuning half {tm[::2].mean():.3f}, held-out half {tm[1::2].mean():.3f})")
    print(f"  TM-align >= 0.5  {(tm >= 0.5).sum()} of {len(tm)}; mirror images {column['mirrored'].sum()}")
    correlation = np.corrcoef(column["confidence"], column["lddt"])[0, 1]
    print(f"  CA lDDT          {column['lddt'].mean():.1f}")
    print(f"  confidence       {column['confidence'].mean():.1f}; r = {correlation:.2f} with CA lDDT")
    print(f"  worst bond error {column['bond_error'].max():.3f} Å; D residues {column['d_residues'].sum()}")
    print(f"  atom pairs under 2.2 Å, in all models: {column['clashes'].sum()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--db", type=Path, action="append", default=[])
    parser.add_argument("--esm", default="150M")
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--scored", type=Path, metavar="RUN")
    args = parser.parse_args()
    if args.scored:
        report(args.scored, args.scored, args.folder)
        return
    for databases in [args.db, []] if args.db else [[]]:
        with tempfile.TemporaryDirectory() as out:
            domains = args.folder / "domains.fasta"
            hybrid.fold.predict(domains, db=databases, esm=args.esm, cpus=args.cpus, out=out, quiet=True)
            report("with the alignment" if databases else "from the sequence alone", Path(out), args.folder)


if __name__ == "__main__":
    main()
