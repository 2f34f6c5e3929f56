"""The policy as collectors and users get it: plain arrays, run with numpy and exported as ONNX without torch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.tasks.task import ActionSpace

Activation = Literal["tanh", "elu"]

OBS_CLIP = 10.0
"""Normalised observations are clipped to this many standard deviations."""


@dataclass(frozen=True)
class Policy:
    """A Gaussian policy with its observation normaliser frozen inside. All arrays are float32."""

    obs_mean: Array
    obs_std: Array
    layers: tuple[tuple[Array, Array], ...]
    """Weights, [in, out], and biases."""
    activation: Activation
    log_std: Array
    actions: ActionSpace

    def __call__(self, obs: Array) -> Array:
        """The deterministic action, within bounds, for raw observations of shape [n] or [batch, n]."""
        return self.actions.from_units(self._mean(np.asarray(obs, np.float32)))

    def explore(self, obs: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Sampled actions in the policy's own units, before clipping, and their log-probabilities."""
        mean = self._mean(obs)
        noise = rng.standard_normal(mean.shape, np.float32)
        constant = self.log_std.sum() + 0.5 * np.log(2 * np.pi) * len(self.log_std)
        return mean + np.exp(self.log_std) * noise, -0.5 * np.square(noise).sum(axis=1) - constant

    def _mean(self, obs: Array) -> Array:
        x: Array = np.minimum(np.maximum((obs - self.obs_mean) / self.obs_std, -OBS_CLIP), OBS_CLIP)
        for weight, bias in self.layers[:-1]:
            x = x @ weight + bias
            x = np.tanh(x) if self.activation == "tanh" else np.maximum(x, np.exp(np.minimum(x, 0)) - 1)
        weight, bias = self.layers[-1]
        return np.asarray(x @ weight + bias)

    def to_onnx(self) -> bytes:
        """A graph from raw `obs`, float32 [batch, n], to `action`, equal to calling the policy."""
        from onnx import TensorProto, helper, numpy_helper

        steps: list[tuple[str, *tuple[Array | float, ...]]] = [
            ("Sub", self.obs_mean),
            ("Div", self.obs_std),
            ("Clip", -OBS_CLIP, OBS_CLIP),
        ]
        for weight, bias in self.layers[:-1]:
            steps += [("Gemm", weight, bias), (self.activation.capitalize(),)]
        space = self.actions
        steps += [("Gemm", *self.layers[-1]), ("Mul", space.scale), ("Add", space.centre)]
        steps += [("Max", space.low), ("Min", space.high)]

        nodes, constants, source = [], [], "obs"
        for index, (operator, *operands) in enumerate(steps):
            target = "action" if index == len(steps) - 1 else f"{operator.lower()}_{index}"
            tensors = [
                numpy_helper.from_array(np.asarray(operand, np.float32), f"{target}.{position}")
                for position, operand in enumerate(operands)
            ]
            nodes.append(helper.make_node(operator, [source, *(tensor.name for tensor in tensors)], [target]))
            constants += tensors
            source = target
        graph = helper.make_graph(
            nodes,
            "policy",
            [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", len(self.obs_mean)])],
            [helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", len(self.log_std)])],
            constants,
        )
        # Old versions on purpose: the runtimes on robots lag years behind.
        model = helper.make_model(
            graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)], producer_name="hybrid"
        )
        return bytes(model.SerializeToString())
