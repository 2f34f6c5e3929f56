import csv
import json
import re
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
import yaml

from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.pipelines import load
from hybrid.rl import ExportedPolicy, evaluate, train
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.robots import QuadrupedWalk
from tests.rl.conftest import make

SMALL = {"envs": 4, "horizon": 16, "steps": 128, "hidden": "8", "executor": "inline", "quiet": True, "gpus": 0}
SHORT = {"episode.seconds": 0.2}
SAC = {"critic_hidden": "8", "warmup": 32, "batch": 16}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_keeps_its_settings_for_eval_and_resume_and_refuses_others():
    train("quadruped-walk", set=SHORT | {"rewards.alive": 100}, out="run", **SMALL)
    score = evaluate("run", episodes=2)
    assert (score.episode_length, score.measures["reward_alive"]) == (10, 100)
    assert evaluate("run", episodes=2, set={"episode.seconds": 0.1}).episode_length == 5
    Path("run/policy.json").unlink()
    assert train("quadruped-walk", out="run", **SMALL | {"steps": 192}).metrics[-1]["reward_alive"] == 100
    with pytest.raises(UsageError, match=r"trained with rewards\.alive=100.*--init run"):
        train("quadruped-walk", set={"rewards.alive": 1}, out="run", **SMALL)
    with pytest.raises(UsageError, match="not made of named terms"):
        train("InvertedPendulum-v5", set=SHORT, **SMALL)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["gamma"], config["learning_rate"], config["preset"]) == (0.97, 0.001, "cpu")
    assert main(["run", "rl", "--config", "run/config.yaml", "--steps", "256"]) == 0
    assert ExportedPolicy("run").info["steps"] == 256


