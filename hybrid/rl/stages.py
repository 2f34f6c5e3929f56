"""The two stages: thin shells round a `Collector` and a `Learner`."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.pipelines import Artifacts, Context, Stop
from hybrid.rl import exported
from hybrid.rl.checkpoint import Checkpoint
from hybrid.rl.encoder import Encoder, OnnxRuntime, Runtime
from hybrid.rl.experiment import Experiment
from hybrid.rl.metrics import Row, is_of_a_term
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Collector, Rollout, take_turns
from hybrid.rl.snapshots import snapshots

WEIGHTS = "weights"
_RECENT_EPISODES = 50


@dataclass(frozen=True)
class Weights:
    policy: Policy
    updates: int


class Collect:
    """Holds a share of the environments, in one group or two. A call gives a rollout of each, by the latest weights."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def setup(self, context: Context) -> None:
        self.context = context
        # Neither a resumed run nor a replacement worker may replay the noise of the one before.
        rng = np.random.default_rng([context.seed, context.replica, context.restarts, self.experiment.earlier_updates])
        experiment, self.runtime = self.experiment, self._runtime()
        envs = range(context.replica, experiment.settings.envs, context.replicas)
        groups = (envs[::2], envs[1::2]) if experiment.collectors.inference == "torch" else (envs,)
        tasks = (experiment.task.open(len(group), rng, True, context.threads) for group in groups if group)
        self.groups = [Collector.start(task, experiment.settings, rng) for task in tasks]

    def _runtime(self) -> Callable[[Encoder], Runtime]:
        if self.experiment.collectors.inference == "onnx":
            return OnnxRuntime
        import torch

        from hybrid.rl.learning.devices import choose_device
        from hybrid.rl.learning.inference import TorchRuntime

        torch.set_num_threads(self.context.threads)
        device = choose_device(self.experiment.config, granted_gpu=self.context.device == "gpu")
        return partial(TorchRuntime, device=device)

    def __call__(self) -> list[Rollout]:
        weights: Weights = self.context.latest(WEIGHTS)
        return take_turns(self.groups, weights.policy, weights.updates, self.runtime)


