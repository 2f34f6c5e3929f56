"""PPO's actors: a network, and the distribution over actions that its outputs stand for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hybrid.rl.encoder import Encoder
from hybrid.rl.layers import Activation, Chain, Layer
from hybrid.rl.learning.networks import Network, frozen_linear, perceptron, to_array
from hybrid.rl.policy import CategoricalPolicy, GaussianPolicy
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.spaces import FORBIDDEN, ActionSpace, DiscreteActions
from hybrid.rl.tasks.task import Shapes


class GaussianActor(nn.Module):
    """Its outputs are the mean. The deviation does not depend on the state."""

    old_log_std: Tensor

    def __init__(self, sizes: tuple[int, ...], actions: ActionSpace, settings: PPOSettings) -> None:
        super().__init__()
        self.obs_size, self._actions, self._settings = sizes[0], actions, settings
        self.mean = perceptron((*sizes, actions.size), settings.activation, head_gain=0.01)
        self.log_std = nn.Parameter(torch.full((actions.size,), math.log(settings.initial_std)))
        self.register_buffer("old_log_std", self.log_std.detach().clone(), persistent=False)

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Privileged columns of `obs` are ignored."""
        return self.mean.forward(obs[..., : self.obs_size])

    def log_prob(self, action: Tensor, mean: Tensor) -> Tensor:
        constant = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * len(self.log_std)
        return -0.5 * ((action - mean) * (-self.log_std).exp()).square().sum(dim=-1) - constant

    def entropy(self, mean: Tensor) -> Tensor:
        """Less a constant."""
        return self.log_std.sum()

    def begin_update(self) -> None:
        self.old_log_std.copy_(self.log_std.detach())

    def kl_divergence(self, old_mean: Tensor, mean: Tensor) -> Tensor:
        """From the policy at the start of the update, averaged over the batch."""
        spread = (2 * self.old_log_std).exp() + (old_mean - mean).square().mean(dim=0)
        return (self.log_std - self.old_log_std + 0.5 * spread * (-2 * self.log_std).exp() - 0.5).sum()

    def exploration(self, entropy: Tensor) -> tuple[str, Tensor]:
        """For the log."""
        return "action_std", self.log_std.detach().exp().mean()

    def frozen(self, shapes: Shapes, first: Sequence[Layer], encoder: Encoder | None) -> GaussianPolicy:
        layers = _frozen(self.mean, first, self._settings)
        return GaussianPolicy(shapes.obs_size, self._actions, *layers, to_array(self.log_std), encoder=encoder)


class CategoricalActor(nn.Module):
    """Its outputs are log-probabilities, [..., integer, choice]. The integers of an action are independent."""

    slots: Tensor
    padding: Tensor

    def __init__(self, sizes: tuple[int, ...], actions: DiscreteActions, settings: PPOSettings) -> None:
        super().__init__()
        self.obs_size, self._actions, self._settings = sizes[0], actions, settings
        self.logits = perceptron((*sizes, actions.total), settings.activation, head_gain=0.01)
        self.register_buffer("slots", torch.tensor(actions.slots).flatten(), persistent=False)
        self.register_buffer("padding", torch.tensor(actions.padding), persistent=False)

    def forward(self, obs: Tensor, mask: Tensor) -> Tensor:
        """A masked choice gets no probability and no gradient (Huang and Ontañón 2020). `mask` may have no columns."""
        logits = self.logits.forward(obs[..., : self.obs_size])
        if mask.shape[-1]:
            logits = logits.where(mask, FORBIDDEN)
        rows = logits.index_select(-1, self.slots).view(*logits.shape[:-1], *self.padding.shape)
        return (rows + self.padding).log_softmax(dim=-1)

    def log_prob(self, action: Tensor, outputs: Tensor) -> Tensor:
        return outputs.gather(-1, action.long()[..., None]).sum(dim=(-2, -1))

    def entropy(self, outputs: Tensor) -> Tensor:
        return -(outputs.exp() * outputs).sum(dim=(-2, -1)).mean()

    def begin_update(self) -> None:
        """The old outputs say all that there is to know of the old policy."""

    def kl_divergence(self, old: Tensor, outputs: Tensor) -> Tensor:
        return (old.exp() * (old - outputs)).sum(dim=(-2, -1)).mean()

    def exploration(self, entropy: Tensor) -> tuple[str, Tensor]:
        return "entropy", entropy

    def frozen(self, shapes: Shapes, first: Sequence[Layer], encoder: Encoder | None) -> CategoricalPolicy:
        layers = _frozen(self.logits, first, self._settings)
        return CategoricalPolicy(shapes.obs_size, self._actions, *layers, shapes.is_masked, encoder=encoder)


def make_actor(sizes: tuple[int, ...], shapes: Shapes, settings: PPOSettings) -> GaussianActor | CategoricalActor:
    if isinstance(shapes.actions, DiscreteActions):
        return CategoricalActor(sizes, shapes.actions, settings)
    return GaussianActor(sizes, shapes.actions, settings)


def _frozen(network: Network, first: Sequence[Layer], settings: PPOSettings) -> tuple[Layer, Layer]:
    hidden: list[Layer] = [
        frozen_linear(module) if isinstance(module, nn.Linear) else Activation(settings.activation)
        for module in network.trunk.children()
    ]
    return Chain([*first, *hidden]), frozen_linear(network.head)
