"""ColabFold's databases, searched with the real mmseqs. benchmarks/fold_colabfold_search.py compares with ColabFold."""

import gzip
import os
import shutil
import subprocess
import sys

import pytest

from hybrid.errors import HybridError, UsageError
from hybrid.fold.msa import columns
from hybrid.fold.search.colabfold import ColabFoldDatabases, ColabFoldSearch
from hybrid.fold.search.colabfold_species import open_mapping
from tests.fold.colabfold_folder import (
    ENVIRONMENTAL,
    ORPHAN,
    PDB,
    PDB_CHAINS,
    SPECIES,
    UNIREF,
    A,
    B,
    C,
    build_folder,
    mmcif,
    mmseqs,
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build_folder(tmp_path_factory.mktemp("databases"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my $(databases) 'here'", symlinks=True, copy_function=shutil.copy)


def members(folder, name):
    """Each member's sequence, by its name."""
    names, sequences = ((folder / f"{name}_{table}.tsv").read_text().split()[1::2] for table in ("h", "seq"))
    return dict(zip(names, sequences, strict=True))


def remove(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()


def pad(folder):
    for name in (f"{UNIREF}_db", f"{ENVIRONMENTAL}_db", PDB):
        (folder / f"{name}.dbtype").write_bytes((8 << 16).to_bytes(4, "little"))


def stand_in(folder, monkeypatch, script):
    """A program that takes mmseqs's place on the PATH."""
    (folder / "mmseqs").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "mmseqs").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize("strategy", ["greedy", pytest.param("complete", marks=pytest.mark.long)])
def test_a_paired_row_holds_each_chains_homolog_from_one_species(folder, strategy):
    complexes, sequences = [(A, B, C), (B, A), (A, ORPHAN)], members(folder, UNIREF)
    found = ColabFoldSearch(ColabFoldDatabases.find(folder), 2, pair_strategy=strategy).paired(complexes)
    for chains, alignments in zip(complexes, found, strict=True):
        least = 2 if strategy == "greedy" else len(chains)
        taxa = [taxon for taxon in range(2000) if sum(taxon in SPECIES.get(chain, ()) for chain in chains) >= least]
        for chain, alignment in zip(chains, alignments, strict=True):
            assert alignment.query == chain
            for taxon, name, row in zip(taxa, alignment.headers, alignment.rows, strict=True):
                if taxon in SPECIES[chain]:
                    assert name.startswith(f"U{list(SPECIES).index(chain)}_{taxon}_")
                    assert len(row.strip("-")) > 30 and row.replace("-", "").upper() in sequences[name]
                else:
                    assert row == "-" * len(chain)
    assert [len(alignments[0].rows) for alignments in found] == [12 if strategy == "greedy" else 3, 6, 0]


@pytest.mark.long
def test_a_chain_gets_its_whole_family_from_both_databases_and_its_templates(folder, capsys):
    (folder / "pdb/divided/b0/2b01.cif.gz").unlink()
    sequences = members(folder, UNIREF) | members(folder, ENVIRONMENTAL)
    a, orphan, b = ColabFoldSearch(ColabFoldDatabases.find(folder), 2).unpaired([A, ORPHAN, B], templates=True)
    for family, alignment in enumerate([a.alignment, b.alignment]):
        names = [header.split()[0] for header in alignment.headers]
        assert [name[0] for name in names] == ["U"] * 12 + ["C"] * 12
        assert set(names) == {name for name in sequences if name[1:].startswith(f"{family}_")}
        for name, row in zip(names, alignment.rows, strict=True):
            assert row.replace("-", "").upper() in sequences[name]
            assert sum(map(str.__eq__, columns(row), alignment.query)) > 0.4 * len(alignment.query)
    assert (orphan.alignment.rows, orphan.template_hits) == ((), ())
    assert len({f"{hit.entry}_{hit.chain}" for hit in a.template_hits} & set(PDB_CHAINS[A])) == 20
    assert [(hit.chain, gzip.decompress(hit.mmcif)) for hit in b.template_hits] == [("C", mmcif("2b02"))]
    assert "no file for the templates 2b01" in capsys.readouterr().err


def test_a_copy_has_the_same_identity_and_a_changed_database_another(original, folder):
    identity = ColabFoldDatabases.find(original).identity
    remove(folder, f"{PDB}*")
    seen = [ColabFoldDatabases.find(folder).identity]
    for name in (f"{UNIREF}_db_seq", f"{ENVIRONMENTAL}_db_aln", f"{UNIREF}_db_mapping"):
        (folder / name).write_bytes((folder / name).read_bytes()[::-1])
        seen.append(ColabFoldDatabases.find(folder).identity)
    assert (seen[0], len(set(seen))) == (identity, 4)


def test_other_paths_are_not_taken_for_colabfolds_folder(tmp_path):
    for name in ("uniref30_2302.fasta.gz", "uniref90.dbtype"):
        (tmp_path / name).touch()
    assert [ColabFoldDatabases.find(tmp_path / name) for name in ("", "uniref90.dbtype", "absent")] == [None] * 3


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        (f"{UNIREF}_db*", None, "no database such as uniref30_2302_db"),
        (f"{ENVIRONMENTAL}_db_aln*", None, f"cannot read .*{ENVIRONMENTAL}_db_aln"),
        (f"{UNIREF}_db_h", None, f"cannot read .*{UNIREF}_db_h"),
        (f"{UNIREF}_db_seq", 1000, f"{UNIREF}_db_seq is shorter than its index says"),
        (f"{UNIREF}_db.index", 2, "index is cut off"),
    ],
)
def test_a_partial_folder_is_refused_by_what_it_lacks(folder, name, size, cause):
    os.truncate(folder / name, size) if size else remove(folder, name)
    with pytest.raises(UsageError, match=cause):
        ColabFoldDatabases.find(folder)


@pytest.mark.parametrize(
    ("lacks", "use", "cause"),
    [
        (f"{ENVIRONMENTAL}*", lambda found: ColabFoldSearch(found), f"has no {ENVIRONMENTAL}_db"),
        ("*_mapping", lambda found: ColabFoldSearch(found).paired([(A, B)]), "_mapping to pair by"),
        (f"{PDB}*", lambda found: ColabFoldSearch(found).unpaired([A], True), f"has no {PDB}"),
        ("pdb/*/*/*", lambda found: ColabFoldSearch(found).unpaired([A], True), "none of the PDB's files.*rsync"),
        ("nothing", lambda found: ColabFoldSearch(found, gpu=True), "not padded"),
    ],
)
def test_a_use_that_the_folder_cannot_serve_is_refused_before_any_search(folder, lacks, use, cause):
    remove(folder, lacks)
    with pytest.raises(UsageError, match=cause):
        use(ColabFoldDatabases.find(folder))


def test_padded_databases_need_an_mmseqs_with_the_gpu_search_and_get_its_flags(folder, tmp_path, monkeypatch):
    pad(folder)
    search = ColabFoldSearch(ColabFoldDatabases.find(folder), gpu=True)
    stand_in(tmp_path, monkeypatch, "echo ' --threads INT'")
    with pytest.raises(UsageError, match="release 16"):
        search.unpaired([A], False)
    stand_in(tmp_path, monkeypatch, 'case "$*" in *-h) echo " --gpu INT";; search*) echo "$*"; exit 3;; esac')
    with pytest.raises(HybridError, match=r"search ended with code 3: .* 10000 --gpu 1 --prefilter-mode 1 --threads"):
        search.unpaired([A], False)


def test_the_binary_table_of_species_is_read_as_mmseqs_wrote_it(tmp_path):
    (tmp_path / "text").write_text("7\t9606\n2\t10090\n3000000000\t562\n")
    mmseqs(tmp_path, "createbintaxmapping", "text", "binary")
    with open_mapping(tmp_path / "binary") as taxon_of:
        assert list(map(taxon_of, [0, 2, 3, 7, 3_000_000_000, 3_000_000_001])) == [0, 10090, 0, 9606, 562, 0]


def test_a_killed_search_leaves_no_program_running(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    stand_in(tmp_path, monkeypatch, "(echo started; sleep 20; echo outlived) > pipe & wait")
    code = "from hybrid.fold.search.colabfold_program import run_mmseqs as run; import sys; run(sys.argv[1], 'search')"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as searcher, (tmp_path / "pipe").open() as pipe:
        assert pipe.readline() == "started\n"
        searcher.kill()
        assert pipe.read() == ""
