"""What a task's actions and images are like."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array

FORBIDDEN = -1e9
"""The logit of a choice that may not be made. It is finite, so that a probability of 0 times its logarithm is 0."""
LEAST_SIDE = 16
_MOST_PIXELS, _MOST_PLANES, _MOST_CHOICES = 256 * 256, 64, 65_536


@dataclass(frozen=True)
class ActionSpace:
    """Bounds for each action. A policy works in units of `scale` about `centre`, so that its outputs are near 1."""

    low: Array
    high: Array
    centre: Array
    scale: Array

    @classmethod
    def between(cls, low: Array, high: Array) -> ActionSpace:
        low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
        bounded = np.isfinite(low) & np.isfinite(high)
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return cls(low, high, np.clip((start + end) / 2, low, high), (end - start) / 2)

    @property
    def size(self) -> int:
        return len(self.low)

    def from_units(self, units: Array) -> Array:
        return np.minimum(np.maximum(self.centre + self.scale * units, self.low), self.high)  # type: ignore[no-any-return]

    def describe(self) -> dict[str, Any]:
        bounds = {"action_low": self.low.tolist(), "action_high": self.high.tolist()}
        return {name: [value if math.isfinite(value) else None for value in values] for name, values in bounds.items()}


@dataclass(frozen=True)
class DiscreteActions:
    """Actions that are integers.

    Args:
        choices: With a number, an action is one of that many integers. With a list, it has an integer for each entry.
        start: The lowest integer.

    >>> DiscreteActions(4).shape, DiscreteActions([3, 2]).shape
    ((), (2,))
    """

    choices: int | Sequence[Any]
    start: int | Sequence[Any] = 0

    def __post_init__(self) -> None:
        if not self.size or self.counts.dtype.kind not in "iu" or self.counts.min() < 1:
            raise UsageError(f"discrete actions need whole numbers of choices, each at least 1, not {self.choices}")
        if self.size * int(self.counts.max()) > _MOST_CHOICES:
            raise UsageError(
                f"{self.size:,} discrete actions of up to {self.counts.max():,} choices are too many: "
                f"the product may be {_MOST_CHOICES:,}"
            )
        # The attributes of a task's class identify its code, so none may appear later.
        _ = self.slots

    @cached_property
    def counts(self) -> Array:
        return np.ravel(self.choices)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.choices)

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def total(self) -> int:
        """The length of an action mask, and of a policy's logits: the first integer's choices, then the second's."""
        return int(self.counts.sum())

    @cached_property
    def padding(self) -> Array:
        """[size, most choices]. `logits[..., slots] + padding` gives each integer a row of its own."""
        return np.where(np.arange(self.counts.max()) < self.counts[:, None], 0, FORBIDDEN).astype(np.float32)

    @cached_property
    def slots(self) -> Array:
        firsts = np.cumsum(self.counts) - self.counts
        return np.where(self.padding, 0, firsts[:, None] + np.arange(self.counts.max())).astype(np.int64)

    def from_units(self, units: Array) -> Array:
        """From the number of each choice, [count, size], to actions, [count, *shape]."""
        return np.asarray(units.astype(np.int64).reshape(-1, *self.shape) + self.start)

    def describe(self) -> dict[str, Any]:
        return {"action_choices": np.asarray(self.choices).tolist(), "action_start": np.asarray(self.start).tolist()}


Actions: TypeAlias = ActionSpace | DiscreteActions


@dataclass(frozen=True)
class Image:
    """[height, width], with channels before or after them, and with a stack of such frames before all that.

    Everything but the task sees it as planes: [planes, height, width], oldest frame first.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def channels_last(self) -> bool:
        """Channels are the shorter of the two outer axes, unless the last two make a square, as a board's planes do."""
        is_square = len(self.shape) > 2 and self.shape[-2] == self.shape[-1] >= LEAST_SIDE
        return len(self.shape) > 2 and self.shape[-1] < self.shape[-3] and not is_square

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def planes(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides)

    @property
    def frame_planes(self) -> int:
        """How far a stack moves at each step. With three axes, the channels may be a stack of grey frames."""
        return self.planes // self.shape[0] if len(self.shape) == 4 else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def as_planes(self, batch: Array) -> Array:
        return (np.moveaxis(batch, -1, -3) if self.channels_last else batch).reshape(-1, self.planes, *self.sides)

    def check(self, task: str) -> None:
        place = f'{task}: the image "{self.name}"'
        if not 2 <= len(self.shape) <= 4 or min(self.sides) < LEAST_SIDE or self.dtype not in ("uint8", "float32"):
            raise UsageError(
                f"{place} is {self.dtype} of shape {self.shape}; it must be uint8 or float32, with two to four axes "
                f"and sides of {LEAST_SIDE} or more"
            )
        if math.prod(self.sides) > _MOST_PIXELS or self.planes > _MOST_PLANES:
            raise UsageError(
                f"{place} has shape {self.shape}, and the limits are {_MOST_PIXELS:,} pixels and {_MOST_PLANES} "
                "channels in all; shrink it, as gymnasium.wrappers.ResizeObservation does"
            )
