"""Inputs in a bucket, and the three pipelines with theirs and their outputs there."""

import csv
import io
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import hybrid
from hybrid import UsageError
from hybrid.buckets import bucket as requests
from hybrid.cli.main import main
from hybrid.cluster.requirements import Requirement
from hybrid.pipelines import build_config
from tests.buckets.test_runs import INLINE, downloads
from tests.cluster.users import CSPB, ROOT, TETRAHEDRON
from tests.fold.conftest import checkpoint  # noqa: F401


@dataclass
class Config:
    data: Path


def copy_of(url):
    return build_config(Config, {"data": url}).data


def table(s3, url):
    return list(csv.DictReader(io.StringIO(s3.get(url).decode("utf-8-sig"))))


def test_a_folders_copy_follows_the_bucket_and_only_what_has_changed_is_downloaded(s3, bucket):
    for name in ("same", "edited", "gone", "deep/er", "empty/"):
        s3.put(f"{bucket}/in/{name}", "" if name.endswith("/") else "old")
    s3.put(f"{bucket}/in-law", "other")
    copy_of(f"{bucket}/in")
    s3.put(f"{bucket}/in/edited", "new")
    s3.delete(f"{bucket}/in/gone")
    s3.control()
    copy = copy_of(f"{bucket}/in/")
    found = {str(file.relative_to(copy)): file.read_text() for file in copy.rglob("*") if file.is_file()}
    assert (found, downloads(s3)) == ({"same": "old", "edited": "new", "deep/er": "old"}, {"edited"})
    assert copy_of(Path(f"{bucket}/in/same")) == copy / "same"


