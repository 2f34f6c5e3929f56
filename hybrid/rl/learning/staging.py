"""Rollouts as rows of floats, packed and pinned off the learner's thread so that an upload never holds it up."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hybrid.rl.arrays import Array
from hybrid.rl.rollout import Rollout


class Staging:
    """`columns` gives a rollout's fields, each [time, env] or [time, env, n], and `width` floats in all."""

    def __init__(self, columns: Callable[[Rollout], list[Array]], width: int, device: torch.device) -> None:
        self._columns, self._width, self._device = columns, width, device
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), "hybrid-staging")

    def pack(self, rollouts: Sequence[Rollout]) -> Callable[[], Tensor]:
        """Start packing in the background. The returned function waits, and gives one table [time, env, width]."""
        ends = np.cumsum([rollout.reward.shape[1] for rollout in rollouts]).tolist()
        table = self.empty(len(rollouts[0].reward), ends[-1], self._width)
        parts = np.split(table.numpy(), ends[:-1], axis=1)
        tasks = [self._threads.submit(self._fill, *pair) for pair in zip(rollouts, parts, strict=True)]

        def packed() -> Tensor:
            for task in tasks:
                task.result()
            return table

        return packed

    def _fill(self, rollout: Rollout, part: Array) -> None:
        np.concatenate([np.atleast_3d(column) for column in self._columns(rollout)], axis=2, out=part)

    def empty(self, *shape: int) -> Tensor:
        return _pinned(shape, torch.float32, self._device)

    def upload(self, table: Tensor) -> Tensor:
        return _sent(table, self._device)


def upload(parts: Sequence[Array], device: torch.device) -> Tensor:
    """The arrays end to end, in their own dtype, without waiting for the device."""
    joined = _pinned((sum(map(len, parts)), *parts[0].shape[1:]), getattr(torch, parts[0].dtype.name), device)
    np.concatenate(parts, out=joined.numpy())
    return _sent(joined, device)


def _pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # torch keeps pinned blocks for reuse, and knows when the device has finished reading one.
    return torch.empty(shape, dtype=dtype, pin_memory=device.type in ("cuda", "xpu"))


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for the device if `tensor` is pinned. Apple's GPU has no pinning."""
    return tensor.to(device, non_blocking=device.type != "mps")
