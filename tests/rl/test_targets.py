import pytest
import torch

from hybrid.rl.learning.targets import gae, vtrace

GAMMA = 0.9


@pytest.fixture
def path():
    torch.manual_seed(0)
    rewards, values, log_ratios = torch.randn(12, 4), torch.randn(13, 4), torch.randn(12, 4)
    ended = torch.rand(12, 4) < 0.2
    return rewards, values[:-1], torch.where(ended, torch.randn(12, 4), values[1:]), ended, log_ratios


def rest_of_episode(ended, start, env):
    for time in range(start, len(ended)):
        yield time
        if ended[time, env]:
            return


def test_gae_with_a_full_trace_is_the_discounted_return(path):
    rewards, values, next_values, ended, _ = path
    targets = gae(rewards, values, next_values, ended, GAMMA, 1.0)
    for start in range(12):
        for env in range(4):
            times = list(rest_of_episode(ended, start, env))
            expected = sum(GAMMA ** (time - start) * rewards[time, env] for time in times)
            expected += GAMMA ** len(times) * next_values[times[-1], env]
            assert targets.values[start, env].item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("lam", [1.0, 0.7])
def test_vtrace_equals_the_papers_sum(path, lam):
    rewards, values, next_values, ended, log_ratios = path
    targets = vtrace(rewards, values, next_values, ended, log_ratios, GAMMA, lam)
    rho = log_ratios.exp().clamp(max=1)
    for start in range(12):
        for env in range(4):
            expected = values[start, env].item()
            for time in rest_of_episode(ended, start, env):
                delta = rho[time, env] * (rewards[time, env] + GAMMA * next_values[time, env] - values[time, env])
                expected += (GAMMA ** (time - start) * (lam * rho[start:time, env]).prod() * delta).item()
            assert targets.values[start, env].item() == pytest.approx(expected, abs=1e-5)


def test_vtrace_advantage_bootstraps_from_the_next_target(path):
    rewards, values, next_values, ended, log_ratios = path
    targets = vtrace(rewards, values, next_values, ended, log_ratios, GAMMA, 1.0)
    following = torch.where(ended, next_values, torch.cat([targets.values[1:], next_values[-1:]]))
    expected = log_ratios.exp().clamp(max=1) * (rewards + GAMMA * following - values)
    torch.testing.assert_close(targets.advantages, expected)


def test_vtrace_on_policy_is_gae(path):
    torch.testing.assert_close(vtrace(*path[:4], torch.zeros(12, 4), GAMMA, 0.8), gae(*path[:4], GAMMA, 0.8))