def test_a_dry_run_prints_a_file_of_settings_that_gives_the_same_task(capsys):
    command = ["run", "rl", "quadruped-walk", "--dry-run", "--executor", "inline", "--gpus", "0"]
    assert main([*command, "--set", "robot.kp.*knee=50"]) == 0
    Path("all.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["robot.kp.FL_knee"] == 50
    assert main([*command, "--terms", "all.yaml"]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("algo", ["ppo", "fastsac", "flashsac"])
def test_init_with_terrain_and_history_starts_from_the_same_policy(algo):
    options = SMALL | {"algo": algo} | (SAC if algo != "ppo" else {})
    old = train("quadruped-walk", out="flat", **options).policy
    changes = {"terrain": "slopes", "set": "observations.history=2", "learning_rate": 1e-9, "steps": 1}
    # The first policy that a run writes is the one that it starts from.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hybrid.rl.stages.Learn._finished", lambda self: True)
        new = train("quadruped-walk", init="flat/checkpoints/128", out="rough", **options | changes).policy
    obs = np.random.default_rng(0).normal(0, 0.3, (5, 2, 47 + 21))
    assert np.ptp(old(obs[:, 1, :47]), axis=0).min() > 1e-5
    np.testing.assert_allclose(new(obs.reshape(5, -1)), old(obs[:, 1, :47]), atol=1e-6)


def test_the_best_and_the_latest_checkpoints_are_kept():
    for steps in range(64, 385, 64):
        result = train("quadruped-walk", set=SHORT, keep_checkpoints=2, out="run", **SMALL | {"steps": steps})
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["320", "384", "best"]
    best = max(result.metrics, key=lambda row: row["episode_return"])
    assert ExportedPolicy("run/checkpoints/best").info["steps"] == best["steps"]
    assert evaluate("run/checkpoints/384", episodes=2) == evaluate("run", episodes=2)
    assert not Path("run/kept").exists()
    assert "stale" not in result.summary


def test_a_comparison_groups_seeds_and_names_what_differs(capsys):
    for name, seed, weight in (("a0", 0, 1), ("a1", 1, 1), ("<b>", 0, 5)):
        train("quadruped-walk", set=SHORT | {"rewards.tracking": weight}, seed=seed, out=name, **SMALL)
    assert main(["report", "a0", "<b>", "a1"]) == 0
    page = Path(capsys.readouterr().out.strip()).read_text()
    finals = [
        float([*csv.DictReader(Path(run, "metrics.csv").read_text().splitlines())][-1]["episode_return"])
        for run in ("a0", "a1")
    ]
    first, second = (row.split("<td")[1:] for row in re.findall(r"<tr><td.*?(?=<tr>|</tbody>)", page))
    assert first[:3] == [">1: a0, a1", ">rewards.tracking=1.0", " class=n>2"]
    assert float(first[3].partition(">")[2]) == pytest.approx(np.mean(finals), rel=0.01)
    assert second[0] == ">2: &lt;b&gt;"
    assert ('class="band c0"' in page, 'class="band c1"' in page) == (True, False)


def test_the_example_deploys_a_policy_from_its_onnx_file_as_the_task_runs_it():
    given = {
        f"observations.{name}.noise": 0 for name in ("angular_velocity", "gravity", "joint_position", "joint_velocity")
    }
    given |= {"observations.history": 2, "randomisations.encoder_bias": "off", "commands.velocity.every": 1e9}
    policy = train("quadruped-walk", set=given, out="run", **SMALL).policy
    Path("run/policy.onnx").rename("alone.onnx")
    example = Path(__file__).parents[2] / "examples/deploy.py"
    controller, task = load(f"{example}:Controller")("alone.onnx"), make(count=1, given=given)
    task.reset(np.arange(1))
    task.gait_phase[:], task.command[:] = 0, (0.5, 0, 0.2)
    for _ in range(20):
        action = policy(task.observe())
        readings = task.angular_velocity, task.gravity, task.joint_position, task.joint_velocity, task.command
        targets = controller.targets(*(reading[0] for reading in readings))
        np.testing.assert_allclose(targets, task.default_pose + 0.25 * action[0], atol=1e-6)
        task.step(action)
    controller = load(f"{example}:Controller")("alone.onnx")
    Path("scene.xml").write_text(QuadrupedWalk.default_robot().read_text().replace('name="floor"', 'conaffinity="1"'))
    _, data = load(f"{example}:simulate")(controller, "scene.xml", [0, 0, 0], seconds=1)
    assert 0.2 < data.qpos[2] < 0.3
    assert str(Path.cwd()) not in json.dumps(controller.info)


def test_policy_json_names_a_dict_observations_keys_in_their_order():
    class Keyed(gymnasium.Env):
        action_space = gymnasium.spaces.Box(-1, 1, (1,))
        observation_space = gymnasium.spaces.Dict(
            {
                "z": gymnasium.spaces.Box(0, 9, (2,)),
                "arm": gymnasium.spaces.Dict({"q": gymnasium.spaces.Box(0, 9, (1,))}),
            }
        )

        def reset(self, seed=None, options=None):
            return {"z": np.float32([1, 2]), "arm": {"q": np.float32([3])}}, {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    gymnasium.register("Keyed-v0", Keyed, disable_env_checker=True)
    source = find_task("Keyed-v0")
    layout = [(part["name"], part["size"]) for part in inspect_task(source)[1]["observation_layout"]]
    obs = Environments(source.open(1, np.random.default_rng(0))).obs[0].tolist()
    assert (layout, obs) == ([("arm/q", 1), ("z", 2)], [3, 1, 2])


def test_a_videos_arrow_points_where_the_command_does():
    from hybrid.rl.video import _draw

    task = make(count=1)
    task.reset(np.arange(1))
    task.sim.qpos[0, 3:7], task.command[:] = (np.sqrt(0.5), 0, 0, np.sqrt(0.5)), (1, 0, 0)
    task.sense()
    _draw(scene := mujoco.MjvScene(task.sim.model, 10), task.markers()[0])
    assert scene.geoms[0].mat[:, 2] == pytest.approx([0, 1, 0], abs=1e-6)
    assert scene.geoms[0].label == "command +1.0 +0.0 m/s +0.0 rad/s"
