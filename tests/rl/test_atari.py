"""Atari, against Gymnasium's own wrappers."""

import dataclasses
import importlib.util

import ale_py
import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from hybrid.cli.main import main
from hybrid.rl import evaluate, train
from hybrid.rl.tasks import atari
from hybrid.rl.tasks.catalogue import find_task
from hybrid.rl.tasks.environments import Environments

gymnasium.register_envs(ale_py)


def theirs(name, **options):
    return FrameStackObservation(AtariPreprocessing(gymnasium.make(name, frameskip=1, **options), noop_max=0), 4)


def ours(name, count=1, seed=0):
    return Environments(find_task(name).open(count, np.random.default_rng(seed)))


@pytest.fixture
def no_noops(monkeypatch):
    monkeypatch.setattr(atari, "_MOST_NOOPS", 0)


@pytest.fixture
def short_pong(monkeypatch):
    spec = gymnasium.spec("ALE/Pong-v5")
    short = dataclasses.replace(spec, id="ShortPong-v0", kwargs=spec.kwargs | {"max_num_frames_per_episode": 200})
    monkeypatch.setitem(gymnasium.registry, short.id, short)
    return short.id


@pytest.mark.usefixtures("no_noops")
@pytest.mark.parametrize("game", ["Pong", "Breakout", "SpaceInvaders"])
def test_two_whole_games_have_gymnasiums_frames_and_true_scores_and_clipped_rewards(game):
    name, rng = f"{game}NoFrameskip-v4", np.random.default_rng(0)
    env, envs = theirs(name), ours(name)
    for _ in range(2):
        (obs, _), rewards, is_over = env.reset(), [], False
        while not is_over:
            np.testing.assert_array_equal(envs.images["obs"][0], obs, strict=True)
            action = rng.integers(env.action_space.n, size=1)
            step, (obs, reward, is_over, _, _) = envs.step(action), env.step(action[0])
            assert (step.reward[0], step.terminated[0]) == (np.sign(reward), is_over)
            rewards.append(reward)
        assert envs.take_episodes()["episode_return"].tolist() == [sum(rewards)]
    assert game != "SpaceInvaders" or max(rewards) > 1


@pytest.mark.usefixtures("no_noops")
@pytest.mark.parametrize(("name", "is_sticky"), [("ALE/Pong-v5", True), ("PongNoFrameskip-v4", False)])
def test_actions_stick_if_the_id_says_so(name, is_sticky):
    envs = ours(name, count=2)
    for step in range(60):
        envs.step(np.full(2, 2 + step % 2))
    assert (not np.array_equal(*envs.images["obs"])) == is_sticky


def test_a_reset_leaves_the_other_games_alone_and_a_seed_repeats():
    disturbed, twin = ours("ALE/Pong-v5", count=2), ours("ALE/Pong-v5", count=2)
    for step in range(80):
        if step == 40:
            disturbed.task.reset(np.array([0]))
        for envs in (disturbed, twin):
            envs.step(np.full(2, 2 + step % 2))
    assert [np.array_equal(*pair) for pair in zip(disturbed.images["obs"], twin.images["obs"], strict=True)] == [
        False,
        True,
    ]


def test_the_limit_on_frames_truncates(short_pong):
    envs = ours(short_pong)
    steps = [envs.step(np.zeros(1, int)) for _ in range(110)]
    assert (sum(step.truncated[0] for step in steps), any(step.terminated[0] for step in steps)) == (2, False)
    assert all(42 <= length <= 50 for length in envs.take_episodes()["episode_length"])


def test_a_policy_is_trained_filmed_in_colour_and_runs_in_gymnasiums_env(short_pong, tmp_path):
    options = {"envs": 2, "horizon": 32, "executor": "inline", "cpus": 1, "gpus": 0, "quiet": True}
    policy = train(short_pong, steps=128, out=tmp_path / "run", **options).policy
    env = theirs("ALE/Pong-v5")
    (action,) = onnxruntime.InferenceSession(policy.path).run(["action"], {"obs": env.reset()[0][None]})[0]
    assert env.action_space.contains(action)
    assert policy.info["atari"]["repeat_action_probability"] == 0.25
    evaluate(tmp_path / "run", episodes=1, video=tmp_path / "pong.mp4")
    with imageio.get_reader(tmp_path / "pong.mp4") as reader:
        *_, last = (frame.astype(int) for frame in reader)
    assert last.shape == (210, 160, 3)
    np.testing.assert_allclose(last[100, 40], [144, 72, 17], atol=8)


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_without_the_extra_one_line_gives_the_install_command(name, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda module, *rest: None if module == "ale_py" else find(module, *rest)
    )
    assert main(["run", "rl", name]) == 2
    errors = capsys.readouterr().err
    assert 'pip install ".[atari]"' in errors and errors.count("\n") == 1
