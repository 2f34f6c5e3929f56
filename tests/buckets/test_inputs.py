"""Inputs in a bucket, and the three pipelines with theirs and their outputs there."""

import csv
import gzip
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
from hybrid.pipelines import Artifacts, Pipeline, build_config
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


@pytest.mark.parametrize("name", ["new", "old"])
def test_a_run_that_writes_to_a_copy_fails_and_a_new_file_is_not_deleted(s3, bucket, name):
    def write(path):
        path.touch()
        path.chmod(0o644)
        return path.write_text("mine")

    s3.put(f"{bucket}/in/old", "old")
    file = copy_of(f"{bucket}/in") / name
    with pytest.raises(UsageError, match=f"{bucket}/in/{name} was written only to a copy"):
        Pipeline("p").map(write).run([file], **INLINE)
    if name == "new":
        with pytest.raises(UsageError, match="move it away"):
            copy_of(f"{bucket}/in")
    assert file.read_text() == "mine"


WRITES_LATE = """
import dataclasses, pathlib
from hybrid.pipelines import Command, Pipeline

@dataclasses.dataclass
class Config:
    data: pathlib.Path

def run(config):
    (config.data / "__pycache__").mkdir()
    (config.data / "__pycache__/a.pyc").touch()
    Pipeline("p").map(abs).run([1], executor="inline")
    (config.data / "late").touch()
    return 0

COMMAND = Command(config=Config, run=run)
"""


def test_a_command_that_writes_to_a_copy_after_its_pipeline_fails_too(s3, bucket, capsys):
    s3.put(f"{bucket}/in/a", "")
    Path("late.py").write_text(WRITES_LATE)
    assert main(["run", "late.py:COMMAND", "--data", f"{bucket}/in"]) == 2
    assert f"{bucket}/in/late was written only to a copy" in capsys.readouterr().err


def test_a_stage_on_a_node_with_no_copy_is_told_how_to_get_one(s3, bucket):
    file = copy_of(s3.put(f"{bucket}/in/a", "a"))
    shutil.rmtree("cache")
    (failure,) = Pipeline("p").map(Path.read_text).run([file], **INLINE).failures
    assert "only of what its stage `needs`" in failure.error


def test_a_name_that_the_client_would_cut_short_is_refused(s3, bucket):
    with pytest.raises(UsageError, match="would cut this name"):
        Pipeline("p").map(lambda name: Artifacts({name: "x"}, 1)).run(["z?versionId=1"], out=f"{bucket}/a", **INLINE)
    assert "z" not in s3.names(f"{bucket}/a")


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


@pytest.mark.parametrize("name", ["db", "db/part"])
def test_a_node_downloads_what_a_stage_needs_but_only_the_drivers_version(s3, bucket, name):
    file = copy_of(s3.put(f"{bucket}/db/part", "right"))
    need = Requirement.of(copy_of(f"{bucket}/{name}"), is_cluster=True)
    shutil.rmtree("cache")
    assert (need.problem(), file.read_text()) == (None, "right")
    file.chmod(0o644)
    file.write_text("edited")
    assert (need.problem(), file.read_text()) == (None, "right")
    s3.put(f"{bucket}/db/part", "wrong")
    assert (need.problem(), file.read_text()) == (None, "right")
    shutil.rmtree("cache")
    assert "has changed since the run began" in need.problem()


@dataclass
class Join:
    suffix: Path

    def __call__(self, file):
        return file.read_text() + (self.suffix / "end").read_text()


def test_inputs_and_a_stages_files_are_known_by_their_urls_on_any_machine(s3, bucket, move):
    def run(**edits):
        for name, text in edits.items():
            s3.put(f"{bucket}/in/{name}".replace("end", "suffix/end"), text)
        move()
        pipeline = Pipeline("join").map(Join(copy_of(f"{bucket}/in/suffix")))
        outcomes = pipeline.run([copy_of(f"{bucket}/in/{name}") for name in "ab"], out=f"{bucket}/a", **INLINE).outcomes
        assert outcomes[0].name == f"{bucket}/in/a"
        return [(*one.values, one.resumed) for one in outcomes]

    assert run(a="a", b="b", end="!") == [("a!", False), ("b!", False)]
    assert run(b="c") == [("a!", True), ("c!", False)]
    assert run(end="?") == [("a?", False), ("c?", False)]


def test_a_table_names_files_in_its_own_bucket_and_an_alignment_cache_that_fails_is_a_warning(s3, bucket, capsys):
    s3.put(f"{bucket}/in/a.fasta", f">a\n{CSPB}\n")
    other = s3.put(f"{s3.bucket()}/a.fasta", f">a\n{CSPB}\n")
    sheet = s3.put(f"{bucket}/in/sheet.csv", f"id,fasta\nnear,a.fasta\nfull,{bucket}/in/a.fasta\nfar,{other}\n")
    options = {"db": ROOT / "examples/fold/synthetic_database.fasta", "alignment_cache": f"{bucket}-not/a", **INLINE}
    near, full, far = hybrid.fold.predict(sheet, out="out", search_only=True, **options).table
    assert (near.homologs == full.homologs > 0, "only in the bucket that it is in" in far.error) == (True, True)
    assert "other runs will not get" in capsys.readouterr().err


def test_a_forced_search_replaces_the_copy_of_an_alignment(s3, bucket, monkeypatch):
    Path("q.fasta").write_text(f">q\n{CSPB}\n")
    options = {"db": ROOT / "examples/fold/synthetic_database.fasta", "search_only": True, **INLINE}
    hybrid.fold.predict("q.fasta", out=f"{bucket}/a", **options)
    # As when a server's databases have changed.
    monkeypatch.setattr("hybrid.fold.search.stages.pack", lambda data: gzip.compress(data + b">new\n"))
    monkeypatch.setattr("hybrid.fold.store.pack", lambda data: gzip.compress(data + b">new\n"))
    hybrid.fold.predict("q.fasta", out=f"{bucket}/a", force=True, **options)
    assert s3.get(f"{bucket}/a/alignments/q.a3m").endswith(b">new\n")


def test_a_key_is_not_sent_with_a_notebooks_items_and_a_folder_is(s3, bucket):
    from hybrid.submit.call import Call, packed

    items = hybrid.data.files(s3.put(f"{bucket}/a", ""), key="dummy", secret="dummy")
    with pytest.raises(UsageError, match="is a secret"):
        packed(Call(Pipeline("p"), items, None, None))
    Path("data").mkdir()
    assert Path("data") in packed(Call(Pipeline("p"), [Path("data")], None, None))[2]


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
