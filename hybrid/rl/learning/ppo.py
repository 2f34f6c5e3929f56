"""Proximal policy optimisation (Schulman et al. 2017). The objective is `OnPolicy.loss`."""

from hybrid.rl.learning.on_policy import Experience, OnPolicy, Samples
from hybrid.rl.learning.targets import gae


class PPO(OnPolicy):
    """Trains once on rollouts that the current policy made."""

    def samples(self, batch: Experience) -> Samples:
        outputs, values, next_values = self.predict(batch)
        targets = gae(batch.reward, values, next_values, batch.ended, self.settings.gamma, self.settings.lam)
        return Samples(batch.obs, batch.frames[:-1], batch.mask, batch.action, batch.log_prob, outputs, *targets)
