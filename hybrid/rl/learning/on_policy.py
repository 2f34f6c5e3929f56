"""What PPO and APPO share: the networks, the clipped objective and its optimisation."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Activation, Chain, Layer
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.networks import Actor, Critic, Normaliser, frozen_linear, kl_divergence, log_prob, to_array
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import GaussianPolicy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.task import Shapes

_RATE_STEP, _KL_BAND, _MIN_RATE, _MAX_RATE = 1.1, 1.2, 1e-5, 1e-2


class Experience(NamedTuple):
    """Rollouts side by side on the learner's device. [time, env, ...], as in `Rollout`."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    final_obs: Tensor
    """[time, env, n], and meaningful only where `truncated` is set."""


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
    def __init__(
        self, shapes: Shapes, settings: PPOSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, seed, device, team)
        self.settings = settings
        hidden, activation = settings.hidden, settings.activation
        with self._seeded():
            self.actor = Actor((shapes.obs_size, *hidden, len(shapes.actions.low)), activation, settings.initial_std)
            self.critic = Critic((shapes.critic_obs_size, *hidden), activation)
        self.normaliser = Normaliser(shapes.critic_obs_size)
        self.modules = nn.ModuleDict({"actor": self.actor, "critic": self.critic, "normaliser": self.normaliser})
        self.modules.to(self.device)
        self.optimiser = torch.optim.Adam(self.modules.parameters(), settings.learning_rate, eps=1e-5, fused=True)
        self.optimisers = [self.optimiser]
        self.learning_rate = settings.learning_rate
        self.objective: Callable[[Samples, Tensor], tuple[Tensor, Tensor]] = self.loss

    def use_compiler(self, on: bool) -> None:
        self.objective = torch.compile(self.loss) if on else self.loss

    def rehearse(self) -> Tensor:
        settings, actions = self.settings, len(self.shapes.actions.low)
        rows = settings.envs * settings.horizon * settings.replay // settings.minibatches // self.team.size
        sizes = [(self.shapes.critic_obs_size,), (actions,), (), (actions,), (), ()]
        batch = Samples(*(torch.randn(rows, *size, device=self.device) for size in sizes))
        return self.objective(batch, self.actor.log_std.detach().clone())[0]

    @abstractmethod
    def samples(self, fresh: Experience) -> Samples:
        """The algorithm: what to train on, with which advantages, given the newest experience."""

    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        fresh = self.upload(rollouts)
        with torch.no_grad():
            samples = Samples(*(column.flatten(0, 1) for column in self.samples(fresh)))
        figures = self._optimise(samples)
        # Only now, so that the update saw observations just as the acting policy did.
        self.normaliser.update(fresh.obs[:-1].flatten(0, 1), self.team)
        self.updates += 1
        return figures

    def values(self, batch: Experience, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The value of each state, and of the state that followed it in the same episode. `obs` is normalised."""
        values = self.critic(obs)
        following = values[1:].masked_fill(batch.terminated, 0.0)
        # A time limit is not the end of the world: the episode would have gone on from its final observation.
        following[batch.truncated] = self.critic(self.normaliser(batch.final_obs[batch.truncated]))
        return values[:-1], following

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

    def _optimise(self, samples: Samples) -> dict[str, float]:
        settings, advantage = self.settings, samples.advantage
        _, mean, variance = self.team.pool(len(advantage), advantage.mean(), advantage.std(correction=0).square())
        samples = samples._replace(advantage=(advantage - mean) / (variance.sqrt() + 1e-8))
        self.critic.rescale(samples.value_target, self.team)
        old_log_std = self.actor.log_std.detach().clone()
        parameters = list(self.modules.parameters())
        rng = np.random.default_rng([self.seed, self.updates])
        log, skipped = [], 0
        for _ in range(settings.epochs):
            order = torch.from_numpy(rng.permutation(len(advantage))).to(self.device)
            for rows in order.tensor_split(settings.minibatches):
                loss, terms = self.objective(
                    Samples(*(column.index_select(0, rows) for column in samples)), old_log_std
                )
                self.optimiser.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                # The terms too, so that every learner skips the same steps and moves its rate the same way.
                self.team.average([*(one.grad for one in parameters if one.grad is not None), terms])
                norm = nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm, foreach=self.device.type != "mps")
                # The one wait for the device in each step.
                figures = torch.cat([terms, norm[None]]).tolist()
                if not np.isfinite(figures).all():
                    skipped += 1
                    continue
                self._adapt_learning_rate(kl=figures[0])
                self.optimiser.step()
                log.append(figures)
        means = np.mean(log, axis=0).tolist() if log else [np.nan] * 4
        return {
            **dict(zip(("kl", "policy_loss", "value_loss", "grad_norm"), means, strict=True)),
            "learning_rate": self.learning_rate,
            "action_std": self.actor.log_std.detach().exp().mean().item(),
            "skipped_steps": skipped,
        }

    def _adapt_learning_rate(self, kl: float) -> None:
        target = self.settings.target_kl
        if target and kl > target * _KL_BAND:
            self.learning_rate = max(self.learning_rate / _RATE_STEP, _MIN_RATE)
        elif target and kl < target / _KL_BAND:
            self.learning_rate = min(self.learning_rate * _RATE_STEP, _MAX_RATE)
        self.optimiser.param_groups[0]["lr"] = self.learning_rate

    def upload(self, rollouts: Sequence[Rollout]) -> Experience:
        columns = [
            [rollout.next_obs() if name == "final_obs" else getattr(rollout, name) for rollout in rollouts]
            for name in Experience._fields
        ]
        return Experience(*(torch.from_numpy(np.concatenate(parts, axis=1)).to(self.device) for parts in columns))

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
        return super().state() | {"learning_rate": np.array(self.learning_rate)}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        if self.settings.target_kl:
            self.learning_rate = float(state["learning_rate"])
