import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.distributions import Normal

from hybrid.errors import UsageError
from hybrid.rl.checkpoint import Checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.learning import networks
from hybrid.rl.learning.actors import GaussianActor
from hybrid.rl.learning.appo import APPO
from hybrid.rl.learning.devices import choose_device
from hybrid.rl.learning.learner import Mode
from hybrid.rl.learning.ppo import PPO
from hybrid.rl.learning.team import Team
from hybrid.rl.rollout import Collector
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.classic import InvertedPendulum
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import ActionSpace
from hybrid.rl.tasks.task import Shapes, TaskSetup

SMALL = PPOSettings(envs=8, horizon=16, hidden=(16, 16), epochs=2, minibatches=2)


class Loop:
    def __init__(self, kind=PPO, task=None, seed=0, **settings):
        self.rng = np.random.default_rng(0)
        self.envs = Environments(task or InvertedPendulum(TaskSetup(SMALL.envs, self.rng)))
        shapes = Shapes(self.envs.obs_size, self.envs.obs.shape[1], self.envs.task.actions)
        self.learner = kind(shapes, dataclasses.replace(SMALL, envs=self.envs.task.count, **settings), seed)

    def rollout(self):
        return Collector(self.envs, SMALL, self.rng).collect(self.learner.policy(), self.learner.updates)

    def train(self, updates):
        return [self.learner.update([self.rollout()]) for _ in range(updates)]

    def samples(self, rollout):
        """Update on `rollout`, and return the samples that the update trained on."""
        compute, seen = self.learner.samples, []
        self.learner.samples = lambda batch: (seen.append(compute(batch)), seen[-1])[1]
        self.learner.update([rollout])
        (samples,) = seen
        return samples


@pytest.mark.parametrize("kind", [PPO, APPO])
def test_truncated_episode_bootstraps_from_final_observation(kind, counter):
    loop = Loop(kind, counter(2), gamma=0.5, lam=1.0)
    forward = loop.learner.critic.forward
    # 100 × steps so far, once normalised. The last term gives the critic's parameters a gradient.
    loop.learner.critic.forward = lambda obs: 100 * obs[..., 0] * 1.01 + 0 * forward(obs)
    targets = loop.samples(loop.rollout()).value_target
    # Environment 0 terminates at its third step. Environment 1 is cut off at its fifth, in a state worth 500.
    assert targets[:3, 0].tolist() == pytest.approx([1.75, 1.5, 1], abs=1e-3)
    assert targets[3:5, 1].tolist() == pytest.approx([1 + 0.5 * 251, 1 + 0.5 * 500], abs=1e-3)


def test_appo_ratio_is_impacts_and_it_trains_on_the_last_three_rollouts():
    loop = Loop(APPO, replay=3)
    stale = loop.rollout()
    loop.train(4)
    std = loop.learner.actor.log_std.detach().exp()
    samples = loop.samples(stale)
    assert samples.action.shape[1] == 3 * SMALL.envs

    newest = np.s_[:, SMALL.envs : 2 * SMALL.envs]  # The fifth round takes the second's place.
    np.testing.assert_array_equal(samples.action[newest], stale.action)
    target = Normal(samples.old_outputs[newest], std)
    pi_t, mu = target.log_prob(samples.action[newest]).sum(-1).exp(), torch.tensor(stale.log_prob).exp()
    assert (pi_t > mu).any() and (pi_t < mu).any()
    torch.testing.assert_close(1 / samples.anchor_log_prob[newest].exp(), (mu / pi_t).clamp(max=1) / mu)


def test_gaussian_formulas_match_torch_distributions():
    torch.manual_seed(0)
    (action, mean_p, mean_q), (log_std_p, log_std_q) = torch.randn(3, 50, 4), torch.randn(2, 4)
    p, q = Normal(mean_p, log_std_p.exp()), Normal(mean_q, log_std_q.exp())
    actor = GaussianActor((1,), ActionSpace.between([-1] * 4, [1] * 4), SMALL).requires_grad_(False)
    actor.log_std.copy_(log_std_p)
    torch.testing.assert_close(actor.log_prob(action, mean_p), p.log_prob(action).sum(-1))
    actor.begin_update()
    actor.log_std.copy_(log_std_q)
    expected = torch.distributions.kl_divergence(p, q).sum(-1).mean()
    torch.testing.assert_close(actor.kl_divergence(mean_p, mean_q), expected)


def test_normaliser_matches_the_moments_of_all_its_data():
    data = torch.randn(300, 3) * torch.tensor([1, 10, 100]) + torch.arange(300)[:, None]
    normaliser = networks.Normaliser(3)
    for part in data.split(70):
        normaliser.update(part)
    torch.testing.assert_close(
        (normaliser.variance, normaliser.mean), torch.var_mean(data, 0, correction=0), rtol=1e-4, atol=0
    )


