"""What PPO and APPO share: the networks, the clipped objective and its optimisation."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Activation, Chain, Layer
from hybrid.rl.learning.adam import Adam
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.networks import Actor, Critic, Normaliser, frozen_linear, kl_divergence, log_prob, to_array
from hybrid.rl.learning.staging import Staging
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import GaussianPolicy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.task import Shapes

_RATE_STEP, _KL_BAND, _MIN_RATE = 1.1, 1.2, 1e-5


class Experience(NamedTuple):
    """Rollouts side by side on the learner's device: [time, env, ...]. Observations are normalised."""

    obs: Tensor
    next_obs: Tensor
    """The episode's final observation, if the step ended it."""
    action: Tensor
    log_prob: Tensor
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    """By a termination or by a time limit."""


def _columns(rollout: Rollout) -> list[Array]:
    outcome = [rollout.reward, rollout.terminated, rollout.terminated | rollout.truncated]
    return [rollout.obs[:-1], rollout.next_obs(), rollout.action, rollout.log_prob, *outcome]


class Samples(NamedTuple):
    """What the objective needs for each transition."""

    obs: Tensor
    """Normalised."""
    action: Tensor
    anchor_log_prob: Tensor
    """The denominator of the clipped ratio."""
    old_mean: Tensor
    """The actor's output before this update, from which the KL divergence is measured."""
    advantage: Tensor
    value_target: Tensor


