"""Rollouts, and how they are collected."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.encoder import Encoder, OnnxRuntime, Runtime
from hybrid.rl.frames import FrameRecorder, Frames
from hybrid.rl.policy import Policy
from hybrid.rl.settings import SACSettings, Settings
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import Actions, DiscreteActions
from hybrid.rl.tasks.task import Task


@dataclass(frozen=True)
class Rollout:
    """T steps of N environments. Arrays are [T, N, ...] unless they say otherwise."""

    obs: Array
    """[T + 1, N, n]: what each action was chosen from, and then what the next rollout starts from."""
    action: Array
    """As sampled: in the policy's units, and not clipped."""
    log_prob: Array
    reward: Array
    running_return: Array
    """G = γG + r, from the start of each episode. It shows the scale of the task's values."""
    terminated: Array
    truncated: Array
    final_obs: Array
    """[K, n]: what followed each of the K steps that ended an episode, by time and then by environment."""
    episodes: dict[str, Array]
    diverged: int
    policy_version: int
    """How many updates the acting policy had had."""
    frames: tuple[Frames, ...] = ()
    """For each of the task's images."""
    mask: Array | None = None

    def next_obs(self) -> Array:
        """What each action led to, which is not the following row of `obs` where an episode ended."""
        following = self.obs[1:].copy()
        following[self.terminated | self.truncated] = self.final_obs
        return following


class Noise:
    """Standard normal noise, [count, size]. Each row is held for k ≤ `longest` steps, with P(k) ∝ k⁻²."""

    def __init__(self, count: int, size: int, longest: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._cumulative = np.cumsum(np.arange(1, longest + 1) ** -2.0)
        self._values, self._left = np.zeros((count, size), np.float32), np.zeros(count, int)

    def __call__(self) -> Array:
        fresh = self._rng.standard_normal(self._values.shape, np.float32)
        if len(self._cumulative) == 1:
            return fresh
        due = self._left == 0
        further = np.searchsorted(self._cumulative, self._rng.random(len(due)) * self._cumulative[-1])
        self._left = np.where(due, further, self._left - 1)
        self._values = np.where(due[:, None], fresh, self._values)
        return self._values


def exploration_noise(actions: Actions, count: int, hold: int, rng: np.random.Generator) -> Callable[[], Array]:
    """The kind that `Policy.explore` takes for such actions."""
    if isinstance(actions, DiscreteActions):
        return lambda: rng.gumbel(size=(count, *actions.slots.shape))
    return Noise(count, actions.size, hold, rng)


class Collector:
    """Runs policies, with exploration noise, in environments that go on from one rollout to the next."""

    def __init__(self, envs: Environments, settings: Settings, rng: np.random.Generator) -> None:
        self.envs, self.settings = envs, settings
        hold = settings.noise_hold if isinstance(settings, SACSettings) else 1
        self._noise = exploration_noise(envs.task.actions, envs.task.count, hold, rng)
        self._return = np.zeros(envs.task.count)

    @classmethod
    def start(cls, task: Task, settings: Settings, rng: np.random.Generator) -> Self:
        short = settings.short_episodes if isinstance(settings, SACSettings) else 0
        return cls(Environments(task, stagger=True, short=short), settings, rng)

    def collect(self, policy: Policy, version: int) -> Rollout:
        return take_turns([self], policy, version)[0]

    def turns(self, policy: Policy, version: int, runtime: Runtime | None) -> Iterator[Rollout | None]:
        """Pauses at each step, once the runtime has been given its work. Gives the rollout last."""
        envs, diverged_before = self.envs, self.envs.diverged
        obs, masks, actions, log_probs, steps, returns = [envs.obs], [], [], [], [], []
        images = [tower.image for tower in policy.encoder.towers] if policy.encoder else []
        recorders = {image.name: FrameRecorder(image, envs.images[image.name]) for image in images}
        for _ in range(self.settings.horizon):
            seen = envs.obs[:, : envs.obs_size]
            if runtime:
                features = runtime.launch(seen, envs.images)
                yield None
                seen = features()
            masks.append(envs.mask)
            action, log_prob = policy.explore(seen, self._noise(), envs.mask)
            steps.append(step := envs.step(policy.actions.from_units(action)))
            for name, recorder in recorders.items():
                recorder.add(envs.images[name], step.final_images.get(name))
            obs.append(envs.obs)
            actions.append(action)
            log_probs.append(log_prob)
            returns.append(self.settings.gamma * self._return + step.reward)
            self._return = np.where(step.terminated | step.truncated, 0.0, returns[-1])
        yield Rollout(
            obs=np.array(obs),
            action=np.array(actions),
            log_prob=np.array(log_probs, np.float32),
            reward=np.array([step.reward for step in steps], np.float32),
            running_return=np.array(returns, np.float32),
            terminated=np.array([step.terminated for step in steps]),
            truncated=np.array([step.truncated for step in steps]),
            final_obs=np.concatenate([step.final_obs for step in steps]),
            episodes=envs.take_episodes(),
            diverged=envs.diverged - diverged_before,
            policy_version=version,
            frames=tuple(recorder.frames() for recorder in recorders.values()),
            mask=None if envs.mask is None else np.array(masks),
        )


def take_turns(
    groups: Sequence[Collector], policy: Policy, version: int, runtime: Callable[[Encoder], Runtime] = OnnxRuntime
) -> list[Rollout]:
    """A rollout from each group. One steps its environments while the runtime encodes the images of the others."""
    shared = runtime(policy.encoder) if policy.encoder else None
    *_, rollouts = zip(*(group.turns(policy, version, shared) for group in groups), strict=True)
    return list(rollouts)
