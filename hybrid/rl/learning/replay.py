"""The replay buffer: a ring of transitions on the learner's device.

Uploads and the gathering of batches run on a stream of their own, so on a GPU they overlap with training. A CPU runs
the same code with torch's stand-ins for streams and events, which do nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.rollout import Rollout
from hybrid.rl.tasks.task import Shapes


class Transitions(NamedTuple):
    """Each spans one step, or a few of the same episode."""

    obs: Tensor
    next_obs: Tensor
    """The episode's final observation, if the transition ended it."""
    action: Tensor
    reward: Tensor
    """The discounted sum over its steps."""
    discount: Tensor
    """Of the value of `next_obs`: γ for each step, and 0 after a termination, but not after a time limit."""


def as_rows(rollout: Rollout, gamma: float, span: int) -> Tensor:
    """A row for each step, with the fields of `Transitions` side by side.

    A transition takes in `span` steps, or fewer where its episode or the rollout ends.
    """
    goes_on = ~(rollout.terminated | rollout.truncated)[:-1]
    next_obs, reward, discount = rollout.next_obs(), rollout.reward.copy(), gamma * ~rollout.terminated
    for _ in range(span - 1):
        # Each becomes its own first step, followed by the transition that starts one step later.
        reward[:-1] = rollout.reward[:-1] + np.where(goes_on, gamma * reward[1:], 0)
        discount[:-1] = np.where(goes_on, gamma * discount[1:], discount[:-1])
        next_obs[:-1] = np.where(goes_on[..., None], next_obs[1:], next_obs[:-1])
    columns = [rollout.obs[:-1], next_obs, rollout.action, reward[..., None], discount[..., None]]
    return torch.from_numpy(np.concatenate(columns, axis=-1, dtype=np.float32)).flatten(0, 1)


class Replay:
    def __init__(self, capacity: int, shapes: Shapes, device: torch.device) -> None:
        self._widths = [shapes.critic_obs_size, shapes.critic_obs_size, len(shapes.actions.low), 1, 1]
        self.width = sum(self._widths)
        try:
            self._rows = torch.empty(capacity, self.width, device=device)
        except RuntimeError as error:
            raise UsageError(
                f"--replay-size {capacity}: needs {4 * capacity * self.width / 2**30:,.1f} GiB on {device}, "
                "which it does not have free; lower it"
            ) from error
        self._length = self._next = 0
        self._has_streams = device.type in ("cuda", "xpu")
        self._backend: Any = torch.get_device_module(device if self._has_streams else "cpu")
        self._side = self._backend.Stream()
        # Two, so that one can be filled while the other is still being read. Each event marks the end of that.
        self._staging = [(torch.empty(0, self.width), self._backend.Event()) for _ in range(2)]

    def __len__(self) -> int:
        return self._length

    def split(self, rows: Tensor) -> Transitions:
        obs, next_obs, action, reward, discount = torch.split(rows, self._widths, dim=1)
        return Transitions(obs, next_obs, action, reward[:, 0], discount[:, 0])

    def add(self, rows: Tensor) -> None:
        """Start to copy rows from the CPU over the oldest ones. Does not wait for the device."""
        capacity = len(self._rows)
        rows = rows[-capacity:]
        buffer, copied = self._staging.pop(0)
        copied.synchronize()
        if len(buffer) < len(rows):
            buffer = torch.empty(rows.shape, pin_memory=self._has_streams)
        staged = buffer[: len(rows)].copy_(rows)
        before_end = min(len(rows), capacity - self._next)
        with self._backend.stream(self._side):
            self._rows[self._next : self._next + before_end].copy_(staged[:before_end], self._has_streams)
            self._rows[: len(rows) - before_end].copy_(staged[before_end:], self._has_streams)
            copied.record()
        self._staging.append((buffer, copied))
        self._next, self._length = (self._next + len(rows)) % capacity, min(self._length + len(rows), capacity)

    def batches(self, count: int, size: int, generator: torch.Generator) -> Iterator[Transitions]:
        """Uniform samples. Each is gathered while the one before is in use, and is good until the next is asked for."""
        main, buffers = self._backend.current_stream(), self._rows.new_empty(2, size, self.width)

        def gather(number: int) -> None:
            # Training may still be reading this buffer's last batch.
            self._side.wait_stream(main)
            with self._backend.stream(self._side):
                chosen = torch.randint(self._length, (size,), generator=generator, device=self._rows.device)
                torch.index_select(self._rows, 0, chosen, out=buffers[number % 2])

        if count:
            gather(0)
        for number in range(count):
            main.wait_stream(self._side)
            if number + 1 < count:
                gather(number + 1)
            yield self.split(buffers[number % 2])

    def state(self) -> dict[str, Array]:
        """On a CPU the rows are not copied, so they must be used before the next `add`."""
        self._backend.current_stream().wait_stream(self._side)
        return {"replay/rows": self._rows[: self._length].cpu().numpy(), "replay/next": np.array(self._next)}

    def restore(self, rows: Array, oldest: int) -> None:
        """If the capacity has changed, the newest rows that fit are kept."""
        capacity = len(self._rows)
        if len(rows) != capacity:
            rows, oldest = np.concatenate([rows[oldest:], rows[:oldest]])[-capacity:], min(len(rows), capacity)
        self._backend.current_stream().wait_stream(self._side)
        self._rows[: len(rows)] = torch.from_numpy(np.require(rows, requirements="W"))
        self._side.wait_stream(self._backend.current_stream())
        self._length, self._next = len(rows), oldest % capacity
