"""The replay buffer: a ring of transitions on the learner's device."""

from typing import NamedTuple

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
    """The factor on the value of `next_obs`: γ for each step, or 0 after a termination (not after a time limit)."""


def transition_columns(rollout: Rollout, gamma: float, span: int) -> list[Array]:
    """The fields of `Transitions` for each step, [time, env, ...].

    A transition takes in `span` steps, or fewer where its episode or the rollout ends.
    """
    goes_on = ~(rollout.terminated | rollout.truncated)[:-1]
    next_obs, reward, discount = rollout.next_obs(), rollout.reward.copy(), gamma * ~rollout.terminated
    for _ in range(span - 1):
        # Each becomes its own first step, followed by the transition that starts one step later.
        reward[:-1] = rollout.reward[:-1] + np.where(goes_on, gamma * reward[1:], 0)
        discount[:-1] = np.where(goes_on, gamma * discount[1:], discount[:-1])
        next_obs[:-1] = np.where(goes_on[..., None], next_obs[1:], next_obs[:-1])
    return [rollout.obs[:-1], next_obs, rollout.action, reward, discount]


class Replay:
    def __init__(self, capacity: int, shapes: Shapes, device: torch.device) -> None:
        self._widths = [shapes.critic_obs_size, shapes.critic_obs_size, shapes.actions.size, 1, 1]
        self.width = sum(self._widths)
        try:
            self._rows = torch.empty(capacity, self.width, device=device)
        except RuntimeError as error:
            raise UsageError(
                f"--replay-size {capacity}: needs {4 * capacity * self.width / 2**30:,.1f} GiB on {device}, "
                "which it does not have free; lower it"
            ) from error
        self._length = self._next = 0

    def __len__(self) -> int:
        return self._length

    def split(self, rows: Tensor) -> Transitions:
        obs, next_obs, action, reward, discount = torch.split(rows, self._widths, dim=1)
        return Transitions(obs, next_obs, action, reward[:, 0], discount[:, 0])

    def add(self, rows: Tensor) -> None:
        """Write rows that are on the device over the oldest ones."""
        capacity = len(self._rows)
        rows = rows[-capacity:]
        before_end = min(len(rows), capacity - self._next)
        self._rows[self._next : self._next + before_end] = rows[:before_end]
        self._rows[: len(rows) - before_end] = rows[before_end:]
        self._next, self._length = (self._next + len(rows)) % capacity, min(self._length + len(rows), capacity)

    def gather(self, places: Tensor) -> Transitions:
        """`places` are below the buffer's length."""
        return self.split(self._rows.index_select(0, places))

    def state(self) -> dict[str, Array]:
        """On a CPU the rows are not copied, so they must be used before the next `add`."""
        return {"replay/rows": self._rows[: self._length].cpu().numpy(), "replay/next": np.array(self._next)}

    def restore(self, rows: Array, oldest: int) -> None:
        """If the capacity has changed, the newest rows that fit are kept."""
        capacity = len(self._rows)
        if len(rows) != capacity:
            rows, oldest = np.concatenate([rows[oldest:], rows[:oldest]])[-capacity:], min(len(rows), capacity)
        self._rows[: len(rows)] = torch.from_numpy(np.require(rows, requirements="W"))
        self._length, self._next = len(rows), oldest % capacity
