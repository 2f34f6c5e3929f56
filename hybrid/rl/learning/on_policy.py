"""What PPO and APPO share: the networks, the clipped objective and its optimisation."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.learning.actors import make_actor
from hybrid.rl.learning.adam import Adam
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.networks import Critic, Normaliser
from hybrid.rl.learning.pixels import Encoder, FrameStore
from hybrid.rl.learning.staging import Staging, upload
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.task import Shapes

_RATE_STEP, _KL_BAND, _MIN_RATE = 1.1, 1.2, 1e-5
# Of the value loss, where the actor and the critic compete for an encoder.
_SHARED_VALUE_WEIGHT = 0.5


class Experience(NamedTuple):
    """Rollouts side by side on the learner's device: [time, env, ...]. Observations are normalised."""

    obs: Tensor
    next_obs: Tensor
    """The episode's final observation, if the step ended it."""
    frames: Tensor
    """[time + 1, env, planes]: where the images are in their stores. With no images, it has no columns."""
    mask: Tensor
    action: Tensor
    log_prob: Tensor
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    """By a termination or by a time limit."""


def _columns(rollout: Rollout) -> list[Array]:
    outcome = [rollout.reward, rollout.terminated, rollout.terminated | rollout.truncated]
    mask = rollout.action[..., :0] if rollout.mask is None else rollout.mask
    return [rollout.obs[:-1], rollout.next_obs(), mask, rollout.action, rollout.log_prob, *outcome]


class Samples(NamedTuple):
    """What the objective needs for each transition."""

    obs: Tensor
    """Normalised."""
    frames: Tensor
    mask: Tensor
    action: Tensor
    anchor_log_prob: Tensor
    """The denominator of the clipped ratio."""
    old_outputs: Tensor
    """The actor's, before this update, from which the KL divergence is measured."""
    advantage: Tensor
    value_target: Tensor


