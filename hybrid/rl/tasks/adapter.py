"""Any registered Gymnasium env, stepped one copy at a time."""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.spaces import LEAST_SIDE, Actions, ActionSpace, DiscreteActions, Image
from hybrid.rl.tasks.task import Task, TaskSetup

Keys = tuple[Any, ...]
Space = gymnasium.Space[Any]


class GymnasiumTask(Task):
    """Observations other than images are flattened as `gymnasium.spaces.flatten` does it.

    Gymnasium's vector envs are of no use here: a task must be able to restart any environment on demand.
    """

    def __init__(self, spec: EnvSpec, setup: TaskSetup) -> None:
        super().__init__(setup)
        self.spec = spec
        self.envs = [self.make() for _ in range(setup.count)]
        self._space, observations = self.envs[0].action_space, self.envs[0].observation_space
        self.actions = _actions(spec.id, self._space)
        if not observations.is_np_flattenable:
            raise UsageError(f"{spec.id} has observations in {observations}, which have no fixed size")
        # An env with no limit of its own gets the default one, or no return would ever be known.
        self.episode_steps = spec.max_episode_steps or self.episode_steps
        self.dt = getattr(self.envs[0].unwrapped, "dt", None)
        parts = dict(_parts(observations, ()))
        self._images = {
            keys: np.zeros((self.count, *part.shape), np.uint8 if part.dtype == np.uint8 else np.float32)
            for keys, part in parts.items()
            if isinstance(part, spaces.Box) and _is_image(part) and not setup.flattens_images
        }
        self._flat = {keys: part for keys, part in parts.items() if keys not in self._images}
        self._obs = np.zeros((setup.count, sum(map(spaces.flatdim, self._flat.values()))), np.float32)
        self._masks: list[Array | None] = [None] * self.count
        self._timed_out = np.zeros(setup.count, bool)

    def make(self, **options: Any) -> gymnasium.Env[Any, Any]:
        try:
            return gymnasium.make(self.spec, **options)
        except (gymnasium.error.Error, ImportError) as error:
            raise UsageError(f"{self.spec.id}: {error}") from error

    def reset(self, ids: Array) -> None:
        for index in ids:
            self._keep(index, *self.envs[index].reset(seed=int(self.rng.integers(2**31))))

    def step(self, action: Array) -> tuple[Array, Array]:
        reward, terminated = np.zeros(self.count), np.zeros(self.count, bool)
        action = action.reshape(self.count, *self._space.shape or ()).astype(self._space.dtype)
        for index, env in enumerate(self.envs):
            obs, reward[index], terminated[index], self._timed_out[index], info = env.step(action[index])
            self._keep(index, obs, info)
        return reward, terminated

    def _keep(self, index: int, obs: Any, info: Mapping[str, Any]) -> None:
        start = 0
        for keys, space in self._flat.items():
            values = np.asarray(spaces.flatten(space, reduce(operator.getitem, keys, obs)))
            self._obs[index, start : (start := start + len(values))] = values
        for keys, images in self._images.items():
            images[index] = reduce(operator.getitem, keys, obs)
        if isinstance(self.actions, DiscreteActions):
            self._masks[index] = _mask(self.envs[index], obs, info)

    def observe(self) -> Array:
        return self._obs

    def images(self) -> dict[str, Array]:
        return {"/".join(map(str, ("obs", *keys))): images for keys, images in self._images.items()}

    def action_mask(self) -> Array | None:
        if not (masks := [mask for mask in self._masks if mask is not None]):
            return None
        if len(masks) < self.count or len({len(mask) for mask in masks}) > 1:
            raise UsageError(f"{self.spec.id}: an action mask of one length must come with every reset and step")
        return np.array(masks)

    def timed_out(self) -> Array:
        return self._timed_out

    def describe(self) -> dict[str, Any]:
        return {"observation_layout": [_described(keys, space) for keys, space in self._flat.items()]}


def _actions(name: str, space: Space) -> Actions:
    match space:
        case spaces.Box() if np.issubdtype(space.dtype, np.floating):
            return ActionSpace.between(space.low.ravel(), space.high.ravel())
        case spaces.Discrete():
            return DiscreteActions(int(space.n), int(space.start))
        case spaces.MultiDiscrete():
            return DiscreteActions(space.nvec.tolist(), space.start.tolist())
        case spaces.MultiBinary():
            return DiscreteActions(np.full(space.shape, 2).tolist())
    raise UsageError(
        f"{name} has actions in {space}; they must be a Box of floats, Discrete, MultiDiscrete or MultiBinary"
    )


def _is_image(space: spaces.Box) -> bool:
    """A table of floats with two axes is more often a history of readings."""
    axes = (2, 3, 4) if space.dtype == np.uint8 else (3, 4)
    return len(space.shape) in axes and min(Image("", space.shape, "").sides) >= LEAST_SIDE


def _mask(env: gymnasium.Env[Any, Any], obs: Any, info: Mapping[str, Any]) -> Array | None:
    """From where Gymnasium, PettingZoo or sb3-contrib has it."""
    if "action_mask" in info:
        mask = info["action_mask"]
    elif isinstance(obs, Mapping) and "action_mask" in obs:
        mask = obs["action_mask"]
    elif env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    else:
        return None
    return np.asarray(np.ravel(mask) if isinstance(mask, np.ndarray) else np.hstack(mask), bool)


def _parts(space: Space, keys: Keys) -> Iterator[tuple[Keys, Space]]:
    """Of a Dict or Tuple, in the order in which they are flattened."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _parts(part, (*keys, key))
    else:
        yield keys, space


def _described(keys: Keys, space: Space) -> dict[str, Any]:
    form = {"shape": space.shape} if isinstance(space, spaces.Box) else {"meaning": f"{space}, flattened"}
    return {"name": "/".join(map(str, keys)) or "observation", "size": spaces.flatdim(space), **form}
