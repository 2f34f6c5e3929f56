"""Adam (Kingma and Ba 2015) with all its state on the device, at addresses that never change.

A CUDA graph replays kernels on the tensors that it was captured with. So the moments exist before the first step, and
the learning rate and the decision to skip a step are tensors too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """`decay` is decoupled from the gradient, as in AdamW."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        decay: float = 0.0,
    ) -> None:
        self.parameters = list(parameters)
        self._betas, self._epsilon, self._decay = betas, epsilon, decay
        self.moments = {
            "exp_avg": [torch.zeros_like(parameter) for parameter in self.parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in self.parameters],
            "step": [parameter.new_zeros(()) for parameter in self.parameters],
        }

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: Tensor, skip: Tensor) -> None:
        # Apple's fused kernel is not known to honour `found_inf`, so there the host waits and reads `skip` itself.
        if skip.device.type == "mps" and skip:
            return
        adam(
            self.parameters,
            [gradient.contiguous() for gradient in gradients],  # The fused kernel does not check strides.
            self.moments["exp_avg"],
            self.moments["exp_avg_sq"],
            [],
            self.moments["step"],
            fused=True,
            found_inf=skip.float(),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=rate.float(),
            weight_decay=self._decay,
            eps=self._epsilon,
            maximize=False,
        )
