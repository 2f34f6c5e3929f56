"""A task's settings, by dotted name: what the user gave, over what a run stored, over the task's defaults."""

import contextlib
import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.textio import read_blocks

T = TypeVar("T")

_TRUTH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_MOST_BYTES, _MOST_SETTINGS = 1 << 20, 10_000


@dataclass(frozen=True)
class Choices:
    given: Mapping[str, Any] = field(default_factory=dict)
    """The task must use every one."""
    stored: Mapping[str, Any] = field(default_factory=dict)
    is_complete: bool = False
    """`stored` is all that the task had when it was stored, so a term that it lacks is off."""


class TaskSettings:
    """A task asks for each setting as it needs it. `resolved` is then all that it takes to build the task again."""

    def __init__(self, choices: Choices, defaults: Mapping[str, Any]) -> None:
        self._choices, self._layers = choices, (defaults, choices.stored, choices.given)
        self._used: set[str] = set()
        self.resolved: dict[str, Any] = {}

    @property
    def is_new(self) -> bool:
        return not self._choices.is_complete

    def __contains__(self, name: str) -> bool:
        return any(name in layer for layer in self._layers)

    def get(self, name: str, default: T, least: float = -math.inf, most: float = math.inf) -> T:
        """Its value has the type of `default`. A pair of numbers is a range."""
        self._used.add(name)
        self.resolved[name] = value = _convert(name, self._find(name, default), default, least, most)
        return value

    def term(self, name: str, default: Any, is_on: bool = True, least: float = -math.inf) -> Any:
        """A term's own value, or False if it is off."""
        is_later = self._choices.is_complete and not any(name in layer for layer in self._layers[1:])
        value = False if is_later else self._find(name, is_on)
        value = _TRUTH.get(str(value).lower(), value)
        if not isinstance(value, bool):
            return self.get(name, default, least)
        if value and not isinstance(usual := self._layers[0].get(name, default), bool):
            if name in self._choices.given and not usual:
                raise UsageError(f"{name} has no default: give a number")
            value = _convert(name, usual, default, least, math.inf)
        elif value:
            value = default
        self._used.add(name)
        self.resolved[name] = value
        return value

    def by_joint(self, name: str, joints: Sequence[str], defaults: Array, least: float = -math.inf) -> Array:
        """`name` sets every joint, and then `name.PATTERN` those whose names match. "file" means `defaults`."""
        values = np.array(defaults, float)
        for layer in self._layers:
            for key in sorted((key for key in layer if f"{key}.".startswith(f"{name}.")), key=name.__ne__):
                pattern = key[len(name) + 1 :] or "*"
                if matches := [n for n, joint in enumerate(joints) if joint == pattern or fnmatchcase(joint, pattern)]:
                    is_own = layer[key] == "file"
                    values[matches] = defaults[matches] if is_own else _convert(key, layer[key], 0.0, least, math.inf)
                    self._used.add(key)
        self.resolved |= {f"{name}.{joint}": value for joint, value in zip(joints, values.tolist(), strict=True)}
        return values

    def refuse_unused(self, task: str) -> None:
        for name in sorted(self._choices.given.keys() - self._used):
            if not self.resolved.get(term := name.rpartition(".")[0], True):
                raise UsageError(f"{task}: {name} would have no effect, since {term} is off")
            close = difflib.get_close_matches(name, self.resolved, n=1)
            hint = f'did you mean "{close[0]}"? ' if close else ""
            raise UsageError(f'{task} has no setting "{shortened(name, 80)}"; {hint}--dry-run lists them all')

    def _find(self, name: str, default: Any) -> Any:
        return next((layer[name] for layer in reversed(self._layers) if name in layer), default)


def _convert(name: str, value: Any, like: T, least: float, most: float) -> T:
    converted: Any = None
    if isinstance(like, tuple):
        parts = value if isinstance(value, list | tuple) else str(value).strip("[]() ").split(",")
        if not like or isinstance(like[0], str):
            return tuple(filter(None, (str(part).strip() for part in parts)))  # type: ignore[return-value]
        span = tuple(_convert(name, part, like[0], least, most) for part in parts)
        wanted, converted = "a range, as LOW,HIGH", span * (2 // len(span)) if len(span) in (1, 2) else None
        converted = converted if converted and converted[0] <= converted[1] else None
    elif isinstance(like, bool):
        wanted, converted = "on or off", _TRUTH.get(str(value).lower())
    elif isinstance(like, int | float):
        wanted = "a whole number" if isinstance(like, int) else "a number"
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(str(value))) and type(like)(number) == number:
                converted = type(like)(number)
        if converted is not None and not least <= converted <= most:
            bound = f"at least {least:g}" if converted < least else f"at most {most:g}"
            raise UsageError(f"{name} is {converted:g}, and must be {bound}")
    else:
        return str(value)  # type: ignore[return-value]
    if converted is None:
        raise UsageError(f"{name}: {shortened(repr(value), 80)} is not {wanted}")
    return converted  # type: ignore[no-any-return]


def read_choices(file: Path | None, assignments: Sequence[str]) -> dict[str, Any]:
    """The settings of a YAML file, and over them those of `--set NAME=VALUE`."""
    given: dict[str, Any] = {}
    if file:
        try:
            root = yaml.compose("".join(read_blocks(file, _MOST_BYTES)), yaml.SafeLoader)
            for name, value, line in _flattened(file, root, ()) if root else ():
                if name in given or len(given) == _MOST_SETTINGS:
                    cause = f'"{name}" is set twice' if name in given else f"over {_MOST_SETTINGS:,} settings"
                    raise UsageError(f"{file}, line {line}: {cause}")
                given[name] = value
        except (yaml.YAMLError, RecursionError) as error:
            place = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
            raise UsageError(f"{file}{place}: not valid YAML: {getattr(error, 'problem', error)}") from None
    for text in assignments:
        name, sign, value = text.partition("=")
        if not sign:
            raise UsageError(f"--set {shortened(text, 80)}: write NAME=VALUE, as in rewards.tracking=2")
        given[name.strip()] = value.strip()
    return given


def as_assignments(values: Any) -> Any:
    """Python's callers may give `set` as a mapping."""
    if not isinstance(values, Mapping):
        return values
    texts = (",".join(map(str, value)) if isinstance(value, list | tuple) else value for value in values.values())
    return [f"{name}={text}" for name, text in zip(values, texts, strict=True)]


def _flattened(file: Path, node: yaml.Node, above: tuple[str, ...]) -> Iterator[tuple[str, Any, int]]:
    line = node.start_mark.line + 1
    if isinstance(node, yaml.MappingNode):
        for key, child in node.value:
            yield from _flattened(file, child, (*above, str(key.value)))
        return
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not above or not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise UsageError(f'{file}, line {line}: expected "name: value", or a list of plain values')
    yield ".".join(above), ",".join(part.value for part in parts), line
