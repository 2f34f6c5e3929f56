"""`train`: from a config to a run folder with a policy in it."""

import contextlib
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.cluster.frameworks import require_extra
from hybrid.cluster.machine import Machine, local_machine
from hybrid.cluster.session import Session
from hybrid.errors import HybridError
from hybrid.pipelines import Outcome
from hybrid.rl.checkpoint import read_checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.job import Job, check_fit, collecting_cores, count_collectors
from hybrid.rl.metrics import MetricsLog, Row
from hybrid.rl.origin import resuming, stored_identity
from hybrid.rl.pipeline import build
from hybrid.rl.report import training_html
from hybrid.rl.settings import Preset
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.task import Task
from hybrid.runs.config import build_config
from hybrid.runs.devices import within_support
from hybrid.runs.folder import RunFolder, check_identity, default_folder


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
    config = within_support(config, "torch") if config.device == "auto" else config
    with contextlib.ExitStack() as stack:
        machine, is_local = local_machine(config.cpus, config.gpus), True
        if config.executor == "ray":
            # A cluster is joined here, since the preset depends on what it has. The engine then finds it joined.
            session = stack.enter_context(contextlib.closing(Session(config.address, config.cpus, config.gpus)))
            machine, is_local = session.machine, session.is_private
        source = source if is_local else source.portable()
        preset = _preset(config, machine, is_local)

        def planned(tuned_as: str) -> Job:
            settings = config.settings(preset, collecting_cores(config, machine), tuned_as)
            collectors = count_collectors(config, settings, machine)
            return Job(config, preset, settings, collectors, source, shapes, description)

        job, general = planned(source.tuned_as), planned(config.task)
        # A folder may hold a derived task that was trained with the general preset, and must keep that network.
        stored = stored_identity(config.out).get("network") if config.out else None
        job = general if stored == general.identity()["network"] != job.identity()["network"] else job
        check_fit(job, machine)
        if config.out:
            check_identity(config.out, "rl", job.identity())
        job = resuming(job, config.out)
        out = config.out or default_folder("rl")
        folder = stack.enter_context(RunFolder.open(out, "rl", config, job.identity()))
        history = _history(out)
        log = stack.enter_context(MetricsLog(folder, history))

        def on_result(outcome: Outcome) -> None:
            for row in filter(None, outcome.values):
                log.add(row)

        run = build(job).run(config=config, out=folder, on_result=on_result)
    if run.status != "done":
        raise HybridError(f"training failed: {run.failures[0].traceback or run.failures[0].error}")
    return Training(out, ExportedPolicy(out), log.rows, run.summary)


def _history(out: Path) -> list[Row]:
    checkpoint = read_checkpoint(out)
    return checkpoint.rows() if checkpoint else []


def _preset(config: RLConfig, machine: Machine, is_local: bool) -> Preset:
    if config.preset != "auto":
        return config.preset
    # A run that moves to another machine must keep its network.
    for folder in filter(None, (config.out, config.warm_start)):
        if checkpoint := read_checkpoint(folder):
            return checkpoint.preset
    if config.device != "auto":
        return "cpu" if config.device == "cpu" else "gpu"
    is_apple_silicon = is_local and sys.platform == "darwin" and platform.machine() == "arm64"
    return "gpu" if machine.gpus or (is_apple_silicon and config.gpus != 0) else "cpu"
