"""Advantages and value targets. All tensors are [time, env].

`next_values` is the value of what each action led to: 0 after a termination, and the value of the final observation
after a time limit. `ended` marks both, and cuts the trace.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    advantages: Tensor
    values: Tensor


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, gamma: float, lam: float) -> Targets:
    """Generalised advantage estimation (Schulman et al. 2016, eq. 16)."""
    advantages = _sum_backwards(rewards + gamma * next_values - values, gamma * lam * ~ended)
    return Targets(advantages, values + advantages)


def vtrace(
    rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, log_ratios: Tensor, gamma: float, lam: float
) -> Targets:
    """Targets corrected for a stale behaviour policy (Espeholt et al. 2018, eq. 1), with ρ̄ = c̄ = 1.

    `log_ratios` is log π − log μ. The trace is λρ, as in the paper's remark 2, so on-policy this is `gae`.
    """
    rho = log_ratios.clamp(max=0).exp()
    # vs − V = ρ(r + γV′ − V) + γλρ(vs′ − V′). With λ = 1 that is also the advantage, ρ(r + γ·vs′ − V).
    advantages = _sum_backwards(rho * (rewards + gamma * next_values - values), gamma * lam * rho * ~ended)
    return Targets(advantages, values + advantages)


def _sum_backwards(terms: Tensor, decay: Tensor) -> Tensor:
    """x[t] = terms[t] + decay[t]·x[t + 1]"""
    rows = [terms[-1]]
    for term, factor in zip(terms.unbind()[-2::-1], decay.unbind()[-2::-1], strict=True):
        rows.append(torch.addcmul(term, factor, rows[-1]))
    return torch.stack(rows[::-1])
