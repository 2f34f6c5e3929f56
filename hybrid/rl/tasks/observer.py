"""Observing a task whose `observe` may keep a history, and so must be called just once for each step."""

import copy
from typing import Any

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.tasks.task import Task

_TRIALS = 5


class Observer:
    def __init__(self, task: Task) -> None:
        self._task, self.obs_size = task, 0
        is_ours = all(method.__module__.startswith("hybrid.") for method in (task.observe, task.privileged))
        self._trials_left, self._has_remembered = 0 if is_ours else _TRIALS, False

    @property
    def remembers(self) -> bool:
        """Whether `observe` keeps a history. We assume so until a few peeks show that two calls give one result."""
        return self._has_remembered or self._trials_left > 0

    def observe(self, task: Task | None = None) -> Array:
        """float32: the policy's `obs_size` columns, and then the critic's privileged ones."""
        task = task or self._task
        obs, privileged = task.observe(), task.privileged()
        self.obs_size = obs.shape[1]
        return np.concatenate([obs] if privileged is None else [obs, privileged], axis=1, dtype=np.float32)

    def peek(self) -> Array:
        """What `observe` would give now, from a copy of the task."""
        twin = self._twin()
        noise = twin.rng.bit_generator.state
        seen = self.observe(twin)
        if not self._has_remembered:
            twin.rng.bit_generator.state, self._trials_left = noise, self._trials_left - 1
            self._has_remembered = not np.array_equal(seen, self.observe(twin), equal_nan=True)
        return seen

    def _twin(self) -> Task:
        """A deep copy of the task, which shares with it the physics and whatever else cannot be copied."""
        twin, task = copy.copy(self._task), self._task
        memo: dict[int, Any] = {id(task): twin, id(sim := getattr(task, "sim", None)): sim}
        for name, value in vars(task).items():
            try:
                setattr(twin, name, copy.deepcopy(value, memo))
            except Exception:  # noqa: BLE001 - Each class refuses to be copied in its own way.
                memo[id(value)] = value
        return twin
