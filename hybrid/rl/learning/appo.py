"""Asynchronous PPO, after IMPACT (Luo et al. 2020). The objective is `OnPolicy.loss`.

Three policies appear: μ made the rollout, πt is the actor as the last update left it, and π is being trained.
"""

import torch

from hybrid.rl.learning.networks import log_prob
from hybrid.rl.learning.on_policy import Experience, OnPolicy, Samples
from hybrid.rl.learning.targets import vtrace


class APPO(OnPolicy):
    """Trains on the last few rounds of rollouts, all made by older policies."""

    def samples(self, batch: Experience) -> Samples:
        # No step has been taken since the last update, so the actor is πt and no copy of it is needed.
        target_mean = self.actor(batch.obs)
        target_log_prob = log_prob(batch.action, target_mean, self.actor.log_std)
        log_ratios, settings = target_log_prob - batch.log_prob, self.settings
        targets = vtrace(batch.reward, *self.values(batch), batch.ended, log_ratios, settings.gamma, settings.lam)
        # The ratio to clip is min(1, μ/πt)·π/μ, which is π/max(μ, πt).
        anchor = torch.maximum(batch.log_prob, target_log_prob)
        return Samples(batch.obs, batch.action, anchor, target_mean, *targets)
