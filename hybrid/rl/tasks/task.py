"""What a task is: the classes that built-in tasks and users' own derive from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.physics import Backend, open_physics
from hybrid.rl.tasks.choices import Choices
from hybrid.rl.tasks.spaces import Actions, ActionSpace, DiscreteActions, Image

if TYPE_CHECKING:
    import mujoco

    from hybrid.rl.tasks.clips import Clip


@dataclass(frozen=True)
class TaskSetup:
    """What a task is given: how many environments to hold, and the only randomness that it may use."""

    count: int
    rng: np.random.Generator
    backend: Backend = "mujoco"
    robot: Path | None = None
    motion: Clip | None = None
    choices: Choices = field(default_factory=Choices)
    is_training: bool = False
    threads: int = 1
    flattens_images: bool = False
    """For a stored policy that has no encoder."""


@dataclass(frozen=True)
class Marker:
    """What a video draws besides the model: an arrow from `start` to `end`, or with no `end` a ball."""

    WANTED: ClassVar = (0.1, 0.9, 0.2, 0.7)
    ACTUAL: ClassVar = (0.2, 0.5, 1.0, 0.7)

    start: Array
    end: Array | None
    rgba: tuple[float, ...]
    label: str = ""
    radius: float = 0.02


@dataclass(frozen=True)
class Shapes:
    """What a learner must know of its task."""

    obs_size: int
    critic_obs_size: int
    actions: Actions
    measures: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()
    is_masked: bool = False

    @property
    def mask_size(self) -> int:
        return self.actions.total if self.is_masked and isinstance(self.actions, DiscreteActions) else 0


class Task(ABC):
    """A batch of environments. Every array has one row per environment.

    A task says only what is particular to it. Time limits, resets and blow-ups are handled by `Environments`.
    """

    episode_steps: int = 1000
    actions: Actions
    dt: float | None = None
    """Seconds of simulated time per step, where that is known."""
    reward_limit: float | None = None
    """The learner gets rewards clipped to this size. Every figure still has the true ones."""

    def __init__(self, setup: TaskSetup) -> None:
        self.count = setup.count
        self.rng = setup.rng

    @abstractmethod
    def reset(self, ids: Array) -> None:
        """Start new episodes in the environments `ids`."""

    @abstractmethod
    def step(self, action: Array) -> tuple[Array, Array]:
        """Apply actions that lie within bounds. Returns each reward, and whether the episode has terminated."""

    @abstractmethod
    def observe(self) -> Array:
        """What the policy sees, [count, n]. If it sees only images, n is 0."""

    def images(self) -> dict[str, Array]:
        """What it sees through its encoder, by name: uint8 or float32, [count, height, width] or with channels."""
        return {}

    def action_mask(self) -> Array | None:
        """Which choices of `DiscreteActions` may be made now: bool, [count, all the choices]."""
        return None

    def privileged(self) -> Array | None:
        """What the critic sees besides, [count, m]. The exported policy never needs it."""
        return None

    def measures(self) -> dict[str, Array]:
        """Figures about the last step, [count] each. Their means over each episode are logged."""
        return {}

    def endings(self) -> dict[str, Array]:
        """Figures about the last step, such as `success`. Those of each episode's final step are logged."""
        return {}

    def timed_out(self) -> Array:
        """Episodes that the task itself cuts short, before `episode_steps`."""
        return np.zeros(self.count, bool)

    def diverged(self) -> Array:
        """Environments whose last step means nothing because the simulation blew up."""
        return np.zeros(self.count, bool)

    def describe(self) -> dict[str, Any]:
        """Entries for `policy.json`: whatever it takes to run the policy elsewhere."""
        return {}


class MujocoTask(Task):
    """A task on an MJCF model, simulated in `self.sim`. By default an action is the model's controls."""

    substeps: int = 1
    """Physics steps per action."""
    fields: tuple[str, ...] = ()
    """Derived `MjData` fields that the task reads from `self.sim.fields`."""
    dt: float
    actions: ActionSpace

    def __init__(self, setup: TaskSetup) -> None:
        super().__init__(setup)
        self.sim = open_physics(setup.backend, self.model(), setup.count, self.fields)
        model = self.sim.model
        self.dt = model.opt.timestep * self.substeps
        limits = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, (-np.inf, np.inf))
        self.actions = ActionSpace.between(limits[:, 0], limits[:, 1])

    @abstractmethod
    def model(self) -> mujoco.MjSpec:
        """The model to simulate."""

    def diverged(self) -> Array:
        return self.sim.diverged()

    def markers(self) -> list[Marker]:
        """Of the first environment."""
        return []

    def describe(self) -> dict[str, Any]:
        model = self.sim.model
        return {"actuators": [model.actuator(index).name for index in range(model.nu)]}
