"""The policy as collectors and users get it: plain arrays, run with numpy and exported as ONNX without torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.encoder import Encoder
from hybrid.rl.layers import Activation, Chain, Graph, Layer
from hybrid.rl.tasks.spaces import FORBIDDEN, Actions, ActionSpace, DiscreteActions


@dataclass(frozen=True)
class Policy(ABC):
    """A network with its observation normaliser frozen inside. All arrays are float32."""

    obs_size: int
    actions: Actions
    trunk: Layer
    """The hidden layers. Their input is the raw observations, or the encoder's features if there is one."""
    head: Layer
    encoder: Encoder | None = field(default=None, kw_only=True)

    @abstractmethod
    def explore(self, obs: Array, noise: Array, mask: Array | None = None) -> tuple[Array, Array]:
        """The actions that `noise` picks, in the policy's own units, and their log-probabilities."""

    @abstractmethod
    def _export_action(self, graph: Graph, outputs: str) -> tuple[str, tuple[int, ...]]:
        """Add the nodes from the head to the deterministic action. Returns its dtype and shape."""

    def to_onnx(self, metadata: Mapping[str, str] | None = None) -> bytes:
        graph = Graph()
        x = self.encoder.export(graph) if self.encoder else graph.input("obs", "float32", (self.obs_size,))
        dtype, shape = self._export_action(graph, self.head.export(graph, self.trunk.export(graph, x)))
        return graph.to_bytes("action", dtype, shape, metadata)


@dataclass(frozen=True)
class ContinuousPolicy(Policy):
    """The head gives a Gaussian's mean, and the noise is standard normal."""

    actions: ActionSpace
    squash: ClassVar[Layer] = Chain(())
    """From a value of the Gaussian to an action in the policy's units."""

    def __call__(self, obs: Array) -> Array:
        """The deterministic action, within bounds, for inputs of shape [n] or [batch, n]."""
        return self.actions.from_units(self.squash(self.head(self.trunk(np.asarray(obs, np.float32)))))

    def _export_action(self, graph: Graph, outputs: str) -> tuple[str, tuple[int, ...]]:
        x, space = self.squash.export(graph, outputs), self.actions
        for operator, operand in (("Mul", space.scale), ("Add", space.centre), ("Max", space.low), ("Min", space.high)):
            x = graph.add(operator, x, operand)
        return "float32", (space.size,)


@dataclass(frozen=True)
class GaussianPolicy(ContinuousPolicy):
    """PPO's: the deviation does not depend on the state, and a sample may lie beyond the bounds."""

    log_std: Array

    def explore(self, obs: Array, noise: Array, mask: Array | None = None) -> tuple[Array, Array]:
        constant = self.log_std.sum() + 0.5 * np.log(2 * np.pi) * len(self.log_std)
        action = self.head(self.trunk(obs)) + np.exp(self.log_std) * noise
        return action, -0.5 * np.square(noise).sum(axis=1) - constant


@dataclass(frozen=True)
class SquashedPolicy(ContinuousPolicy):
    """SAC's: the tanh of a Gaussian whose deviation depends on the state."""

    spread: Layer | None
    """From features to the raw log-deviation, which tanh maps into `log_std_range`. None while actions are random."""
    log_std_range: tuple[float, float]
    squash = Activation("tanh")

    def explore(self, obs: Array, noise: Array, mask: Array | None = None) -> tuple[Array, Array]:
        # Off-policy learning has no use for the probabilities of past actions.
        unknown = np.full(len(obs), np.nan, np.float32)
        if self.spread is None:
            return np.tanh(noise), unknown
        features, (low, high) = self.trunk(obs), self.log_std_range
        log_std = low + (high - low) / 2 * (1 + np.tanh(self.spread(features)))
        return np.tanh(self.head(features) + np.exp(log_std) * noise), unknown


@dataclass(frozen=True)
class CategoricalPolicy(Policy):
    """The head gives logits. The largest of them, once Gumbel noise is added, is a sample."""

    actions: DiscreteActions
    is_masked: bool

    def explore(self, obs: Array, noise: Array, mask: Array | None = None) -> tuple[Array, Array]:
        logits = self.head(self.trunk(obs))
        allowed = logits if mask is None else np.where(mask, logits, FORBIDDEN)
        rows = allowed[:, self.actions.slots] + self.actions.padding
        action = (rows + noise).argmax(axis=2)
        rows -= rows.max(axis=2, keepdims=True)
        chosen = np.take_along_axis(rows, action[..., None], axis=2)[..., 0]
        return action, (chosen - np.log(np.exp(rows).sum(axis=2))).sum(axis=1)

    def _export_action(self, graph: Graph, outputs: str) -> tuple[str, tuple[int, ...]]:
        space = self.actions
        if self.is_masked:
            outputs = graph.add("Where", graph.input("action_mask", "bool", (space.total,)), outputs, FORBIDDEN)
        rows = graph.add("Gather", outputs, tuple(space.slots.flat), axis=1)
        rows = graph.add("Add", graph.add("Reshape", rows, (-1, *space.slots.shape)), space.padding)
        starts = tuple(np.broadcast_to(space.start, space.shape).flat)
        graph.add(
            "Reshape", graph.add("Add", graph.add("ArgMax", rows, axis=2, keepdims=0), starts), (-1, *space.shape)
        )
        return "int64", space.shape
