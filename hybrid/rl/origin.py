"""What a run started from. Only a run with the same origin may resume a checkpoint; others can warm-start from it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from hybrid.errors import UsageError
from hybrid.files import file_digest
from hybrid.pipelines import content_id
from hybrid.rl.checkpoint import Checkpoint, read_checkpoint
from hybrid.rl.experiment import Experiment
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.physics.linked import linked_files
from hybrid.rl.tasks.catalogue import TaskSource

# Training changes these itself, so on a resumed run they would have no effect.
_STARTING_VALUES = ("initial_std", "temperature")


def resuming(experiment: Experiment, out: Path | None) -> Experiment:
    """`experiment` with its origin, and its checkpoint or warm start. Raises UsageError if `out` holds another run."""
    config, checkpoint, origin = experiment.config, read_checkpoint(out) if out else None, _origin(experiment)
    if not out or not checkpoint:
        if out and (out / "policy.onnx").exists():
            raise UsageError(
                f"--out {out}: it holds a policy but no checkpoint in state/, so training would replace it; "
                "choose another folder"
            )
        return replace(experiment, origin=origin, networks=_warm_start(experiment))
    earlier = checkpoint.origin or _first_format(out, origin, experiment)
    for name, value in origin.items():
        is_unsaid = name in (*_STARTING_VALUES, "warm_start") and getattr(config, name) is None
        if name != "learning_rate" and not is_unsaid and earlier.get(name, value) != value:
            raise UsageError(
                f"--out {out}: its policy was trained with {_difference(name, earlier[name])}; "
                f"choose another folder, with --warm-start {out} to begin from this policy"
            )
    rows, is_new_rate = checkpoint.rows(), config.learning_rate not in (None, earlier.get("learning_rate"))
    origin |= earlier | ({"learning_rate": config.learning_rate} if is_new_rate else {})
    seconds = rows[-1]["seconds"] if rows else 0.0
    return replace(
        experiment, origin=origin, earlier_updates=len(rows), earlier_seconds=seconds, is_new_rate=is_new_rate
    )


def _origin(experiment: Experiment) -> dict[str, Any]:
    config = experiment.config
    return {
        "seed": config.seed,
        "backend": config.backend,
        "robot": _robot_id(experiment.task),
        "warm_start": config.warm_start.resolve().name if config.warm_start else None,
        **{name: getattr(experiment.settings, name, None) for name in (*_STARTING_VALUES, "learning_rate")},
        "code": _code_id(experiment.task),
    }


def _difference(name: str, earlier: object) -> str:
    if name == "code":
        return "other code in the task"
    flag = f"--{name.replace('_', '-')}"
    return "another robot" if name == "robot" else f"no {flag}" if earlier is None else f"{flag} {earlier}"


def _robot_id(task: TaskSource) -> str | None:
    """A hash of the files' content, since their paths change when `hybrid submit` sends them."""
    if not task.robot:
        return None
    return content_id(sorted(file_digest(file) for file in (task.robot, *linked_files(task.robot))))


def _code_id(task: TaskSource) -> str | None:
    """A built-in task is identified by its name and by its reward weights, which a user may change."""
    return (
        content_id([task.factory, getattr(task.factory, "weights", None)]) if isinstance(task.factory, type) else None
    )


def _first_format(out: Path, origin: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """A checkpoint need not hold its origin. Most of it is then in the settings of the folder's latest run."""
    if not (out / "config.yaml").exists():
        return {}
    saved = yaml.safe_load((out / "config.yaml").read_bytes())
    earlier = {name: saved[name] for name in origin.keys() - {"robot"} if name in saved}
    if (out / "policy.json").exists() and ExportedPolicy(out).info.get("robot") != experiment.description["robot"]:
        earlier["robot"] = "another"
    return earlier


def stored_identity(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "run.json").read_bytes())["identity"])
    except (OSError, ValueError, KeyError, TypeError):  # Opening the folder will say what is wrong.
        return {}


def _warm_start(experiment: Experiment) -> Checkpoint | None:
    if not (folder := experiment.config.warm_start):
        return None
    if not (checkpoint := read_checkpoint(folder)):
        raise UsageError(f"--warm-start {folder}: it holds no checkpoint; name the folder of a `hybrid run rl`")
    for name, value in experiment.identity().items():
        if name != "task" and (found := stored_identity(folder).get(name)) != value:
            raise UsageError(f"--warm-start {folder}: it has {name} {found}, and this run has {value}")
    networks = {name: array for name, array in checkpoint.learner.items() if name.startswith("modules/")}
    return replace(checkpoint, learner=networks, history=checkpoint.history[:0])
