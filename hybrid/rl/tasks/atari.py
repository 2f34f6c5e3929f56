"""Atari games in ale-py's batched emulator, with the preprocessing of Machado et al. 2018."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.spaces import DiscreteActions
from hybrid.rl.tasks.task import Task, TaskSetup

_FRAME_SKIP, _STACK, _SIDE, _MOST_NOOPS = 4, 4, 84, 30
_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False}
_PASSED_ON = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def is_plain_game(spec: EnvSpec) -> bool:
    """Whether the batched emulator can do all that the id asks for."""
    return not spec.additional_wrappers and spec.kwargs.keys() == {*_PASSED_ON, "frameskip"}


class AtariTask(Task):
    """An episode is a whole game, however many lives it has."""

    dt = _FRAME_SKIP / 60
    reward_limit = 1.0

    def __init__(self, spec: EnvSpec, setup: TaskSetup) -> None:
        super().__init__(setup)
        if spec.kwargs["frameskip"] not in (1, _FRAME_SKIP):
            instead = f"ALE/{spec.kwargs['game'].title().replace('_', '')}-v5"
            raise UsageError(f"{spec.id} skips {spec.kwargs['frameskip']} frames, and only 4 can be; use {instead}")
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._game, self._threads = {name: spec.kwargs[name] for name in _PASSED_ON}, setup.threads
        self._seeds: Array | None = self.rng.integers(2**31 - 1, size=self.count)
        self._emulator = self._open(img_height=_SIDE, img_width=_SIDE)
        self._colour: Any = None
        self.actions = DiscreteActions(int(self._emulator.single_action_space.n))
        frames = spec.kwargs["max_num_frames_per_episode"]
        self.episode_steps = min(frames // _FRAME_SKIP, spec.max_episode_steps or frames)
        self._stack = np.zeros((self.count, _STACK, _SIDE, _SIDE), np.uint8)
        self._timed_out = np.zeros(self.count, bool)

    def _open(self, **screen: Any) -> Any:
        # The emulator would fill a new episode's stack with black, where Gymnasium repeats the first frame.
        standard = {"frameskip": _FRAME_SKIP, "noop_max": _MOST_NOOPS, "stack_num": 1, "use_fire_reset": False}
        options: dict[str, Any] = self._game | standard | screen
        return AtariVectorEnv(num_envs=self.count, num_threads=self._threads, reward_clipping=False, **options)

    def film(self) -> Callable[[], Array]:
        """Call it before the first reset. A second emulator plays the same game, and the result gives its screen."""
        self._colour = self._open(**_SCREEN)
        return lambda: self._screen

    def reset(self, ids: Array) -> None:
        # A seed makes the emulator load its cartridge again, which takes 0.1 s, so only the first reset has one.
        options = {"seed": self._seeds, "options": {"reset_mask": np.isin(np.arange(self.count), ids)}}
        self._seeds = None
        self._stack[ids] = self._emulator.reset(**options)[0][ids]
        if self._colour is not None:
            self._screen: Array = self._colour.reset(**options)[0][0, 0]

    def step(self, action: Array) -> tuple[Array, Array]:
        frames, reward, terminated, self._timed_out, _ = self._emulator.step(action)
        self._stack = np.concatenate([self._stack[:, 1:], frames], axis=1)
        if self._colour is not None:
            self._screen = self._colour.step(action)[0][0, 0]
        return reward.astype(float), terminated

    def observe(self) -> Array:
        return np.zeros((self.count, 0))

    def images(self) -> dict[str, Array]:
        return {"obs": self._stack}

    def timed_out(self) -> Array:
        return self._timed_out

    def describe(self) -> dict[str, Any]:
        steps = {"frame_skip": _FRAME_SKIP, "screen_size": _SIDE, "noop_max": _MOST_NOOPS, "stack_size": _STACK}
        return {"atari": self._game | steps}
