"""What FastSAC and FlashSAC share: soft actor-critic (Haarnoja et al. 2018) with two categorical critics."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Affine, Layer
from hybrid.rl.learning.distributions import project, squashed_sample
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.networks import Network, Normaliser, to_array
from hybrid.rl.learning.replay import Replay, Transitions, as_rows
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import SquashedPolicy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import SACSettings
from hybrid.rl.tasks.task import Shapes

Loss = Callable[[Transitions, Tensor], tuple[Tensor, Tensor]]
"""From a batch and standard normal noise to a loss, and two figures for the log."""


class Returns(Normaliser):
    """The moments and the largest size of every running discounted return so far."""

    peak: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("peak", torch.zeros(()))

    def observe(self, returns: Tensor) -> None:
        self.update(returns[:, None])
        self.peak.clamp_(min=returns.abs().max().item())


class SAC(Learner):
    """An update stores a round of rollouts, and takes the gradient steps that `update_ratio` allots to them."""

    log_std_range: ClassVar[tuple[float, float]]
    support: ClassVar[float]
    """The atoms span ± this much of scaled return."""
    betas: ClassVar[tuple[float, float]]
    weight_decay: ClassVar[float]

    def __init__(
        self, shapes: Shapes, settings: SACSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, seed, device, team)
        self.settings, self.action_size = settings, len(shapes.actions.low)
        self.batch_size = settings.batch // self.team.size
        self.replay = Replay(settings.replay_size, shapes, self.device)
        with self._seeded():
            self.actor = self.network(shapes.obs_size, settings.hidden, 2 * self.action_size)
            inputs = shapes.critic_obs_size + self.action_size
            self.critics = nn.ModuleList(self.network(inputs, settings.critic_hidden, settings.atoms) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.temperature = nn.ParameterDict({"log": nn.Parameter(torch.tensor(math.log(settings.temperature)))})
        self.returns = Returns()
        parts = ("actor", "critics", "targets", "temperature", "returns")
        self.modules = nn.ModuleDict({name: getattr(self, name) for name in parts}).to(self.device)
        self.atoms = torch.linspace(-self.support, self.support, settings.atoms, device=self.device)
        self.optimisers = self._critic_optimiser, self._actor_optimiser = (
            self._adam([{"params": self.critics.parameters()}]),
            self._adam(
                [{"params": self.actor.parameters()}, {"params": self.temperature.parameters(), "weight_decay": 0.0}]
            ),
        )
        self._following: tuple[list[Tensor], list[Tensor]]
        self._following = list(self.targets.parameters()), list(self.critics.parameters())
        self.env_steps = self.gradient_steps = 0
        self._credit = 0.0
        """Gradient steps that data has earned and that are not yet taken."""
        self.use_compiler(False)

    def _adam(self, groups: list[dict[str, object]]) -> torch.optim.Optimizer:
        rate = self.settings.learning_rate
        return torch.optim.AdamW(groups, rate, self.betas, weight_decay=self.weight_decay, fused=True)

    @abstractmethod
    def network(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> Network: ...

    @abstractmethod
    def frozen_trunk(self) -> Layer:
        """The actor from raw observations up to its head."""

    @abstractmethod
    def reward_scale(self) -> Tensor:
        """What rewards are divided by, so that returns lie within the support."""

    @abstractmethod
    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Ends in `cross_entropy`."""

    @abstractmethod
    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Ends in `soft_objective`."""

    def observe(self, fresh: Transitions) -> None:
        """Called with all new transitions, on the CPU."""

    def prepare(self, batch: Transitions) -> Transitions:
        """A sampled batch as the losses want it."""
        return batch

    def constrain(self, optimiser: torch.optim.Optimizer) -> None:
        """Called after each of the optimiser's steps."""

    def act(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-probability, from the actor's output."""
        (mean, spread), (low, high) = output.chunk(2, dim=1), self.log_std_range
        return squashed_sample(mean, (high + low) / 2 + (high - low) / 2 * spread.tanh(), noise)

    def backup(self, batch: Transitions, next_probabilities: Tensor, next_log_prob: Tensor) -> Tensor:
        """The critics' target: the histogram of r + γ(1 − terminated)(Z′ − α log π′)."""
        shift = batch.reward - batch.discount * self.temperature["log"].exp() * next_log_prob
        return project(next_probabilities, shift, batch.discount, self.support)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Summed over the critics. `logits` is [critic, batch, atom]."""
        loss = (target * logits.log_softmax(dim=-1)).sum() / -logits.shape[1]
        with torch.no_grad():
            return loss, torch.stack([loss / len(logits), (target @ self.atoms).mean()])

    def soft_objective(self, q: Tensor, log_prob: Tensor, target_entropy: float) -> tuple[Tensor, Tensor]:
        """The actor's loss plus the temperature's. They share no parameter, so one step serves both."""
        alpha, entropy = self.temperature["log"].exp(), -log_prob.mean()
        policy_loss = -alpha.detach() * entropy - q.mean()
        return policy_loss + alpha * (entropy.detach() - target_entropy), torch.stack([policy_loss, entropy]).detach()

    def use_compiler(self, on: bool) -> None:
        losses: list[Loss] = [self.critic_loss, self.actor_loss]
        self.objectives = [torch.compile(loss) for loss in losses] if on else losses

    def rehearse(self) -> Tensor:
        rows = torch.rand(self.batch_size, self.replay.width, device=self.device)
        batch = self._scaled(self.replay.split(rows), rows.new_ones(()))
        noise = torch.randn(self.batch_size, self.action_size, device=self.device)
        return self.objectives[0](batch, noise)[0] + self.objectives[1](batch, noise)[0]

    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        settings = self.settings
        rows, returns, steps = self._pool(rollouts)
        if len(self.replay) >= min(settings.warmup, settings.replay_size):
            self._credit += settings.update_ratio * steps / settings.envs
        count = int(self._credit + 1e-9)
        self._credit -= count
        self.env_steps += steps
        if len(rows):
            self.returns.observe(returns)
            self.observe(self.replay.split(rows))
        scale, rate = self.reward_scale(), self._schedule()

        seeds = np.random.SeedSequence([self.seed, self.updates, self.team.rank]).generate_state(2)
        sampler, noise = (torch.Generator(self.device).manual_seed(int(seed)) for seed in seeds)
        batches = self.replay.batches(count, self.batch_size, sampler)
        logs: tuple[list[Tensor], list[Tensor]] = [], []
        for batch in islice(batches, 1):
            self._step(self._scaled(batch, scale), noise, logs)
        # Only now, so that the device has a step to work on during the upload.
        self.replay.add(rows)
        for batch in batches:
            self._step(self._scaled(batch, scale), noise, logs)
        self.updates += 1

        (value_loss, q, critic_skips), (policy_loss, entropy, actor_skips) = map(_summarise, logs)
        return {
            "gradient_steps": self.gradient_steps,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "q": q * scale.item(),
            "entropy": entropy,
            "temperature": self.temperature["log"].exp().item(),
            "reward_scale": scale.item(),
            "learning_rate": rate,
            "skipped_steps": critic_skips + actor_skips,
        }

    def _pool(self, rollouts: Sequence[Rollout]) -> tuple[Tensor, Tensor, int]:
        """The whole team's usable transitions, their running returns, and how many steps were taken in all.

        Every member keeps every transition, so that one member's checkpoint is whole and any team can resume from it.
        """
        returns = torch.from_numpy(np.concatenate([one.running_return.reshape(-1, 1) for one in rollouts]))
        rows = torch.cat([as_rows(one, self.settings.gamma, self.settings.n_step) for one in rollouts])
        table = torch.cat(self.team.gather(torch.cat([rows, returns], dim=1)))
        # A row that is not finite would spoil every batch that drew it, for as long as it was kept.
        usable = table[table.square().sum(dim=1).isfinite()]
        return usable[:, :-1], usable[:, -1], len(table)

    def _schedule(self) -> float:
        """Half a cosine from the learning rate down to half of it."""
        span = self.settings.anneal_steps
        progress = min(self.env_steps / span, 1.0) if span else 0.0
        rate = self.settings.learning_rate * (3 + math.cos(math.pi * progress)) / 4
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
        return rate

    def _scaled(self, batch: Transitions, reward_scale: Tensor) -> Transitions:
        return self.prepare(batch._replace(reward=batch.reward / reward_scale))

    def _step(self, batch: Transitions, generator: torch.Generator, logs: tuple[list[Tensor], list[Tensor]]) -> None:
        self.gradient_steps += 1
        for turn in range(2 if self.gradient_steps % self.settings.actor_every == 0 else 1):
            noise = torch.randn(self.batch_size, self.action_size, generator=generator, device=self.device)
            logs[turn].append(self._descend(self.optimisers[turn], *self.objectives[turn](batch, noise)))
        with torch.no_grad():
            torch._foreach_lerp_(*self._following, self.settings.tau)

    def _descend(self, optimiser: torch.optim.Optimizer, loss: Tensor, figures: Tensor) -> Tensor:
        """One step, unless the team's gradient is not finite. Returns the figures, which are NaN if so."""
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        gradients = torch.autograd.grad(loss, parameters)
        self.team.average([*gradients, figures])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()  # A fused optimiser takes the layout on trust.
        spoilt = ~torch.stack(torch._foreach_norm(gradients)).sum().isfinite()
        # A fused optimiser reads this flag on the device, so the host need not wait for it. Apple's is not known to.
        optimiser.found_inf = spoilt.float()  # type: ignore[attr-defined]
        if not (self.device.type == "mps" and spoilt):
            optimiser.step()
            self.constrain(optimiser)
        return figures.masked_fill(spoilt, math.nan)

    def policy(self) -> SquashedPolicy:
        weights, biases = self.actor.head.weight.chunk(2), self.actor.head.bias.chunk(2)
        mean, spread = (
            Affine(to_array(weight.T), to_array(bias)) for weight, bias in zip(weights, biases, strict=True)
        )
        actions = replace(self.shapes.actions, scale=self.shapes.actions.scale * self.settings.action_range)
        is_trained = self.gradient_steps >= self.settings.actor_every
        trunk = self.frozen_trunk()
        return SquashedPolicy(
            self.shapes.obs_size, actions, trunk, mean, spread if is_trained else None, self.log_std_range
        )

    def state(self) -> dict[str, Array]:
        counts = {"env_steps": self.env_steps, "gradient_steps": self.gradient_steps, "credit": self._credit}
        return super().state() | self.replay.state() | {name: np.array(value) for name, value in counts.items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self.replay.restore(state["replay/rows"], int(state["replay/next"]))
        self.env_steps, self.gradient_steps = int(state["env_steps"]), int(state["gradient_steps"])
        self._credit = float(state["credit"])


def _summarise(log: list[Tensor]) -> tuple[float, float, int]:
    """The mean of each figure over the steps that were taken, and how many were skipped."""
    if not log:
        return math.nan, math.nan, 0
    table = torch.stack(log).cpu()
    first, second = table.nanmean(dim=0).tolist()
    return first, second, int(table[:, 0].isnan().sum())
