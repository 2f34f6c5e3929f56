"""Whole runs, through `train` and the command line."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hybrid.cli.main import main
from hybrid.errors import HybridError, UsageError
from hybrid.rl import evaluate, train
from hybrid.rl.checkpoint import Checkpoint, read_checkpoint
from hybrid.rl.metrics import COLUMNS

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "reacher.py"
INLINE = {"executor": "inline", "quiet": True, "gpus": 0}
PENDULUM = "InvertedPendulum-v5"


def gymnasium_return(path, env_id):
    session, env = onnxruntime.InferenceSession(path), gymnasium.make(env_id)
    obs, total, done = env.reset(seed=0)[0], 0.0, False
    while not done:
        (action,) = session.run(["action"], {"obs": obs[None].astype(np.float32)})[0]
        obs, reward, terminated, truncated, _ = env.step(action)
        total, done = total + reward, terminated or truncated
    return total


def column(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def tensorboard_steps(folder):
    return [event.step for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("updates")]


def replay_of(folder):
    return Checkpoint.from_bytes((folder / "state/learn.bin").read_bytes()).learner["replay/rows"]


def assert_balances(result):
    assert gymnasium_return(result.policy.path, PENDULUM) == evaluate(result.folder, episodes=4).episode_return == 1000


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_learns_to_balance_in_gymnasiums_own_env_on_ray(algo, tmp_path, ray_cluster):
    # In lock-step, which is PPO's default, a run repeats from its seed.
    options = {"algo": algo, "collectors": 2, "out": tmp_path, "quiet": True, "gpus": 0}
    assert_balances(result := train(PENDULUM, **options, **({"max_lag": 0} if algo == "appo" else {})))
    assert max(column(tmp_path, "policy_lag")) == 0
    assert column(tmp_path, "steps") == tensorboard_steps(tmp_path) == list(range(1024, result.steps + 1, 1024))
    assert set(result.metrics[-1]) < set(COLUMNS)


@pytest.mark.parametrize("algo", ["fastsac", "flashsac"])
def test_off_policy_run_learns_to_balance_on_ray_and_resumes_with_no_dip(algo, tmp_path, ray_cluster):
    # In lock-step a run repeats from its seed.
    options = {"algo": algo, "max_lag": 0, "collectors": 1, "out": tmp_path, "quiet": True, "gpus": 0}
    assert_balances(first := train(PENDULUM, **options))
    assert set(first.metrics[-1]) < set(COLUMNS)
    stored = replay_of(tmp_path)
    assert len(stored) == first.steps

    resumed = train(PENDULUM, steps=first.steps + 2000, **options | INLINE)
    assert_balances(resumed)
    assert column(tmp_path, "steps") == tensorboard_steps(tmp_path)
    np.testing.assert_array_equal(replay_of(tmp_path)[: len(stored)], stored)
    before, last, after = *first.metrics[-2:], resumed.metrics[len(first.metrics)]
    # No second warm-up, and the critics see what they are used to.
    assert after["gradient_steps"] - last["gradient_steps"] == last["gradient_steps"] - before["gradient_steps"]
    for name in ("value_loss", "q", "temperature", "learning_rate"):
        assert after[name] == pytest.approx(last[name], rel=0.2)


@pytest.mark.parametrize(("algo", "steps"), [("appo", 30_000), ("fastsac", 8000)])
def test_collectors_run_ahead_within_their_lag(algo, steps, tmp_path, ray_cluster):
    train(PENDULUM, algo=algo, steps=steps, out=tmp_path, quiet=True, gpus=0)
    assert 0 < np.mean(column(tmp_path, "policy_lag")) <= max(column(tmp_path, "policy_lag")) <= 3


def test_a_dry_run_and_force_leave_a_policy_alone(tmp_path, capsys):
    train(PENDULUM, steps=1024, out=tmp_path, **INLINE)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    train(PENDULUM, steps=4096, out=tmp_path, dry_run=True, **INLINE)
    assert capsys.readouterr().out == "would train from step 1,024 to 4,096\n"
    with pytest.raises(UsageError, match="--force would replace a trained policy"):
        train(PENDULUM, out=tmp_path, force=True, **INLINE)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_ppo_repeats_from_a_seed_under_either_executor(tmp_path, ray_cluster):
    def policy(name, **options):
        settings = INLINE | {"steps": 5000, "collectors": 2, "out": tmp_path / name} | options
        return train(PENDULUM, **settings).policy.path.read_bytes()

    assert policy("a", seed=1) == policy("b", seed=1, executor="ray") != policy("c", seed=2)


def test_resume_goes_on_with_the_optimiser_the_normaliser_and_the_curve(tmp_path):
    first = train(PENDULUM, steps=4096, out=tmp_path, **INLINE)
    policy = first.policy.path.read_bytes()
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("99999,a row that a crash left beyond the checkpoint\n")
    again = train(PENDULUM, steps=4096, out=tmp_path, **INLINE)
    assert (again.steps, again.policy.path.read_bytes()) == (4096, policy)

    longer = train(PENDULUM, steps=6144, out=tmp_path, **INLINE)
    assert longer.metrics[:4] == first.metrics
    assert column(tmp_path, "steps") == tensorboard_steps(tmp_path) == [1024, 2048, 3072, 4096, 5120, 6144]
    assert column(tmp_path, "seconds") == sorted(column(tmp_path, "seconds"))
    state = safetensors.numpy.load_file(tmp_path / "state" / "learn.bin")
    assert state["learner/modules/normaliser.count"] == 6144
    assert state["learner/adam/actor.log_std/step"] == 6 * 20


@pytest.mark.parametrize(
    ("change", "message"),
    [({"task": "Hopper-v5"}, "task"), ({"algo": "appo"}, "algorithm"), ({"hidden": "32,32"}, "network")],
)
def test_folder_of_another_task_algorithm_or_network_is_refused_untouched(tmp_path, change, message):
    options = {"task": PENDULUM, "steps": 1, "out": tmp_path, **INLINE}
    train(**options)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=f"holds a run with {message}"):
        train(**options | change)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_damaged_checkpoint_is_refused_and_kept(tmp_path):
    train(PENDULUM, steps=1, out=tmp_path, **INLINE)
    path = tmp_path / "state" / "learn.bin"
    path.write_bytes(damaged := path.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"checkpoint in .* is damaged"):
        train(PENDULUM, steps=5000, out=tmp_path, **INLINE)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("stop", "algo", "executor"), [(signal.SIGINT, "ppo", "inline"), (signal.SIGTERM, "fastsac", "ray")]
)
def test_signal_leaves_a_checkpoint_and_a_policy_that_match_the_curve_and_resume(tmp_path, stop, algo, executor):
    command = ["run", "rl", PENDULUM, "--algo", algo, "--steps", "1e9", "--executor", executor, "--gpus", "0"]
    command += ["--out", str(tmp_path)]
    program = "import sys; from hybrid.cli.main import main; sys.exit(main(sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", program, *command], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not ((tmp_path / "metrics.csv").exists() and column(tmp_path, "value_loss")):
            time.sleep(0.05)
        process.send_signal(stop)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors
    steps = json.loads((tmp_path / "policy.json").read_text())["steps"]
    assert steps == read_checkpoint(tmp_path).rows()[-1]["steps"] == column(tmp_path, "steps")[-1] > 0
    curve = column(tmp_path, "steps")
    train(PENDULUM, algo=algo, steps=steps + 1, out=tmp_path, **INLINE)
    assert column(tmp_path, "steps") == [*curve, steps + curve[0]]


def test_time_limit_and_target_return_end_a_run(tmp_path):
    timed = train(PENDULUM, time_limit=0.3, out=tmp_path / "a", **INLINE)
    seconds = [0.0] + [row["seconds"] for row in timed.metrics]
    assert seconds[-2] < 0.3 <= seconds[-1]
    returns = [row["episode_return"] for row in train(PENDULUM, target_return=25, out=tmp_path / "b", **INLINE).metrics]
    assert max(returns[:-1]) < 25 <= returns[-1]


@pytest.mark.parametrize("algo", ["ppo", "fastsac"])
def test_collector_that_raises_ends_the_run_with_its_traceback(tmp_path, algo, guessing_game):
    def fault():
        raise ZeroDivisionError("the reward divides by the distance")

    with pytest.raises(HybridError, match=r"(?s)in step.*the reward divides by the distance"):
        train(guessing_game(fault), algo=algo, out=tmp_path, **INLINE)


def test_collector_that_dies_is_replaced_and_learning_goes_on(tmp_path, ray_cluster, guessing_game):
    def fault():
        if (tmp_path / "run" / "metrics.csv").exists() and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    task = guessing_game(fault)
    result = train(task, steps=20_000, horizon=16, collectors=2, out=tmp_path / "run", quiet=True, gpus=0)
    assert (tmp_path / "died").exists()
    assert result.policy(np.array([[-0.5], [0.5]]))[:, 0] == pytest.approx([-0.5, 0.5], abs=0.15)
    assert evaluate(tmp_path / "run", task=task).episode_return > -0.05


def test_rollouts_that_cannot_fit_in_memory_are_refused_before_they_start(tmp_path):
    with pytest.raises(UsageError, match="memory"):
        train("Humanoid-v5", envs=65_536, horizon=65_536, out=tmp_path, **INLINE)


def test_example_task_trains_and_is_scored_from_another_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLE.parent)
    flags = [
        "--executor",
        "inline",
        "--gpus",
        "0",
        "--steps",
        "80000",
        "--horizon",
        "16",
        "--gamma",
        "0.9",
        "--out",
        str(tmp_path),
    ]
    assert main(["run", "rl", "reacher.py:Reach", *flags]) == 0
    assert capsys.readouterr().out.endswith(f"{tmp_path / 'policy.onnx'}\n")
    monkeypatch.chdir(tmp_path)
    assert main(["eval", ".", "--task", f"{EXAMPLE}:Reach"]) == 0
    report = dict(line.split(":") for line in capsys.readouterr().out.splitlines())
    assert float(report["distance"]) < 0.5 * column(tmp_path, "distance")[0]


def test_other_gymnasium_env_goes_through_the_adapter(tmp_path):
    result = train("Pendulum-v1", envs=4, horizon=200, steps=1600, out=tmp_path, **INLINE)
    assert result.metrics[-1]["episode_length"] == 200
    assert (result.policy.info["action_low"], result.policy.info["control_hertz"]) == ([-2], 20)
    assert evaluate(tmp_path, episodes=2).survival == 1


def test_quadruped_improves_and_its_policy_runs_on_both_backends(tmp_path):
    untrained = train("quadruped-walk", steps=1, out=tmp_path, **INLINE)
    assert untrained.policy.info["control_hertz"] == 50

    def error(**options):
        return evaluate(tmp_path, episodes=12, **options).measures["velocity_error"]

    before = error()
    train("quadruped-walk", steps=300_000, horizon=16, out=tmp_path, **INLINE)
    assert (after := error()) < 0.9 * before
    pytest.importorskip("motrixsim")
    assert after != error(backend="motrix") == pytest.approx(after, rel=0.4)


def test_video_shows_motion_without_a_display(tmp_path, monkeypatch):
    import imageio.v2 as imageio

    monkeypatch.delenv("DISPLAY", raising=False)
    train(f"{EXAMPLE}:Reach", steps=20_000, out=tmp_path / "run", **INLINE)
    path = tmp_path / "-my video: 1.mp4"
    try:
        evaluate(tmp_path / "run", task=f"{EXAMPLE}:Reach", video=path, episodes=1)
    except UsageError as error:
        assert "apt install" in str(error)
        pytest.skip(str(error))
    with imageio.get_reader(path) as reader:
        frames = [frame.astype(int) for frame in reader]
    assert len(frames) == 25
    assert (np.abs(frames[0] - frames[-1]) > 30).sum() > 500
