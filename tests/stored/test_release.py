"""What commit 9762202 stored still opens whole, and resumes with no work redone. `record.py` wrote the folders."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid.rl
from hybrid.cli.main import main
from hybrid.pipelines import Pipeline, load
from hybrid.rl.checkpoint import Checkpoint
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.stored import stored_choices
from hybrid.runs.config_file import read_config
from tests.fold.conftest import checkpoint, weights  # noqa: F401
from tests.stored.record import COMMANDS, arguments, networks, trajectory

RELEASE = Path(__file__).with_name("9762202")
# What every run writes anew.
REWRITTEN = ("config.yaml", "events.jsonl", "summary.json", "report.html", ".lock", "written.jsonl", "manifest.json")
GOLDEN_IDS = {
    "draft": ["a1a90c490d2268a4df37caa7fd4b6dc0"],
    "alphafold2": ["c498de150dba835eb9e1ffe01d5e6bd2"],
    "sat": ["cac345363b02c7952c35e6282d63c61e", "fd6a0b4ae0c12b63aad2570209509ca7"],
    "total": [
        "88e85be14cb6c5e594f7a666754be9d9",
        "ec2f220f8130e12ffec9056974c62790",
        "bfb851537e3f8e09d1f0922331d388ab",
        "256ca6a9bf25eeb59ed4f517f22de264",
    ],
}
same_bytecode = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the release's ids held 3.11's bytecode")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "stored"))


@pytest.fixture
def models(request):
    request.getfixturevalue("checkpoint")
    Path("weights").symlink_to(request.getfixturevalue("weights"))


def summary(name):
    return json.loads(Path(name, "summary.json").read_text())


def calls(name):
    return {stage: figures["calls"] for stage, figures in summary(name)["stages"].items() if figures["calls"]}


def ids(name):
    entries = [json.loads(line) for line in Path(name, "ledger.jsonl").read_text().splitlines()]
    if name == "sat":  # Its two formulas are solved at once, and only the second has a model.
        entries.sort(key=lambda entry: entry["values"][0]["$record"][1]["model"] is not None)
    return [entry["id"] for entry in entries]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in REWRITTEN)
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_gives_its_report_and_a_plan(name, capsys):
    assert main(["report", name]) == 0
    assert capsys.readouterr().err.startswith("done: ")
    assert all(stage in Path(name, "report.html").read_text() for stage in summary(name)["stages"])
    if name != "sat":  # A race cannot be replayed.
        assert main(["plan", name, "--cpus", "4"]) == 0


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("name", ["draft", "alphafold2", "sat", pytest.param("total", marks=same_bytecode)])
def test_a_finished_run_resumes_with_no_call_and_keeps_every_file(name):
    assert main(arguments(name)) == 0
    assert (calls(name), summary(name)["outcomes"]["resumed"]) == ({}, len(GOLDEN_IDS[name]))
    assert contents(name) == contents(RELEASE / name)


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("name", ["alphafold2", "sat", pytest.param("total", marks=same_bytecode)])
def test_inputs_get_the_ids_that_they_had(name):
    assert ids(name) == GOLDEN_IDS[name]
    Path(name, "ledger.jsonl").unlink()
    assert main(arguments(name)) == 0
    assert ids(name) == GOLDEN_IDS[name]
    if name == "alphafold2":
        assert "predict" not in calls(name)
        assert contents("alphafold2/models") == contents(RELEASE / "alphafold2/models")


def test_the_alignment_cache_spares_a_new_run_its_search():
    assert main([*arguments("draft"), "--search-only", "--out", "new"]) == 0
    assert "search" not in calls("new")
    assert contents("new/alignments") == contents(RELEASE / "draft/alignments")


@same_bytecode
def test_equal_inputs_that_the_release_entered_under_one_id_are_not_counted_again():
    ledger = Path("total/ledger.jsonl")
    ledger.write_text(ledger.read_text().replace(GOLDEN_IDS["total"][1], GOLDEN_IDS["total"][0]))
    pipeline = Pipeline("total").stage(load("inputs/total.py:Add")())
    for _ in range(2):
        run = pipeline.run([1, 1, 3, 4], out="total", executor="inline")
        assert (sorted(run.results), calls("total")) == ([1, 3, 6, 10], {})


@same_bytecode
def test_a_users_stage_goes_on_from_its_state(capsys):
    assert main([*arguments("total"), "--count", "5"]) == 0
    assert (capsys.readouterr().out.split(), calls("total")) == (["1", "3", "6", "10", "15"], {"add": 1})


@pytest.mark.parametrize("algo", ["ppo", "fastsac", "flashsac"])
def test_a_learner_takes_in_every_array_of_its_checkpoint(algo):
    saved = Checkpoint.from_bytes(Path(algo, "state/learn.bin").read_bytes())
    config = hybrid.rl.RLConfig(**read_config(Path(algo, "config.yaml"), hybrid.rl.RLConfig))
    learner = ALGORITHMS[algo](inspect_task(find_task(config.task))[0], config.settings("cpu"), seed=1)
    learner.restore(saved.learner)
    state = learner.state()
    for name, array in saved.learner.items():
        np.testing.assert_allclose(state[name], array, rtol=1e-7, err_msg=name)
    obs = np.random.default_rng(0).normal(0, 0.1, (5, 4))
    np.testing.assert_allclose(learner.exported_policy()(obs), hybrid.rl.ExportedPolicy(algo)(obs), atol=1e-6)
    assert hybrid.rl.evaluate(algo, episodes=2).episode_length > 1


@pytest.mark.parametrize("algo", ["ppo", "fastsac", "flashsac"])
def test_training_goes_on_from_the_last_update(algo):
    def rows(folder):
        return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))

    assert main(arguments(algo)) == 0
    assert rows(Path(algo)) == rows(RELEASE / algo)
    assert main([*arguments(algo), "--steps", "320"]) == 0
    *earlier, last = rows(Path(algo))
    assert (earlier, last["steps"], last["updates"], last["skipped_steps"]) == (rows(RELEASE / algo), "320", "5", "0")


def test_a_walking_policy_keeps_the_task_that_it_was_trained_on_and_trains_on():
    def its_trajectory():
        source = find_task("quadruped-walk")
        choices = stored_choices(hybrid.rl.ExportedPolicy("walk").info, source.name, source.factory, {})
        return trajectory(source.given(choices, None).open(3, np.random.default_rng(0)))

    np.testing.assert_allclose(its_trajectory(), np.load("walk.npy"), atol=1e-3)
    assert "reward_standing" not in hybrid.rl.evaluate("walk", episodes=1, set="episode.seconds=1").measures
    assert main([*arguments("walk"), "--steps", "128"]) == 0
    assert hybrid.rl.ExportedPolicy("walk").info["format_version"] == 2
    np.testing.assert_allclose(its_trajectory(), np.load("walk.npy"), atol=1e-3)


def test_a_perceptron_on_an_image_is_still_scored_and_trains_on(monkeypatch):
    monkeypatch.syspath_prepend(".")
    before = hybrid.rl.evaluate("camera", task="inputs.camera:Camera-v0", episodes=2)
    assert (before.episode_length, before.survival) == (5, 1)
    assert main([*arguments("camera"), "--steps", "128"]) == 0
    policy = hybrid.rl.ExportedPolicy("camera")
    assert (policy.info["steps"], policy.inputs) == (128, {"obs": ((256,), "float32")})
    assert main([*arguments("camera"), "--out", "new"]) == 0
    assert hybrid.rl.ExportedPolicy("new").inputs == {"obs": ((16, 16), "uint8")}


def test_each_preset_keeps_the_network_that_its_checkpoints_hold():
    assert networks() == (RELEASE / "networks.txt").read_text()


def test_a_submitted_job_runs_from_its_order_and_resumes_the_folder_that_came_with_it():
    variables = {"HYBRID_PACKAGE": "job", "HYBRID_RUNS": str(Path("head").absolute())}
    variables["PYTHONPATH"] = str(Path("job").absolute())
    head = subprocess.run(
        [sys.executable, "-m", "hybrid.submit.head"], env=os.environ | variables, capture_output=True, text=True
    )
    assert head.stdout.splitlines()[-1] == 'job= {"exit": 0}', head.stdout
    (twin,) = Path("head").iterdir()
    assert (calls(twin), contents(twin)) == ({}, contents(RELEASE / "sat"))
