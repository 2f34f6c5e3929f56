"""Asynchronous PPO, after IMPACT (Luo et al. 2020). The objective is `OnPolicy.loss`.

Three policies appear: μ made the rollout, πt is the actor as the last update left it, and π is being trained.
"""

import torch

from hybrid.rl.learning.on_policy import Experience, OnPolicy, Samples
from hybrid.rl.learning.targets import vtrace


class APPO(OnPolicy):
    """Trains on the last few rounds of rollouts, all made by older policies."""

    def samples(self, batch: Experience) -> Samples:
        # No step has been taken since the last update, so the actor is πt and no copy of it is needed.
        outputs, values, next_values = self.predict(batch)
        target_log_prob = self.actor.log_prob(batch.action, outputs)
        log_ratios, settings = target_log_prob - batch.log_prob, self.settings
        targets = vtrace(batch.reward, values, next_values, batch.ended, log_ratios, settings.gamma, settings.lam)
        # The ratio to clip is min(1, μ/πt)·π/μ, which is π/max(μ, πt).
        anchor = torch.maximum(batch.log_prob, target_log_prob)
        return Samples(batch.obs, batch.frames[:-1], batch.mask, batch.action, anchor, outputs, *targets)
