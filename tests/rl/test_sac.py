"""FastSAC and FlashSAC, without the engine."""

import copy
import dataclasses
import math
from operator import mul

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from hybrid.errors import UsageError
from hybrid.rl.checkpoint import Checkpoint
from hybrid.rl.init import Init
from hybrid.rl.learning.distributions import project, squashed_sample
from hybrid.rl.learning.fastsac import FastSAC
from hybrid.rl.learning.flashsac import FlashSAC
from hybrid.rl.learning.learner import Mode
from hybrid.rl.learning.replay import Replay, Transitions, transition_columns
from hybrid.rl.rollout import Collector
from hybrid.rl.settings import SACSettings
from hybrid.rl.tasks.classic import Hopper
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import ActionSpace
from hybrid.rl.tasks.task import Shapes, TaskSetup

SMALL = SACSettings(
    envs=4, horizon=8, hidden=(8, 8), critic_hidden=(16,), atoms=21, batch=32, warmup=32, replay_size=100, actor_every=2
)
both = pytest.mark.parametrize("kind", [FastSAC, FlashSAC])


class Loop:
    def __init__(self, kind, task=None, **changes):
        rng = np.random.default_rng(0)
        settings = dataclasses.replace(SMALL, **{"update_ratio": 0.5, "n_step": 1} | changes)
        envs = Environments(task or Hopper(TaskSetup(settings.envs, rng)))
        self.collector = Collector(envs, settings, rng)
        self.learner = kind(Shapes(envs.obs_size, envs.obs.shape[1], envs.task.actions), settings, seed=0)

    def rollout(self):
        return self.collector.collect(self.learner.policy(), self.learner.updates)

    def train(self, updates):
        return [self.learner.update([self.rollout()]) for _ in range(updates)]

    def output(self, network, obs, *more):
        """In evaluation mode."""
        obs = torch.as_tensor(obs, dtype=torch.float32)
        with torch.no_grad():
            if isinstance(self.learner, FastSAC):
                return network(torch.cat([self.learner.normaliser(obs), *more], dim=1))
            return network(torch.cat([obs, *more], dim=1), False)


def test_projection_is_the_triangular_kernel_of_bellemare():
    rng = np.random.default_rng(0)
    probabilities, atoms = rng.dirichlet(np.ones(11), (2, 40)), np.linspace(-5, 5, 11)
    shift, discount = rng.uniform(-7, 7, 40), rng.uniform(0, 1, 40)
    # Exactly on atoms, exactly at both ends, and a termination: where floor and ceiling agree, mass is often lost.
    shift[:4], discount[:4] = [1, 5, -5, 0.25], [1, 0, 0, 0]
    expected = np.zeros_like(probabilities)
    for critic, row, source, target in np.ndindex(2, 40, 11, 11):
        moved = np.clip(shift[row] + discount[row] * atoms[source], -5, 5)
        expected[critic, row, target] += max(0, 1 - abs(moved - atoms[target])) * probabilities[critic, row, source]
    projected = project(*map(torch.tensor, (probabilities, shift, discount)), limit=5)
    np.testing.assert_allclose(projected, expected, atol=1e-12)


def test_squashed_log_probability_matches_torch_distributions_and_survives_saturation():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 50, 4, dtype=torch.float64) * 0.7
    action, log_prob = squashed_sample(mean, log_std, noise)
    oracle = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_prob, oracle.log_prob(action).sum(-1))
    # 1 − tanh²u is 4e⁻²ᵘ this far out, although in floats it is 0.
    _, far = squashed_sample(torch.tensor([[40.0]]), torch.zeros(1, 1), torch.zeros(1, 1))
    assert far.item() == pytest.approx(-0.5 * math.log(2 * math.pi) - math.log(4) + 80)


