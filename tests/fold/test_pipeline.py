import csv
import json
import random
import signal
import subprocess
import sys

import gemmi
import pytest

import hybrid.fold
from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.fold.results import Results

pytestmark = pytest.mark.long

PROTEINS = {
    "gb1": "MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE",
    "villin": "MLSDEDFKAVFGMTRSAFANLPLWKQQNLKKEKGLF",
    "chignolin": "GYDPETGTWG",
}


def write_fasta(path, records):
    path.write_text("".join(f">{header}\n{sequence}\n" for header, sequence in records.items()))
    return path


@pytest.fixture
def databases(tmp_path):
    """Two files, each with three mutants of gb1 and of villin."""
    rng = random.Random(0)
    return [
        write_fasta(
            tmp_path / f"{file}.fasta",
            {
                f"{file}_{name}_{number}": "".join(
                    rng.choice("ASTK") if rng.random() < 0.1 else a for a in PROTEINS[name]
                )
                for name in ("gb1", "villin")
                for number in range(3)
            },
        )
        for file in ("left", "right")
    ]


@pytest.fixture
def fold(tmp_path, databases, checkpoint):
    """Run on the given records, and return the result with the number of items that each stage handled."""

    def fold(records, **settings):
        defaults = {"db": databases, "esm": "8M", "out": tmp_path / "run", "executor": "inline", "quiet": True}
        defaults["alignment_cache"] = tmp_path / "cache"
        result = hybrid.fold.predict(write_fasta(tmp_path / "queries.fasta", records), **defaults | settings)
        stages = json.loads((result.folder / "summary.json").read_text())["stages"]
        return result, {name: stages[name]["items"] for name in ("search", "predict") if name in stages}

    return fold


def outputs(result):
    return {
        path.name: path.read_text()
        for kind in ("structures", "alignments")
        for path in (result.folder / kind).iterdir()
    }


def sequence_in(path):
    return gemmi.one_letter_code([residue.name for residue in gemmi.read_structure(str(path))[0][0]])


def test_ray_gives_each_query_its_structure_and_its_homologs_from_every_database(fold, ray_cluster):
    result, work = fold(PROTEINS, executor="ray")
    assert work == {"search": 6, "predict": 3}
    assert [(row.id, row.status, row.homologs) for row in result.table] == [
        ("gb1", "ok", 6),
        ("villin", "ok", 6),
        ("chignolin", "ok", 0),
    ]
    for name, sequence in PROTEINS.items():
        assert sequence_in(result.folder / f"structures/{name}.pdb") == sequence
    header, query, *lines = (result.folder / "alignments/gb1.a3m").read_text().splitlines()
    assert (header, query) == (">gb1", PROTEINS["gb1"])
    assert {line.split("/")[0] for line in lines[::2]} == {
        f">{db}_gb1_{n}" for db in ("left", "right") for n in range(3)
    }


def test_resume_goes_by_content_and_not_by_name(fold, databases, tmp_path):
    before = outputs(fold(PROTEINS)[0])
    assert fold(PROTEINS)[1] == {"search": 0, "predict": 0}

    moved = [databases[1].rename(tmp_path / "moved.fasta"), databases[0]]
    swapped = {"villin": PROTEINS["gb1"], "gb1": PROTEINS["villin"], "copy": PROTEINS["gb1"], "chignolin": "YYDPETGTWY"}
    result, work = fold(swapped, db=moved)
    assert work == {"search": 2, "predict": 1}
    after = outputs(result)
    assert (after["villin.pdb"], after["copy.pdb"]) == (before["gb1.pdb"], before["gb1.pdb"])
    assert after["copy.a3m"] == before["gb1.a3m"].replace(">gb1\n", ">copy\n")
    assert sequence_in(result.folder / "structures/chignolin.pdb") == "YYDPETGTWY"


def test_a_search_is_picked_up_by_a_later_run_and_by_another_folder(fold, databases, tmp_path):
    queries, common = (
        write_fasta(tmp_path / "q.fasta", PROTEINS),
        {"alignment_cache": tmp_path / "cache", "quiet": True},
    )
    searched = hybrid.fold.predict(
        queries, db=databases, search_only=True, out=tmp_path / "run", executor="inline", **common
    )
    assert [(row.status, row.homologs, row.structure) for row in searched.table] == [("ok", n, None) for n in (6, 6, 0)]
    one = {"gb1": PROTEINS["gb1"]}
    for settings in ({"alignment_cache": tmp_path / "empty"}, {"out": tmp_path / "other"}):
        result, work = fold(one, **settings)
        assert (work, result.table[0].homologs) == ({"search": 0, "predict": 1}, 6)


def test_an_a3m_is_folded_with_its_own_rows_and_mmcif_costs_no_new_fold(tmp_path, databases, checkpoint):
    gb1 = PROTEINS["gb1"]
    (tmp_path / "mine.a3m").write_text(f">101\n{gb1}\n>only\n-{gb1[1:]}\n")
    for mmcif in (False, True):
        settings = {"esm": "8M", "out": tmp_path / "run", "executor": "inline", "alignment_cache": tmp_path / "cache"}
        result = hybrid.fold.predict(tmp_path / "mine.a3m", db=databases, mmcif=mmcif, **settings)
    assert json.loads((result.folder / "summary.json").read_text())["outcomes"]["resumed"] == 1
    assert (result.folder / "alignments/mine.a3m").read_text() == f">mine\n{gb1}\n>only\n-{gb1[1:]}\n"
    assert sequence_in(result.folder / "structures/mine.cif") == gb1


