"""What PPO and APPO share: the networks, the clipped objective, its optimisation, and the saved state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.learning.networks import Actor, Critic, Normaliser, kl_divergence, log_prob, to_array
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import Settings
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


class Learner(ABC):
    def __init__(self, shapes: Shapes, settings: Settings, seed: int, device: str = "cpu") -> None:
        self.shapes, self.settings, self.seed, self.device = shapes, settings, seed, torch.device(device)
        hidden, activation = settings.hidden, settings.activation
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.actor = Actor((shapes.obs_size, *hidden, len(shapes.actions.low)), activation, settings.initial_std)
            self.critic = Critic((shapes.critic_obs_size, *hidden), activation)
        self.normaliser = Normaliser(shapes.critic_obs_size)
        self.modules = nn.ModuleDict({"actor": self.actor, "critic": self.critic, "normaliser": self.normaliser})
        self.modules.to(self.device)
        self.parameters = dict(self.modules.named_parameters())
        self.optimiser = torch.optim.Adam(self.parameters.values(), settings.learning_rate, eps=1e-5, fused=True)
        self.learning_rate = settings.learning_rate
        self.updates = 0
        self.objective: Callable[[Samples, Tensor], tuple[Tensor, Tensor]] = self.loss

    def use_mixed_precision(self, on: bool) -> None:
        self.actor.mean.mixed_precision = self.critic.net.mixed_precision = on

    def use_compiler(self, on: bool) -> None:
        self.objective = torch.compile(self.loss) if on else self.loss

    @abstractmethod
    def samples(self, fresh: Experience) -> Samples:
        """The algorithm: what to train on, with which advantages, given the newest experience."""

    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Learn from one round of rollouts. Returns figures for the log."""
        fresh = self.upload(rollouts)
        with torch.no_grad():
            samples = Samples(*(column.flatten(0, 1) for column in self.samples(fresh)))
        figures = self._optimise(samples)
        # Only now, so that the update saw observations just as the acting policy did.
        self.normaliser.update(fresh.obs[:-1].flatten(0, 1))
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
        samples = samples._replace(advantage=(advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8))
        self.critic.rescale(samples.value_target)
        old_log_std = self.actor.log_std.detach().clone()
        parameters = list(self.parameters.values())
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

    def policy(self) -> Policy:
        """A snapshot of the actor that needs no torch."""
        seen = slice(self.shapes.obs_size)
        return Policy(
            obs_mean=to_array(self.normaliser.mean[seen]),
            obs_std=to_array(self.normaliser.std[seen]),
            layers=tuple((to_array(linear.weight.T), to_array(linear.bias)) for linear in self.actor.mean.linears),
            activation=self.settings.activation,
            log_std=to_array(self.actor.log_std),
            actions=self.shapes.actions,
        )

    def state(self) -> dict[str, Array]:
        """Networks, normalisers, optimiser and learning rate, as plain arrays."""
        tensors = {f"modules/{name}": value for name, value in self.modules.state_dict().items()}
        for name, parameter in self.parameters.items():
            moments = self.optimiser.state.get(parameter, {})
            tensors |= {f"adam/{name}/{key}": value for key, value in moments.items()}
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        return arrays | {"learning_rate": np.array(self.learning_rate), "updates": np.array(self.updates)}

    def restore(self, state: Mapping[str, Array]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): torch.tensor(state[key]) for key in state if key.startswith(prefix)}

        self.modules.load_state_dict(under("modules/"))
        moments = {index: found for index, name in enumerate(self.parameters) if (found := under(f"adam/{name}/"))}
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
        self.updates = int(state["updates"])
        if self.settings.target_kl:
            self.learning_rate = float(state["learning_rate"])
