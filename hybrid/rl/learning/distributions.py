"""The two distributions of soft actor-critic: squashed Gaussians over actions, and histograms over returns."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std·noise) and its log-density (Haarnoja et al. 2018, eq. 21). Inputs: [batch, action]."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 − tanh²u) = 2(log 2 − u − softplus(−2u)), which stays exact where tanh has rounded to ±1.
    terms = 2 * (raw + functional.softplus(-2 * raw)) - log_std - 0.5 * noise.square()
    return raw.tanh(), terms.sum(dim=-1) - mean.shape[-1] * (math.log(4) + 0.5 * math.log(2 * math.pi))


def project(probabilities: Tensor, shift: Tensor, discount: Tensor, limit: float) -> Tensor:
    """The histogram of shift + discount·Z on Z's own atoms, evenly spaced over ±limit (Bellemare et al. 2017, eq. 7).

    `probabilities` is [..., batch, atom], and the others are [batch]. Mass beyond the support goes to its ends.
    """
    last = probabilities.shape[-1] - 1
    # In units of atoms from the lowest, atom j moves to offset + discount·j.
    offset = (shift + (1 - discount) * limit) * (last / (2 * limit))
    atoms = torch.arange(last + 1, dtype=shift.dtype, device=shift.device)
    position = torch.addcmul(offset[:, None], discount[:, None], atoms).clamp_(0, last)
    # A NaN must reach the loss, so that the step is skipped, but it must not be used as an index.
    below = position.nan_to_num().floor_().clamp_(max=last - 1)
    upper_share = probabilities * (position - below)
    index = below.long().expand_as(probabilities)
    projected = torch.zeros_like(probabilities).scatter_add_(-1, index, probabilities - upper_share)
    projected[..., 1:].scatter_add_(-1, index, upper_share)
    return projected
