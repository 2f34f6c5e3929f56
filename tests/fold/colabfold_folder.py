"""Generated protein families, as ColabFold distributes its databases and as a folder built from those."""

import gzip
import os
import random
import subprocess
from pathlib import Path

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
UNIREF, ENVIRONMENTAL, PDB = "uniref30_2302", "colabfold_envdb_202108", "pdb100_230517"


def protein(seed, length):
    return "".join(random.Random(seed).choices(AMINO_ACIDS, k=length))


# Three families, each with homologs in these species, and a protein that has none.
A, B, C, ORPHAN = protein(1, 60), protein(2, 48), protein(3, 54), protein(4, 40)
SPECIES = {A: range(1000, 1012), B: range(1006, 1018), C: [*range(1000, 1003), *range(1009, 1015)]}
# A has more chains in the PDB than a search returns. The entry 2b02 is obsolete.
PDB_CHAINS = {A: [f"1a{n:02}_A" for n in range(22)], B: ["2b01_A", "2b01_BB", "2b02_C"]}


def mutant(sequence, rate, rng):
    return "".join(rng.choice(AMINO_ACIDS) if rng.random() < rate else residue for residue in sequence)


def mmcif(entry):
    return f"data_{entry.upper()}\n_entry.id {entry.upper()}\n".encode()


def write_tables(folder, name, species, seed, size=3):
    """A cluster database as `mmseqs tsv2exprofiledb` reads it. A member is named FAMILY_SPECIES_KEY, as in F0_1003_7.

    Each family has clusters of `size` members. Returns each member's species.
    """
    rng, tables, taxa = random.Random(seed), {"": [], "_seq": [], "_h": [], "_aln": []}, []
    decoys = {protein(f"{seed} {n}", 80): [999] for n in range(20)}
    for family, (ancestor, owners) in enumerate((species | decoys).items()):
        for start in range(0, len(owners), size):
            # Beyond its first few clusters, a family has remote ones, which a search may or may not find.
            rate = 0.25 if start < 5 * size else rng.uniform(0.05, 0.8)
            first, centre, cut = len(taxa), mutant(ancestor, rate, rng), rng.randrange(15, 25)
            centre = [centre, f"{centre[:cut]}GS{centre[cut:]}", centre[:cut] + centre[cut + 2 :]][start // size % 3]
            tables[""].append((first, centre))
            for taxon in owners[start : start + size]:
                key, length = len(taxa), len(centre)
                span = (0, length - 1, length)
                tables["_seq"].append((key, centre if key == first else mutant(centre, 0.15, rng)))
                tables["_h"].append((key, f"{name[0].upper()}{family}_{taxon}_{key}"))
                tables["_aln"].append((first, key, 100, 0.85, 1e-20, *span, *span, f"{length}M"))
                taxa.append(taxon)
    for suffix, rows in tables.items():
        (folder / f"{name}{suffix}.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return taxa


def write_sources(folder, species=SPECIES, size=3):
    """What ColabFold's archives hold, and the PDB's files."""
    folder.mkdir(parents=True, exist_ok=True)
    taxa = write_tables(folder, UNIREF, species, 0, size)
    (folder / f"{UNIREF}_db_mapping").write_text("".join(f"{key}\t{taxon}\n" for key, taxon in enumerate(taxa)))
    # MMseqs2 wants the tree to be there, and pairs without reading it.
    (folder / f"{UNIREF}_db_taxonomy").write_bytes(b"\0")
    write_tables(folder, ENVIRONMENTAL, species, 1, size)
    rng = random.Random(2)
    chains = {name: mutant(ancestor, 0.2, rng) for ancestor, names in PDB_CHAINS.items() for name in names}
    fasta = "".join(f">{name}\n{sequence}\n" for name, sequence in chains.items())
    (folder / f"{PDB}.fasta.gz").write_bytes(gzip.compress(fasta.encode()))
    for entry in {name[:4] for name in chains}:
        path = folder / "pdb" / ("obsolete" if entry == "2b02" else "divided") / entry[1:3] / f"{entry}.cif.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(mmcif(entry)))


def mmseqs(folder, *arguments):
    environment = os.environ | {"MMSEQS_FORCE_MERGE": "1"}
    subprocess.run(["mmseqs", *map(str, arguments), "-v", "1"], cwd=folder, env=environment, check=True)


def build_folder(folder: Path, species=SPECIES, size=3) -> Path:
    """A folder for `--db`, in which A, B and C have homologs, and A and B have templates."""
    write_sources(folder, species, size)
    for name in (UNIREF, ENVIRONMENTAL):
        mmseqs(folder, "tsv2exprofiledb", name, f"{name}_db")
    mmseqs(folder, "createdb", f"{PDB}.fasta.gz", PDB)
    return folder