def test_a_changed_setting_redoes_only_what_it_affects(fold, databases):
    before = outputs(fold(PROTEINS)[0])
    result, work = fold(PROTEINS, seed=1)
    assert work == {"search": 0, "predict": 3}
    assert outputs(result)["gb1.a3m"] == before["gb1.a3m"]
    assert outputs(result)["gb1.pdb"] != before["gb1.pdb"]

    write_fasta(databases[1], {"only": PROTEINS["gb1"]})
    result, work = fold(PROTEINS)
    assert (work["search"], [row.homologs for row in result.table]) == (6, [4, 3, 0])


@pytest.mark.parametrize("kept", [0, 20])
def test_cut_off_files_are_made_again(fold, tmp_path, kept):
    result, _ = fold(PROTEINS)
    before = outputs(result)
    (result.folder / "structures/gb1.pdb").unlink()
    stored = next(result.folder.glob("store/*.a3m.gz"))
    for path in [result.folder / "alignments/gb1.a3m", stored, next(tmp_path.glob(f"cache/*/{stored.name}"))]:
        path.write_bytes(path.read_bytes()[:kept])
    result, work = fold(PROTEINS)
    assert work == {"search": 2, "predict": 1}
    assert outputs(result) == before


def test_an_interrupt_fails_no_query_and_the_next_run_finishes_the_rest(fold, tmp_path, monkeypatch):
    succeed = Results.succeed

    def succeed_then_interrupt(*arguments):
        succeed(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Results, "succeed", succeed_then_interrupt)
        fold(PROTEINS | {"long": "A" * 60, "short": "ACDEF"}, db=[])
    rows = list(csv.DictReader((tmp_path / "run/results.csv").read_text().splitlines()))
    assert {row["status"] for row in rows} == {"ok"}
    result, work = fold(PROTEINS | {"long": "A" * 60, "short": "ACDEF"}, db=[])
    assert 0 < work["predict"] == 5 - len(rows)
    assert [row.status for row in result.table] == ["ok"] * 5


def test_a_query_that_turns_bad_loses_its_old_files(fold):
    fold({"a": PROTEINS["chignolin"]}, db=[])
    result, _ = fold({"a": "GYD7"}, db=[])
    assert ([row.id for row in result.failures], outputs(result)) == (["a"], {})


def test_a_bad_record_deep_in_a_database_costs_no_hit(fold, databases, capsys):
    with databases[0].open("a") as file:
        file.write(f">s\n{'MQIFVKTLTG' * 10}\n" * 3000 + ">bad\nMQ?F\n")
    (row,) = fold({"a": PROTEINS["gb1"]}, search_only=True)[0].table
    assert (row.status, row.homologs) == ("ok", 6)
    assert "left.fasta, line 6013: '?' is not an amino acid" in capsys.readouterr().err


def test_bad_queries_fail_alone_and_the_command_exits_1(tmp_path, checkpoint, capsys):
    records = {'=SUM(A1), "x"': PROTEINS["chignolin"], "dimer": "MQIF:VKTL", "long": "A" * 1023, "empty": ""}
    queries, out = write_fasta(tmp_path / "queries.fasta", records), tmp_path / "run"
    assert main(["run", "fold", str(queries), "--esm", "8M", "--out", str(out), "--executor", "inline"]) == 1
    rows = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert list(rows[0])[:5] == ["id", "header", "length", "status", "confidence"]
    assert [row["status"] for row in rows] == ["ok", "failed", "failed", "failed"]
    assert (rows[0]["id"], rows[0]["header"]) == ("SUM_A1", '\'=SUM(A1), "x"')
    assert json.loads((out / "summary.json").read_text())["status"] == "partial"
    printed = capsys.readouterr()
    assert str(out / "structures/SUM_A1.pdb") in printed.out
    assert "draft" in printed.err
    for row, cause in zip(rows[1:], ["is a complex", "the limit is 1,022", "has no sequence"], strict=True):
        assert cause in row["error"]
        assert printed.err.count(row["error"]) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"db": "gone.fasta"}, "No such file"),
        ({"esm": "15B"}, "give one of"),
        ({"relax": True}, "--relax is not for the draft model"),
        ({"model": "draft", "weights": "."}, "--weights is not for the draft model"),
        ({"pairs": ["a", "b"]}, "--pairs is not for the draft model: use --model alphafold2"),
        ({"pairs": ["a"]}, "--pairs takes two"),
        ({"model": "alphafold2"}, "needs --weights DIR"),
        ({"weights": "."}, "there is no params_model_1_ptm.npz"),
        ({"weights": ".", "db": []}, '"gb1" has no alignment.*--single-sequence'),
        ({"single_sequence": True}, "leave out either"),
        ({"search_only": True, "db": []}, "needs a database"),
        ({"weights": ".", "max_msa": "512"}, "give two numbers"),
        ({"weights": ".", "seeds": 0}, "must be from 1"),
        ({"weights": ".", "models": "6"}, "not one of 1, 2, 3, 4, 5"),
    ],
)
def test_bad_usage_is_refused_before_a_folder_is_made(fold, tmp_path, settings, cause):
    with pytest.raises(UsageError, match=cause):
        fold(PROTEINS, **settings)
    assert not (tmp_path / "run").exists()


def test_importing_the_pipeline_loads_no_framework():
    frameworks = {"alphafold", "jax", "matplotlib", "openmm", "pyhmmer", "ray", "scipy"}
    code = f"import sys, hybrid.fold.pipeline; print(sorted({frameworks} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
