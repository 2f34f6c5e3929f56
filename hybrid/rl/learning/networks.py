"""The actor, the critic and their normalisers."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.policy import OBS_CLIP, Activation


def to_array(tensor: Tensor) -> Array:
    """A float32 copy that later training cannot change."""
    return tensor.detach().float().cpu().numpy().copy()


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

    def update(self, obs: Tensor) -> None:
        mean = obs.mean(dim=0)
        variance = (obs - mean).square().mean(dim=0)
        if not torch.isfinite(variance).all():
            return
        self.count += len(obs)
        share, shift = len(obs) / self.count, mean - self.mean
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())
        self.mean += share * shift


class _Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # On AMD CPUs torch's own tanh is seven times slower than its sigmoid, and would take a third of an update.
        return torch.tanh(x) if x.dtype != torch.float32 or not x.is_cpu else (2 * x).sigmoid_().mul(2).sub_(1)


class Perceptron(nn.Module):
    def __init__(self, sizes: tuple[int, ...], activation: Activation, head_gain: float) -> None:
        super().__init__()
        self.linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        for linear in self.linears:
            nn.init.orthogonal_(linear.weight, head_gain if linear is self.linears[-1] else math.sqrt(2))
            nn.init.zeros_(linear.bias)
        squash = _Tanh if activation == "tanh" else nn.ELU
        self.trunk = nn.Sequential(*(module for linear in self.linears[:-1] for module in (linear, squash())))
        self.head = self.linears[-1]
        self.mixed_precision = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.mixed_precision:
            return self.head.forward(self.trunk(x))
        with torch.autocast(x.device.type, torch.bfloat16):
            x = self.trunk(x)
        # The head stays in float32: bfloat16's three digits would show up as noise in the probability ratios.
        return self.head.forward(x.float())


class Actor(nn.Module):
    """A Gaussian whose deviation does not depend on the state."""

    def __init__(self, sizes: tuple[int, ...], activation: Activation, initial_std: float) -> None:
        super().__init__()
        self.obs_size = sizes[0]
        self.mean = Perceptron(sizes, activation, head_gain=0.01)
        self.log_std = nn.Parameter(torch.full((sizes[-1],), math.log(initial_std)))

    def forward(self, obs: Tensor) -> Tensor:
        """The mean action. Privileged columns of `obs` are ignored."""
        return self.mean.forward(obs[..., : self.obs_size])


class Critic(nn.Module):
    """Predicts values in units of their own running deviation, so no task needs its rewards scaled by hand."""

    shift: Tensor
    scale: Tensor
    updates: Tensor

    def __init__(self, sizes: tuple[int, ...], activation: Activation) -> None:
        super().__init__()
        self.net = Perceptron((*sizes, 1), activation, head_gain=0.01)
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, obs: Tensor) -> Tensor:
        return self.net.forward(obs).squeeze(-1) * self.scale + self.shift

    @torch.no_grad()
    def rescale(self, targets: Tensor) -> None:
        """Follow the targets' scale while leaving every prediction as it was (PopArt: van Hasselt et al. 2016)."""
        variance, mean = torch.var_mean(targets, correction=0)
        if not torch.isfinite(variance):
            return
        self.updates += 1
        share, gap = (1 / self.updates).clamp(min=0.05), mean - self.shift
        shift = self.shift + share * gap
        scale = (torch.lerp(self.scale.square(), variance, share) + share * (1 - share) * gap.square()).sqrt()
        scale = scale.clamp(min=1e-2)
        head = self.net.head
        head.weight.mul_(self.scale / scale)
        head.bias.mul_(self.scale).add_(self.shift - shift).div_(scale)
        self.shift.copy_(shift)
        self.scale.copy_(scale)


def log_prob(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    constant = log_std.sum() + 0.5 * math.log(2 * math.pi) * len(log_std)
    return -0.5 * ((action - mean) * (-log_std).exp()).square().sum(dim=-1) - constant


def kl_divergence(mean_p: Tensor, log_std_p: Tensor, mean_q: Tensor, log_std_q: Tensor) -> Tensor:
    """KL(p‖q) between diagonal Gaussians, averaged over the batch."""
    spread = (2 * log_std_p).exp() + (mean_p - mean_q).square().mean(dim=0)
    return (log_std_q - log_std_p + 0.5 * spread * (-2 * log_std_q).exp() - 0.5).sum()
