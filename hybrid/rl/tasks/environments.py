"""Runs a task's episodes back to back: time limits, resets, blow-ups and episode statistics."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.observer import Observer
from hybrid.rl.tasks.spaces import DiscreteActions
from hybrid.rl.tasks.task import Task

# A task that breaks this often teaches nothing, or teaches how to break it.
_MOST_BROKEN, _LEAST_STEPS_JUDGED = 0.1, 50


@dataclass(frozen=True)
class Step:
    """The outcome of one action in each environment. At most one of `terminated` and `truncated` is set."""

    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Array
    """The last observation of each episode that ended, in order of environment. Never to be acted on."""
    final_images: dict[str, Array]
    """Likewise, but only of the episodes that were truncated."""


class Environments:
    """An episode that ends is restarted within the same step, so no transition spans two episodes.

    `obs` is what to act on next: float32, the policy's `obs_size` columns and then the critic's privileged ones.
    `images` and `mask` go with it. The images are the task's own arrays, so the next step may overwrite them.
    """

    def __init__(self, task: Task, *, stagger: bool = False, short: int = 0) -> None:
        """With `stagger`, the first episodes have different time limits, so that later ones do not end together.

        With `short`, three environments in four have that time limit, and their episodes are not reported.
        """
        self.task = task
        task.reset(np.arange(task.count))
        self._observer = Observer(task)
        self.obs = self._observer.observe()
        self.obs_size = self._observer.obs_size
        self.images, self.mask = task.images(), self._action_mask()
        self.diverged = self._steps = 0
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
        diverged = self.task.diverged()
        is_cut = (self._length + 1 >= self._limit) | self.task.timed_out()
        # A reset needs a second observation. If `observe` keeps a history, peek now so that it is still called once.
        is_peek = self._observer.remembers and bool((terminated | is_cut | diverged | ~np.isfinite(reward)).any())
        obs = self._observer.peek() if is_peek else self._observer.observe()
        broken = diverged | ~np.isfinite(obs.sum(axis=1) + reward)
        self.images = self.task.images()
        for images in self.images.values():
            if images.dtype != np.uint8:
                broken |= ~np.isfinite(images.reshape(len(images), -1).sum(axis=1))
        self._steps += len(reward)
        measures = self.task.measures()
        if broken.any():
            # Nothing that came out of a blow-up may reach the learner.
            self.diverged += int(broken.sum())
            self._refuse_if_always_broken(diverged, reward)
            reward, terminated = np.where(broken, 0.0, reward), terminated | broken
            obs[broken] = self.obs[broken]
            measures = {name: np.where(broken, 0.0, values) for name, values in measures.items()}
        self._length += 1
        self._return += reward
        for name, values in measures.items():
            self._sums[name] += values
        truncated = is_cut & ~terminated
        ended = np.flatnonzero(terminated | truncated)
        final_obs, final_images = obs[ended], {}
        if len(ended):
            final_images = {name: images[truncated] for name, images in self.images.items()}
            self._close_episodes(ended, terminated, broken)
            self.task.reset(ended)
            fresh = slice(None) if is_peek else ended
            obs[fresh] = self._observer.observe()[fresh]
            self.images = self.task.images()
        self.obs, self.mask = obs, self._action_mask()
        limit = self.task.reward_limit
        return Step(reward.clip(-limit, limit) if limit else reward, terminated, truncated, final_obs, final_images)

    def _action_mask(self) -> Array | None:
        if (mask := self.task.action_mask()) is None:
            return None
        allowed_choices(self.task, mask := np.array(mask, bool))
        return mask

    def inputs(self) -> dict[str, Array]:
        """For `policy.onnx`, by name."""
        vector = {"obs": self.obs[:, : self.obs_size]} if self.obs_size else {}
        return vector | self.images | ({} if self.mask is None else {"action_mask": self.mask})

    def take_episodes(self) -> dict[str, Array]:
        """Statistics of the episodes that ended since the last call, one entry per episode. `env` is its index."""
        episodes = {name: np.array(values) for name, values in self._episodes.items()}
        self._episodes.clear()
        return episodes

    def _refuse_if_always_broken(self, diverged: Array, reward: Array) -> None:
        if self._steps >= _LEAST_STEPS_JUDGED * self.task.count and self.diverged > _MOST_BROKEN * self._steps:
            cause = "an observation is not finite" if np.isfinite(reward).all() else "the reward is not finite"
            raise UsageError(
                f"{_name(self.task)}: {'the simulation blows up' if diverged.any() else cause} "
                f"at {self.diverged / self._steps:.0%} of its steps"
            )

    def _close_episodes(self, ended: Array, terminated: Array, broken: Array) -> None:
        # An episode that staggering cut short says nothing about the return.
        whole = ended[(self._length[ended] < self._limit[ended]) | (self._limit[ended] == self.task.episode_steps)]
        whole = whole[self._usual_limit[whole] == self.task.episode_steps]
        length = self._length[whole]
        columns = {
            "env": whole,
            "episode_return": self._return[whole],
            "episode_length": length,
            "diverged": broken[whole],
            "survival": ~terminated[whole],
            **{name: sums[whole] / length for name, sums in self._sums.items()},
            **{name: np.where(broken, 0.0, values)[whole] for name, values in self.task.endings().items()},
        }
        for name, values in columns.items():
            self._episodes[name].extend(values.tolist())
        for counter in (self._length, self._return, *self._sums.values()):
            counter[ended] = 0
        self._limit[ended] = self._usual_limit[ended]


def allowed_choices(task: Task, mask: Array) -> Array:
    """`mask` as [count, integer, choice]. Raises UsageError if no policy could act on it."""
    if not isinstance(actions := task.actions, DiscreteActions):
        raise UsageError(f"{_name(task)}: an action mask is for DiscreteActions")
    if mask.shape != (task.count, actions.total):
        raise UsageError(
            f"{_name(task)}: the action mask needs an entry for each of the {actions.total} choices, "
            f"but for {task.count} environments it has shape {mask.shape}"
        )
    allowed: Array = mask[:, actions.slots] & (actions.padding == 0)
    if not allowed.any(axis=2).all():
        raise UsageError(f"{_name(task)}: the action mask allows no action, in an episode that has not ended")
    return allowed


def _name(task: Task) -> str:
    """Its Gymnasium id, or its class."""
    return str(getattr(getattr(task, "spec", None), "id", type(task).__name__))
