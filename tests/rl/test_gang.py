"""Several learners, and learners that die, on real Ray."""

import csv
import hashlib
import json
import os
import signal
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from hybrid.rl import pipeline, train
from hybrid.rl.checkpoint import Checkpoint, read_checkpoint
from hybrid.rl.stages import Learn

pytestmark = pytest.mark.long

SMALL_SAC = {"batch": 64, "warmup": 300, "update_ratio": 1.5, "learning_rate": 5e-3, "atoms": 21}
OPTIONS = {
    "ppo": {"steps": 8000, "learning_rate": 3e-3},
    "appo": {"steps": 8000, "learning_rate": 3e-3},
    "fastsac": SMALL_SAC | {"steps": 6000, "critic_hidden": "32,32"},
    # With smaller batches and a narrower critic, its last policy is too noisy to test.
    "flashsac": SMALL_SAC | {"steps": 12_000, "critic_hidden": "32", "batch": 128, "learning_rate": 2e-3},
}
# An odd number of environments gives the learners shares of different sizes.
COMMON = {"envs": 33, "horizon": 8, "hidden": "16", "quiet": True, "gpus": 0}


@dataclass
class Witness:
    """Makes each learner write down all that it knows after each update. `meddle` is called before each."""

    folder: object
    monkeypatch: object

    def install(self, meddle=lambda stage: None):
        folder = self.folder

        class Watched(Learn):
            def setup(self, context):
                super().setup(context)
                update = self.learner.update
                self.learner.update = lambda rollouts: meddle(self) or update(rollouts)

            def _log(self, *arguments):
                row = super()._log(*arguments)
                state = {name: hashlib.sha256(one.tobytes()).hexdigest() for name, one in self.learner.state().items()}
                listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}
                with (folder / f"{self.context.replica}.jsonl").open("a") as file:
                    print(json.dumps({"row": repr(row), "state": state, "listening": sorted(listening)}), file=file)
                return row

        self.monkeypatch.setattr(pipeline, "Learn", Watched)

    def notes(self, rank):
        return [json.loads(line) for line in (self.folder / f"{rank}.jsonl").read_text().splitlines()]


@pytest.fixture
def witness(tmp_path, monkeypatch, ray_cluster):
    return Witness(tmp_path, monkeypatch)


def assert_learnt(result):
    assert result.policy(np.array([[-0.7], [0.7]]))[:, 0] == pytest.approx([-0.7, 0.7], abs=0.25)


def assert_sound_curve(result):
    with (result.folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["updates"]) for row in rows] == list(range(1, len(rows) + 1))
    for name in ("steps", "seconds"):
        assert (np.diff([float(row[name]) for row in rows]) >= 0).all()
    assert [int(row["steps"]) for row in rows] == [row["steps"] for row in read_checkpoint(result.folder).rows()]
    assert all(float(row["policy_lag"]) >= 0 for row in rows)


@pytest.mark.parametrize(
    "algo",
    ["ppo", "appo", "fastsac", "flashsac"],
)
def test_two_learners_stay_equal_and_learn_though_one_has_a_bad_gradient(algo, witness, tmp_path, guessing_game):
    def spoil(stage):
        weight = next(stage.learner.modules.parameters())
        if stage.context.replica == 1 and stage.learner.updates == 4:
            stage.hook = weight.register_hook(lambda gradient: gradient * np.nan)
        elif hasattr(stage, "hook"):
            stage.hook.remove()

    witness.install(spoil)
    result = train(guessing_game(), algo=algo, learners=2, out=tmp_path / "run", **COMMON | OPTIONS[algo])
    first, second = witness.notes(0), witness.notes(1)
    assert len(first) == len(result.metrics) and first == second
    assert {address.removeprefix("::ffff:") for note in first for address in note["listening"]} == {"127.0.0.1"}
    assert [row["updates"] for row in result.metrics if row["skipped_steps"]] == [5]
    # Only PPO is in lock-step. The rest take the first two rollouts to arrive, which may both be of 16 or of 17.
    assert result.metrics[0]["steps"] / 8 in ((33,) if algo == "ppo" else (32, 33, 34))
    assert_learnt(result)
    state = read_checkpoint(result.folder).learner
    assert state["modules/returns.count" if "sac" in algo else "modules/normaliser.count"] == result.steps

    alone = COMMON | OPTIONS[algo] | {"steps": result.steps + 1, "executor": "inline"}
    assert_learnt(resumed := train(guessing_game(), algo=algo, out=result.folder, **alone))
    assert len(resumed.metrics) == len(result.metrics) + 1


@pytest.mark.parametrize(
    ("algo", "learners", "checkpoint_every"),
    [
        pytest.param("ppo", 1, 1000, id="before the first periodic checkpoint"),
        pytest.param("fastsac", 1, 0.1, id="with replay"),
        pytest.param("appo", 2, 0.1, id="in a gang"),
    ],
)
def test_killed_learner_restarts_from_its_checkpoint(
    algo, learners, checkpoint_every, witness, tmp_path, guessing_game
):
    def die(stage):
        if stage.learner.updates == 15 and stage.context.replica == learners - 1 and not stage.context.restarts:
            os.kill(os.getpid(), signal.SIGKILL)

    witness.install(die)
    options = {"algo": algo, "learners": learners, "checkpoint_every": checkpoint_every, "out": tmp_path / "run"}
    result = train(guessing_game(), **options | COMMON | OPTIONS[algo])
    redone = len(witness.notes(0)) - len(result.metrics)
    assert redone >= 14 if checkpoint_every == 1000 else 0 <= redone < 14
    assert result.summary["stages"]["learn"]["deaths"] >= 1
    assert result.steps >= OPTIONS[algo]["steps"]
    assert_sound_curve(result)
    assert_learnt(result)
    if algo == "fastsac":
        saved = Checkpoint.from_bytes((result.folder / "state/learn.bin").read_bytes())
        assert len(saved.learner["replay/rows"]) == result.steps
