"""Finds a task by its name, and checks that it keeps to the interface before any training starts."""

import difflib
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.buckets.urls import named
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.jobpaths import as_sent
from hybrid.pipelines import Carried, load
from hybrid.rl.arrays import Array
from hybrid.rl.metrics import COLUMNS
from hybrid.rl.physics import Backend
from hybrid.rl.physics.linked import linked_files
from hybrid.rl.tasks.choices import Choices
from hybrid.rl.tasks.clips import Clip, read_clip
from hybrid.rl.tasks.composed import TermTask
from hybrid.rl.tasks.environments import allowed_choices
from hybrid.rl.tasks.spaces import Image
from hybrid.rl.tasks.task import MujocoTask, Shapes, Task, TaskSetup

_BUILT_IN = {
    "InvertedPendulum-v5": "classic.InvertedPendulum",
    "HalfCheetah-v5": "classic.HalfCheetah",
    "Hopper-v5": "classic.Hopper",
    "Walker2d-v5": "classic.Walker2d",
    "Ant-v5": "classic.Ant",
    "Humanoid-v5": "classic.Humanoid",
    "quadruped-walk": "robots.QuadrupedWalk",
    "go2-walk": "robots.Go2Walk",
    "g1-walk": "robots.G1Walk",
    "walk": "walk.Walk",
    "g1-track": "track.G1Track",
    "arm-push": "push.ArmPush",
}


@dataclass(frozen=True)
class TaskSource:
    """Makes a task in any process."""

    name: str
    """The task's id or class name. It leaves out the path, since a user's file may move."""
    address: str
    """What finds the task again from any folder."""
    factory: Callable[[TaskSetup], Task]
    backend: Backend
    robot: Path | None
    carried: Carried | None = None
    motion: Clip | None = None
    choices: Choices = field(default_factory=Choices)
    flattens_images: bool = False
    is_threaded: bool = False
    """Whether one batch of its environments can use several cores."""

    @property
    def tuned_as(self) -> str:
        """The task whose presets it gets: itself, or the built-in one that it derives from."""
        names = {f"hybrid.rl.tasks.{place}": name for name, place in _BUILT_IN.items()}
        bases = (f"{base.__module__}.{base.__name__}" for base in getattr(self.factory, "__mro__", ()))
        return next((names[base] for base in bases if base in names), self.name)

    @property
    def has_terms(self) -> bool:
        return isinstance(self.factory, type) and issubclass(self.factory, TermTask)

    def open(self, count: int, rng: np.random.Generator, is_training: bool = False, threads: int = 1) -> Task:
        robot = self.carried.path() if self.carried else self.robot
        options = self.motion, self.choices, is_training, threads, self.flattens_images
        return self.factory(TaskSetup(count, rng, self.backend, robot, *options))

    def given(self, choices: Choices, motion: Path | None) -> "TaskSource":
        if choices.given and not self.has_terms:
            raise UsageError(
                f"{self.name} is not made of named terms, so it has no setting {next(iter(choices.given))}"
            )
        if motion and self.tuned_as != "g1-track" and (self.address in _BUILT_IN or not isinstance(self.factory, type)):
            raise UsageError(f"--motion is for g1-track and tasks of your own, not for {self.name}")
        return replace(self, choices=choices, motion=read_clip(motion.absolute()) if motion else None)

    def portable(self) -> "TaskSource":
        """A copy that carries the robot's files, for nodes that have neither this disk nor a way to download them."""
        robot = self.robot
        if robot is None and self.address in _BUILT_IN and hasattr(self.factory, "default_robot"):
            robot = self.factory.default_robot()
        if robot is None or not robot.is_file():
            return self
        files = linked_files(robot)
        fits = sum(file.stat().st_size for file in (robot, *files)) <= Carried.MOST_BYTES
        return replace(self, carried=Carried(robot, files)) if fits else self

    @property
    def needs(self) -> list[Path]:
        """The files that are not carried, and so must already be on each node."""
        return [self.robot] if self.robot and not self.carried else []


def find_task(task: str | type[Task], backend: Backend = "mujoco", robot: Path | None = None) -> TaskSource:
    require_extra("rl", "mujoco", "gymnasium")
    if backend == "motrix":
        require_extra("motrix", "motrixsim")
    robot = robot and robot.absolute()
    if isinstance(task, str) and not task.rpartition(":")[0].endswith(".py"):
        if task.endswith(".py"):
            raise UsageError(f"{task}: name the class too, as {task}:MyTask")
        if robot and not (task in _BUILT_IN and hasattr(_built_in(task), "default_robot")):
            raise UsageError(f"--robot is for the legged tasks and your own; {task} has a fixed model")
        return (
            TaskSource(task, task, _built_in(task), backend, robot) if task in _BUILT_IN else _gymnasium(task, backend)
        )

    found = load(task) if isinstance(task, str) else task
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"{task}: a task must be a subclass of hybrid.rl.Task or hybrid.rl.MujocoTask")
    if found.__abstractmethods__:
        raise UsageError(f"{found.__name__} must define {', '.join(sorted(found.__abstractmethods__))}")
    if backend != "mujoco" and not issubclass(found, MujocoTask):
        raise UsageError(f"--backend {backend}: {found.__name__} is not a MujocoTask, so it has no physics to swap")
    file, _, name = task.rpartition(":") if isinstance(task, str) else ("", "", "")
    address = file and f"{as_sent(Path(file).resolve())}:{name}"
    return TaskSource(found.__name__, address, found, backend, robot)


def _built_in(name: str) -> type[Task]:
    module, _, attribute = _BUILT_IN[name].partition(".")
    found: type[Task] = getattr(importlib.import_module(f"hybrid.rl.tasks.{module}"), attribute)
    return found


