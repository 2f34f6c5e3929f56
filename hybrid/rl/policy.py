"""The policy as collectors and users get it: plain arrays, run with numpy and exported as ONNX without torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.layers import Activation, Chain, Graph, Layer
from hybrid.rl.tasks.task import ActionSpace


@dataclass(frozen=True)
class Policy(ABC):
    """A network with its observation normaliser frozen inside. All arrays are float32."""

    obs_size: int
    actions: ActionSpace
    trunk: Layer
    """From raw observations to features."""
    mean: Layer
    """From features to the Gaussian's mean."""
    squash: ClassVar[Layer] = Chain(())
    """From a value of the Gaussian to an action in the policy's units."""

    def __call__(self, obs: Array) -> Array:
        """The deterministic action, within bounds, for raw observations of shape [n] or [batch, n]."""
        return self.actions.from_units(self.squash(self.mean(self.trunk(np.asarray(obs, np.float32)))))

    @abstractmethod
    def explore(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        """The actions that standard normal `noise` picks, in the policy's own units, and their log-probabilities."""

    def to_onnx(self, metadata: Mapping[str, str] | None = None) -> bytes:
        """A graph from raw `obs`, float32 [batch, n], to `action`, equal to calling the policy."""
        graph, space = Graph(), self.actions
        x = self.squash.export(graph, self.mean.export(graph, self.trunk.export(graph, "obs")))
        for operator, operand in (("Mul", space.scale), ("Add", space.centre), ("Max", space.low), ("Min", space.high)):
            x = graph.add(operator, x, operand)
        return graph.to_bytes(self.obs_size, len(space.low), metadata or {})


@dataclass(frozen=True)
class GaussianPolicy(Policy):
    """PPO's: the deviation does not depend on the state, and a sample may lie beyond the bounds."""

    log_std: Array

    def explore(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        constant = self.log_std.sum() + 0.5 * np.log(2 * np.pi) * len(self.log_std)
        action = self.mean(self.trunk(obs)) + np.exp(self.log_std) * noise
        return action, -0.5 * np.square(noise).sum(axis=1) - constant


@dataclass(frozen=True)
class SquashedPolicy(Policy):
    """SAC's: the tanh of a Gaussian whose deviation depends on the state."""

    spread: Layer | None
    """From features to the raw log-deviation, which tanh maps into `log_std_range`. None while actions are random."""
    log_std_range: tuple[float, float]
    squash = Activation("tanh")

    def explore(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        # Off-policy learning has no use for the probabilities of past actions.
        unknown = np.full(len(obs), np.nan, np.float32)
        if self.spread is None:
            return np.tanh(noise), unknown
        features, (low, high) = self.trunk(obs), self.log_std_range
        log_std = low + (high - low) / 2 * (1 + np.tanh(self.spread(features)))
        return np.tanh(self.mean(features) + np.exp(log_std) * noise), unknown
