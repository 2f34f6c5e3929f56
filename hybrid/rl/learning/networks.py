"""The parts that every algorithm builds on, and PPO's critic."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Affine, Standardise
from hybrid.rl.learning.team import Team
from hybrid.rl.settings import Activation

OBS_CLIP = 10.0
"""Normalised observations are clipped to this many standard deviations."""


def to_array(tensor: Tensor) -> Array:
    """A float32 copy that later training cannot change."""
    return tensor.detach().float().cpu().numpy().copy()


def frozen_linear(linear: nn.Linear) -> Affine:
    return Affine(to_array(linear.weight.T), to_array(linear.bias))


class Normaliser(nn.Module):
    """The running mean and deviation of every observation so far (Chan et al. 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    @property
    def std(self) -> Tensor:
        # The floor keeps a feature that has hardly varied yet from swamping the rest when it does.
        return self.variance.sqrt() + 1e-2

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clamp_(-OBS_CLIP, OBS_CLIP)

    def frozen(self, size: int) -> Standardise:
        """For the first `size` columns."""
        return Standardise(to_array(self.mean[:size]), to_array(self.std[:size]), OBS_CLIP)

    def update(self, obs: Tensor, team: Team | None = None) -> None:
        """With a `team`, each member gives its own observations, and all end up with the same moments."""
        mean = obs.mean(dim=0)
        count, mean, variance = (team or Team()).pool(len(obs), mean, (obs - mean).square().mean(dim=0))
        is_finite = variance.isfinite().all()
        self.count += count * is_finite
        share, shift = count / self.count, mean - self.mean
        self.variance += (share * (variance - self.variance + (1 - share) * shift.square())).where(is_finite, 0)
        self.mean += (share * shift).where(is_finite, 0)


class _Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # On AMD CPUs torch's own tanh is seven times slower than its sigmoid, and would take a third of an update.
        return torch.tanh(x) if x.dtype != torch.float32 or not x.is_cpu else (2 * x).sigmoid_().mul(2).sub_(1)


ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {"tanh": _Tanh, "elu": nn.ELU, "relu": nn.ReLU}


class Network(nn.Module):
    """Hidden layers, which may run in bfloat16, and a linear head."""

    def __init__(self, trunk: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head
        self.mixed_precision = False

    def forward(self, x: Tensor, *mode: bool, rows: slice | None = None) -> Tensor:
        """`mode` is for the trunk. With `rows`, only those are returned; the rest feed the batch statistics."""
        if self.mixed_precision:
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                x = self.trunk(x, *mode)
        else:
            x = self.trunk(x, *mode)
        # The head stays in float32: bfloat16's three digits would show up as noise in probabilities and their ratios.
        return self.head.forward((x if rows is None else x[rows]).float())


def perceptron(sizes: tuple[int, ...], activation: Activation, head_gain: float) -> Network:
    linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for linear in linears:
        nn.init.orthogonal_(linear.weight, head_gain if linear is linears[-1] else math.sqrt(2))
        nn.init.zeros_(linear.bias)
    squash = ACTIVATIONS[activation]
    return Network(nn.Sequential(*(module for linear in linears[:-1] for module in (linear, squash()))), linears[-1])


class Critic(nn.Module):
    """Predicts values in units of their own running deviation, so no task needs its rewards scaled by hand."""

    shift: Tensor
    scale: Tensor
    updates: Tensor

    def __init__(self, sizes: tuple[int, ...], activation: Activation) -> None:
        super().__init__()
        self.net = perceptron((*sizes, 1), activation, head_gain=0.01)
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, obs: Tensor) -> Tensor:
        return self.net.forward(obs).squeeze(-1) * self.scale + self.shift

    @torch.no_grad()
    def rescale(self, targets: Tensor, team: Team) -> None:
        """Follow the targets' scale while leaving every prediction as it was (PopArt: van Hasselt et al. 2016)."""
        variance, mean = torch.var_mean(targets, correction=0)
        _, mean, variance = team.pool(len(targets), mean, variance)
        is_finite = variance.isfinite()
        self.updates += is_finite
        share, gap = (1 / self.updates).clamp(min=0.05), mean - self.shift
        shift = (self.shift + share * gap).where(is_finite, self.shift)
        scale = (torch.lerp(self.scale.square(), variance, share) + share * (1 - share) * gap.square()).sqrt()
        scale = scale.clamp(min=1e-2).where(is_finite, self.scale)
        head = self.net.head
        head.weight.mul_(self.scale / scale)
        head.bias.mul_(self.scale / scale).add_((self.shift - shift) / scale)
        self.shift.copy_(shift)
        self.scale.copy_(scale)
