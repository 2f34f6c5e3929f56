"""Discrete actions and their masks."""

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from torch.distributions import Categorical, kl_divergence

from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.rl import DiscreteActions, evaluate, train
from hybrid.rl.learning.ppo import PPO
from hybrid.rl.rollout import exploration_noise
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.task import Shapes

INLINE = {"executor": "inline", "cpus": 1, "gpus": 0, "quiet": True}
SMALL = {"envs": 16, "horizon": 16, "epochs": 4, "minibatches": 2, "learning_rate": 1e-2, "target_kl": 0, **INLINE}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def register(monkeypatch):
    def named(make):
        monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", make, disable_env_checker=True))
        return "Own-v0"

    return named


class Echo(gymnasium.Env):
    """Pays for each part of the action that equals the observation's."""

    def __init__(self, space):
        self.action_space = self.observation_space = space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.wanted = self.observation_space.sample()
        return self.wanted, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.wanted, float(np.mean(action == self.wanted)), True, False, {}


class Auction(gymnasium.Env):
    """The highest bid that is allowed pays most. A forbidden one is an error."""

    action_space = spaces.Discrete(5)
    observation_space = spaces.Discrete(1)

    def __init__(self, place):
        self.place = place
        if place == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(5))
        if place == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.integers(2, size=5, dtype=np.int8) | np.int8([1, 0, 0, 0, 0])
        return self.told(self.mask)

    def told(self, mask):
        named = {"action_mask": mask}
        return named if self.place == "observation" else 0, named if self.place == "info" else {}

    def step(self, action):
        assert self.mask[action]
        obs, info = self.told(0 * self.mask)
        return obs, float(action == np.flatnonzero(self.mask)[-1]), True, False, info


@pytest.mark.parametrize(
    ("space", "algo"),
    [
        (spaces.Discrete(3, start=-1), "ppo"),
        (spaces.MultiDiscrete([2, 4, 1], start=[5, 0, 2]), "appo"),
        (spaces.MultiDiscrete([[2, 3], [3, 2]]), "ppo"),
        (spaces.MultiBinary(3), "ppo"),
    ],
    ids=str,
)
def test_each_kind_of_action_is_learnt_and_exported_as_the_env_takes_it(space, algo, register):
    # At a higher rate, some seeds become sure of a wrong choice before they have tried the right one.
    settings = SMALL | {"learning_rate": 3e-3}
    training = train(register(lambda: Echo(space)), algo=algo, steps=4096, out="run", **settings)
    onnx.checker.check_model(training.policy.path, full_check=True)
    wanted = np.array([space.sample() for _ in range(20)])
    obs = np.float32([spaces.flatten(space, each) for each in wanted])
    (action,) = onnxruntime.InferenceSession(training.policy.path).run(["action"], {"obs": obs})
    np.testing.assert_array_equal(action, wanted.astype(np.int64), strict=True)
    assert space.contains(training.policy(obs[0]))
    assert evaluate("run").episode_return == 1


@pytest.mark.parametrize("place", ["info", "observation", "method"])
def test_a_masked_action_is_never_taken_in_training_or_by_the_exported_policy(place, register):
    policy = train(register(lambda: Auction(place)), steps=4096, out="run", **SMALL).policy
    assert evaluate("run", episodes=50).episode_return == 1
    obs = np.zeros(policy.info["observation_size"])
    assert [policy({"obs": obs, "action_mask": mask}) for mask in np.eye(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(UsageError, match="takes a dict of obs, action_mask"):
        policy(obs)


@pytest.mark.parametrize(
    ("mask", "message"), [([0] * 5, "Own-v0: the action mask allows no action"), ([1] * 4, "each of the 5 choices")]
)
def test_a_mask_that_cannot_be_acted_on_is_refused(mask, message, register):
    class Faulty(Auction):
        def told(self, _):
            return 0, {"action_mask": np.array(mask)}

    with pytest.raises(UsageError, match=message):
        train(register(lambda: Faulty("info")), **SMALL)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 3, (2,), int), spaces.Tuple([spaces.Discrete(2)]), spaces.Discrete(10**5)]
)
def test_other_actions_are_refused(space, register):
    with pytest.raises(UsageError, match=r"must be a Box of floats, Discrete|too many"):
        train(register(lambda: Echo(space)), **SMALL)


def test_sampling_and_formulas_match_torch_distributions():
    actions, count = DiscreteActions([4, 2]), 20_000
    learner = PPO(Shapes(1, 1, actions, is_masked=True), PPOSettings(hidden=(4,)), seed=0)
    actor, logits = learner.actor.requires_grad_(False), torch.tensor([0.3, 9.0, -1.0, 1.0, 0.5, -0.5])
    obs, mask = torch.zeros(count, 1), torch.tensor([True, False, True, True, True, True]).expand(count, -1)
    uniform = actor(obs, mask)
    actor.logits.head.bias.copy_(logits)
    first, second = (Categorical(logits=part) for part in logits.where(mask[0], -torch.inf).split([4, 2]))

    noise = exploration_noise(actions, count, 1, np.random.default_rng(0))()
    action, log_prob = learner.policy().explore(obs.numpy(), noise, mask.numpy())
    action, outputs = torch.tensor(action), actor(obs, mask)
    joint = np.bincount(2 * action[:, 0] + action[:, 1], minlength=8) / count
    np.testing.assert_allclose(joint, torch.outer(first.probs, second.probs).flatten(), atol=0.01)
    expected = first.log_prob(action[:, 0]) + second.log_prob(action[:, 1])
    np.testing.assert_allclose([log_prob, actor.log_prob(action, outputs)], [expected] * 2, atol=1e-5)
    torch.testing.assert_close(actor.entropy(outputs), first.entropy() + second.entropy())
    divergence = kl_divergence(Categorical(mask[0, :4].float()), first) + kl_divergence(
        Categorical(torch.ones(2)), second
    )
    torch.testing.assert_close(actor.kl_divergence(uniform, outputs), divergence)


def test_a_runs_own_config_resumes_it_and_its_report_draws_the_entropy(tmp_path):
    train("CartPole-v1", steps=512, out="run", **SMALL)
    assert main(["run", "rl", "--config", "run/config.yaml", "--out", "run", "--steps", "768"]) == 0
    assert len((tmp_path / "run/metrics.csv").read_text().splitlines()) == 1 + 3
    assert "Entropy" in (tmp_path / "run/report.html").read_text()


@pytest.mark.long
def test_cartpole_is_solved_with_default_settings():
    session = onnxruntime.InferenceSession(train("CartPole-v1", out="run", **INLINE).policy.path)
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    for seed in range(10):
        obs, info = env.reset(seed=seed)
        while "episode" not in info:
            obs, *_, info = env.step(session.run(["action"], {"obs": obs[None]})[0][0])
    assert np.mean(env.return_queue) >= 475
