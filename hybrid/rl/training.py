"""`train`: from a config to a run folder with a policy in it."""

import contextlib
import json
import platform
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hybrid.buckets.access import is_file, viewed
from hybrid.buckets.urls import public
from hybrid.errors import HybridError, UsageError
from hybrid.extras import require_extra
from hybrid.pipelines import (
    Machine,
    Outcome,
    RunFolder,
    RunSession,
    build_config,
    open_run,
)
from hybrid.rl.checkpoint import read_checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.experiment import Experiment, check_fit, check_spaces
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.metrics import MetricsLog, Row
from hybrid.rl.origin import resuming, stored_identity
from hybrid.rl.pipeline import build
from hybrid.rl.presets import kind_of
from hybrid.rl.report import training_html
from hybrid.rl.resources import collecting_cores, plan_collectors
from hybrid.rl.settings import Preset
from hybrid.rl.snapshots import prune
from hybrid.rl.tasks.catalogue import TaskSource, find_task, inspect_task
from hybrid.rl.tasks.choices import Choices, as_assignments, read_choices
from hybrid.rl.tasks.spaces import DiscreteActions
from hybrid.rl.tasks.stored import stored_choices
from hybrid.rl.tasks.task import Shapes, Task


@dataclass(frozen=True)
class Training:
    """A finished run."""

    folder: Path
    metrics: list[Row] = field(repr=False)
    """The rows of `metrics.csv`."""
    summary: dict[str, Any] = field(repr=False)

    @cached_property
    def policy(self) -> ExportedPolicy:
        return ExportedPolicy(self.folder)

    @property
    def steps(self) -> int:
        return int(self.metrics[-1]["steps"])

    @property
    def episode_return(self) -> float:
        """The mean of the last 50 training episodes, exploration noise included. NaN if none has ended."""
        return self.metrics[-1]["episode_return"]

    def _repr_html_(self) -> str:
        return training_html(self.metrics)


def train(task: str | type[Task] | RLConfig, **options: Any) -> Training:
    """Train a policy, and export it.

    Args:
        task: A name, as on the command line, or a `Task` class.
        options: The flags of `hybrid run rl`, such as `algo`, `steps` and `out`.

    Returns:
        A `Training`, whose `policy` maps observations to actions.

    >>> training = train("InvertedPendulum-v5", steps=2048, out="runs/pendulum", executor="inline", quiet=True)
    >>> training.steps, training.policy([[0.0, 0.1, 0.0, 0.0]]).shape
    (2048, (1, 1))
    """
    require_extra("rl", "torch", "onnx", "onnxruntime", "safetensors", "tensorboard")
    given = vars(task) if isinstance(task, RLConfig) else {"task": task.__name__ if isinstance(task, type) else task}
    config = build_config(RLConfig, given | options | {"set": as_assignments((given | options).get("set", ()))})
    # In a bucket, the last commit may not have been published.
    with viewed(config.out, ()) if config.out else contextlib.nullcontext() as out:
        return _train(task, replace(config, out=out))


def _train(task: str | type[Task] | RLConfig, config: RLConfig) -> Training:
    source = find_task(task if isinstance(task, type) else config.task, config.backend, config.robot)
    source = source.given(_choices(config, source), config.motion)
    source = replace(source, flattens_images=_has_no_encoder(config.out, source.name))
    shapes, description = inspect_task(source)
    check_spaces(config, source.name, shapes)
    if config.force:
        raise UsageError("--force would replace a trained policy: give another --out, or delete this one")
    with open_run(config, framework="torch" if config.device == "auto" else None) as session:
        config = session.config
        experiment = _plan(session, source.portable() if session.on_cluster else source, shapes, description)
        check_fit(experiment, session.machine)
        if config.out and is_file(config.out / "run.json"):
            RunFolder.open(config.out, "rl", experiment.identity(), dry_run=True).close()
        experiment = resuming(experiment, config.out)
        folder = session.folder("rl", experiment.identity())
        history = _history(folder.path)
        if config.dry_run:
            done = int(history[-1]["steps"]) if history else 0
            for name, value in description.get("settings", {}).items():
                print(f"{name}: {json.dumps(value)}")
            plan = f"would train from step {done:,} to {max(done, experiment.settings.steps):,}"
            print(f"# {plan}" if source.has_terms else plan)
            return Training(public(folder.path), history, {})
        with MetricsLog(folder, history) as log:

            def on_result(outcome: Outcome) -> None:
                for row in filter(None, outcome.values):
                    log.add(row)
                prune(folder, config.keep_checkpoints)

            try:
                run = build(experiment).run(config=_resolved(experiment), out=folder, on_result=on_result)
            finally:
                prune(folder, config.keep_checkpoints)
    if run.status != "done":
        raise HybridError(f"training failed: {run.failures[0].traceback or run.failures[0].error}")
    return Training(public(folder.path), log.rows, run.summary)


