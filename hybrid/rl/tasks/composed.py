"""A task made of named terms, any of which a user can change, turn off or add."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.choices import TaskSettings
from hybrid.rl.tasks.sensing import Sensing
from hybrid.rl.tasks.task import MujocoTask, TaskSetup
from hybrid.rl.tasks.terms import Term, choose_terms, marked

_MOST_FRAMES = 100


class TermTask(MujocoTask):
    """A step is: timed randomisations, `act`, `sense`, rewards, timed commands, terminations.

    A reset is: curricula, `start`, the other randomisations, `begin`, commands, `sense`.
    """

    weights: ClassVar[dict[str, float]] = {}
    """Of the rewards, per second. One of a base class that is left out is off."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Any other settings, by dotted name. They add to those of the base classes."""

    def __init__(self, setup: TaskSetup) -> None:
        self._check_weights()
        layers = (vars(owner).get("defaults", {}) for owner in reversed(type(self).__mro__))
        defaults = {name: value for layer in layers for name, value in layer.items()}
        weights = {f"rewards.{name}": weight for name, weight in self.weights.items()}
        self.settings = TaskSettings(setup.choices, defaults | weights)
        self.task_setup = setup
        super().__init__(setup)
        self.prepare()
        self.action, self.previous_action = (np.zeros((self.count, len(self.actions.low))) for _ in range(2))
        self.failed = np.zeros(self.count, bool)
        """Whose episodes a termination ended at the last step."""
        self.start_qpos, self.start_qvel = np.zeros_like(self.sim.qpos), np.zeros_like(self.sim.qvel)
        self.terms = choose_terms(type(self), self.settings)
        if not setup.is_training:
            self.terms["curriculum"] = []
        if not self.terms["observation"] or not self.terms["reward"]:
            raise UsageError(f"{type(self).__name__} needs at least one observation and one reward that are on")
        self._least_reward = self.settings.get("episode.least_reward", 0.0)
        self._failure_cost = self.settings.get("episode.failure_cost", 0.0)
        self._rewards: dict[str, Array] = {}
        self._causes: dict[str, Array] = {}
        self._sensing = self._make_sensing()
        self.settings.refuse_unused(type(self).__name__)

    def _check_weights(self) -> None:
        owner = type(self)
        methods = {
            name: getattr(owner, method) for (kind, name), (_, method) in marked(owner).items() if kind == "reward"
        }
        # A subclass with a `step` of its own may have weights of its own.
        for name in self.weights.keys() - methods.keys() if owner.step is TermTask.step else ():
            raise UsageError(f'{owner.__name__}.weights has the unknown "{name}"; the terms are {", ".join(methods)}')
        for name in methods.keys() - self.weights.keys():
            if not methods[name].__module__.startswith("hybrid."):
                raise UsageError(f'{owner.__name__}.weights lacks "{name}"')

    def _make_sensing(self) -> Sensing:
        self.sense()
        self._layouts = {kind: self._layout(kind) for kind in ("observation", "privileged")}
        sizes = [part["size"] for part in self._layouts["observation"]]
        noise = np.repeat([term.options.get("noise", np.nan) for term in self.terms["observation"]], sizes)
        self._history = self.settings.get("observations.history", 1, 1, _MOST_FRAMES)
        delay = self.settings.get("observations.delay", (0, 0), 0, _MOST_FRAMES)
        return Sensing(self.count, noise, self._history, delay, self.rng)

    def _layout(self, kind: str) -> list[dict[str, Any]]:
        shapes = {term.name: np.shape(term.call(self)) for term in self.terms[kind]}
        for name, shape in shapes.items():
            if len(shape) != 2 or shape[0] != self.count:
                raise UsageError(f'{type(self).__name__}: "{name}" must give shape ({self.count}, n), not {shape}')
        return [{"name": term.name, "size": shapes[term.name][1], "meaning": term.meaning} for term in self.terms[kind]]

    @abstractmethod
    def prepare(self) -> None:
        """Make the task's own arrays, and read its settings. `self.sim` is ready."""

    @abstractmethod
    def start(self, ids: Array) -> None:
        """Fill in `start_qpos` and `start_qvel`, which randomisations may then change."""

    def begin(self, ids: Array) -> None:
        self.sim.reset(ids, self.start_qpos[ids], self.start_qvel[ids])

    def act(self) -> None:
        """Apply `self.action` for one step."""
        self.sim.step(self.action, self.substeps)

    def sense(self) -> None:
        """Work out from the state whatever several terms need."""

    def reset(self, ids: Array) -> None:
        for term in self.terms["curriculum"]:
            term.call(self, ids)
        self.start(ids)
        for term in self.terms["randomisation"]:
            if "every" not in term.options:
                term.call(self, ids)
        self.begin(ids)
        for term in self.terms["command"]:
            term.call(self, ids)
        self.action[ids] = 0.0
        self._sensing.reset(ids)
        self.sense()

    def step(self, action: Array) -> tuple[Array, Array]:
        self.previous_action, self.action = self.action, np.array(action, float)
        self._run_timed(self.terms["randomisation"])
        self.act()
        self._sensing.step()
        self.sense()
        self._rewards = {f"reward_{term.name}": term.value * term.call(self) for term in self.terms["reward"]}
        self._run_timed(self.terms["command"])
        self._causes = {f"ended_by_{term.name}": term.call(self) for term in self.terms["termination"]}
        self.failed = np.any([np.zeros(self.count, bool), *self._causes.values()], axis=0)
        # If the reward could be negative, falling over would be the best policy.
        reward = np.maximum(sum(self._rewards.values()), self._least_reward) * self.dt
        return reward - self._failure_cost * self.failed, self.failed

    def _run_timed(self, terms: list[Term]) -> None:
        for term in terms:
            if "every" in term.options:
                ids = np.flatnonzero(self.rng.random(self.count) < self.dt / term.options["every"])
                if len(ids):
                    term.call(self, ids)

    def observe(self) -> Array:
        return self._sensing(np.concatenate([term.call(self) for term in self.terms["observation"]], 1, dtype=float))

    def privileged(self) -> Array | None:
        parts = [term.call(self) for term in self.terms["privileged"]]
        return np.concatenate(parts, axis=1) if parts else None

    def measures(self) -> dict[str, Array]:
        return self._rewards

    def endings(self) -> dict[str, Array]:
        return self._causes

    def describe(self) -> dict[str, Any]:
        return {
            "observation_layout": self._layouts["observation"],
            "observation_history": self._history,
            "privileged_layout": self._layouts["privileged"],
            "settings": self.settings.resolved,
        }
