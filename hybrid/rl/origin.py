"""What a run started from. Only a run with the same origin may resume a checkpoint; others need --init."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from hybrid.buckets.access import here, is_file
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import file_digest
from hybrid.pipelines import content_id
from hybrid.rl.checkpoint import read_checkpoint
from hybrid.rl.experiment import Experiment
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.init import Init
from hybrid.rl.physics.linked import linked_files
from hybrid.rl.tasks.catalogue import TaskSource, inspect_task

# Training changes these itself, so on a resumed run they would have no effect.
_STARTING_VALUES = ("initial_std", "temperature")
_FILES = ("robot", "motion")


def resuming(experiment: Experiment, out: Path | None) -> Experiment:
    """`experiment` with its origin, and its checkpoint or --init. Raises UsageError if `out` holds another run."""
    config, checkpoint, origin = experiment.config, read_checkpoint(out) if out else None, _origin(experiment)
    if not out or not checkpoint:
        if out and is_file(out / "policy.onnx"):
            raise UsageError(
                f"--out {out}: it holds a policy but no checkpoint in state/, so training would replace it; "
                "choose another folder"
            )
        return replace(experiment, origin=origin, init=_init(experiment))
    earlier = checkpoint.origin or _first_format(out, origin, experiment)
    for name, value in origin.items():
        is_unsaid = name in (*_STARTING_VALUES, "init") and getattr(config, name) is None
        if name not in ("learning_rate", "settings") and not is_unsaid and earlier.get(name, value) != value:
            raise UsageError(
                f"--out {out}: its policy was trained with {_difference(name, earlier[name])}; "
                f"choose another folder, with --init {out} to begin from this policy"
            )
    _refuse_other_settings(experiment, out)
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
        "motion": file_digest(config.motion) if config.motion else None,
        "init": config.init.resolve().name if config.init else None,
        **{name: getattr(experiment.settings, name, None) for name in (*_STARTING_VALUES, "learning_rate")},
        "settings": experiment.description.get("settings"),
        "code": _code_id(experiment.task),
    }


def _difference(name: str, earlier: object) -> str:
    if name == "code":
        return "other code in the task"
    flag = f"--{name.replace('_', '-')}"
    return f"another {name}" if name in _FILES else f"no {flag}" if earlier is None else f"{flag} {earlier}"


def _refuse_other_settings(experiment: Experiment, out: Path) -> None:
    if not experiment.task.choices.given or not experiment.task.choices.is_complete:
        return
    _, before = inspect_task(replace(experiment.task, choices=replace(experiment.task.choices, given={})))
    for name, value in experiment.description["settings"].items():
        if (earlier := before["settings"].get(name)) != value:
            raise UsageError(
                f"--out {out}: its policy was trained with {name}={json.dumps(earlier)}; "
                f"choose another folder, with --init {out} to begin from this policy"
            )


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
    if not is_file(out / "config.yaml"):
        return {}
    saved = yaml.safe_load(here(out / "config.yaml").read_bytes())
    earlier = {name: saved[name] for name in origin.keys() - {"robot"} if name in saved}
    if is_file(out / "policy.json") and ExportedPolicy(out).info.get("robot") != experiment.description["robot"]:
        earlier["robot"] = "another"
    return earlier


def stored_identity(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(here(folder / "run.json").read_bytes())["identity"])
    except (OSError, ValueError, KeyError, TypeError):  # Opening the folder will say what is wrong.
        return {}


def _init(experiment: Experiment) -> Init | None:
    if not (folder := experiment.config.init):
        return None
    if not (checkpoint := read_checkpoint(folder)):
        raise UsageError(f"--init {folder}: it holds no checkpoint; name the folder of a `hybrid run rl`")
    info, wanted = ExportedPolicy(folder).info, experiment.identity()
    earlier = info.get("identity") or stored_identity(folder)
    is_by_name = "privileged_layout" in info and "privileged_layout" in experiment.description
    for name in ("algorithm", "network", "actions", *["observations"] * (not is_by_name)):
        if earlier.get(name) != wanted[name]:
            raise UsageError(f"--init {folder}: it has {name} {earlier.get(name)}, and this run has {wanted[name]}")
    if info.get("joint_order") != (joints := experiment.description.get("joint_order")) and joints:
        say(f"warning: --init {folder}: its actions drove other joints, or these in another order")
    elif info.get("action_scale") != (scale := experiment.description.get("action_scale")):
        say(f"warning: --init {folder}: it had actions.scale={info.get('action_scale')}, and this run has {scale}")
    return Init(checkpoint.networks().learner, *((info, experiment.description) if is_by_name else ()))
