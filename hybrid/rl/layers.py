"""The layers of a trained network, as plain arrays. Each runs in numpy, and writes itself into an ONNX graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from hybrid.rl.arrays import Array


class Graph:
    """An ONNX graph, built one node at a time. Shapes leave out the batch, which comes first."""

    FLOAT = 1
    """ONNX's code for float32."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, name: str, dtype: str, shape: tuple[int, ...]) -> str:
        self._inputs.append(_declared(name, dtype, shape))
        return name

    def add(self, operator: str, *operands: str | Array | float | tuple[int, ...], **attributes: Any) -> str:
        """An operand is a name that `input` or `add` returned, or a constant: int64 if a tuple, or else float32."""
        from onnx import helper, numpy_helper

        output, inputs = f"{operator.lower()}_{len(self._nodes)}", []
        for position, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{output}.{position}")
            if not isinstance(operand, str):
                constant = np.asarray(operand, np.int64 if isinstance(operand, tuple) else np.float32)
                self._constants.append(numpy_helper.from_array(constant, inputs[-1]))
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def to_bytes(
        self, output: str, dtype: str, shape: tuple[int, ...], metadata: Mapping[str, str] | None = None
    ) -> bytes:
        """The last node gives the output."""
        from onnx import helper

        self._nodes[-1].output[0] = output
        outputs = [_declared(output, dtype, shape)]
        graph = helper.make_graph(self._nodes, "policy", self._inputs, outputs, self._constants)
        # Old versions on purpose: the runtimes on robots lag years behind.
        opsets = [helper.make_opsetid("", 13)]
        model = helper.make_model(graph, ir_version=7, opset_imports=opsets, producer_name="hybrid")
        helper.set_model_props(model, dict(metadata or {}))
        return bytes(model.SerializeToString())


def _declared(name: str, dtype: str, shape: tuple[int, ...]) -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


class Layer(Protocol):
    def __call__(self, x: Array) -> Any: ...

    def export(self, graph: Graph, x: str) -> str: ...


@dataclass(frozen=True)
class Chain:
    layers: Sequence[Layer]

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer(x)
        return x

    def export(self, graph: Graph, x: str) -> str:
        for layer in self.layers:
            x = layer.export(graph, x)
        return x


@dataclass(frozen=True)
class Standardise:
    mean: Array
    std: Array
    limit: float | None = None
    """In standard deviations."""

    def __call__(self, x: Array) -> Any:
        x = (x - self.mean) / self.std
        return x if self.limit is None else np.minimum(np.maximum(x, -self.limit), self.limit)

    def export(self, graph: Graph, x: str) -> str:
        x = graph.add("Div", graph.add("Sub", x, self.mean), self.std)
        return x if self.limit is None else graph.add("Clip", x, -self.limit, self.limit)


@dataclass(frozen=True)
class Affine:
    weight: Array
    """[in, out]"""
    bias: Array

    def __call__(self, x: Array) -> Any:
        return x @ self.weight + self.bias

    def export(self, graph: Graph, x: str) -> str:
        return graph.add("Gemm", x, self.weight, self.bias)


@dataclass(frozen=True)
class Activation:
    name: Literal["tanh", "elu", "relu", "silu"]

    def __call__(self, x: Array) -> Any:
        match self.name:
            case "tanh":
                return np.tanh(x)
            case "elu":
                return np.maximum(x, np.exp(np.minimum(x, 0)) - 1)
            case "relu":
                return np.maximum(x, 0)
            case "silu":
                # The sigmoid by way of tanh, which cannot overflow.
                return 0.5 * x * (1 + np.tanh(0.5 * x))

    def export(self, graph: Graph, x: str) -> str:
        if self.name == "silu":
            return graph.add("Mul", x, graph.add("Sigmoid", x))
        return graph.add(self.name.capitalize(), x)


@dataclass(frozen=True)
class RowNorm:
    """LayerNorm, or RMSNorm if there is no `bias`."""

    epsilon: float
    gain: Array
    bias: Array | None = None

    def __call__(self, x: Array) -> Any:
        if self.bias is not None:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self.epsilon) * self.gain
        return x if self.bias is None else x + self.bias

    def export(self, graph: Graph, x: str) -> str:
        if self.bias is not None:
            x = graph.add("Sub", x, graph.add("ReduceMean", x, axes=[1]))
        power = graph.add("ReduceMean", graph.add("Mul", x, x), axes=[1])
        x = graph.add("Mul", graph.add("Div", x, graph.add("Sqrt", graph.add("Add", power, self.epsilon))), self.gain)
        return x if self.bias is None else graph.add("Add", x, self.bias)


@dataclass(frozen=True)
class Residual:
    branch: Layer

    def __call__(self, x: Array) -> Any:
        return x + self.branch(x)

    def export(self, graph: Graph, x: str) -> str:
        return graph.add("Add", x, self.branch.export(graph, x))
