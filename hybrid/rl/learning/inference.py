"""The encoder in a collector, on its share of a GPU."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hybrid.rl.arrays import Array
from hybrid.rl.encoder import Encoder
from hybrid.rl.learning.pixels import centred
from hybrid.rl.learning.staging import upload


class TorchRuntime:
    """`launch` only queues work, so one group of environments steps while the device encodes the other's images.

    The idea is Sample Factory's double buffering (Petrenko et al. 2020).
    """

    def __init__(self, encoder: Encoder, device: str) -> None:
        self._encoder, self._device = encoder, torch.device(device)
        self._activation = getattr(functional, encoder.activation.name)
        self._means = [self._upload(tower.mean.transpose(1, 2, 0)).permute(2, 0, 1) for tower in encoder.towers]
        self._layers = [
            [(self._upload(layer.weight), self._upload(layer.bias), layer.stride) for layer in tower.convolutions]
            for tower in encoder.towers
        ]
        self._weight, self._bias = self._upload(encoder.dense.weight), self._upload(encoder.dense.bias)

    def _upload(self, array: Array) -> Tensor:
        return upload([array], self._device)

    def launch(self, obs: Array, images: Mapping[str, Array]) -> Callable[[], Array]:
        parts = []
        for tower, mean, layers in zip(self._encoder.towers, self._means, self._layers, strict=True):
            planes = self._upload(tower.image.as_planes(images[tower.image.name]))
            x = centred(planes, mean)
            for weight, bias, stride in layers:
                x = self._activation(functional.conv2d(x, weight, bias, stride))
            parts.append(x.permute(0, 2, 3, 1).flatten(1))
        parts.append(self._upload(np.asarray(self._encoder.normaliser(obs))))
        return _download(self._activation(torch.addmm(self._bias, torch.cat(parts, dim=1), self._weight)))


def _download(tensor: Tensor) -> Callable[[], Array]:
    """An event marks the end of this copy. A plain one would also wait for the other group's work, queued since."""
    if tensor.device.type in ("cpu", "mps"):
        return lambda: tensor.cpu().numpy()
    copy, event = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    event.record()

    def wait() -> Array:
        event.synchronize()
        return copy.numpy()

    return wait