class OnPolicy(Learner):
    settings: PPOSettings

    def __init__(
        self, shapes: Shapes, settings: PPOSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, settings.learning_rate, seed, device, team)
        self.settings = settings
        # An encoder is the first hidden layer of both networks.
        inputs, *hidden = settings.hidden if shapes.images else (shapes.obs_size, *settings.hidden)
        privileged = shapes.critic_obs_size - shapes.obs_size
        with self._seeded():
            self.actor = make_actor((inputs, *hidden), shapes, settings)
            self.critic = Critic((inputs + privileged, *hidden), settings.activation)
            self.encoder = Encoder(shapes, settings) if shapes.images else None
        self.normaliser = Normaliser(shapes.critic_obs_size)
        self.modules = nn.ModuleDict({"actor": self.actor, "critic": self.critic, "normaliser": self.normaliser})
        self.modules.update({"encoder": self.encoder} if self.encoder else {})
        self.modules.to(self.device)
        self.optimisers = [Adam(list(self.modules.parameters()), epsilon=1e-5)]
        self._compile_losses(False)

        self._widths = [*[shapes.critic_obs_size] * 2, shapes.mask_size, shapes.actions.size, 1, 1, 1, 1]
        self._staging = Staging(_columns, sum(self._widths), self.device)
        slots, horizon, envs = settings.replay, settings.horizon, math.ceil(settings.envs / self.team.size)
        self._rounds = torch.empty(slots, horizon, envs, sum(self._widths), device=self.device)
        """The last few rounds of rollouts, in a ring."""
        self._planes = [image.planes for image in shapes.images]
        self._stores = [FrameStore(image, slots, horizon, envs, self.device) for image in shapes.images]
        self._frames = torch.empty(slots, horizon + 1, envs, sum(self._planes), dtype=torch.int64, device=self.device)
        self._stored = 0
        self._order = torch.empty(settings.epochs, slots * horizon * envs, dtype=torch.int64, device=self.device)
        self._log = torch.empty(settings.epochs * settings.minibatches, 5, device=self.device)

    def _compile_losses(self, on: bool) -> None:
        self.objective: Callable[[Samples], tuple[Tensor, Tensor]]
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
        fresh, slot = self._staging.upload(packed()), self._stored % self.settings.replay
        indices = [store.put(slot, [each.frames[n] for each in rollouts]) for n, store in enumerate(self._stores)]
        if self.encoder:
            self._bootstrap_time_limits(self.encoder, fresh, rollouts)
            self._store(self._frames, torch.cat(indices, dim=2))
        self._store(self._rounds, fresh)
        self._stored += 1
        self._run(self._train)
        # After training, so that the update normalises observations just as the acting policy did.
        self.normaliser.update(fresh[..., : self.shapes.critic_obs_size].flatten(0, 1), self.team)
        for tower, store, index in zip(self.encoder.towers if self.encoder else (), self._stores, indices, strict=True):
            tower.observe(store, index, self.team)
        self.updates += 1

    def _store(self, ring: Tensor, fresh: Tensor) -> None:
        """Collectors may differ by one environment, so a round is cut, or padded with repeats, to a fixed size.

        The first round fills every slot of the ring.
        """
        slots, _, envs, _ = ring.shape
        if fresh.shape[1] != envs:
            fresh = fresh[:, torch.arange(envs, device=self.device) % fresh.shape[1]]
        (ring[self._stored % slots] if self._stored else ring).copy_(fresh)

    @torch.no_grad()
    def _bootstrap_time_limits(self, encoder: Encoder, fresh: Tensor, rollouts: Sequence[Rollout]) -> None:
        """Add the value of each final image to the reward before it, and call that step a termination.

        Each image is then encoded once, and not again as the step before's `next_obs`.
        """
        firsts = np.cumsum([0, *(rollout.reward.shape[1] for rollout in rollouts)])
        cuts = [
            np.argwhere(each.truncated) + np.array([0, first]) for each, first in zip(rollouts, firsts, strict=False)
        ]
        if not any(map(len, cuts)):
            return
        _, next_obs, *_, reward, terminated, _ = torch.split(fresh, self._widths, dim=2)
        finals = [upload([each.frames[n].final for each in rollouts], self.device) for n in range(len(self._stores))]
        chunks = (torch.split(tensor, self._minibatch) for tensor in (upload(cuts, self.device), *finals))
        for places, *images in zip(*chunks, strict=True):
            steps = places.unbind(dim=1)
            values = self.critic(encoder(self.normaliser(next_obs[steps]), images))
            reward[steps] += self.settings.gamma * values[:, None]
            terminated[steps] += 1

    @property
    def _minibatch(self) -> int:
        return self._order.shape[1] // self.settings.minibatches

    def experience(self) -> Experience:
        rounds, frames = (ring.transpose(0, 1).flatten(1, 2) for ring in (self._rounds, self._frames))
        obs, next_obs, mask, action, *scalars = torch.split(rounds, self._widths, dim=2)
        log_prob, reward, terminated, ended = (column[..., 0] for column in scalars)
        obs, next_obs = self.normaliser(obs), self.normaliser(next_obs)
        return Experience(obs, next_obs, frames, mask > 0, action, log_prob, reward, terminated > 0, ended > 0)

    def features(self, obs: Tensor, frames: Tensor) -> Tensor:
        """What the actor and the critic take, for a batch of rows."""
        if not self.encoder:
            return obs
        indices = torch.split(frames, self._planes, dim=1)
        return self.encoder.forward(obs, [store[index] for store, index in zip(self._stores, indices, strict=True)])

    def predict(self, batch: Experience) -> tuple[Tensor, Tensor, Tensor]:
        """The actor's outputs, the value of each state, and that of the state that followed it in the same episode."""
        now, following = batch.obs, batch.next_obs
        if self.encoder:
            inputs = (
                torch.split(rows.flatten(0, 1), self._minibatch)
                for rows in (torch.cat([now, following[-1:]]), batch.frames)
            )
            features = torch.cat(list(map(self.features, *inputs))).view(*batch.frames.shape[:2], -1)
            now, following = features[:-1], features[1:]
        # A time limit is not the end of the world: the episode would have gone on from its final observation.
        return self.actor(now, batch.mask), self.critic(now), self.critic(following).masked_fill(batch.terminated, 0.0)

    def loss(self, batch: Samples) -> tuple[Tensor, Tensor]:
        """The loss (Schulman et al. 2017, eq. 9), and for the log its KL divergence and its three terms."""
        settings, features = self.settings, self.features(batch.obs, batch.frames)
        outputs = self.actor(features, batch.mask)
        ratio = (self.actor.log_prob(batch.action, outputs) - batch.anchor_log_prob).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        policy_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = ((self.critic(features) - batch.value_target) / self.critic.scale).square().mean()
        entropy = self.actor.entropy(outputs)
        loss = policy_loss + (_SHARED_VALUE_WEIGHT * value_loss if self.encoder else value_loss)
        with torch.no_grad():
            terms = torch.stack(
                [self.actor.kl_divergence(batch.old_outputs, outputs), policy_loss, value_loss, entropy]
            )
        return loss - settings.entropy * entropy, terms

    def _train(self) -> None:
        settings, (optimiser,) = self.settings, self.optimisers
        with torch.no_grad():
            samples = Samples(*(column.flatten(0, 1) for column in self.samples(self.experience())))
        advantage = samples.advantage
        _, mean, variance = self.team.pool(len(advantage), advantage.mean(), advantage.std(correction=0).square())
        samples = samples._replace(advantage=(advantage - mean) / (variance.sqrt() + 1e-8))
        self.critic.rescale(samples.value_target, self.team)
        self.actor.begin_update()
        size = self._minibatch
        for rows, log in zip(self._order[:, : size * settings.minibatches].reshape(-1, size), self._log, strict=True):
            loss, terms = self.objective(Samples(*(column.index_select(0, rows) for column in samples)))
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
        name, exploration = self.actor.exploration(self._log[:, 3].nanmean())
        *log, rate, explored = torch.cat([self._log.flatten(), torch.stack([self.learning_rate, exploration])]).tolist()
        taken = [row for row in np.reshape(log, self._log.shape) if np.isfinite(row).all()]
        kl, policy_loss, value_loss, _, norm = np.mean(taken, axis=0).tolist() if taken else [np.nan] * 5
        return {
            "kl": kl,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "grad_norm": norm,
            "learning_rate": rate,
            name: explored,
            "skipped_steps": len(self._log) - len(taken),
        }

    def policy(self) -> Policy:
        normaliser = self.normaliser.frozen(self.shapes.obs_size)
        if self.encoder:
            return self.actor.frozen(self.shapes, [], self.encoder.frozen(normaliser))
        return self.actor.frozen(self.shapes, [normaliser], None)

    def state(self) -> dict[str, Array]:
        return super().state() | {"learning_rate": np.array(self.learning_rate.item())}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        if self.settings.target_kl:
            self.learning_rate.fill_(float(state["learning_rate"]))