def _gymnasium(name: str, backend: Backend) -> TaskSource:
    import gymnasium

    from hybrid.rl.tasks.adapter import GymnasiumTask

    # Gymnasium's own syntax for an env that a package registers when it is imported.
    package, _, env_id = name.rpartition(":")
    if env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
        require_extra("atari", "ale_py")
    if env_id not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if package:
        try:
            importlib.import_module(package)
        except (ImportError, TypeError) as error:
            raise UsageError(f"{name}: {error}") from error
    if env_id not in gymnasium.registry:
        known = {other.lower(): other for other in (*gymnasium.registry, *_BUILT_IN)}
        close = difflib.get_close_matches(env_id.lower(), known, n=1)
        hint = f'did you mean "{known[close[0]]}"? ' if close else ""
        raise UsageError(
            f'there is no task "{name}"; {hint}choose from {", ".join(_BUILT_IN)}, a Gymnasium id, or FILE.py:Class'
        )
    if backend != "mujoco":
        raise UsageError(f"--backend {backend}: {name} runs in Gymnasium, with its own physics")
    # The spec travels, so that an env registered in this process alone can be made in a worker.
    spec = gymnasium.registry[env_id]
    if spec.entry_point == "ale_py.env:AtariEnv":
        from hybrid.rl.tasks.atari import AtariTask, is_plain_game

        if is_plain_game(spec):
            return TaskSource(name, name, partial(AtariTask, spec), backend, None, is_threaded=True)
    return TaskSource(name, name, partial(GymnasiumTask, spec), backend, None)


def inspect_task(source: TaskSource) -> tuple[Shapes, dict[str, Any]]:
    """Try one step. Returns the sizes that a learner needs, and the task's part of `policy.json`."""
    count = 3
    task = source.open(count, np.random.default_rng(0))

    def check(what: str, value: Any, dimensions: int, least: int = 1) -> int:
        shape = value.shape if isinstance(value, np.ndarray) else None
        if shape is None or len(shape) != dimensions or shape[0] != count or shape[-1] < least:
            wanted = "(count,)" if dimensions == 1 else "(count, n)"
            got = f"shape {shape}" if shape is not None else f"a {type(value).__name__}"
            raise UsageError(
                f"{source.name}: {what} must be an array of shape {wanted}; with count {count} it is {got}"
            )
        return int(shape[-1])

    if not hasattr(task, "actions") or not task.actions.size:
        raise UsageError(f"{source.name} has no actions: give its model actuators, or set self.actions")
    if task.episode_steps < 1:
        raise UsageError(f"{source.name}: episode_steps must be at least 1")
    task.reset(np.arange(count))
    images, mask = _images(source.name, task), task.action_mask()
    obs_size = check("observe()", first := task.observe(), 2, least=0 if images else 1)
    for name in {image.name for image in images} & {"action", "action_mask", *["obs"] * bool(obs_size)}:
        raise UsageError(f'{source.name}: an image cannot be called "{name}", which policy.onnx has already')
    if not np.isfinite(first).all():
        raise UsageError(f"{source.name}: observe() is not finite after a reset")
    privileged = task.privileged()
    extra = 0 if privileged is None else check("privileged()", privileged, 2)
    outcome = task.step(task.actions.from_units(_plain_action(task, mask)))
    if not isinstance(outcome, tuple) or len(outcome) != 2:
        raise UsageError(f"{source.name}: step() must return two arrays, reward and terminated")
    check("the reward", outcome[0], 1)
    if not np.isfinite(outcome[0]).any():
        raise UsageError(f"{source.name}: the reward is {outcome[0][0]} at the first step, and must be a finite number")
    check("terminated", outcome[1], 1)
    if outcome[1].dtype != bool:
        raise UsageError(f"{source.name}: terminated must be an array of bool, not {outcome[1].dtype}")
    for name, values in (figures := task.measures() | task.endings()).items():
        check(f"the measure {name}", values, 1)
        if name in (*COLUMNS, "env") or not str(name).isidentifier():
            raise UsageError(f"{source.name}: a measure cannot be called {name!r}; choose a new one-word name")

    description = {
        "task": source.address or source.name,
        "backend": source.backend,
        "robot": source.robot and named(as_sent(source.robot)),
        **({"motion": named(as_sent(source.motion.path))} if source.motion else {}),
        "control_hertz": task.dt and round(1 / task.dt, 6),
        "observation_size": obs_size,
        "action_size": task.actions.size,
        **task.actions.describe(),
        **({"action_mask": True} if mask is not None else {}),
        **({"images": [vars(image) for image in images]} if images else {}),
        "observation_layout": [{"name": "observation", "size": obs_size}] * bool(obs_size),
        **task.describe(),
    }
    return Shapes(obs_size, obs_size + extra, task.actions, tuple(figures), images, mask is not None), description


def _images(name: str, task: Task) -> tuple[Image, ...]:
    given = task.images()
    if not isinstance(given, dict) or any(np.shape(array)[:1] != (task.count,) for array in given.values()):
        raise UsageError(f"{name}: images() must give a dict of arrays, each with a row for every environment")
    images = tuple(Image(str(key), array.shape[1:], array.dtype.name) for key, array in given.items())
    for image in images:
        image.check(name)
    return images


def _plain_action(task: Task, mask: Array | None) -> Array:
    """In the policy's units: the centre of the bounds, or the first choice that is allowed."""
    if mask is None:
        return np.zeros((task.count, task.actions.size), np.float32)
    return np.asarray(allowed_choices(task, np.array(mask, bool)).argmax(axis=2))
