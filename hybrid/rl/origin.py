"""What a run started from. A checkpoint goes on only as the same run: for any other, it can be a warm start."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybrid.errors import UsageError
from hybrid.rl.checkpoint import Checkpoint, read_checkpoint
from hybrid.rl.config import RLConfig
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.job import Job
from hybrid.rl.tasks.catalogue import TaskSource
from hybrid.runs.config_file import read_config
from hybrid.runs.content import content_id, file_digest
from hybrid.runs.linked import linked_files

# Training changes these itself, so on a resumed run they would have no effect.
_STARTING_VALUES = ("initial_std", "temperature")


def resuming(job: Job, out: Path | None) -> Job:
    """`job` with its origin, and with what it goes on from. Raises UsageError if `out` holds another run."""
    config, checkpoint, origin = job.config, read_checkpoint(out) if out else None, _origin(job)
    if not out or not checkpoint:
        if out and (out / "policy.onnx").exists():
            raise UsageError(
                f"--out {out}: it holds a policy but no checkpoint in state/, so training would replace it; "
                "choose another folder"
            )
        return replace(job, origin=origin, networks=_warm_start(job))
    earlier = checkpoint.origin or _first_format(out, origin, job)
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
    return replace(job, origin=origin, earlier_updates=len(rows), earlier_seconds=seconds, is_new_rate=is_new_rate)


def _origin(job: Job) -> dict[str, Any]:
    config = job.config
    return {
        "seed": config.seed,
        "backend": config.backend,
        "robot": _robot_id(job.task),
        "warm_start": config.warm_start.resolve().name if config.warm_start else None,
        **{name: getattr(job.settings, name, None) for name in (*_STARTING_VALUES, "learning_rate")},
        **_code_id(job.task),
    }


def _difference(name: str, earlier: object) -> str:
    if name.startswith("code"):
        return "other code in the task"
    flag = f"--{name.replace('_', '-')}"
    return "another robot" if name == "robot" else f"no {flag}" if earlier is None else f"{flag} {earlier}"


def _robot_id(task: TaskSource) -> str | None:
    """By content, since a robot's files move with a job."""
    if not task.robot:
        return None
    return content_id(sorted(file_digest(file) for file in (task.robot, *linked_files(task.robot))))


def _code_id(task: TaskSource) -> dict[str, str]:
    """Bytecode ignores comments, and can be compared only under the same Python. Some objects have no lasting id."""
    parts = [task.factory if isinstance(task.factory, type) else None, getattr(task.factory, "weights", None)]
    found = content_id(parts)
    return {f"code {sys.version_info.major}.{sys.version_info.minor}": found} if found == content_id(parts) else {}


def _first_format(out: Path, origin: dict[str, Any], job: Job) -> dict[str, Any]:
    """A checkpoint need not hold its origin. Most of it is then in the settings of the folder's latest run."""
    if not (out / "config.yaml").exists():
        return {}
    saved = read_config(out / "config.yaml", RLConfig)
    earlier = {name: saved[name] for name in origin.keys() - {"robot"} if name in saved}
    if (out / "policy.json").exists() and ExportedPolicy(out).info.get("robot") != job.description["robot"]:
        earlier["robot"] = "another"
    return earlier


def stored_identity(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "run.json").read_bytes())["identity"])
    except (OSError, ValueError, KeyError, TypeError):  # Opening the folder will say what is wrong.
        return {}


def _warm_start(job: Job) -> Checkpoint | None:
    if not (folder := job.config.warm_start):
        return None
    if not (checkpoint := read_checkpoint(folder)):
        raise UsageError(f"--warm-start {folder}: it holds no checkpoint; name the folder of a `hybrid run rl`")
    for name, value in job.identity().items():
        if name != "task" and (found := stored_identity(folder).get(name)) != value:
            raise UsageError(f"--warm-start {folder}: it has {name} {found}, and this run has {value}")
    networks = {name: array for name, array in checkpoint.learner.items() if name.startswith("modules/")}
    return replace(checkpoint, learner=networks, history=checkpoint.history[:0])
