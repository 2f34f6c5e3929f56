import re
from pathlib import Path

import pytest

import hybrid.fold
from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.fold import FoldConfig
from hybrid.fold.colabfold_flags import INSTEAD
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.queries import read_queries
from hybrid.runs.config import config_fields

CAGE, HAIRPIN = "NLYIQWLKDGGPSSGRPPPS", "GYDPETGTWG"


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("library.fasta").write_text(f">sp|P00001|CAGE_HUMAN a cage\n{CAGE}\n>pin\n{HAIRPIN}\n>bad\nM7\n")
    Path("pin.txt").write_text("pin\n")


def listed(text):
    Path("baits.txt").write_text(text)
    return read_queries([], pairs=(Path("baits.txt"), Path("pin.txt")), library=(Path("library.fasta"),)).queries


def test_a_set_against_itself_skips_mirror_pairs_and_keeps_homodimers():
    Path("set.fasta").write_text(">a\nMQIF\n>b\nVKTL\n>c\nGYDP\n")
    queries = read_queries([], pairs=(Path("set.fasta"),) * 2).queries
    assert [query.id.replace("_and_", "") for query in queries] == ["aa", "ab", "ac", "bb", "bc", "cc"]


@pytest.mark.parametrize(
    ("line", "bait", "chains", "starts"),
    [
        ("P00001", "P00001", [CAGE], ()),
        ("CAGE_HUMAN:2  # a dimer", "CAGE_HUMAN_x2", [CAGE] * 2, ()),
        ("P00001:5-12", "P00001_5-12", ["QWLKDGGP"], (5, 1)),
        ("P00001,2,5–12", "P00001_5-12_x2", ["QWLKDGGP"] * 2, (5, 5, 1)),
        ('"P00001"\t5 - 12\t2', "P00001_5-12_x2", ["QWLKDGGP"] * 2, (5, 5, 1)),
        ("P00001:1-4:17-20", "P00001_1-4_17-20", ["NLYI", "PPPS"], (1, 17, 1)),
        ("pin + P00001:2-5", "pin_P00001_2-5", [HAIRPIN, "LYIQ"], (1, 2, 1)),
    ],
)
def test_a_list_gives_copies_and_ranges_that_keep_their_numbers(line, bait, chains, starts):
    (query,) = listed(f"\n{line}\r\n")
    assert (query.pair.bait, query.chains, query.starts) == (bait, (*chains, HAIRPIN), starts)
    assert query.pair.bait_chains == len(chains)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nobody", 'no protein called "nobody"'),
        ("pin:5-11", "has residues 1 to 10, so 5-11 is no range"),
        ("pin:7-3", "7-3 is no range"),
        ("pin:0", "cannot read"),
        ("pin:2:3", "cannot read"),
        ("bad", "library.fasta, line 6"),
    ],
)
def test_a_bad_line_of_a_list_fails_alone(line, cause):
    bad, good = listed(f"P00001\n{line}\n")
    assert (bad.error.startswith("baits.txt, line 2: "), good.error) == (True, None)
    assert cause in bad.error


def test_each_chain_keeps_its_own_a3m_cut_to_its_range_and_the_rows_are_paired():
    Path("msas").mkdir()
    Path("msas/cage.a3m").write_text(f">cage\n{CAGE}\n>m OX=7\nNLYIAWaaLKDGGPSSGRPPPS\n>end OX=8\n{'-' * 16}PPPS\n")
    Path("msas/pin.a3m").write_text(f">pin\n{HAIRPIN}\n>n OX=7\nGYDPATGTWG\n")
    Path("baits.txt").write_text("cage:5-12\n")
    settings = {"search_only": True, "executor": "inline", "quiet": True, "out": "run"}
    (row,) = hybrid.fold.predict(pairs=["baits.txt", "pin.txt"], library="msas", **settings).table
    assert (row.bait, row.candidate, row.chains, row.homologs, row.paired) == ("cage_5-12", "pin", 2, 2, 1)
    msa = read_msa(Path("run/alignments/cage_5-12_and_pin.a3m"), ("QWLKDGGP", HAIRPIN), 0)
    assert [alignment.rows for alignment in msa.paired] == [("AWaaLKDGGP",), ("GYDPATGTWG",)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shortlist": 3}, "--shortlist is for a screen"),
        ({"library": (Path("a"),)}, "--library is for a screen"),
        ({"pairs": (Path("a"),) * 2, "shortlist": 3, "models": (2,)}, "needs more to do"),
        ({"pairs": (Path("a"),) * 2, "shortlist": 3, "limit": 2}, "leave out either it or --limit"),
        ({"stop_at_score": 101}, "from 0 to 100"),
        ({"weights": None, "rank": "ptm"}, "--rank is not for the draft model"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        FoldConfig(**{"weights": Path("weights")} | settings)


def test_colabfolds_flags_get_our_spelling_all_at_once(capsys):
    assert main(["run", "fold", "q.fasta", "out", "--num-recycle=3", "--amber", "--rank", "ptm"]) == 2
    error = capsys.readouterr().err
    assert "--num-recycle is ColabFold's: use --recycles N; --amber is ColabFold's: use --relax" in error
    assert "--rank" not in error


def test_the_advice_names_only_real_flags_and_the_manual_maps_every_one():
    fields = config_fields(FoldConfig).values()
    ours = {field.flag for field in fields} | {f"--no-{field.flag[2:]}" for field in fields if field.default is True}
    assert set(re.findall(r"--[a-z-]+", " ".join(INSTEAD.values()))) <= ours
    assert not ours & set(INSTEAD)
    manual = (Path(__file__).parents[2] / "docs/colabfold.md").read_text()
    assert set(INSTEAD) <= set(re.findall(r"--[a-z0-9-]+", manual))
