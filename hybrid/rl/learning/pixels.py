"""Images on the learner's device: where they are kept, and the encoder that the actor and the critic share."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hybrid.rl import encoder as frozen
from hybrid.rl.frames import Frames
from hybrid.rl.layers import Activation, Standardise
from hybrid.rl.learning.networks import ACTIVATIONS, Normaliser, frozen_linear, to_array
from hybrid.rl.learning.staging import upload
from hybrid.rl.learning.team import Team
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.spaces import Image
from hybrid.rl.tasks.task import Shapes

# Each layer's kernel and stride: those of Mnih et al. 2015, and for an image that they would reduce to nothing.
_LARGE, _SMALL, _LEAST_LARGE_SIDE = ((8, 4), (4, 2), (3, 1)), ((4, 2), (3, 1), (3, 1)), 36
_STACKS_FOR_MOMENTS = 64

Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)


class FrameStore:
    """The planes of one image over the last few rounds, at an address that never changes."""

    def __init__(self, image: Image, slots: int, horizon: int, envs: int, device: torch.device) -> None:
        # No frame need repeat, and a round from unequal collectors may have nearly twice its environments.
        self._capacity, self._device = (horizon + 1) * 2 * envs * image.planes, device
        self.planes = torch.empty(
            slots * self._capacity, *image.sides, dtype=getattr(torch, image.dtype), device=device
        )

    def put(self, slot: int, rollouts: Sequence[Frames]) -> Tensor:
        """Returns the round's index into `planes`, [time + 1, env, planes of the image]."""
        starts = slot * self._capacity + np.cumsum([0, *(len(frames.planes) for frames in rollouts)])
        self.planes[starts[0] : starts[-1]] = upload([frames.planes for frames in rollouts], self._device)
        indices = [frames.index + start for frames, start in zip(rollouts, starts, strict=False)]
        return upload([np.concatenate(indices, axis=1)], self._device)

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.planes.index_select(0, index.flatten()).unflatten(0, index.shape)  # type: ignore[no-any-return,no-untyped-call]


class Tower(nn.Module):
    """Convolutions over an image less its running mean, in units of its pixels' typical deviation.

    What never moves is then 0, and a ball of four pixels is not lost against its background.
    """

    def __init__(self, image: Image, settings: PPOSettings) -> None:
        super().__init__()
        self.image, self.activation = image, ACTIVATIONS[settings.activation]()
        self._full_scale = 255.0 if image.dtype == "uint8" else 1.0
        self.normaliser = Normaliser(math.prod(image.shape))
        self.normaliser.variance.fill_(self._full_scale**2)
        geometry, sides = _LARGE if min(image.sides) >= _LEAST_LARGE_SIDE else _SMALL, np.array(image.sides)
        self.layers, inputs = nn.ModuleList(), image.planes
        for outputs, (kernel, stride) in zip(settings.channels, geometry, strict=False):
            self.layers.append(_initialised(nn.Conv2d(inputs, outputs, kernel, stride)))
            inputs, sides = outputs, (sides - kernel) // stride + 1
        self.size = inputs * int(sides.prod())

    def _mean(self) -> Tensor:
        """[planes, height, width], stored with channels last like all else here: convolutions are fastest so."""
        return self.normaliser.mean.view(*self.image.sides, -1).permute(2, 0, 1)

    def _weights(self) -> list[tuple[Tensor, Tensor, int]]:
        """Dividing the first layer's weights by the deviation saves a pass over the pixels."""
        deviation = self.normaliser.variance.mean().sqrt() + 0.01 * self._full_scale
        layers = [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]
        weights = [layers[0].weight / deviation, *(layer.weight for layer in layers[1:])]
        return [(weight, layer.bias, layer.stride[0]) for weight, layer in zip(weights, layers, strict=True)]  # type: ignore[misc]

    def forward(self, planes: Tensor) -> Tensor:
        x = centred(planes, self._mean())
        for weight, bias, stride in self._weights():
            x = self.activation(functional.conv2d(x, weight, bias, stride))
        return x.permute(0, 2, 3, 1).flatten(1)

    def observe(self, store: FrameStore, index: Tensor, team: Team) -> None:
        """Update the moments from a few of a round's images."""
        rows = index.flatten(0, 1)
        spread = torch.linspace(0, len(rows) - 1, _STACKS_FOR_MOMENTS, device=rows.device).long()
        self.normaliser.update(store[rows[spread]].permute(0, 2, 3, 1).flatten(1).float(), team)

    def frozen(self) -> frozen.Tower:
        layers = [frozen.Convolution(to_array(weight), to_array(bias), step) for weight, bias, step in self._weights()]
        return frozen.Tower(self.image, to_array(self._mean()), layers)


class Encoder(nn.Module):
    """Its features take the place of the policy's observations. Privileged columns pass by it, to the critic alone."""

    def __init__(self, shapes: Shapes, settings: PPOSettings) -> None:
        super().__init__()
        self.obs_size, self._activation_name, self.mixed_precision = shapes.obs_size, settings.activation, False
        self.towers = [Tower(image, settings) for image in shapes.images]
        self.images = nn.ModuleList(self.towers)
        inputs = sum(tower.size for tower in self.towers) + shapes.obs_size
        self.dense = _initialised(nn.Linear(inputs, settings.hidden[0]))
        self.activation = ACTIVATIONS[settings.activation]()

    def forward(self, obs: Tensor, images: Sequence[Tensor]) -> Tensor:
        """`obs` is normalised, [batch, n], and each image is [batch, planes, height, width]."""
        with torch.autocast(obs.device.type, torch.bfloat16, True, False) if self.mixed_precision else nullcontext():
            parts = [tower(planes) for tower, planes in zip(self.towers, images, strict=True)]
            features = self.activation(self.dense(torch.cat([*parts, obs[:, : self.obs_size]], dim=1)))
        return torch.cat([features.float(), obs[:, self.obs_size :]], dim=1)

    def frozen(self, normaliser: Standardise) -> frozen.Encoder:
        towers = [tower.frozen() for tower in self.towers]
        return frozen.Encoder(towers, normaliser, frozen_linear(self.dense), Activation(self._activation_name))


def centred(planes: Tensor, mean: Tensor) -> Tensor:
    """In float32, with channels last. On a CPU, `stack` transposes several times as fast as a copy does."""
    return torch.stack(planes.unbind(dim=1), dim=-1).float().permute(0, 3, 1, 2).sub_(mean)


def _initialised(layer: Layer) -> Layer:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer
