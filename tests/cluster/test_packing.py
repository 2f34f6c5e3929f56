"""What goes to a cluster and what may come back, with no cluster."""

import io
import json
import os
import pickle
import shutil
import tarfile
import time
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid import HybridError, UsageError
from hybrid.cli.main import main
from hybrid.cli.submit import read_command
from hybrid.cluster.requirements import Requirement
from hybrid.pipelines import Carried, RunFolder
from hybrid.rl.physics.linked import linked_files
from hybrid.submit import package, protocol
from hybrid.submit.jobs_api import JobServer
from hybrid.submit.options import JobOptions
from hybrid.submit.outputs import files_in, unpack

MARKER = json.dumps({"format_version": 1, "pipeline": "sat", "identity": {}})


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def packed(*words, fetch=True):
    """The job's order, and the files that go with it, by their paths from here."""
    archive = zipfile.ZipFile(io.BytesIO(package.pack("job", read_command(["run", *words]), [], fetch).archive))
    names = [name for name in archive.namelist() if name.startswith("files/") and not name.endswith("/")]
    return json.loads(archive.read("order.json"))["RunOrder"], {os.path.relpath(name[5:]) for name in names}


def archive(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.type = (0, tarfile.SYMTYPE) if text is None else (len(text), tarfile.REGTYPE)
            tar.addfile(entry, io.BytesIO((text or "").encode()))
    return io.BytesIO(data.getvalue())


@given(st.sampled_from(["out", "err"]), st.binary() | st.text().map(lambda text: f"{text}\n".encode()))
def test_any_output_is_one_line_of_text_in_the_log_and_comes_out_unchanged(stream, content):
    (line,) = protocol.encode_line(stream, content).decode().splitlines()
    assert protocol.decode_line(line) == (stream, content)


def test_folders_go_without_hidden_files_link_loops_or_the_run_folder():
    write({"in/a.cnf": "", "in/.env": "", "in/deep/b.cnf": "", "in/out/run.json": MARKER, "other.cnf": ""})
    Path("in/deep/loop").symlink_to("..")
    Path("in/linked.cnf").symlink_to("../other.cnf")
    assert packed("sat", "in", "--out", "in/out")[1] == {"in/a.cnf", "in/deep/b.cnf", "in/linked.cnf"}


def test_the_smallest_inputs_go_and_the_rest_become_paths_on_the_cluster(monkeypatch, capsys):
    monkeypatch.setattr(package, "MOST_BYTES", 10_000)
    write({"q.fasta": "", "large.fasta": "x" * 6000, "small.fasta": "x" * 5000, "esm/model.safetensors": ""})
    write({"c.yaml": "db: [large.fasta, small.fasta, /on/the/cluster.fasta]\naddress: 127.0.0.1:1"})
    order, files = packed("fold", "q.fasta", "--config", "c.yaml", "--esm", "esm")
    assert files == {"q.fasta", "small.fasta", "esm/model.safetensors"}
    large = str(Path("large.fasta").absolute())
    assert order["settings"]["db"] == [large, "./small.fasta", "/on/the/cluster.fasta"]
    assert (order["left"], "address" in order["settings"]) == ({large: 6000}, False)
    assert f"not sending {large}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sat", "typo.cnf"], "typo.cnf: no such file or folder"),
        (["sat", "a\\b.cnf"], "has a backslash"),
        (["sat", "f.cnf", "--out", "full"], "--out full: it holds files that are not a run's"),
        (["sat", "f.cnf", "--out", "f.cnf"], "this is a file"),
        (["sat", "f.cnf", "--out", "."], "cannot hold the working folder"),
        (["sat", "f.cnf", "--proof", "no/p.drat"], "--proof no/p.drat: name a file in a folder that exists"),
        (["sat", "f.cnf", "--proof", "f.cnf"], "--proof f.cnf: this is an input"),
        (["sat", "f.cnf", "--proof", "-"], "--proof -: a job's standard output is its log"),
        (["sat", "f.cnf", "--timeout", "soon"], "--timeout: 'soon' is not a number"),
        (["sat", "f.cnf", "--address", "auto"], "give --address before the --"),
        (["rl"], "TASK is required"),
        (["rl", "mine.py:Task"], "mine.py: no such Python file"),
        (["other"], "cannot submit run other"),
    ],
)
def test_a_mistake_is_found_before_anything_is_sent(words, message):
    write({"f.cnf": "", "a\\b.cnf": "", "full/thesis.tex": ""})
    with pytest.raises(UsageError, match=message):
        packed(*words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "sat", "f.cnf"], "put -- before the command"),
        (["--attach", "a", "--stop", "b"], "give one of"),
        (["--", "run", "sat", "f.cnf"], "--address is required"),
        (["--address", "ray://127.0.0.1:10001", "--attach", "a"], "give the URL of the cluster's dashboard"),
    ],
)
def test_submits_own_flags_are_checked(words, message, capsys, monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    assert main(["submit", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("files", [{"out/../escaped": "x"}, {"/escaped": "x"}, {"out/link": None}, {"out": "x"}])
def test_an_archive_that_is_not_a_runs_writes_nothing(files):
    with pytest.raises(HybridError, match="not a run's file"):
        unpack(archive({"out/run.json": MARKER, **files}), Path("out"), [])
    assert list(Path().iterdir()) == []


def test_only_files_that_the_command_named_come_back():
    proof, other = Path("p.drat").absolute(), Path("other").absolute()
    assert unpack(archive({f"files{proof}": "0", f"files{other}": "1"}), None, [proof]) == [proof]
    assert list(Path().iterdir()) == [Path("p.drat")]


def test_a_folder_that_has_gone_further_here_is_not_overwritten():
    write({"out/run.json": MARKER, "out/events.jsonl": "1\n2\ncut", "out/results.csv": "mine"})
    with pytest.raises(HybridError, match="holds work that the head node's copy lacks"):
        unpack(archive({"out/run.json": MARKER, "out/events.jsonl": "1\n3\n", "out/results.csv": ""}), Path("out"), [])
    assert Path("out/results.csv").read_text() == "mine"
    unpack(archive({"out/run.json": MARKER, "out/events.jsonl": "1\n2\n3\n", "out/results.csv": ""}), Path("out"), [])
    assert Path("out/results.csv").read_text() == ""


def test_a_carried_model_compiles_where_the_original_is_gone():
    import mujoco

    from tests.cluster.users import TETRAHEDRON

    write(
        {
            "r/scene.xml": "\ufeff<mujoco><!-- a -- b --><include file='parts/body.xml'/></mujoco>",
            "r/parts/body.xml": '<mujoco><compiler assetdir = "../assets"/><asset><mesh file="m/é &amp; f.obj"/>'
            '</asset><worldbody><geom type="mesh" mesh="é &amp; f"/></worldbody></mujoco>',
            "assets/m/é & f.obj": TETRAHEDRON,
            "assets/unused.obj": TETRAHEDRON,
        }
    )
    scene = Path("r/scene.xml")
    assert {one.name for one in linked_files(scene)} == {"body.xml", "é & f.obj"}
    carried = pickle.loads(pickle.dumps(Carried(scene, linked_files(scene))))
    assert carried.path() == scene.absolute()
    shutil.rmtree("assets")
    assert mujoco.MjModel.from_xml_path(str(carried.path())).nmesh == 1


PIPELINE = """
from hybrid.pipelines import Pipeline

def build():
    from tools.deep import lazy
    open("arm.xml")
    return Pipeline("p").stage(lazy.stage), [1]
"""


def test_a_users_file_goes_with_what_it_imports_and_names_and_nothing_else_and_says_so(capsys):
    write({"sender.py": PIPELINE, "tools/__init__.py": "", "tools/deep/lazy.py": "from ..near import stage"})
    write({"tools/near.py": "importlib.import_module('by_name')", "by_name.py": "", "tools/unused.py": ""})
    write({"arm.xml": '<mesh file="m/a.stl"/><!-- <mesh file="id_rsa"/> --><custom file="diary.txt"/>'})
    write(dict.fromkeys(["m/a.stl", "id_rsa", "diary.txt", "taxes.xml", "my_keys.py", ".hidden.py"], ""))
    code = {"sender.py", "tools/__init__.py", "tools/deep/lazy.py", "tools/near.py", "by_name.py"}
    assert packed("sender.py:build")[1] == code | {"arm.xml", "m/a.stl"}
    assert f"sending {', '.join(sorted(code | {'arm.xml', 'm/a.stl'}))}" in capsys.readouterr().err


def test_a_secret_is_never_packed():
    config = "@dataclass(frozen=True, kw_only=True)\nclass Config(RunConfig):\n    api_key: str\n"
    imports = "from dataclasses import dataclass\nfrom hybrid.pipelines import RunConfig\n"
    write({"keyed.py": f"{imports}{config}def build(config: Config): ..."})
    with pytest.raises(UsageError, match=r"--api-key is a secret.*HYBRID_API_KEY"):
        packed("keyed.py:build", "--api-key", "hunter2")
    assert "api_key" not in packed("keyed.py:build")[0]["settings"]


@pytest.mark.parametrize("address", ["head.invalid:8265", "http://head.invalid:8265"])
def test_no_token_goes_to_another_machine_over_plain_http(address, capsys, monkeypatch):
    monkeypatch.setattr(JobServer, "_request", lambda *_, **__: pytest.fail("a request was made"))
    assert main(["submit", "--address", address, "--attach", "job"]) == 2
    assert "ssh -N -L 8265:127.0.0.1:8265 head.invalid" in capsys.readouterr().err


@pytest.mark.parametrize(("address", "insecure"), [("https://head.invalid", False), ("head.invalid:8265", True)])
def test_https_or_insisting_is_enough(address, insecure, monkeypatch):
    monkeypatch.setattr(JobServer, "_request", lambda *_, **__: {"ray_version": "2"})
    assert "head.invalid" in JobServer(address, insecure).url


def test_an_edit_survives_the_return_of_a_jobs_outputs():
    write({"out/run.json": MARKER, "out/results.csv": "my notes"})
    unpack(archive({"out/run.json": MARKER, "out/results.csv": "new"}), Path("out"), [])
    assert (Path("out/results.csv").read_text(), Path("out/kept/1/results.csv").read_text()) == ("new", "my notes")


def test_what_the_head_has_lost_is_set_aside_here_unless_it_is_the_users_own():
    record = json.dumps({"files": {"rows/a": "?", "models/b": "?"}})
    write({"out/run.json": MARKER, "out/written.jsonl": record, "out/events.jsonl": "1\n"})
    write({f"out/{name}": name for name in ("rows/a", "models/b", "state/c.bin", "notes.txt")})
    gone = {f"gone/{name}": "" for name in ("rows/a", "models/b", "state/c.bin", "notes.txt")}
    with pytest.raises(HybridError, match="holds work that the head node's copy lacks"):
        unpack(archive({"out/run.json": MARKER, "gone/events.jsonl": "", **gone}), Path("out"), [])
    unpack(archive({"out/run.json": MARKER, "out/kept/7/rows/a": "rows/a", **gone}), Path("out"), [])
    left = {name for name, _ in files_in(Path("out"))} - {"run.json", "written.jsonl", "events.jsonl"}
    assert left == {"notes.txt", "kept/7/rows/a", "kept/1/models/b", "kept/1/state/c.bin"}


def test_what_a_run_removed_there_or_the_user_cleaned_here_stays_gone():
    for place in ("out", "head"):
        with RunFolder.open(place, "sat") as folder:
            for name in ("pruned", "cleaned"):
                folder.write(name, "x")
            folder.remove("cleaned" if place == "out" else "pruned")
    summary = json.dumps({"stale": ["cleaned", "unseen"]})
    files = {"run.json": MARKER, "written.jsonl": Path("head/written.jsonl").read_text(), "summary.json": summary}
    files |= {"cleaned": "x", "unseen": "x"}
    unpack(archive({f"out/{name}": text for name, text in files.items()} | {"gone/pruned": ""}), Path("out"), [])
    assert {name for name, _ in files_in(Path("out"))} == files.keys() - {"cleaned"}


@pytest.mark.parametrize(("age", "expected"), [(-60, {"p": "job's"}), (60, {"p": "mine", "p.1": "job's"})])
def test_a_file_that_has_changed_since_the_job_was_sent_is_not_replaced(age, expected):
    write({"p": "mine"})
    for _ in range(2):
        unpack(archive({f"files{Path.cwd()}/p": "job's"}), None, [Path("p").absolute()], time.time() - age)
    assert {file.name: file.read_text() for file in Path().iterdir()} == expected


def test_a_run_folder_goes_with_the_hidden_files_that_a_run_wrote_and_no_others():
    write({"f.cnf": "", "out/run.json": MARKER, "out/events.jsonl": "1\n", "out/.env": "", "out/.hybrid/results/a": ""})
    write({"out/.artifact": "", "out/ledger.jsonl": json.dumps({"files": {".artifact": "?"}})})
    sent = package.pack("job", read_command(["run", "sat", "f.cnf", "--out", "out"]), [], True).archive
    hidden = {name for name in zipfile.ZipFile(io.BytesIO(sent)).namelist() if name.startswith("seed/.")}
    assert hidden == {"seed/.artifact", "seed/.hybrid/results/a"}


def test_a_nodes_file_of_the_same_size_is_refused_by_its_content():
    write({"weights.npz": "abcd"})
    need = Requirement.of(Path("weights.npz"), is_cluster=True)
    for content, is_refused in (("abcd", False), ("abce", True)):
        write({"copy": content})
        Path("copy").replace("weights.npz")
        assert bool(need.problem()) == is_refused


@pytest.mark.parametrize(
    "name",
    [
        "datasets",
        "a.b[c]>=1.0",
        "python-token==1",
        "/on/nodes/a.whl",
        "git+ssh://git@host/a.git",
        "a @ https://host/a.whl",
    ],
)
def test_what_pip_can_find_on_a_node_is_accepted_and_a_local_project_is_not(name):
    write({"datasets/a.csv": "", "mine/pyproject.toml": ""})
    assert JobOptions("", "job", [], {}, [name]).pip == [name]
    with pytest.raises(UsageError, match="'mine': give one package"):
        JobOptions("", "job", [], {}, [name, "mine"])
