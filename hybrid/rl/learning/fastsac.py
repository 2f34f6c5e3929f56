"""FastSAC: wide perceptrons with LayerNorm, large batches, and the mean of two critics where SAC takes the lower."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from hybrid.rl.layers import Activation, Chain, Layer, RowNorm
from hybrid.rl.learning.networks import Network, Normaliser, frozen_linear, to_array
from hybrid.rl.learning.replay import Transitions
from hybrid.rl.learning.sac import SAC
from hybrid.rl.learning.team import Team
from hybrid.rl.settings import SACSettings
from hybrid.rl.tasks.task import Shapes

# The support reaches past the largest return so far, since an improving policy will exceed it.
_HEADROOM = 1.25


class FastSAC(SAC):
    log_std_range, support = (-5.0, 0.0), 20.0
    betas, weight_decay = (0.9, 0.95), 1e-3

    def __init__(
        self, shapes: Shapes, settings: SACSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, settings, seed, device, team)
        self.normaliser = self.modules["normaliser"] = Normaliser(shapes.critic_obs_size).to(self.device)
        for parameter in self.actor.head.parameters():
            nn.init.zeros_(parameter)

    def network(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> Network:
        layers: list[nn.Module] = []
        for before, after in pairwise((inputs, *hidden)):
            layers += [nn.Linear(before, after), nn.LayerNorm(after), nn.SiLU()]
        return Network(nn.Sequential(*layers), nn.Linear(hidden[-1], outputs))

    def frozen_trunk(self, actor: Network) -> Layer:
        layers: list[Layer] = [self.normaliser.frozen(self.shapes.obs_size)]
        for module in actor.trunk.children():
            if isinstance(module, nn.Linear):
                layers.append(frozen_linear(module))
            elif isinstance(module, nn.LayerNorm):
                layers += [RowNorm(module.eps, to_array(module.weight), to_array(module.bias)), Activation("silu")]
        return Chain(layers)

    def reward_scale(self) -> Tensor:
        return (_HEADROOM * self.returns.peak / self.support).clamp(min=1e-8)

    def observe(self, fresh: Transitions) -> None:
        self.normaliser.update(fresh.obs)

    def prepare(self, batch: Transitions) -> Transitions:
        return batch._replace(obs=self.normaliser(batch.obs), next_obs=self.normaliser(batch.next_obs))

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Each critic learns from its own target network."""
        with torch.no_grad():
            action, log_prob = self.act(self.actor(batch.next_obs[:, : self.shapes.obs_size]), noise)
            following = torch.cat([batch.next_obs, action], dim=1)
            target = self.backup(
                batch, torch.stack([target(following) for target in self.targets]).softmax(dim=-1), log_prob
            )
        taken = torch.cat([batch.obs, batch.action], dim=1)
        return self.cross_entropy(torch.stack([critic(taken) for critic in self.critics]), target)

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = self.act(self.actor(batch.obs[:, : self.shapes.obs_size]), noise)
        chosen = torch.cat([batch.obs, action], dim=1)
        q = torch.stack([critic(chosen) for critic in self.critics]).softmax(dim=-1) @ self.atoms
        return self.soft_objective(q.mean(dim=0), log_prob, target_entropy=0.0)
