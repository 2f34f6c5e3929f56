"""Asynchronous PPO, after IMPACT (Luo et al. 2020). The objective is `OnPolicy.loss`.

Three policies appear: μ made the rollout, πt is the actor as the last update left it, and π is being trained.
"""

import torch

from hybrid.rl.learning.networks import log_prob
from hybrid.rl.learning.on_policy import Experience, OnPolicy, Samples
from hybrid.rl.learning.targets import vtrace


class APPO(OnPolicy):
    """Trains on the last few rounds of rollouts, all made by older policies."""

    _recent: tuple[Experience, ...] = ()

    def samples(self, fresh: Experience) -> Samples:
        self._recent = (*self._recent, fresh)[-self.settings.replay :]
        batch = Experience(*(torch.cat(parts, dim=1) for parts in zip(*self._recent, strict=True)))
        obs = self.normaliser(batch.obs)
        values, next_values = self.values(batch, obs)
        # No step has been taken since the last update, so the actor is πt and no copy of it is needed.
        target_mean = self.actor(obs[:-1])
        target_log_prob = log_prob(batch.action, target_mean, self.actor.log_std)
        ended, log_ratios = batch.terminated | batch.truncated, target_log_prob - batch.log_prob
        targets = vtrace(batch.reward, values, next_values, ended, log_ratios, self.settings.gamma, self.settings.lam)
        # The ratio to clip is min(1, μ/πt)·π/μ, which is π/max(μ, πt).
        anchor = torch.maximum(batch.log_prob, target_log_prob)
        return Samples(obs[:-1], batch.action, anchor, target_mean, *targets)
