import json
import random

import numpy as np
import pytest
from alphafold.data import msa_pairing, parsers, pipeline

import hybrid.fold
from hybrid.cli.main import main
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.msa import Alignment
from hybrid.fold.search.pairing import pair, species

BAIT = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDG"
PREY = {
    "gb1": "MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE",
    "myb": "GKTRWTREEDEKLKKLVEQNGTDDWKVIANYLPNRTDVQCQHRWQKVLNPE",
}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("sp|P0CG48|UBC_HUMAN/1-76 Polyubiquitin-C OS=Homo sapiens OX=9606 GN=UBC", "9606"),
        ("UniRef90_P0CG48/1-76 Polyubiquitin n=5 Tax=Homo sapiens TaxID=9606 RepID=UBC_HUMAN", "9606"),
        ("tr|W0FSK4|W0FSK4_9FLAV/3-50 Genome polyprotein", "9FLAV"),
        ("UniRef90_A0A1/1-76 Ubiquitin n=900 Tax=root TaxID=1", None),
        ("MGYP000123/1-76", None),
    ],
)
def test_species_comes_from_uniprot_and_uniref_headers(header, expected):
    assert species(header) == expected


def test_rows_are_paired_as_alphafold_pairs_them():
    rng, alignments = random.Random(0), []
    for query in (BAIT, *PREY.values()):
        # Each row has its own number of gaps, so that similarity has no ties.
        rows = tuple("-" * count + query[count:] for count in rng.sample(range(1, 50), 30))
        headers = tuple(f"tr|A0A{n:03}|A0A{n:03}_SP{rng.randrange(20)}/1-9" for n in range(30))
        alignments.append(Alignment(query, headers, rows))
    chains = [pipeline.make_msa_features([parsers.parse_a3m(alignment.a3m())]) for alignment in alignments]
    theirs = msa_pairing.create_paired_features([{f"{k}_all_seq": v for k, v in one.items()} for one in chains])
    theirs = np.concatenate([one["msa_all_seq"] for one in theirs], axis=1)
    ours = [pipeline.make_msa_features([parsers.parse_a3m(one.a3m())])["msa"] for one in pair(alignments)]
    present = sum((chain != 21).any(1) for chain in ours)
    assert sorted(np.concatenate(ours, axis=1).tolist()) == sorted(theirs.tolist())
    assert list(present) == sorted(present, reverse=True)
    assert set(present) == {2, 3}


@pytest.fixture
def screen(tmp_path):
    """A bait with homologs in species 10 and 11; gb1 has them in 11 and 12, and myb in 13."""
    homologs = [(BAIT, 10), (BAIT, 11), (PREY["gb1"], 11), (PREY["gb1"], 12), (PREY["myb"], 13)]
    records = (f">h{n} OX={taxon}\n{one[:taxon]}A{one[taxon + 1 :]}\n" for n, (one, taxon) in enumerate(homologs))
    (tmp_path / "db.fasta").write_text("".join(records))
    (tmp_path / "baits.fasta").write_text(f">ub\n{BAIT}\n")
    (tmp_path / "prey.csv").write_text("id,sequence\n" + "".join(f"{name},{one}\n" for name, one in PREY.items()))
    return {"db": tmp_path / "db.fasta", "out": tmp_path / "run", "alignment_cache": tmp_path / "cache"}


def searches(folder):
    return json.loads((folder / "summary.json").read_text())["stages"]["search"]["items"]


@pytest.mark.parametrize(("records", "code"), [(f">good\n{BAIT}\n>bad\nA7\n", 0), (">bad\nA7\n", 1)])
def test_exit_zero_excuses_a_failed_query_unless_all_have_failed(records, code, screen, tmp_path):
    (tmp_path / "q.fasta").write_text(records)
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in screen.items()]
    command = ["run", "fold", str(tmp_path / "q.fasta"), "--search-only", "--executor", "inline", *flags]
    assert (main(command), main([*command, "--exit-zero"])) == (1, code)


def test_a_screen_searches_each_chain_once_and_pairs_by_species(screen, tmp_path, capsys):
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in screen.items()]
    pairs = ["--pairs", str(tmp_path / "baits.fasta"), str(tmp_path / "prey.csv")]
    assert main(["run", "fold", *pairs, "--search-only", "--executor", "inline", *flags]) == 0
    assert searches(screen["out"]) == 3
    printed = capsys.readouterr()
    assert "ub_and_myb.a3m" in printed.out
    assert "no species in common" in printed.err
    msa = read_msa(screen["out"] / "alignments/ub_and_gb1.a3m", (BAIT, PREY["gb1"]))
    assert [[header.split("/")[0] for header in one.headers] for one in msa.paired] == [["h1"], ["h2"]]
    assert [len(one.rows) for one in msa.unpaired] == [2, 2]

    (tmp_path / "more.fasta").write_text(f">trimer\n{PREY['myb']}:{BAIT}:{BAIT}\n>alone\n{BAIT}\n")
    screen["out"] = tmp_path / "other"
    result = hybrid.fold.predict(tmp_path / "more.fasta", search_only=True, executor="inline", **screen)
    assert (searches(result.folder), [row.homologs for row in result.table]) == (0, [3, 2])


def test_a_cache_that_cannot_be_written_costs_one_warning(screen, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    result = hybrid.fold.predict(tmp_path / "prey.csv", search_only=True, executor="inline", **screen)
    assert [row.homologs for row in result.table] == [2, 1]
    assert capsys.readouterr().err.count("other runs will not get") == 1