class Learn:
    """Updates the policy once a round of rollouts has arrived, and gives a row of metrics for it.

    In a gang, every member keeps the same history, so all agree on when to stop. Only rank 0 gives results.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def setup(self, context: Context) -> None:
        import torch

        from hybrid.rl.learning.algorithms import ALGORITHMS
        from hybrid.rl.learning.devices import choose_device
        from hybrid.rl.learning.rendezvous import join_team
        from hybrid.rl.learning.tuning import Tuner

        experiment, self.context = self.experiment, context
        torch.set_num_threads(context.threads)
        device = choose_device(experiment.config, granted_gpu=context.device == "gpu")
        self.team = join_team(context.replica, context.replicas, context.rendezvous, device)
        mode = Tuner(experiment.config, experiment.shapes, experiment.settings, device).choose(
            context.warn, context.restarts
        )
        self.learner = ALGORITHMS[experiment.config.algorithm](
            experiment.shapes, experiment.settings, context.seed, device, self.team
        )
        if experiment.init:
            self.learner.restore(experiment.init.over(self.learner.state(), bool(experiment.config.initial_std)))
        self.learner.use(mode)
        if device != "cpu":
            context.record(device=device, kernels=str(mode))
        names = ("episode_return", "episode_length", "survival", *experiment.shapes.measures)
        self.recent: dict[str, deque[float]] = {name: deque(maxlen=_RECENT_EPISODES) for name in names}
        self.history: list[Row] = []
        self.best_return: float | None = None
        self.waiting: list[list[Rollout]] = []
        self.last_update = time.monotonic()
        self._publish()

    def __call__(self, rollouts: list[list[Rollout]]) -> list[Row | Stop | None]:
        # Members get unequal shares only after a collector fails for good. All take the smallest, to stay in step.
        usable = len(rollouts) if self._finished() else min(self.team.share(len(rollouts)))
        results = [self._take(of_a_collector) for of_a_collector in rollouts[:usable]]
        spoken = results if self.team.rank == 0 else []
        return spoken + [None] * (len(rollouts) - len(spoken))

    def _take(self, of_a_collector: list[Rollout]) -> Row | Stop | None:
        if self._finished():
            return Stop(None)
        self.waiting.append(of_a_collector)
        if len(self.waiting) < self.experiment.collectors.count // self.team.size:
            return None
        rollouts, self.waiting = [rollout for some in self.waiting for rollout in some], []
        tallies = [self._tally(rollout) for rollout in rollouts]
        figures = self.learner.update(rollouts)
        self._publish()
        now = time.monotonic()
        shared = self.team.share([now - self.last_update, tallies])
        self.last_update = now
        row = self._log(shared[0][0], [tally for _, some in shared for tally in some], figures)
        return Stop(row) if self._finished() else row

    def _publish(self) -> None:
        if self.team.rank == 0:
            self.context.publish(WEIGHTS, Weights(self.learner.policy(), self.learner.updates))

    def _tally(self, rollout: Rollout) -> dict[str, Any]:
        """What the log needs to know of a rollout."""
        # An episode that blew up has only part of its return, which may be better than any whole one.
        whole = np.flatnonzero(rollout.episodes.get("diverged", np.zeros(0)) == 0)[-_RECENT_EPISODES:]
        return {
            "steps": rollout.reward.size,
            "diverged": rollout.diverged,
            # After a restart from a checkpoint, a rollout's policy may be newer than the learner's.
            "lag": max(self.learner.updates - rollout.policy_version, 0),
            "episodes": {name: values[whole].tolist() for name, values in rollout.episodes.items()},
        }

    def _log(self, seconds: float, tallies: list[dict[str, Any]], figures: Row) -> Row:
        for tally in tallies:
            for name, values in self.recent.items():
                values.extend(tally["episodes"].get(name, ()))
        steps = sum(tally["steps"] for tally in tallies)
        last = self.history[-1] if self.history else {"steps": 0, "seconds": 0.0}
        row = {
            "steps": int(last["steps"]) + steps,
            "seconds": last["seconds"] + seconds,
            **{name: float(np.mean(values)) if values else math.nan for name, values in self.recent.items()},
            "steps_per_second": steps / seconds,
            "updates": self.learner.updates,
            "diverged": sum(tally["diverged"] for tally in tallies),
            "policy_lag": float(np.mean([tally["lag"] for tally in tallies])),
            **figures,
        }
        self.history.append(row)
        shown = (
            "steps",
            "episode_return",
            *(name for name in self.experiment.shapes.measures if not is_of_a_term(name)),
        )
        self.context.record(**{name: row[name] for name in shown if math.isfinite(row[name])})
        if row["diverged"]:
            self.context.warn("a simulation diverged and was restarted; metrics.csv counts them")
        if row["skipped_steps"]:
            self.context.warn("a gradient was not finite and was skipped; metrics.csv counts them")
        return row

    def _finished(self) -> bool:
        if not self.history:
            return False
        config, last = self.experiment.config, self.history[-1]
        has_window = len(self.recent["episode_return"]) == _RECENT_EPISODES
        return (
            last["steps"] >= self.experiment.settings.steps
            or (
                config.time_limit is not None and last["seconds"] - self.experiment.earlier_seconds >= config.time_limit
            )
            or (config.target_return is not None and has_window and last["episode_return"] >= config.target_return)
        )

    def save(self) -> Artifacts:
        columns = tuple(self.history[-1]) if self.history else ()
        table = np.array([[row.get(name, math.nan) for name in columns] for row in self.history], float)
        recent = {name: list(map(float, values)) for name, values in self.recent.items()}
        experiment, last = (
            self.experiment,
            self.history[-1] if self.history else {"steps": 0, "episode_return": math.nan},
        )
        score = last["episode_return"]
        if is_best := math.isfinite(score) and (self.best_return is None or score >= self.best_return):
            self.best_return = score
        state = self.learner.state()
        checkpoint = Checkpoint(experiment.preset, state, columns, table, recent, experiment.origin, self.best_return)
        description = {
            "format_version": exported.FORMAT_VERSION,
            "algo": experiment.config.algo,
            "steps": int(last["steps"]),
            "identity": experiment.identity(),
            **experiment.description,
        }
        files = exported.files(self.learner.exported_policy(), description)
        folders = ["best"] * is_best + [str(int(last["steps"]))] * bool(
            experiment.config.keep_checkpoints and self.history
        )
        return Artifacts(files | snapshots(folders, files, checkpoint), checkpoint.to_bytes())

    def restore(self, state: bytes) -> None:
        checkpoint = Checkpoint.from_bytes(state)
        self.learner.restore(checkpoint.learner)
        if (
            checkpoint.origin.get("learning_rate") != self.experiment.origin["learning_rate"]
            and self.experiment.is_new_rate
        ):
            self.learner.learning_rate.fill_(self.experiment.settings.learning_rate)
        self.history, self.best_return = checkpoint.rows(), checkpoint.best_return
        for name, values in self.recent.items():
            values.extend(checkpoint.recent.get(name, ()))
        self._publish()
