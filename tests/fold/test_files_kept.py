"""What a run may do to the user's files. Searching alone is quick, and writes through the same code."""

import json
import stat
import zipfile

import pytest

import hybrid.fold
from hybrid.cli.main import main
from hybrid.files import file_digest
from hybrid.fold.inputs.queries import read_queries
from tests.fold.test_formats import HOMOLOG, A, B, lines

OPTIONS = {"executor": "inline", "quiet": True, "out": "o"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    (tmp_path / "db.fasta").write_text(lines(">homolog", HOMOLOG))
    (tmp_path / "q.fasta").write_text(lines(">p", A))


def search(inputs="q.fasta", **settings):
    return hybrid.fold.predict(inputs, **{"db": "db.fasta", "search_only": True} | OPTIONS | settings)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("row", "status"), [("MQ7", "failed"), (f"{HOMOLOG}\n\n# mine", "ok")])
def test_an_input_inside_the_run_folder_stays_as_it_is(tmp_path, row, status):
    search()
    (path := tmp_path / "o/alignments/p.a3m").write_text(text := lines(">my query", A, ">mine", row))
    assert search(path).table[0].status == status
    assert path.read_text() == text


def test_an_edited_output_is_set_aside_with_a_message_and_an_unedited_one_is_not(tmp_path, capsys):
    search()
    written = (path := tmp_path / "o/alignments/p.a3m").read_text()
    for number in (1, 2):
        path.write_text(f"edit {number}")
        search()
        assert (path.read_text(), (tmp_path / f"o/kept/{number}/alignments/p.a3m").read_text()) == (
            written,
            f"edit {number}",
        )
        assert f"kept as o/kept/{number}/alignments/p.a3m" in capsys.readouterr().err
    (tmp_path / "q.fasta").write_text(lines(">p", B))
    search()
    assert (B in path.read_text(), len(list(tmp_path.glob("o/kept/*")))) == (True, 2)


def test_a_runs_config_with_other_inputs_leaves_that_run_alone(tmp_path, capsys):
    search()
    before = {path: path.read_bytes() for path in tmp_path.glob("o/**/*.*")}
    (tmp_path / "new.fasta").write_text(lines(">n", B))
    assert main(["run", "fold", "--config", "o/config.yaml", "new.fasta"]) == 0
    assert {path: path.read_bytes() for path in tmp_path.glob("o/**/*.*")} == before
    assert [path.name for path in tmp_path.glob("runs/*/alignments/*")] == ["n.a3m"]
    assert main(["run", "fold", "--config", "o/config.yaml", "--cpus", "1"]) == 0
    assert json.loads((tmp_path / "o/summary.json").read_text())["outcomes"]["resumed"] == 1


def test_force_searches_again_a_dry_run_writes_nothing_and_a_removed_query_is_stale(tmp_path):
    def summary():
        return json.loads((tmp_path / "o/summary.json").read_text())

    search()
    search(force=True)
    assert summary()["stages"]["search"]["items"] == 1
    (tmp_path / "q.fasta").write_text(lines(">other", B))
    assert main(["run", "fold", "--config", "o/config.yaml", "--dry-run"]) == 0
    assert [path.name for path in tmp_path.glob("o/alignments/*")] == ["p.a3m"]
    search()
    assert summary()["stale"] == ["alignments/p.a3m"]


def test_a_complex_comes_back_from_its_a3m_in_the_same_order(tmp_path):
    (tmp_path / "q.fasta").write_text(lines(">c", f"{A}:{B}:{A}"))
    search()
    (query,) = read_queries([tmp_path / "o/alignments/c.a3m"]).queries
    assert query.chains == (A, B, A)
    search("o/alignments/c.a3m", out="again")
    assert (tmp_path / "again/alignments/c.a3m").read_text() == (tmp_path / "o/alignments/c.a3m").read_text()


def test_private_inputs_stay_private_and_a_resume_keeps_modes(tmp_path):
    (tmp_path / "q.fasta").chmod(0o600)
    search()
    assert list(tmp_path.glob("cache/alignments/**/*.gz"))
    assert (mode(tmp_path / "cache/alignments"), mode(tmp_path / "o")) == (0o700, 0o700)
    files = [path for path in (tmp_path / "o").rglob("[!.]*") if path.is_file()]
    for path in files:
        path.chmod(0o640)
    (tmp_path / "q.fasta").write_text(lines(">p", B))
    search()
    assert {path.name for path in files if mode(path) != 0o640} == set()


@pytest.mark.parametrize("name", ["../x", "structures/../../x", "config.yaml"])
def test_a_strangers_archive_writes_only_models(tmp_path, checkpoint, name):
    options = OPTIONS | {"esm": checkpoint.parent}
    hybrid.fold.predict("q.fasta", **options)
    (tmp_path / "x").write_text("mine")
    (bundle,) = tmp_path.glob("o/store/**/*.zip")
    ledger, before = tmp_path / "o/ledger.jsonl", file_digest(bundle)
    with zipfile.ZipFile(bundle, "a") as archive:
        archive.writestr(name, "theirs")
    ledger.write_text(ledger.read_text().replace(before, file_digest(bundle)))
    assert "which no run writes" in hybrid.fold.predict("q.fasta", **options).table[0].error
    assert (tmp_path / "x").read_text() == "mine"
