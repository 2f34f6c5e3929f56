"""What FastSAC and FlashSAC share: soft actor-critic (Haarnoja et al. 2018) with two categorical critics."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.checkpoint import ACTOR, AVERAGE
from hybrid.rl.layers import Affine, Layer
from hybrid.rl.learning.adam import Adam
from hybrid.rl.learning.distributions import project, squashed_sample
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.networks import Network, Normaliser, to_array
from hybrid.rl.learning.replay import Replay, Transitions, transition_columns
from hybrid.rl.learning.staging import Staging
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import SquashedPolicy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import SACSettings
from hybrid.rl.tasks.spaces import ActionSpace
from hybrid.rl.tasks.task import Shapes

Loss = Callable[[Transitions, Tensor], tuple[Tensor, Tensor]]
"""From a batch and standard normal noise to a loss, and two figures for the log."""

# A longer update is made in parts, which bounds its graph and the random numbers that are drawn ahead.
_MOST_STEPS = 64
# The exported actor is a mean over about the last 1/30 of the run: polynomial-decay averaging (Shamir and Zhang 2013).
_AVERAGE_DECAY = 30


class Returns(Normaliser):
    """The moments and the largest magnitude of every running discounted return so far."""

    peak: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("peak", torch.zeros(()))

    def observe(self, returns: Tensor) -> None:
        self.update(returns[:, None])
        self.peak.clamp_(min=returns.abs().max())


class SAC(Learner):
    """An update takes the gradient steps that `update_ratio` allots to a round of rollouts, and then stores them.

    Storing comes second so that the rollouts can be packed while the device trains.
    """

    settings: SACSettings
    log_std_range: ClassVar[tuple[float, float]]
    support: ClassVar[float]
    """The atoms span ± this much of scaled return."""
    betas: ClassVar[tuple[float, float]]
    weight_decay: ClassVar[float]

    def __init__(
        self, shapes: Shapes, settings: SACSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, settings.learning_rate, seed, device, team)
        assert isinstance(shapes.actions, ActionSpace)
        self.settings, self._actions, self.action_size = settings, shapes.actions, shapes.actions.size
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
        self.average = copy.deepcopy(self.actor).requires_grad_(False)
        """Of the actor's recent weights. The latest ones carry the noise of their last few batches."""
        self._averaging = list(self.average.state_dict().values()), list(self.actor.state_dict().values())
        self.atoms = torch.linspace(-self.support, self.support, settings.atoms, device=self.device)
        self.optimisers = [
            Adam(list(self.critics.parameters()), self.betas, decay=self.weight_decay),
            Adam(list(self.actor.parameters()), self.betas, decay=self.weight_decay),
            Adam(list(self.temperature.parameters()), self.betas),
        ]
        self._following: tuple[list[Tensor], list[Tensor]]
        self._following = list(self.targets.parameters()), list(self.critics.parameters())
        self.env_steps = self.gradient_steps = 0
        self._credit = 0.0
        """Gradient steps that data has earned and that are not yet taken."""
        self._compile_losses(False)

        self._staging = Staging(self._columns, self.replay.width + 1, self.device)
        most = min(math.ceil(settings.update_ratio * settings.horizon) + 1, _MOST_STEPS)
        self._places = torch.empty(most, self.batch_size, dtype=torch.int64, device=self.device)
        self._noise = torch.empty(most, 2, self.batch_size, self.action_size, device=self.device)
        self._log = torch.zeros(2, 4, device=self.device)
        """For the critics and for the actor: the sums of two figures, the steps taken and the steps skipped."""

    @abstractmethod
    def network(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> Network: ...

    @abstractmethod
    def frozen_trunk(self, actor: Network) -> Layer:
        """An actor from raw observations up to its head."""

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
        """Called with all new transitions."""

    def prepare(self, batch: Transitions) -> Transitions:
        """A sampled batch as the losses want it."""
        return batch

    def constrain(self, network: nn.Module) -> None:
        """Called after each step of the critics or of the actor."""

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

    def _compile_losses(self, on: bool) -> None:
        losses: list[Loss] = [self.critic_loss, self.actor_loss]
        self.objectives = [torch.compile(loss, dynamic=False) for loss in losses] if on else losses

    def _carried(self) -> list[Tensor]:
        return [self._log]

    def _columns(self, rollout: Rollout) -> list[Array]:
        return [*transition_columns(rollout, self.settings.gamma, self.settings.n_step), rollout.running_return]

    def launch(self, rollouts: Sequence[Rollout]) -> None:
        settings, packed, generator = self.settings, self._staging.pack(rollouts), self._random()
        steps = sum(self.team.share(sum(rollout.reward.size for rollout in rollouts)))
        if len(self.replay) >= min(settings.warmup, settings.replay_size):
            self._credit += settings.update_ratio * steps / settings.envs
        due = int(self._credit + 1e-9)
        self._credit -= due
        self.env_steps += steps
        self.learning_rate.fill_(self._scheduled_rate())
        self._log.zero_()
        for done in range(0, due, len(self._places)):
            count, phase = min(due - done, len(self._places)), self.gradient_steps % settings.actor_every
            self._places.random_(len(self.replay), generator=generator)
            self._noise.normal_(generator=generator)
            self._run(partial(self._train, count, phase), (count, phase))
            self.gradient_steps += count
        self._store(packed().flatten(0, 1))
        self.updates += 1
        torch._foreach_lerp_(*self._averaging, min(_AVERAGE_DECAY / self.updates, 1.0))

    def _store(self, rows: Tensor) -> None:
        """Every member keeps every transition, so one member's checkpoint can resume a team of any size."""
        parts = self.team.gather(rows)
        # A row that is not finite would spoil every batch that drew it, for as long as it was kept.
        if len(parts) > 1 or not rows.view(-1).dot(rows.view(-1)).isfinite():
            rows = torch.cat(parts)
            usable = rows[rows.square().sum(dim=1).isfinite()]
            rows = self._staging.empty(*usable.shape).copy_(usable)
        if len(rows):
            rows = self._staging.upload(rows)
            self.returns.observe(rows[:, -1])
            self.observe(self.replay.split(rows[:, :-1]))
            self.replay.add(rows[:, :-1])

    def _scheduled_rate(self) -> float:
        """Half a cosine from the learning rate down to half of it."""
        span = self.settings.anneal_steps
        progress = min(self.env_steps / span, 1.0) if span else 0.0
        return self.settings.learning_rate * (3 + math.cos(math.pi * progress)) / 4

    def _train(self, count: int, phase: int) -> None:
        """Take `count` critic steps. `phase` is the number of critic steps since the last actor step."""
        scale = self.reward_scale()
        for step in range(count):
            batch = self.replay.gather(self._places[step])
            batch, noise = self.prepare(batch._replace(reward=batch.reward / scale)), self._noise[step]
            self._descend(*self.objectives[0](batch, noise[0]), self.optimisers[:1], self._log[0])
            self.constrain(self.critics)
            if (phase + step + 1) % self.settings.actor_every == 0:
                self._descend(*self.objectives[1](batch, noise[1]), self.optimisers[1:], self._log[1])
                self.constrain(self.actor)
            with torch.no_grad():
                torch._foreach_lerp_(*self._following, self.settings.tau)

    def _descend(self, loss: Tensor, figures: Tensor, optimisers: Sequence[Adam], log: Tensor) -> None:
        """One step, unless the team's gradient is not finite."""
        gradients = torch.autograd.grad(loss, [tensor for optimiser in optimisers for tensor in optimiser.parameters])
        self.team.average([*gradients, figures := figures.detach()])
        skip = ~torch.stack(torch._foreach_norm(gradients)).sum().isfinite()
        for optimiser in optimisers:
            count = len(optimiser.parameters)
            optimiser.step(gradients[:count], self.learning_rate, skip)
            gradients = gradients[count:]
        log += torch.cat([figures.masked_fill(skip, 0), ~skip[None], skip[None]])

    def figures(self) -> dict[str, float]:
        means, skipped = self._log[:, :2] / self._log[:, 2:3], self._log[:, 3].sum()
        scalars = torch.stack([self.temperature["log"].detach().exp(), self.reward_scale(), skipped])
        value_loss, q, policy_loss, entropy, temperature, scale, skips = torch.cat([means.flatten(), scalars]).tolist()
        return {
            "gradient_steps": self.gradient_steps,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "q": q * scale,
            "entropy": entropy,
            "temperature": temperature,
            "reward_scale": scale,
            "learning_rate": self._scheduled_rate(),
            "skipped_steps": int(skips),
        }

    def policy(self) -> SquashedPolicy:
        return self._frozen(self.actor)

    def exported_policy(self) -> SquashedPolicy:
        return self._frozen(self.average)

    def _frozen(self, actor: Network) -> SquashedPolicy:
        weights, biases = actor.head.weight.chunk(2), actor.head.bias.chunk(2)
        mean, spread = (
            Affine(to_array(weight.T), to_array(bias)) for weight, bias in zip(weights, biases, strict=True)
        )
        actions = replace(self._actions, scale=self._actions.scale * self.settings.action_range)
        is_trained = self.gradient_steps >= self.settings.actor_every
        trunk = self.frozen_trunk(actor)
        return SquashedPolicy(
            self.shapes.obs_size, actions, trunk, mean, spread if is_trained else None, self.log_std_range
        )

    def state(self) -> dict[str, Array]:
        counts = {"env_steps": self.env_steps, "gradient_steps": self.gradient_steps, "credit": self._credit}
        arrays = {f"{AVERAGE}{name}": to_array(tensor) for name, tensor in self.average.state_dict().items()}
        arrays |= {name: np.array(value) for name, value in counts.items()}
        return super().state() | self.replay.state() | arrays

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self.replay.restore(state["replay/rows"], int(state["replay/next"]))
        self.env_steps, self.gradient_steps = int(state["env_steps"]), int(state["gradient_steps"])
        self._credit = float(state["credit"])
        for name, tensor in self.average.state_dict().items():
            # With --init, or from a checkpoint that has none, the average begins at the actor.
            prefix = AVERAGE if self.updates and AVERAGE + name in state else ACTOR
            tensor.copy_(torch.tensor(state[prefix + name]))