def _choices(config: RLConfig, source: TaskSource) -> Choices:
    """A run that is resumed keeps its settings, whatever today's defaults are."""
    terrain = {"terrain.kinds": config.terrain, "observations.height_scan": True} if config.terrain else {}
    given = terrain | read_choices(config.terms, config.set)
    checkpoint = read_checkpoint(config.out) if config.out and source.has_terms else None
    if not config.out or not checkpoint or stored_identity(config.out).get("task") != source.name:
        return Choices(given)
    if settings := checkpoint.origin.get("settings"):
        return Choices(given, settings, is_complete=True)
    return stored_choices(ExportedPolicy(config.out).info, source.name, source.factory, given)


def _has_no_encoder(out: Path | None, task: str) -> bool:
    """Whether the run that is resumed began with a perceptron, which takes an image as a row of numbers."""
    identity = stored_identity(out) if out else {}
    return identity.get("task") == task and "convolutions" not in identity["network"]


def _resolved(experiment: Experiment) -> RLConfig:
    """For `config.yaml`: the hyperparameters that are used, in the place of those that were left to the preset."""
    values: dict[str, Any] = vars(experiment.settings) | {"preset": experiment.preset}
    values |= {
        name: experiment.origin[name] for name in values.keys() & experiment.origin.keys() if experiment.origin[name]
    }
    values |= {} if experiment.shapes.images else {"channels": None}
    values |= {"initial_std": None} if isinstance(experiment.shapes.actions, DiscreteActions) else {}
    if experiment.config.time_limit is not None:
        values["steps"] = experiment.config.steps
    return replace(experiment.config, **values)


def _plan(session: RunSession[RLConfig], task: TaskSource, shapes: Shapes, description: dict[str, Any]) -> Experiment:
    config, machine = session.config, session.machine
    preset = _preset(config, machine, is_local=not session.on_cluster)

    def tuned_as(name: str) -> Experiment:
        settings = config.settings(preset, collecting_cores(config, machine), name, kind_of(shapes))
        collectors = plan_collectors(config, settings, shapes, task.is_threaded, machine)
        return Experiment(config, preset, settings, collectors, task, shapes, description)

    # A subclass gets its base task's preset, unless the folder's network was trained with the general preset.
    tuned, general = tuned_as(task.tuned_as), tuned_as(config.task)
    stored = stored_identity(config.out).get("network") if config.out else None
    return general if stored == general.identity()["network"] != tuned.identity()["network"] else tuned


def _history(out: Path) -> list[Row]:
    checkpoint = read_checkpoint(out)
    return checkpoint.rows() if checkpoint else []


def _preset(config: RLConfig, machine: Machine, is_local: bool) -> Preset:
    if config.preset != "auto":
        return config.preset
    # A run that moves to another machine must keep its network.
    for folder in filter(None, (config.out, config.init)):
        if checkpoint := read_checkpoint(folder):
            return checkpoint.preset
    if config.device != "auto":
        return "cpu" if config.device == "cpu" else "gpu"
    is_apple_silicon = is_local and sys.platform == "darwin" and platform.machine() == "arm64"
    return "gpu" if machine.gpus or (is_apple_silicon and config.gpus != 0) else "cpu"
