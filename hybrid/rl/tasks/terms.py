"""Named terms: the methods that make up a `TermTask`, each marked with its kind and its default value.

A term is named after its method, less any prefix such as `reward_`. Its keyword arguments are settings too.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from hybrid.rl.tasks.choices import TaskSettings

F = TypeVar("F", bound=Callable[..., Any])

GROUPS = {
    "reward": "rewards",
    "observation": "observations",
    "privileged": "privileged",
    "randomisation": "randomisations",
    "command": "commands",
    "termination": "terminations",
    "curriculum": "curricula",
}


@dataclass(frozen=True)
class Mark:
    kind: str
    value: Any = True
    """Unless it is a bool, the method gets it as its first argument, after any `ids`. A reward's is its weight."""
    is_on: bool = True
    options: dict[str, float] = field(default_factory=dict)
    """Settings that the task reads, and the method does not."""

    def __call__(self, method: F) -> F:
        method.mark = self  # type: ignore[attr-defined]
        return method


def reward(method: F) -> F:
    """Gives a figure for each environment. Times its entry in the task's `weights`, it is a reward per second.

    >>> from hybrid.rl.tasks.robots import QuadrupedWalk
    >>> class Quiet(QuadrupedWalk):
    ...     weights = QuadrupedWalk.weights | {"speeding": -0.01}
    ...     @reward
    ...     def speeding(self, limit=10.0):
    ...         return (abs(self.joint_velocity) - limit).clip(0).sum(axis=1)
    """
    return Mark("reward", 0.0)(method)


def observation(noise: float | None = None, *, on: bool = True) -> Mark:
    """Gives columns for the policy, [count, n]. It must change nothing, and its docstring goes into `policy.json`.

    Args:
        noise: Makes it a sensor, which gets uniform noise of this half-width and is subject to `observations.delay`.
        on: Whether it is used unless a setting says otherwise.
    """
    return Mark("observation", True, on, {} if noise is None else {"noise": noise})


def privileged(*, on: bool = True) -> Mark:
    """Gives columns that only the critic sees, [count, n]."""
    return Mark("privileged", True, on)


def randomisation(value: Any = True, *, every: float | None = None, on: bool = True) -> Mark:
    """Is given `ids` and `value` as their episodes start or, with `every`, at random times that many seconds apart."""
    return Mark("randomisation", value, on, {} if every is None else {"every": every})


def command(value: Any = True, *, every: float | None = None, on: bool = True) -> Mark:
    """Is given `ids` and `value` as their episodes start and, with `every`, again at random times."""
    return Mark("command", value, on, {} if every is None else {"every": every})


def termination(value: Any = True, *, on: bool = True) -> Mark:
    """Is given `value`, and says which episodes have failed."""
    return Mark("termination", value, on)


def curriculum(value: Any = True, *, on: bool = True) -> Mark:
    """Is given `ids` and `value` between their episodes, in training only."""
    return Mark("curriculum", value, on)


@dataclass(frozen=True)
class Term:
    """One that is on, with its settings applied."""

    name: str
    value: Any
    options: dict[str, float]
    call: Callable[..., Any]
    """Takes the task, and `ids` if its kind has them."""
    meaning: str


def marked(task_type: type) -> dict[tuple[str, str], tuple[Mark, str]]:
    """By kind and name, each term's mark and the name of its method. A base class's come first."""
    found = {}
    for owner in reversed(task_type.__mro__):
        for attribute, method in vars(owner).items():
            if inspect.isfunction(method) and (mark := getattr(method, "mark", None)):
                found[mark.kind, attribute.removeprefix(f"{mark.kind}_")] = mark, attribute
    return found


def choose_terms(task_type: type, settings: TaskSettings) -> dict[str, list[Term]]:
    """By kind."""
    terms: dict[str, list[Term]] = {kind: [] for kind in GROUPS}
    for (kind, name), (mark, attribute) in marked(task_type).items():
        place, method = f"{GROUPS[kind]}.{name}", getattr(task_type, attribute)
        if not (value := settings.term(place, mark.value, mark.is_on, -math.inf if kind in _SIGNED else 0)):
            continue
        parameters = inspect.signature(method).parameters.values()
        arguments = {
            parameter.name: settings.get(f"{place}.{parameter.name}", parameter.default)
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
        if kind != "reward" and not isinstance(mark.value, bool):
            arguments[[parameter.name for parameter in parameters if parameter.name not in arguments][-1]] = value
        options = {key: settings.get(f"{place}.{key}", float(size), _LEAST[key]) for key, size in mark.options.items()}
        terms[kind].append(Term(name, value, options, partial(method, **arguments), inspect.getdoc(method) or ""))
    return terms


_SIGNED = ("reward", "command")
_LEAST = {"noise": 0.0, "every": 1e-3}
