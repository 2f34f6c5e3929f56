"""Mistakes, and what is said about them."""

import dataclasses
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.rl import RLConfig
from hybrid.rl.settings import PPOSettings, SACSettings
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.environments import Environments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("halfcheetah", 'did you mean "HalfCheetah-v5"'),
        ("CartPole-v1 --algo fastsac", "discrete actions, which CartPole-v1 has: use --algo ppo or appo"),
        ("CarRacing-v3 --algo flashsac", "images, which CarRacing-v3 has: use --algo ppo or appo"),
        ("CartPole-v1 --initial-std 1", "--initial-std is for continuous actions"),
        ("CartPole-v1 --channels 8,8,8", "--channels is for a task with images"),
        ("CartPole-v1 --inference torch", "--inference is for a task with images"),
        ("ALE/Pong-v5 --channels 8,8", "give three widths"),
        ("ALE/Pongg-v5", 'did you mean "ALE/Pong-v5"'),
        ("Pong-v4", "use ALE/Pong-v5"),
        ("no_such_package:Env-v0", "No module named 'no_such_package'"),
        ("task.py", "task.py:MyTask"),
        ("missing.py:Walk", "missing.py"),
        ("go2-walk --robot missing.xml", "missing.xml: no such file"),
        ("Hopper-v5 --robot robot.xml", "Hopper-v5 has a fixed model"),
        ("Hopper-v5 --steps 0", "--steps 0: must be at least 1"),
        ("Hopper-v5 --gamma 1.5", "--gamma 1.5: must be at most 1"),
        ("Hopper-v5 --hidden 64,0", "--hidden 0"),
        ("Hopper-v5 --envs 1e9", "at most 65,536"),
        ("Hopper-v5 --envs 2 --collectors 3", "more than the 2 environments"),
        ("Hopper-v5 --envs 1 --horizon 2", "--minibatches 4"),
        ("Hopper-v5 --replay 3", "--algo appo"),
        ("Hopper-v5 --tau 0.1", "--tau belongs to fastsac and flashsac"),
        ("Hopper-v5 --algo fastsac --epochs 2", "--epochs belongs to ppo and appo"),
        ("Hopper-v5 --algo fastsac --replay 50", "--replay-size"),
        ("Hopper-v5 --algo flashsac --critic-hidden 64,32", "one width"),
        ("Hopper-v5 --algo fastsac --replay-size 1e11", "--replay-size 100000000000: the buffer takes 10,058.3 GiB"),
        ("Hopper-v5 --learners 2 --executor inline", "--learners 2 needs Ray"),
        ("Hopper-v5 --learners 2 --collectors 3", "a multiple of --learners 2"),
        ("Hopper-v5 --learners 3 --algo fastsac --batch 256", "--batch 256"),
        ("Hopper-v5 --device cuda --gpus 0", "contradicts"),
        ("Hopper-v5 --kernels plain --compile on", "contradicts"),
    ],
)
def test_mistake_gets_one_line_and_no_run_folder(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "rl", *arguments.split()]) == 2
    errors = capsys.readouterr().err
    assert message in errors and errors.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "policy.onnx: No such file"),
        ({"policy.onnx": "", "policy.json": "{"}, "policy.json: not valid JSON"),
        ({"policy.onnx": "", "policy.json": "[]"}, '"format_version" is missing'),
    ],
)
def test_eval_of_a_folder_with_no_usable_policy(files, message, tmp_path, capsys):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(["eval", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("observe", lambda self: np.zeros(self.count), r"observe\(\) must be an array of shape \(count, n\)"),
        ("step", lambda self, action: np.zeros(self.count), "must return two arrays"),
        ("step", lambda self, action: (action, action[:, 0] > 0), r"the reward .* shape \(3, 1\)"),
        ("step", lambda self, action: (action[:, 0], False), "terminated .* a bool"),
        ("step", lambda self, action: (action[:, 0], action[:, 0]), "array of bool"),
        ("measures", lambda self: {"steps": np.zeros(self.count)}, "cannot be called 'steps'"),
    ],
)
def test_task_that_breaks_the_interface_is_told_where(counter, method, replacement, message):
    with pytest.raises(UsageError, match=message):
        inspect_task(find_task(type("Mine", (type(counter(1)),), {method: replacement})))


def test_adapter_matches_the_env_that_it_wraps():
    envs = Environments(find_task("Pendulum-v1").open(1, np.random.default_rng(0)))
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=int(np.random.default_rng(0).integers(2**31)))
    for action in np.random.default_rng(1).uniform(-2, 2, (200, 1, 1)).astype(np.float32):
        step, (obs, reward, _, truncated, _) = envs.step(action), env.step(action[0])
        assert (step.reward[0], step.truncated[0], step.terminated[0]) == (reward, truncated, False)
        np.testing.assert_array_equal(step.final_obs[0] if truncated else envs.obs[0], obs)
    assert truncated


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
@pytest.mark.parametrize(("algo", "kind"), [("appo", PPOSettings), ("fastsac", SACSettings), ("flashsac", SACSettings)])
def test_every_hyperparameter_can_be_overridden(algo, kind, preset):
    unusual = {int: 7, float: 0.123, tuple: (9, 9, 9), str: "elu"}
    wanted = {name: unusual[type(value)] for name, value in dataclasses.asdict(kind()).items()}
    assert RLConfig(task="go2-walk", algo=algo, **wanted).settings(preset) == kind(**wanted)


def test_importing_the_package_loads_no_framework():
    heavy = {"torch", "mujoco", "ray", "gymnasium", "onnx", "onnxruntime"}
    program = f"import sys, hybrid.rl, hybrid.rl.command, hybrid.cli.eval; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("algo", ["ppo", "appo", "fastsac", "flashsac"])
@pytest.mark.parametrize("task", ["InvertedPendulum-v5", "Hopper-v5", "HalfCheetah-v5", "go2-walk"])
def test_the_gpu_preset_keeps_a_tasks_tuning_and_enough_rounds_on_any_machine(task, algo):
    config = RLConfig(task=task, algo=algo)
    tuned = config.settings("cpu")
    least_rounds = min(tuned.steps // (tuned.envs * tuned.horizon), 500)
    for cores in (1, 16, 256):
        settings = config.settings("gpu", cores)
        for name in ("gamma", "lam", "horizon", "initial_std", "short_episodes", "n_step", "update_ratio"):
            assert getattr(settings, name, None) == getattr(tuned, name, None)
        assert min(cores, 10) <= settings.envs // tuned.envs <= cores
        assert settings.steps // (settings.envs * settings.horizon) >= least_rounds
    assert RLConfig(task=task, algo=algo, steps=10_000).settings("gpu", 256).envs == tuned.envs
