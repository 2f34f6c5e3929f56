"""A trained convolutional encoder, as plain arrays. It is too slow for numpy, so a `Runtime` runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Activation, Affine, Graph, Standardise
from hybrid.rl.tasks.spaces import Image


@dataclass(frozen=True)
class Convolution:
    weight: Array
    """[out, in, height, width]"""
    bias: Array
    stride: int


@dataclass(frozen=True)
class Tower:
    """The layers of one image."""

    image: Image
    mean: Array
    """[planes, height, width], which is subtracted first."""
    convolutions: Sequence[Convolution]

    def export(self, graph: Graph, activation: Activation) -> str:
        image, axes = self.image, len(self.image.shape)
        x = graph.add("Cast", graph.input(image.name, image.dtype, image.shape), to=Graph.FLOAT)
        if image.channels_last:
            x = graph.add("Transpose", x, perm=[*range(axes - 2), axes, axes - 2, axes - 1])
        x = graph.add("Sub", graph.add("Reshape", x, (-1, *self.mean.shape)), self.mean)
        for layer in self.convolutions:
            x = activation.export(graph, graph.add("Conv", x, layer.weight, layer.bias, strides=[layer.stride] * 2))
        return graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1]))


@dataclass(frozen=True)
class Encoder:
    """One dense layer joins the towers' outputs, flattened with channels last, and the normalised observation."""

    towers: Sequence[Tower]
    normaliser: Standardise
    dense: Affine
    activation: Activation

    def export(self, graph: Graph) -> str:
        parts = [tower.export(graph, self.activation) for tower in self.towers]
        if size := len(self.normaliser.mean):
            parts.append(self.normaliser.export(graph, graph.input("obs", "float32", (size,))))
        return self.activation.export(graph, self.dense.export(graph, graph.add("Concat", *parts, axis=1)))


class Runtime(Protocol):
    def launch(self, obs: Array, images: Mapping[str, Array]) -> Callable[[], Array]:
        """Start encoding. The returned function waits, and gives the features, [batch, n]."""


class OnnxRuntime:
    """On the collector's own core. It needs no torch."""

    def __init__(self, encoder: Encoder) -> None:
        encoder.export(graph := Graph())
        self._session = open_session(graph.to_bytes("features", "float32", encoder.dense.bias.shape))

    def launch(self, obs: Array, images: Mapping[str, Array]) -> Callable[[], Array]:
        vector = {"obs": np.ascontiguousarray(obs)} if obs.size else {}
        (features,) = self._session.run(None, {**images, **vector})
        return lambda: features


def open_session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