def test_a_deleted_object_is_not_read_from_its_old_copy(s3, bucket):
    copy_of(s3.put(f"{bucket}/in/a", "old"))
    s3.delete(f"{bucket}/in/a")
    for url in (f"{bucket}/in/a", f"{bucket}/in", f"{bucket}-not/a"):
        with pytest.raises(UsageError, match=f"--data {url}: no such object or folder"):
            copy_of(url)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "sat", "https://127.0.0.1/f.cnf"], "only s3:// and gs://"),
        (["run", "sat", "s3://key:hunter2@bucket/f.cnf"], "keys and endpoints come from the environment"),
        (["run", "sat", "s3://bucket/../../f.cnf"], "mean nothing"),
        (["run", "sat", "f.cnf", "--proof", "s3://bucket/f.drat"], "--proof: s3://bucket/f.drat is a URL"),
        (["report", "a", "--to", "s3://bucket/a.html"], "give a path on this machine's disk"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_before_any_request(s3, bucket, words, message, capsys):
    s3.control()
    assert (main(words), s3.control()) == (2, [])
    errors = capsys.readouterr().err
    assert message in errors and "hunter2" not in errors


def test_without_the_extra_one_line_gives_the_install_command(bucket, monkeypatch, capsys):
    requests._file_system.cache_clear()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert main(["run", "sat", f"{bucket}/f.cnf"]) == 2
    assert capsys.readouterr().err == 'error: s3fs is not installed: run pip install ".[cloud]" in hybrid\'s checkout\n'


def test_a_node_downloads_what_a_stage_needs(s3, bucket):
    need = Requirement.of(copy_of(s3.put(f"{bucket}/db", "right")), is_cluster=True)
    shutil.rmtree("cache")
    assert (need.problem(), need.what.read_text()) == (None, "right")
    s3.put(f"{bucket}/db", "wrong")
    assert "has another" in need.problem()


def test_sat_solves_a_folder_and_names_each_formula_by_its_url(s3, bucket, move, capsys):
    formulas = {"yes": "p cnf 1 1\n1 0\n", "no": "p cnf 1 2\n1 0\n-1 0\n", "bad": "p cnf 1 1\nx 0\n"}
    for name, text in formulas.items():
        s3.put(f"{bucket}/in/{name}.cnf", text)
    assert main(["run", "sat", f"{bucket}/in", "--out", f"{bucket}/out", "--lanes", "cdcl"]) == 1
    rows = table(s3, f"{bucket}/out/results.csv")
    statuses = {"bad": "ERROR", "no": "UNSAT", "yes": "SAT"}
    assert {row["file"]: row["status"] for row in rows} == {f"{bucket}/in/{n}.cnf": s for n, s in statuses.items()}
    assert rows[0]["error"].startswith(f"{bucket}/in/bad.cnf, line 2")
    assert "cache" not in "".join(capsys.readouterr())
    move()
    assert main(["run", "sat", "--config", f"{bucket}/out/config.yaml"]) == 1
    assert json.loads(s3.get(f"{bucket}/out/summary.json"))["outcomes"]["resumed"] == 2
    assert hybrid.sat.solve(f"{bucket}/in/yes.cnf").model == [1]


@pytest.mark.long
@pytest.mark.usefixtures("checkpoint")
def test_fold_resumes_without_its_store_and_shares_its_alignments(s3, bucket, move, monkeypatch):
    queries = s3.put(f"{bucket}/in/queries.fasta", f">cspB\n{CSPB}\n")
    database = s3.put(f"{bucket}/in/db.fasta", (ROOT / "examples/fold/synthetic_database.fasta").read_bytes())
    options = {"db": database, "esm": "8M", "alignment_cache": f"{bucket}/shared", "mmcif": True, **INLINE}
    first = hybrid.fold.predict(queries, out=f"{bucket}/a", **options)
    assert (first.folder / first.table[0].structure).read_text().count(" CA ") == len(CSPB)
    assert first.table[0].homologs > 0 and "<svg" in first._repr_html_()
    move()
    s3.control()
    assert hybrid.fold.predict(queries, out=f"{bucket}/a", **options).table == first.table
    assert [name for name in downloads(s3) if name.startswith(("store/", "alignments/")) or name.endswith(".gz")] == []
    assert "stale" not in json.loads(s3.get(f"{bucket}/a/summary.json"))
    s3.delete(f"{bucket}/a/alignments/cspB.a3m")
    hybrid.fold.predict(queries, out=f"{bucket}/a", **options)
    monkeypatch.setattr("hybrid.fold.search.hmmer.search", None)
    assert not hybrid.fold.predict(queries, out=f"{bucket}/b", search_only=True, **options).failures
    assert s3.get(f"{bucket}/b/alignments/cspB.a3m") == s3.get(f"{bucket}/a/alignments/cspB.a3m")


@pytest.mark.long
def test_rl_trains_a_robot_with_its_meshes_and_goes_on_and_is_scored_elsewhere(s3, bucket, move):
    body = (ROOT / "hybrid/rl/tasks/quadruped.xml").read_text()
    mesh = '<geom type="mesh" mesh="badge" contype="0" conaffinity="0" mass="0"/>'
    s3.put(f"{bucket}/robot/parts/body.xml", body.replace("</body>", f"{mesh}</body>", 1))
    s3.put(f"{bucket}/meshes/a.obj", TETRAHEDRON)
    assets = '<compiler meshdir="../meshes"/><asset><mesh name="badge" file="a.obj"/></asset>'
    robot = s3.put(f"{bucket}/robot/scene.xml", f'<mujoco>{assets}<include file="parts/body.xml"/></mujoco>')
    options = {"robot": robot, "envs": 8, "horizon": 16, "hidden": 16, "minibatches": 2, **INLINE}
    for steps in (128, 256):
        training = hybrid.rl.train("quadruped-walk", out=f"{bucket}/a", steps=steps, **options)
        assert training.policy.info["robot"] == robot
        move()
    assert [row["steps"] for row in table(s3, f"{bucket}/a/metrics.csv")] == ["128", "256"]
    assert hybrid.rl.evaluate(training.folder, episodes=1).episodes == 1
    assert hybrid.rl.train("quadruped-walk", out="b", init=f"{bucket}/a", steps=128, **options).steps == 128
    with pytest.raises(UsageError, match=f"to get it, pass --robot {robot}"):
        hybrid.rl.evaluate("b", episodes=1)
    assert main(["report", f"{bucket}/a", "b"]) == 0