def test_flashsac_projects_its_weights_after_each_step():
    projected, free = (
        Loop(FlashSAC, actor_every=1, update_ratio=1 / 8),
        Loop(FlashSAC, actor_every=1, update_ratio=1 / 8),
    )
    for loop in (projected, free):
        loop.train(4)
    # Only the critics' step comes before any projection, so theirs are the weights that can be compared.
    free.learner.constrain = lambda network: None
    for loop in (projected, free):
        loop.train(1)

    def expected(name, value):
        if name.endswith(("affine", "output_norm.weight")):
            return value * np.sqrt(value.shape[-1] / np.sum(value**2))
        return value if value.ndim == 1 else value / np.sqrt(np.sum(value**2, axis=1, keepdims=True))

    moved = 0
    for name, value in free.learner.critics.named_parameters():
        raw, ours = value.detach().numpy(), projected.learner.critics.get_parameter(name).detach().numpy()
        np.testing.assert_allclose(ours, expected(name, raw), atol=1e-6, err_msg=name)
        moved += not np.allclose(ours, raw, atol=1e-6, rtol=0)
    assert moved >= 12
    for name, value in projected.learner.actor.named_parameters():
        np.testing.assert_allclose(value.detach(), expected(name, value.detach().numpy()), atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("kind", "targets", "q"), [(FastSAC, [1.0, 3.0], 2.0), (FlashSAC, [1.0, 1.0], 1.0)])
def test_fastsac_keeps_its_critics_apart_and_flashsac_trusts_the_lower(kind, targets, q):
    learner = Loop(kind, temperature=0.1, atoms=41).learner
    for networks in (learner.critics, learner.targets):
        for network, value in zip(networks, (1, 3), strict=True):
            network.head.weight.data.zero_()
            network.head.bias.data = 100.0 * ((learner.atoms - value).abs() < 1e-3)
    batch = learner.replay.split(torch.rand(32, learner.replay.width))._replace(discount=torch.arange(32) % 2 / 2)
    seen, act = {}, learner.act
    learner.act = lambda *arguments: seen.setdefault("act", act(*arguments))
    learner.cross_entropy = lambda logits, target: seen.update(mean=target.expand_as(logits) @ learner.atoms)
    learner.critic_loss(batch, torch.randn(32, 3))
    log_prob = seen["act"][1]
    soft_values = torch.tensor(targets)[:, None] - 0.1 * log_prob
    torch.testing.assert_close(seen["mean"], batch.reward + batch.discount * soft_values, atol=1e-4, rtol=0)
    _, (policy_loss, _) = learner.actor_loss(batch, torch.randn(32, 3))
    assert policy_loss.item() == pytest.approx(0.1 * log_prob.mean().item() - q, abs=1e-4)


@pytest.mark.parametrize(("kind", "target"), [(FastSAC, 0.0), (FlashSAC, 3 * Normal(0, 0.15).entropy().item())])
def test_temperature_is_pushed_by_the_gap_to_the_target_entropy(kind, target):
    learner = Loop(kind, temperature=0.01).learner
    loss, (_, entropy) = learner.actor_loss(learner.replay.split(torch.rand(32, 27)), torch.randn(32, 3))
    (gradient,) = torch.autograd.grad(loss, learner.temperature["log"])
    assert gradient.item() == pytest.approx(0.01 * (entropy.item() - target), rel=1e-4)


@both
@pytest.mark.parametrize("pay", [1e-4, -1e4])
def test_values_bootstrap_past_a_time_limit_but_not_a_termination_at_any_reward_scale(kind, pay, counter):
    task = counter(2)
    step = task.step
    task.step = lambda action: (pay * np.ones(2), step(action)[1])
    # Environment 0 terminates at its third step. Environment 1 is cut off at its fifth, and would go on for ever.
    task.observe = lambda: np.stack([np.minimum(task.state[:, 0], 3), np.arange(2)], axis=1)
    options = {"gamma": 0.5, "temperature": 1e-8, "tau": 0.5, "actor_every": 1000, "learning_rate": 2e-2}
    loop = Loop(kind, task, envs=2, horizon=15, warmup=30, update_ratio=2, atoms=51, batch=64, **options)
    scale = loop.train(6)[-1]["reward_scale"]
    critic = loop.learner.critics[0]
    obs, action = [[1, 0], [2, 0], [3, 1]], torch.zeros(3, 1)
    values = loop.output(critic, obs, action).softmax(-1) @ loop.learner.atoms * scale / pay
    assert values.tolist() == pytest.approx([1.5, 1, 2], abs=0.2)


def test_flashsac_scales_rewards_by_the_spread_or_the_peak_of_running_returns():
    loop = Loop(FlashSAC)
    rollouts = [loop.rollout() for _ in range(3)]
    for peak in (0, 1000):
        rollouts[-1].running_return[0, 0] = peak
        learner = Loop(FlashSAC).learner
        scale = [learner.update([one]) for one in rollouts][-1]["reward_scale"]
        returns = np.array([one.running_return for one in rollouts])
        assert scale == pytest.approx(200 if peak else returns.std(), rel=1e-4)


