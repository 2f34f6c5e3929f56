"""The two stages: thin shells round `collect` and a `Learner`."""

import json
import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.pipelines import Artifacts, Context, Stop
from hybrid.rl import exported
from hybrid.rl.checkpoint import Checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.metrics import Row
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout, collect
from hybrid.rl.settings import Preset, Settings
from hybrid.rl.tasks.catalogue import TaskSource
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.task import Shapes

WEIGHTS = "weights"
_RECENT_EPISODES = 50


@dataclass(frozen=True)
class Job:
    """A config with everything looked up and filled in."""

    config: RLConfig
    preset: Preset
    settings: Settings
    task: TaskSource
    shapes: Shapes
    description: dict[str, Any]
    earlier_updates: int
    earlier_seconds: float
    """Both are 0 unless the run is resumed."""


@dataclass(frozen=True)
class Weights:
    policy: Policy
    updates: int


class Collect:
    """Holds a share of the environments, and gives one rollout per call from the latest weights."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def setup(self, context: Context) -> None:
        self.context = context
        # Neither a resumed run nor a replacement worker may replay the noise of the one before.
        self.rng = np.random.default_rng([context.seed, context.replica, context.restarts, self.job.earlier_updates])
        count = len(range(context.replica, self.job.settings.envs, context.replicas))
        self.envs = Environments(self.job.task.open(count, self.rng), stagger=True)

    def __call__(self) -> Rollout:
        weights: Weights = self.context.latest(WEIGHTS)
        return collect(self.envs, weights.policy, weights.updates, self.job.settings.horizon, self.rng)


class Learn:
    """Updates the policy once rollouts of `envs` environments have arrived, and gives a row of metrics for it."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def setup(self, context: Context) -> None:
        import torch

        from hybrid.rl.learning.appo import APPO
        from hybrid.rl.learning.devices import accelerate, choose_device
        from hybrid.rl.learning.ppo import PPO

        job, self.context = self.job, context
        torch.set_num_threads(context.threads)
        device = choose_device(job.config, granted_gpu=context.device == "gpu")
        self.learner = {"ppo": PPO, "appo": APPO}[job.config.algo](job.shapes, job.settings, context.seed, device)
        if device != "cpu":
            context.record(device=device)
        accelerate(self.learner, job.config, context.warn)
        names = ("episode_return", "episode_length", "survival", *job.shapes.measures)
        self.recent: dict[str, deque[float]] = {name: deque(maxlen=_RECENT_EPISODES) for name in names}
        self.history: list[Row] = []
        self.waiting: list[Rollout] = []
        self.last_update = time.monotonic()
        self._publish()

    def __call__(self, rollouts: list[Rollout]) -> list[Row | Stop | None]:
        return [self._take(rollout) for rollout in rollouts]

    def _take(self, rollout: Rollout) -> Row | Stop | None:
        if self._finished():
            return Stop(None)
        self.waiting.append(rollout)
        if sum(one.envs for one in self.waiting) < self.job.settings.envs:
            return None
        rollouts, self.waiting = self.waiting, []
        lag = self.learner.updates - float(np.mean([one.policy_version for one in rollouts]))
        figures = self.learner.update(rollouts)
        self._publish()
        row = self._log(rollouts, {"policy_lag": lag, **figures})
        return Stop(row) if self._finished() else row

    def _publish(self) -> None:
        self.context.publish(WEIGHTS, Weights(self.learner.policy(), self.learner.updates))

    def _log(self, rollouts: list[Rollout], figures: Row) -> Row:
        for rollout in rollouts:
            for name, values in self.recent.items():
                values.extend(rollout.episodes.get(name, ()))
        now, steps = time.monotonic(), sum(one.reward.size for one in rollouts)
        seconds, self.last_update = now - self.last_update, now
        last = self.history[-1] if self.history else {"steps": 0, "seconds": 0.0}
        row = {
            "steps": int(last["steps"]) + steps,
            "seconds": last["seconds"] + seconds,
            **{name: float(np.mean(values)) if values else math.nan for name, values in self.recent.items()},
            "steps_per_second": steps / seconds,
            "updates": self.learner.updates,
            "diverged": sum(one.diverged for one in rollouts),
            **figures,
        }
        self.history.append(row)
        shown = ("steps", "episode_return", *self.job.shapes.measures)
        self.context.record(**{name: row[name] for name in shown if math.isfinite(row[name])})
        if row["diverged"]:
            self.context.warn("a simulation diverged and was restarted; metrics.csv counts them")
        if row["skipped_steps"]:
            self.context.warn("a gradient was not finite and was skipped; metrics.csv counts them")
        return row

    def _finished(self) -> bool:
        if not self.history:
            return False
        config, last = self.job.config, self.history[-1]
        has_window = len(self.recent["episode_return"]) == _RECENT_EPISODES
        return (
            last["steps"] >= self.job.settings.steps
            or (config.time_limit is not None and last["seconds"] - self.job.earlier_seconds >= config.time_limit)
            or (config.target_return is not None and has_window and last["episode_return"] >= config.target_return)
        )

    def save(self) -> Artifacts:
        columns = tuple(self.history[-1]) if self.history else ()
        table = np.array([[row.get(name, math.nan) for name in columns] for row in self.history], float)
        recent = {name: list(map(float, values)) for name, values in self.recent.items()}
        checkpoint = Checkpoint(self.job.preset, self.learner.state(), columns, table, recent)
        description = {
            "format_version": exported.FORMAT_VERSION,
            "algo": self.job.config.algo,
            "steps": int(self.history[-1]["steps"]) if self.history else 0,
            **self.job.description,
        }
        files: dict[str, bytes | str] = {
            "policy.onnx": self.learner.policy().to_onnx(),
            "policy.json": json.dumps(description, indent=2) + "\n",
        }
        return Artifacts(files, checkpoint.to_bytes())

    def restore(self, state: bytes) -> None:
        checkpoint = Checkpoint.from_bytes(state)
        self.learner.restore(checkpoint.learner)
        self.history = checkpoint.rows()
        for name, values in self.recent.items():
            values.extend(checkpoint.recent.get(name, ()))
        self._publish()
