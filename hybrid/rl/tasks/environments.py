"""Runs a task's episodes back to back: time limits, resets, blow-ups and episode statistics."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.tasks.task import Task


@dataclass(frozen=True)
class Step:
    """The outcome of one action in each environment. At most one of `terminated` and `truncated` is set."""

    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Array
    """The last observation of each episode that ended, in order of environment. Never to be acted on."""


class Environments:
    """An episode that ends is restarted within the same step, so no transition spans two episodes.

    `obs` is what to act on next: float32, the policy's `obs_size` columns and then the critic's privileged ones.
    """

    def __init__(self, task: Task, *, stagger: bool = False, short: int = 0) -> None:
        """With `stagger`, the first episodes have different time limits, so that later ones do not end together.

        With `short`, three environments in four have that time limit, and their episodes are not reported.
        """
        self.task = task
        task.reset(np.arange(task.count))
        self.obs_size = task.observe().shape[1]
        self.obs = self._observe()
        self.diverged = 0
        is_short = (np.arange(task.count) % 4 > 0) & (0 < short < task.episode_steps)
        self._usual_limit = np.where(is_short, short, task.episode_steps)
        self._limit = self._usual_limit.copy()
        if stagger:
            self._limit -= np.arange(task.count) * self._usual_limit // task.count
        self._length = np.zeros(task.count, int)
        self._return = np.zeros(task.count)
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(task.count))
        self._episodes: dict[str, list[float]] = defaultdict(list)

    def step(self, action: Array) -> Step:
        # Copies, because a task may fill the same arrays again at its next step.
        reward, terminated = map(np.array, self.task.step(action))
        obs = self._observe()
        broken = self.task.diverged() | ~np.isfinite(obs.sum(axis=1) + reward)
        measures = self.task.measures()
        if broken.any():
            # Nothing that came out of a blow-up may reach the learner.
            self.diverged += int(broken.sum())
            reward, terminated = np.where(broken, 0.0, reward), terminated | broken
            obs[broken] = self.obs[broken]
            measures = {name: np.where(broken, 0.0, values) for name, values in measures.items()}
        self._length += 1
        self._return += reward
        for name, values in measures.items():
            self._sums[name] += values
        truncated = ((self._length >= self._limit) | self.task.timed_out()) & ~terminated
        ended = np.flatnonzero(terminated | truncated)
        final_obs = obs[ended]
        if len(ended):
            self._close_episodes(ended, terminated)
            self.task.reset(ended)
            obs[ended] = self._observe()[ended]
        self.obs = obs
        return Step(reward, terminated, truncated, final_obs)

    def take_episodes(self) -> dict[str, Array]:
        """Statistics of the episodes that ended since the last call, one entry per episode. `env` says where."""
        episodes = {name: np.array(values) for name, values in self._episodes.items()}
        self._episodes.clear()
        return episodes

    def _observe(self) -> Array:
        obs, privileged = self.task.observe(), self.task.privileged()
        return np.concatenate([obs] if privileged is None else [obs, privileged], axis=1, dtype=np.float32)

    def _close_episodes(self, ended: Array, terminated: Array) -> None:
        # An episode that staggering cut short says nothing about the return.
        whole = ended[(self._length[ended] < self._limit[ended]) | (self._limit[ended] == self.task.episode_steps)]
        whole = whole[self._usual_limit[whole] == self.task.episode_steps]
        length = self._length[whole]
        columns = {
            "env": whole,
            "episode_return": self._return[whole],
            "episode_length": length,
            "survival": ~terminated[whole],
            **{name: sums[whole] / length for name, sums in self._sums.items()},
        }
        for name, values in columns.items():
            self._episodes[name].extend(values.tolist())
        for counter in (self._length, self._return, *self._sums.values()):
            counter[ended] = 0
        self._limit[ended] = self._usual_limit[ended]