@pytest.mark.parametrize(
    ("span", "lengths"),
    [(1, [[1] * 8, [1] * 8]), (3, [[3, 2, 1, 3, 2, 1, 2, 1], [3, 3, 3, 2, 1, 3, 2, 1]])],
)
def test_stored_transitions_never_span_two_episodes(counter, span, lengths):
    loop = Loop(FastSAC, counter(2), envs=2)
    rollout = loop.rollout()
    rollout.reward[:] = np.arange(16).reshape(8, 2)
    stored = Transitions(*(column.reshape(16, *column.shape[2:]) for column in transition_columns(rollout, 0.5, span)))
    for row, (time, env) in enumerate(np.ndindex(8, 2)):
        length = lengths[env][time]
        assert (stored.next_obs[row] - stored.obs[row]).tolist() == [length, 0]
        assert stored.reward[row] == sum(0.5**step * rollout.reward[time + step, env] for step in range(length))
        terminated = env == 0 and stored.next_obs[row, 0] == 3
        assert stored.discount[row] == (0 if terminated else 0.5**length)


def ring(capacity):
    return Replay(capacity, Shapes(1, 1, ActionSpace.between([-1], [1])), torch.device("cpu"))


def held(replay):
    return sorted(map(int, replay.gather(torch.arange(len(replay))).reward))


def numbered(start, stop):
    return torch.arange(start, stop).float()[:, None].expand(-1, 5)


def test_replay_keeps_the_newest_rows():
    replay = ring(10)
    for start in range(0, 24, 4):
        replay.add(numbered(start, start + 4))
        assert held(replay) == list(range(max(0, start - 6), start + 4))
    replay.add(numbered(100, 125))
    assert held(replay) == list(range(115, 125))


@pytest.mark.parametrize("capacity", [4, 10, 16])
@pytest.mark.parametrize("added", [7, 10, 14])
def test_restored_replay_forgets_its_oldest_rows_first_whatever_its_new_size(capacity, added):
    old, new = ring(10), ring(capacity)
    for row in range(added):
        old.add(numbered(row, row + 1))
    new.restore(*old.state().values())
    new.add(numbered(added, added + 2))
    assert held(new) == list(range(added + 2))[max(0, added - 10) :][-capacity:]


def test_replay_that_the_device_cannot_hold_names_the_flag_and_the_size():
    with pytest.raises(UsageError, match=r"--replay-size 1125899906842624: needs 20,971,520.0 GiB on cpu"):
        ring(2**50)


@pytest.mark.parametrize(("ratio", "steps"), [(0.3, [0, 2, 4, 7, 9, 12]), (1.0, [0, 8, 16, 24, 32, 40])])
def test_gradient_steps_follow_the_ratio_once_warm_up_is_over(ratio, steps):
    loop = Loop(FastSAC, update_ratio=ratio, actor_every=4)
    assert [row["gradient_steps"] for row in loop.train(6)] == steps
    assert loop.learner.state()["adam/actor.head.bias/step"] == steps[-1] // 4


@pytest.mark.parametrize(("rate", "momentum"), [(1e-4, 0.01), (3e-4, 0.01), (3e-3, 0.1), (0.1, 0.2)])
def test_batch_statistics_keep_up_with_the_learning_rate(rate, momentum):
    learner = Loop(FlashSAC, learning_rate=rate).learner
    learner.actor(torch.ones(4, 11), True)
    assert learner.actor.trunk.input_norm.mean.tolist() == pytest.approx([momentum] * 11)


def test_learning_rate_falls_to_half_along_a_cosine():
    rates = [row["learning_rate"] for row in Loop(FlashSAC, anneal_steps=96, learning_rate=8e-4).train(4)]
    assert rates == pytest.approx([7e-4, 5e-4, 4e-4, 4e-4])


@both
def test_numpy_and_onnx_policies_equal_the_trained_actor_with_its_normaliser(kind):
    loop = Loop(kind, learning_rate=1e-2, action_range=0.5)
    loop.train(5)
    obs, policy = loop.rollout().obs.reshape(-1, 11), loop.learner.policy()
    output, noise = loop.output(loop.learner.actor, obs), torch.randn(len(obs), 3)
    expected = 0.5 * output[:, :3].tanh()
    onnx.checker.check_model(policy.to_onnx(), full_check=True)
    (exported,) = onnxruntime.InferenceSession(policy.to_onnx()).run(["action"], {"obs": obs})
    assert expected.std(dim=0).min() > 1e-3
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    np.testing.assert_allclose(policy(obs), expected, atol=1e-5)
    np.testing.assert_allclose(policy.explore(obs, noise.numpy())[0], loop.learner.act(output, noise)[0], atol=1e-4)