def test_rescaling_the_critic_keeps_its_predictions():
    critic, obs = networks.Critic((3, 8), "tanh"), torch.randn(20, 3)
    before, targets = critic(obs), 40 + 7 * torch.randn(1000)
    critic.rescale(targets, Team())
    torch.testing.assert_close(critic(obs), before, atol=1e-4, rtol=0)
    assert critic.scale.item() == pytest.approx(targets.std(correction=0).item(), rel=1e-4)


@pytest.mark.parametrize("activation", ["tanh", "elu"])
def test_numpy_and_onnx_policies_equal_the_trained_actor_with_its_normaliser(activation):
    loop = Loop(activation=activation, learning_rate=1e-2, target_kl=0)
    loop.train(5)
    learner, rollout = loop.learner, loop.rollout()
    with torch.no_grad():
        mean = learner.actor(learner.normaliser(torch.tensor(rollout.obs[:-1])))
        log_prob = learner.actor.log_prob(torch.tensor(rollout.action), mean)
        np.testing.assert_allclose(rollout.log_prob, log_prob, atol=1e-4)
        obs = np.concatenate([rollout.obs[0], 100 * rollout.obs[1]])
        # So that the bounds matter to half of the actions.
        typical = learner.actor(learner.normaliser(torch.tensor(obs))).abs().median()
        for parameter in learner.actor.mean.head.parameters():
            parameter /= typical
        expected = (3 * learner.actor(learner.normaliser(torch.tensor(obs)))).clamp(-3, 3)

    policy = learner.policy()
    onnx.checker.check_model(policy.to_onnx(), full_check=True)
    (exported,) = onnxruntime.InferenceSession(policy.to_onnx()).run(["action"], {"obs": obs})
    assert expected.abs().max() == 3 and expected.abs().min() < 3
    np.testing.assert_allclose(exported, expected, atol=1e-4)
    np.testing.assert_allclose(policy(obs), expected, atol=1e-4)


def test_restored_learner_makes_exactly_the_update_that_the_original_does():
    loop, fresh = Loop(), Loop()
    loop.train(3)
    saved = Checkpoint("cpu", loop.learner.state(), (), np.zeros(0), {}).to_bytes()
    fresh.learner.restore(Checkpoint.from_bytes(saved).learner)
    assert fresh.learner.learning_rate == loop.learner.learning_rate != SMALL.learning_rate

    rollout = loop.rollout()
    assert fresh.learner.update([rollout]) == loop.learner.update([rollout])
    np.testing.assert_equal(fresh.learner.state(), loop.learner.state())


def test_update_that_is_not_finite_is_skipped_and_training_goes_on():
    loop = Loop()
    loop.train(1)
    before, rollout = loop.learner.state(), loop.rollout()
    rollout.obs[3, 3] = np.nan
    assert loop.learner.update([rollout])["skipped_steps"] == 4
    np.testing.assert_equal(loop.learner.state() | {"updates": 1}, before)
    assert loop.train(1)[0]["skipped_steps"] == 0


@pytest.mark.parametrize(("target_kl", "factor"), [(50.0, 1.1**4), (1e-30, 1.1**-3), (0.0, 1.0)])
def test_learning_rate_follows_the_kl_divergence(target_kl, factor):
    # The first of the four steps sees a divergence of nothing, give or take rounding.
    (figures,) = Loop(target_kl=target_kl).train(1)
    assert figures["learning_rate"] == pytest.approx(1e-3 * factor, rel=0.11 if factor < 1 else 1e-9)


def test_mixed_precision_gives_nearly_the_same_update():
    plain, mixed = Loop(), Loop()
    mixed.learner.use(Mode(bfloat16=True))
    ours, theirs = plain.train(1)[0], mixed.train(1)[0]
    assert ours["value_loss"] != theirs["value_loss"] == pytest.approx(ours["value_loss"], rel=0.02)


def test_objective_compiles_as_one_graph():
    # Tracing is what our code can break. Generating machine code as well would take half a minute.
    plain, compiled = Loop(), Loop()
    compiled.learner.objective = torch.compile(compiled.learner.loss, backend="aot_eager", fullgraph=True)
    assert compiled.train(2)[1] == pytest.approx(plain.train(2)[1], rel=1e-3)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_a_device_that_torch_cannot_use_is_refused_not_replaced():
    assert choose_device(RLConfig(task="any"), granted_gpu=False) == "cpu"
    with pytest.raises(UsageError, match=r"cannot use the GPU.*--gpus 0"):
        choose_device(RLConfig(task="any"), granted_gpu=True)
    for device in ("cuda", "rocm", "mps", "xpu"):
        with pytest.raises(UsageError, match=f"cannot use --device {device}"):
            choose_device(RLConfig(task="any", device=device), granted_gpu=False)
