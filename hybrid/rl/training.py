"""`train`: from a config to a run folder with a policy in it."""

import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.cluster.frameworks import require_extra
from hybrid.cluster.machine import local_machine
from hybrid.errors import HybridError
from hybrid.pipelines import Outcome
from hybrid.rl.checkpoint import read_checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.metrics import MetricsLog, Row
from hybrid.rl.pipeline import build
from hybrid.rl.report import training_html
from hybrid.rl.settings import Preset
from hybrid.rl.stages import Job
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.task import Task
from hybrid.runs.config import build_config
from hybrid.runs.folder import RunFolder, default_folder


@dataclass(frozen=True)
class Training:
    """A finished run."""

    folder: Path
    policy: ExportedPolicy
    metrics: list[Row] = field(repr=False)
    """The rows of `metrics.csv`."""
    summary: dict[str, Any] = field(repr=False)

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
    """Train a policy. `task` is a name, as on the command line, or a `Task` class; `options` are `RLConfig`'s fields.

    >>> policy = train("HalfCheetah-v5", algo="appo", steps=1_000_000).policy  # doctest: +SKIP
    """
    require_extra("rl", "torch", "onnx", "onnxruntime", "safetensors", "tensorboard")
    given = vars(task) if isinstance(task, RLConfig) else {"task": task.__name__ if isinstance(task, type) else task}
    config = build_config(RLConfig, given | options)
    source = find_task(task if isinstance(task, type) else config.task, config.backend, config.robot)
    shapes, description = inspect_task(source)
    preset = _preset(config)
    settings = config.settings(preset)
    identity = {
        "task": source.name,
        "algorithm": config.algo,
        "network": f"{','.join(map(str, settings.hidden))} {settings.activation}",
        "observations": f"{shapes.obs_size}+{shapes.critic_obs_size - shapes.obs_size}",
        "actions": len(shapes.actions.low),
    }
    out = config.out or default_folder("rl")
    with RunFolder.open(out, "rl", config, identity) as folder:
        checkpoint = read_checkpoint(out)
        history = checkpoint.rows() if checkpoint else []
        earlier = len(history), history[-1]["seconds"] if history else 0.0
        job = Job(config, preset, settings, source, shapes, description, *earlier)
        with MetricsLog(folder, history) as log:

            def on_result(outcome: Outcome) -> None:
                for row in filter(None, outcome.values):
                    log.add(row)

            run = build(job).run(config=config, out=folder, on_result=on_result)
    if run.status != "done":
        raise HybridError(f"training failed: {run.failures[0].traceback or run.failures[0].error}")
    return Training(out, ExportedPolicy(out), log.rows, run.summary)


def _preset(config: RLConfig) -> Preset:
    if config.preset != "auto":
        return config.preset
    # A run that moves to another machine must keep its network.
    if config.out and (checkpoint := read_checkpoint(config.out)):
        return checkpoint.preset
    if config.device != "auto":
        return "cpu" if config.device == "cpu" else "gpu"
    if config.gpus is not None or config.address or os.environ.get("RAY_ADDRESS"):
        return "gpu" if config.gpus else "cpu"
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return "gpu" if is_apple_silicon or local_machine().gpus else "cpu"