class OnPolicy(Learner):
    settings: PPOSettings

    def __init__(
        self, shapes: Shapes, settings: PPOSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, settings.learning_rate, seed, device, team)
        self.settings = settings
        hidden, activation = settings.hidden, settings.activation
        with self._seeded():
            self.actor = Actor((shapes.obs_size, *hidden, len(shapes.actions.low)), activation, settings.initial_std)
            self.critic = Critic((shapes.critic_obs_size, *hidden), activation)
        self.normaliser = Normaliser(shapes.critic_obs_size)
        self.modules = nn.ModuleDict({"actor": self.actor, "critic": self.critic, "normaliser": self.normaliser})
        self.modules.to(self.device)
        self.optimisers = [Adam(list(self.modules.parameters()), epsilon=1e-5)]
        self._compile_losses(False)

        self._widths = [shapes.critic_obs_size, shapes.critic_obs_size, len(shapes.actions.low), 1, 1, 1, 1]
        self._staging = Staging(_columns, sum(self._widths), self.device)
        envs = math.ceil(settings.envs / self.team.size)
        self._rounds = torch.empty(settings.replay, settings.horizon, envs, sum(self._widths), device=self.device)
        """The last few rounds of rollouts, in a ring."""
        self._stored = 0
        self._order = torch.empty(settings.epochs, self._rounds[..., 0].numel(), dtype=torch.int64, device=self.device)
        self._log = torch.empty(settings.epochs * settings.minibatches, 4, device=self.device)

    def _compile_losses(self, on: bool) -> None:
        self.objective: Callable[[Samples, Tensor], tuple[Tensor, Tensor]]
        self.objective = torch.compile(self.loss, dynamic=False) if on else self.loss

    def _carried(self) -> list[Tensor]:
        return []

    @abstractmethod
    def samples(self, batch: Experience) -> Samples:
        """The algorithm: what to train on, with which advantages."""

    def launch(self, rollouts: Sequence[Rollout]) -> None:
        packed, generator = self._staging.pack(rollouts), self._random()
        for order in self._order:
            torch.randperm(len(order), generator=generator, out=order)
        self._store(fresh := self._staging.upload(packed()))
        self._run(self._train)
        # After training, so that the update normalises observations just as the acting policy did.
        self.normaliser.update(fresh[..., : self.shapes.critic_obs_size].flatten(0, 1), self.team)
        self.updates += 1

    def _store(self, fresh: Tensor) -> None:
        """Collectors may differ by one environment, so a round is cut, or padded with repeats, to a fixed size.

        The first round fills every slot of the ring.
        """
        slots, _, envs, _ = self._rounds.shape
        if fresh.shape[1] != envs:
            fresh = fresh[:, torch.arange(envs, device=self.device) % fresh.shape[1]]
        (self._rounds[self._stored % slots] if self._stored else self._rounds).copy_(fresh)
        self._stored += 1

    def experience(self) -> Experience:
        rounds = self._rounds.transpose(0, 1).flatten(1, 2)
        obs, next_obs, action, *scalars = torch.split(rounds, self._widths, dim=2)
        log_prob, reward, terminated, ended = (column[..., 0] for column in scalars)
        return Experience(
            self.normaliser(obs), self.normaliser(next_obs), action, log_prob, reward, terminated > 0, ended > 0
        )

    def values(self, batch: Experience) -> tuple[Tensor, Tensor]:
        """The value of each state, and of the state that followed it in the same episode."""
        # A time limit is not the end of the world: the episode would have gone on from its final observation.
        return self.critic(batch.obs), self.critic(batch.next_obs).masked_fill(batch.terminated, 0.0)

    def loss(self, batch: Samples, old_log_std: Tensor) -> tuple[Tensor, Tensor]:
        """The loss (Schulman et al. 2017, eq. 9), and its KL divergence, policy and value terms for the log."""
        settings, log_std = self.settings, self.actor.log_std
        mean = self.actor(batch.obs)
        ratio = (log_prob(batch.action, mean, log_std) - batch.anchor_log_prob).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        policy_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = ((self.critic(batch.obs) - batch.value_target) / self.critic.scale).square().mean()
        # A Gaussian's entropy is the sum of its log-deviations, plus a constant.
        loss = policy_loss + value_loss - settings.entropy * log_std.sum()
        with torch.no_grad():
            kl = kl_divergence(batch.old_mean, old_log_std, mean, log_std)
            return loss, torch.stack([kl, policy_loss, value_loss])

    def _train(self) -> None:
        settings, (optimiser,) = self.settings, self.optimisers
        with torch.no_grad():
            samples = Samples(*(column.flatten(0, 1) for column in self.samples(self.experience())))
        advantage = samples.advantage
        _, mean, variance = self.team.pool(len(advantage), advantage.mean(), advantage.std(correction=0).square())
        samples = samples._replace(advantage=(advantage - mean) / (variance.sqrt() + 1e-8))
        self.critic.rescale(samples.value_target, self.team)
        old_log_std = self.actor.log_std.detach().clone()
        size = len(advantage) // settings.minibatches
        for rows, log in zip(self._order[:, : size * settings.minibatches].reshape(-1, size), self._log, strict=True):
            loss, terms = self.objective(Samples(*(column.index_select(0, rows) for column in samples)), old_log_std)
            gradients, terms = torch.autograd.grad(loss, optimiser.parameters), terms.detach()
            # The loss terms are averaged too, so that every learner skips the same steps and adapts its rate alike.
            self.team.average([*gradients, terms])
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            skip = ~log.copy_(torch.cat([terms, norm[None]])).isfinite().all()
            if settings.target_kl:
                self._adapt_learning_rate(kl=terms[0].masked_fill(skip, math.nan))
            clipped = torch._foreach_mul(gradients, (settings.max_grad_norm / (norm + 1e-6)).clamp(max=1))
            optimiser.step(clipped, self.learning_rate, skip)

    def _adapt_learning_rate(self, kl: Tensor) -> None:
        target, rate = self.settings.target_kl, self.learning_rate
        lower, higher = (rate / _RATE_STEP).clamp(min=_MIN_RATE), (rate * _RATE_STEP).clamp(max=self.highest_rate)
        rate.copy_(lower.where(kl > target * _KL_BAND, higher.where(kl < target / _KL_BAND, rate)))

    def figures(self) -> dict[str, float]:
        scalars = [self.learning_rate, self.actor.log_std.detach().exp().mean()]
        *log, rate, action_std = torch.cat([self._log.flatten(), torch.stack(scalars)]).tolist()
        taken = [row for row in np.reshape(log, self._log.shape) if np.isfinite(row).all()]
        means = np.mean(taken, axis=0).tolist() if taken else [np.nan] * 4
        return {
            **dict(zip(("kl", "policy_loss", "value_loss", "grad_norm"), means, strict=True)),
            "learning_rate": rate,
            "action_std": action_std,
            "skipped_steps": len(self._log) - len(taken),
        }

    def policy(self) -> GaussianPolicy:
        size, network = self.shapes.obs_size, self.actor.mean
        layers: list[Layer] = [self.normaliser.frozen(size)]
        for module in network.trunk.children():
            layers.append(
                frozen_linear(module) if isinstance(module, nn.Linear) else Activation(self.settings.activation)
            )
        head, log_std = frozen_linear(network.head), to_array(self.actor.log_std)
        return GaussianPolicy(size, self.shapes.actions, Chain(layers), head, log_std)

    def state(self) -> dict[str, Array]:
        return super().state() | {"learning_rate": np.array(self.learning_rate.item())}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        if self.settings.target_kl:
            self.learning_rate.fill_(float(state["learning_rate"]))
