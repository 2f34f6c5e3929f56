"""FlashSAC: residual networks whose weights, features and gradients are all kept at a fixed size.

Batch normalisation works in a critic only if it sees (s, a) and (s′, a′) as one batch, as in CrossQ (Bhatt et al.
2024). The exploration noise that FlashSAC holds for several steps is `hybrid.rl.rollout.Noise`.
"""

import math

import torch
from torch import Tensor, nn

from hybrid.rl.layers import Activation, Affine, Chain, Layer, Residual, RowNorm, Standardise
from hybrid.rl.learning.networks import Network, to_array
from hybrid.rl.learning.replay import Transitions
from hybrid.rl.learning.sac import SAC
from hybrid.rl.learning.team import Team
from hybrid.rl.settings import SACSettings
from hybrid.rl.tasks.task import Shapes

_EXPANSION = 4
# Running statistics must keep up with the weights, so at a higher learning rate they forget sooner.
_MOMENTUM, _AT_RATE, _MOST_MOMENTUM = 0.01, 3e-4, 0.2
_RMS_EPSILON = 1e-6
_TARGET_STD = 0.15
"""The target entropy is that of a Gaussian with this deviation."""


class BatchNorm(nn.Module):
    """`train` is an argument, since one step uses the same network in both training and evaluation mode."""

    mean: Tensor
    variance: Tensor
    epsilon, momentum = 1e-5, _MOMENTUM

    def __init__(self, size: int) -> None:
        super().__init__()
        self.affine = nn.Parameter(torch.stack([torch.ones(size), torch.zeros(size)]))
        """The gain and the bias. They are projected as one vector."""
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, x: Tensor, train: bool) -> Tensor:
        gain, bias = self.affine.unbind()
        return nn.functional.batch_norm(x, self.mean, self.variance, gain, bias, train, self.momentum, self.epsilon)

    def folded_into(self, linear: nn.Linear) -> Affine:
        """`linear` and then this layer, in evaluation mode."""
        factor = self.affine[0] * (self.variance + self.epsilon).rsqrt()
        return Affine(to_array(linear.weight.T * factor), to_array(self.affine[1] - self.mean * factor))


def _linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias)
    nn.init.orthogonal_(linear.weight)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen, self.wide_norm = _linear(width, _EXPANSION * width), BatchNorm(_EXPANSION * width)
        self.narrow, self.narrow_norm = _linear(_EXPANSION * width, width), BatchNorm(width)

    def forward(self, x: Tensor, train: bool) -> Tensor:
        wide: Tensor = self.wide_norm(self.widen(x), train).relu_()
        return x + self.narrow_norm.forward(self.narrow(wide), train).relu_()

    def frozen(self) -> Layer:
        first, second = self.wide_norm.folded_into(self.widen), self.narrow_norm.folded_into(self.narrow)
        return Residual(Chain([first, Activation("relu"), second, Activation("relu")]))


class Trunk(nn.Module):
    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.input_norm, self.embed = BatchNorm(inputs), _linear(inputs, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.output_norm = nn.RMSNorm(width, _RMS_EPSILON)

    def forward(self, x: Tensor, train: bool) -> Tensor:
        x = self.embed(self.input_norm(x, train))
        for block in self.blocks:
            x = block(x, train)
        return self.output_norm.forward(x.float())

    def frozen(self) -> Layer:
        norm, weight = self.input_norm, self.embed.weight.T
        gain, bias = norm.affine
        return Chain(
            [
                Standardise(to_array(norm.mean), to_array((norm.variance + norm.epsilon).sqrt())),
                Affine(to_array(gain[:, None] * weight), to_array(bias @ weight)),
                *(block.frozen() for block in self.blocks if isinstance(block, Block)),
                RowNorm(_RMS_EPSILON, to_array(self.output_norm.weight)),
            ]
        )


class Projection:
    """Rescales each row of a network's weights to norm 1, and each normalisation layer's parameters to norm √d."""

    def __init__(self, network: nn.Module) -> None:
        modules = list(network.modules())
        self._matrices = [module.weight for module in modules if isinstance(module, nn.Linear)]
        self._vectors: list[Tensor] = [module.affine for module in modules if isinstance(module, BatchNorm)]
        self._vectors += [module.weight for module in modules if isinstance(module, nn.RMSNorm)]
        self._radii = [math.sqrt(vector.shape[-1]) for vector in self._vectors]

    @torch.no_grad()
    def __call__(self) -> None:
        for matrix in self._matrices:
            matrix /= torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
        torch._foreach_div_(self._vectors, torch._foreach_div(torch._foreach_norm(self._vectors), self._radii))


class FlashSAC(SAC):
    log_std_range, support = (-10.0, 2.0), 5.0
    betas, weight_decay = (0.9, 0.999), 0.0

    def __init__(
        self, shapes: Shapes, settings: SACSettings, seed: int, device: str = "cpu", team: Team | None = None
    ) -> None:
        super().__init__(shapes, settings, seed, device, team)
        self._projections: dict[nn.Module, Projection]
        self._projections = {network: Projection(network) for network in (self.critics, self.actor)}
        self._statistics = [buffer for part in (self.actor, self.critics, self.targets) for buffer in part.buffers()]

    def network(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> Network:
        network = Network(Trunk(inputs, hidden[0], len(hidden)), _linear(hidden[0], outputs, bias=True))
        Projection(network)()
        for module in network.modules():
            if isinstance(module, BatchNorm):
                module.momentum = min(_MOMENTUM * max(self.settings.learning_rate / _AT_RATE, 1), _MOST_MOMENTUM)
        return network

    def frozen_trunk(self, actor: Network) -> Layer:
        assert isinstance(actor.trunk, Trunk)
        return actor.trunk.frozen()

    def reward_scale(self) -> Tensor:
        return torch.maximum(self.returns.variance[0].sqrt(), self.returns.peak / self.support).clamp(min=1e-8)

    def constrain(self, network: nn.Module) -> None:
        self._projections[network]()

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Both critics learn from whichever target network expects less."""
        size = len(batch.obs)
        with torch.no_grad():
            action, log_prob = self.act(self.actor(batch.next_obs[:, : self.shapes.obs_size], False), noise)
            both = torch.cat([torch.cat([batch.obs, batch.action], dim=1), torch.cat([batch.next_obs, action], dim=1)])
            first, second = (target(both, True, rows=slice(size, None)).softmax(dim=-1) for target in self.targets)
            lower = torch.where((first @ self.atoms <= second @ self.atoms)[:, None], first, second)
            target = self.backup(batch, lower, log_prob)
        return self.cross_entropy(
            torch.stack([critic(both, True, rows=slice(size)) for critic in self.critics]), target
        )

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([batch.obs, batch.next_obs])[:, : self.shapes.obs_size]
        action, log_prob = self.act(self.actor(both, True, rows=slice(len(batch.obs))), noise)
        chosen = torch.cat([batch.obs, action], dim=1)
        q = torch.stack([critic(chosen, False) for critic in self.critics]).softmax(dim=-1) @ self.atoms
        target_entropy = self.action_size * 0.5 * math.log(2 * math.pi * math.e * _TARGET_STD**2)
        return self.soft_objective(torch.minimum(*q), log_prob, target_entropy)

    def _train(self, count: int, phase: int) -> None:
        before = torch.cat(self._statistics)
        super()._train(count, phase)
        self.team.average([after := torch.cat(self._statistics)])
        # Skipping a step does not undo what its forward pass did to the running statistics.
        kept = before.where(self._log[:, 3].any(), after)
        torch._foreach_copy_(self._statistics, torch.split(kept, [len(buffer) for buffer in self._statistics]))
