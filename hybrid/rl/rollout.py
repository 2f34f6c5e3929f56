"""Rollouts, and how they are collected."""

from dataclasses import dataclass

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.policy import Policy
from hybrid.rl.tasks.environments import Environments


@dataclass(frozen=True)
class Rollout:
    """T steps of N environments. Arrays are [T, N, ...] unless they say otherwise."""

    obs: Array
    """[T + 1, N, n]: what each action was chosen from, and then what the next rollout starts from."""
    action: Array
    """As sampled: in the policy's units, and not clipped."""
    log_prob: Array
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Array
    """[K, n]: what followed each of the K steps that ended an episode, by time and then by environment."""
    episodes: dict[str, Array]
    diverged: int
    policy_version: int
    """How many updates the acting policy had had."""

    @property
    def envs(self) -> int:
        return int(self.reward.shape[1])

    def next_obs(self) -> Array:
        """What each action led to, which is not the following row of `obs` where an episode ended."""
        following = self.obs[1:].copy()
        following[self.terminated | self.truncated] = self.final_obs
        return following


def collect(envs: Environments, policy: Policy, version: int, horizon: int, rng: np.random.Generator) -> Rollout:
    """Run `policy`, with exploration noise, for `horizon` steps in every environment."""
    diverged_before = envs.diverged
    obs, actions, log_probs, steps = [envs.obs], [], [], []
    for _ in range(horizon):
        action, log_prob = policy.explore(envs.obs[:, : envs.obs_size], rng)
        steps.append(envs.step(policy.actions.from_units(action)))
        obs.append(envs.obs)
        actions.append(action)
        log_probs.append(log_prob)
    return Rollout(
        obs=np.array(obs),
        action=np.array(actions),
        log_prob=np.array(log_probs, np.float32),
        reward=np.array([step.reward for step in steps], np.float32),
        terminated=np.array([step.terminated for step in steps]),
        truncated=np.array([step.truncated for step in steps]),
        final_obs=np.concatenate([step.final_obs for step in steps]),
        episodes=envs.take_episodes(),
        diverged=envs.diverged - diverged_before,
        policy_version=version,
    )
