"""`evaluate`: how good an exported policy is, with no exploration noise."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.buckets.access import here
from hybrid.buckets.urls import Local, Unfetched, in_same_bucket, is_url, named
from hybrid.errors import UsageError
from hybrid.pipelines import Positional, build_config
from hybrid.registry import companions
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.physics import Backend
from hybrid.rl.report import evaluation_html
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.choices import as_assignments, read_choices
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.stored import stored_choices
from hybrid.rl.tasks.task import Task

_MOST_EPISODES = 4096


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    run: Positional[Unfetched[Path]]
    """The folder of a `hybrid run rl`."""
    episodes: int = 20
    """How many episodes to run."""
    video: Local[Path | None] = None
    """Film an episode to this .mp4 file. No display is needed."""
    backend: Backend | None = None
    """The physics engine; by default the one that the policy was trained on."""
    robot: Path | None = None
    """An MJCF or URDF file; by default the one that the policy was trained on."""
    motion: Path | None = None
    """A clip; by default the one that the policy was trained on."""
    terms: Path | None = None
    """A YAML file of settings to change from those in policy.json."""
    set: tuple[str, ...] = ()
    """One such setting, as in terrain.kinds=stairs. Repeat it for several."""
    task: str | None = None
    """FILE.py:Class or package:Id, if the task is not built in; or another task to try the policy on."""
    seed: int = 0
    """Seed for the episodes."""

    def __post_init__(self) -> None:
        if not 1 <= self.episodes <= _MOST_EPISODES:
            raise UsageError(f"--episodes {self.episodes}: must be from 1 to {_MOST_EPISODES:,}")
        if self.seed < 0:
            raise UsageError(f"--seed {self.seed}: must be at least 0")
        if self.video and self.video.suffix.lower() != ".mp4":
            raise UsageError(f"--video {self.video}: the name must end in .mp4")


@dataclass(frozen=True)
class Evaluation:
    """Means over the episodes."""

    task: str
    episodes: int
    episode_return: float
    return_std: float
    episode_length: float
    survival: float
    """The share of episodes that lasted to the time limit."""
    measures: dict[str, float]
    """The task's own figures. For walking: `velocity_error` in m/s and `turn_error` in rad/s."""
    diverged: int

    def _repr_html_(self) -> str:
        figures = {
            "Episodes": self.episodes,
            "Return": f"{self.episode_return:,.1f} ± {self.return_std:,.1f}",
            "Length": f"{self.episode_length:,.0f} steps",
            "Survival": f"{self.survival:.0%}",
            "Diverged": self.diverged or None,
        }
        return evaluation_html(self.task, figures, self.measures)


def _stored_file(run: Path, info: dict[str, Any], name: str) -> Path | None:
    if not is_url(stored := info.get(name)):
        return Path(stored) if stored else None
    if not in_same_bucket(str(stored), run):
        raise UsageError(
            f"{named(run)} has its {name} in a bucket; to get it, pass --{name} {shlex.quote(str(stored))}"
        )
    companions(path := here(stored))
    return path


def evaluate(run: str | Path, *, task: str | type[Task] | None = None, **options: Any) -> Evaluation:
    """Score a run's `policy.onnx` on its task as `policy.json` has it, with randomisation and no curriculum.

    Args:
        run: The run folder.
        task: Needed if the task is your own: its class, or `FILE.py:Class`.
        options: The flags of `hybrid eval`, such as `episodes` and `video`.

    >>> from hybrid.rl import train
    >>> training = train("InvertedPendulum-v5", steps=1024, out="runs/short", executor="inline", quiet=True)
    >>> evaluate(training.folder, episodes=3).episodes
    3
    """
    config = build_config(EvalConfig, {"run": run, **options, "set": as_assignments(options.get("set", ()))})
    policy = ExportedPolicy(config.run)
    info = policy.info
    robot = config.robot or _stored_file(config.run, info, "robot")
    if not task and ":" in info["task"]:
        raise UsageError(
            f"{config.run} was trained on code of somebody's own, which is run only if you name it: "
            f"read it, and pass --task {shlex.quote(info['task'])}"
        )
    source = find_task(task or info["task"], config.backend or info["backend"], robot)
    choices = stored_choices(info, source.name, source.factory, read_choices(config.terms, config.set))
    source = source.given(choices, config.motion or _stored_file(config.run, info, "motion"))
    source = replace(source, flattens_images="images" not in info)
    shapes, description = inspect_task(source)
    sizes, trained = (shapes.obs_size, shapes.actions.size), (info["observation_size"], info["action_size"])
    if sizes != trained:
        raise UsageError(f"{source.name} has (observations, actions) of {sizes}, but {policy.path} has {trained}")
    for name in ("images", "action_choices", "action_start", "action_mask"):
        if (ours := json.dumps(description.get(name))) != (theirs := json.dumps(info.get(name))):
            raise UsageError(f"{source.name} has {name} of {ours}, but {policy.path} has {theirs}")
    if config.video:
        from hybrid.rl.video import film

        film(source, policy, config.seed, config.video)

    envs = Environments(source.open(config.episodes, np.random.default_rng(config.seed)))
    # Each environment's first episode counts, and no other: short episodes would otherwise count most often.
    first: dict[int, dict[str, float]] = {}
    while len(first) < config.episodes:
        envs.step(policy(envs.inputs()))
        ended = envs.take_episodes()
        for position, env in enumerate(ended.get("env", ())):
            first.setdefault(int(env), {name: float(values[position]) for name, values in ended.items()})

    def column(name: str) -> list[float]:
        return [episode[name] for episode in first.values()]

    return Evaluation(
        task=source.name,
        episodes=config.episodes,
        episode_return=float(np.mean(column("episode_return"))),
        return_std=float(np.std(column("episode_return"))),
        episode_length=float(np.mean(column("episode_length"))),
        survival=float(np.mean(column("survival"))),
        measures={name: float(np.mean(column(name))) for name in shapes.measures},
        diverged=envs.diverged,
    )
