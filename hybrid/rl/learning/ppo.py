"""Proximal policy optimisation (Schulman et al. 2017). The objective is `OnPolicy.loss`."""

from hybrid.rl.learning.on_policy import Experience, OnPolicy, Samples
from hybrid.rl.learning.targets import gae


class PPO(OnPolicy):
    """Trains once on rollouts that the current policy made."""

    def samples(self, fresh: Experience) -> Samples:
        obs = self.normaliser(fresh.obs)
        values, next_values = self.values(fresh, obs)
        ended = fresh.terminated | fresh.truncated
        targets = gae(fresh.reward, values, next_values, ended, self.settings.gamma, self.settings.lam)
        return Samples(obs[:-1], fresh.action, fresh.log_prob, self.actor(obs[:-1]), *targets)