@both
def test_the_exported_actor_is_a_mean_of_the_recent_ones_and_init_begins_from_it(kind):
    loop, actors = Loop(kind, learning_rate=1e-2, update_ratio=0.25), []
    for _ in range(rounds := 40):
        loop.train(1)
        actors.append(copy.deepcopy(loop.learner.actor.state_dict()))
    # The closed form of polynomial-decay averaging.
    shares = [math.comb(earlier, 29) / math.comb(rounds, 30) for earlier in range(rounds)]
    mean, obs = copy.deepcopy(loop.learner.actor), loop.rollout().obs.reshape(-1, 11)
    mean.load_state_dict({name: sum(map(mul, shares, (actor[name] for actor in actors))) for name in actors[0]})
    expected = loop.output(mean, obs)[:, :3].tanh().numpy()
    assert np.abs(loop.learner.policy()(obs) - expected).max() > 1e-3

    saved = Checkpoint("cpu", loop.learner.state(), (), np.zeros(0), {})
    resumed, begun = Loop(kind).learner, Loop(kind).learner
    resumed.restore(Checkpoint.from_bytes(saved.to_bytes()).learner)
    begun.restore(Init(saved.networks().learner).over(begun.state(), has_new_noise=False))
    for policy in (loop.learner.exported_policy(), resumed.exported_policy(), begun.exported_policy(), begun.policy()):
        np.testing.assert_allclose(policy(obs), expected, atol=1e-5)


@both
def test_restored_learner_makes_exactly_the_updates_that_the_original_does(kind):
    loop, fresh = (Loop(kind, update_ratio=0.3, anneal_steps=1000) for _ in range(2))
    loop.train(4)
    saved = Checkpoint("cpu", loop.learner.state(), (), np.zeros(0), {}).to_bytes()
    fresh.learner.restore(Checkpoint.from_bytes(saved).learner)
    for rollout in [loop.rollout(), loop.rollout()]:
        assert fresh.learner.update([rollout]) == loop.learner.update([rollout])
    np.testing.assert_equal(fresh.learner.state(), loop.learner.state())


@both
@pytest.mark.parametrize("bad", [np.nan, 1e30])
def test_transition_that_is_not_finite_is_never_stored(kind, bad):
    loop = Loop(kind)
    rollout = loop.rollout()
    rollout.obs[3, 3] = bad
    loop.learner.update([rollout])
    assert len(loop.learner.replay) == 30
    assert [row["skipped_steps"] for row in loop.train(3)] == [0, 0, 0]


@both
def test_step_that_is_not_finite_is_skipped_and_training_goes_on(kind):
    loop = Loop(kind, tau=1.0)
    loop.train(3)
    before, prepare = loop.learner.state(), loop.learner.prepare
    loop.learner.prepare = lambda batch: batch._replace(obs=batch.obs * np.nan, next_obs=batch.next_obs * np.nan)
    assert loop.train(1)[0]["skipped_steps"] == 4 + 2
    for name, value in loop.learner.state().items():
        if any(part in name for part in ("actor", "critics", "targets", "temperature")):
            np.testing.assert_allclose(value, before[name], atol=1e-6, err_msg=name)
    loop.learner.prepare = prepare
    assert loop.train(1)[0]["skipped_steps"] == 0


@both
def test_mixed_precision_changes_little(kind):
    plain, mixed = Loop(kind), Loop(kind)
    mixed.learner.use(Mode(bfloat16=True))
    ours, theirs = plain.train(2)[1], mixed.train(2)[1]
    assert ours["value_loss"] != theirs["value_loss"] == pytest.approx(ours["value_loss"], rel=0.02)


@pytest.mark.long
@both
def test_each_loss_compiles_as_one_graph(kind):
    plain, compiled = Loop(kind), Loop(kind)
    objectives = compiled.learner.objectives
    compiled.learner.objectives = [torch.compile(one, backend="aot_eager", fullgraph=True) for one in objectives]
    assert compiled.train(2)[1] == pytest.approx(plain.train(2)[1], rel=1e-3, abs=1e-4)
