"""Any registered Gymnasium env with continuous actions, stepped one copy at a time."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.task import ActionSpace, Task, TaskSetup


class GymnasiumTask(Task):
    """Observations are flattened as `gymnasium.spaces.flatten` does it, and actions in row-major order.

    Gymnasium's vector envs are of no use here: a task must be able to restart any environment on demand.
    """

    def __init__(self, spec: EnvSpec, setup: TaskSetup) -> None:
        super().__init__(setup)
        self.spec = spec
        self.envs = [self.make() for _ in range(setup.count)]
        space, self._observations = self.envs[0].action_space, self.envs[0].observation_space
        if not isinstance(space, gymnasium.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise UsageError(f"{spec.id} has actions in {space}; only continuous ones (a Box of floats) are supported")
        if not self._observations.is_np_flattenable:
            raise UsageError(f"{spec.id} has observations in {self._observations}, which have no fixed size")
        self._space = space
        self.actions = ActionSpace.between(space.low.ravel(), space.high.ravel())
        # An env with no limit of its own gets the default one, or no return would ever be known.
        self.episode_steps = spec.max_episode_steps or self.episode_steps
        self.dt = getattr(self.envs[0].unwrapped, "dt", None)
        self._obs = np.zeros((setup.count, gymnasium.spaces.flatdim(self._observations)), np.float32)
        self._timed_out = np.zeros(setup.count, bool)

    def make(self, **options: Any) -> gymnasium.Env[Any, Any]:
        try:
            return gymnasium.make(self.spec, **options)
        except (gymnasium.error.Error, ImportError) as error:
            raise UsageError(f"{self.spec.id}: {error}") from error

    def reset(self, ids: Array) -> None:
        for index in ids:
            obs, _ = self.envs[index].reset(seed=int(self.rng.integers(2**31)))
            self._obs[index] = np.asarray(gymnasium.spaces.flatten(self._observations, obs))

    def step(self, action: Array) -> tuple[Array, Array]:
        reward, terminated = np.zeros(self.count), np.zeros(self.count, bool)
        action = action.reshape(self.count, *self._space.shape).astype(self._space.dtype)
        for index, env in enumerate(self.envs):
            obs, reward[index], terminated[index], self._timed_out[index], _ = env.step(action[index])
            self._obs[index] = np.asarray(gymnasium.spaces.flatten(self._observations, obs))
        return reward, terminated

    def observe(self) -> Array:
        return self._obs

    def timed_out(self) -> Array:
        return self._timed_out

    def describe(self) -> dict[str, Any]:
        return {"observation_layout": list(_layout(self._observations, ()))}


def _layout(space: gymnasium.Space[Any], keys: tuple[object, ...]) -> Iterator[dict[str, Any]]:
    """The parts of a Dict or Tuple, in the order in which they are flattened."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, gymnasium.spaces.Dict) else enumerate(space.spaces):
            yield from _layout(part, (*keys, key))
    else:
        form = {"shape": space.shape} if isinstance(space, gymnasium.spaces.Box) else {"meaning": f"{space}, flattened"}
        yield {"name": "/".join(map(str, keys)) or "observation", "size": gymnasium.spaces.flatdim(space), **form}
