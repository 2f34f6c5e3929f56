"""One typed config per pipeline. Flags, Python keywords and YAML all pass through `build_config`."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from hybrid.buckets.urls import input_path, is_url, refuse_url, url_of, working_path
from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.jobpaths import persistent_path
from hybrid.registry import companions

T = TypeVar("T")
Positional = Annotated[T, "positional"]
"""Marks a field that the command line takes without a flag."""
Secret = Annotated[T, "secret"]
"""Marks a field that is never written down. The variable HYBRID_NAME may give it."""

ONE_RUN = ("force", "dry_run", "limit", "max_failures", "metrics_port", "metrics_host")
"""These say what to do this once, so `config.yaml` does not keep them."""

_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}(\.\d{3})+\s*")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What every run takes. Derive a pipeline's config from it, and its fields become flags and keywords too.

    >>> RunConfig(cpus=4).cpus
    4
    """

    out: Path | None = None
    """The run folder, on a disk or in a bucket. The same command with the same folder resumes."""
    seed: int = 0
    """Seed for every random choice."""
    cpus: int | None = None
    """Cores to use; all by default."""
    gpus: int | None = None
    """GPUs to use; all by default. With 0, accelerator stages run on CPU cores."""
    address: str | None = None
    """A running Ray cluster, as HOST:PORT or auto. By default a private Ray is started."""
    executor: Literal["ray", "inline"] = "ray"
    """inline runs one stage at a time in this process, without Ray."""
    item_timeout: float | None = None
    """Seconds after which a worker that is still on one item counts as hung, and is replaced."""
    quiet: bool = False
    """Print no progress."""
    force: bool = False
    """Do every input again, whatever the run folder holds."""
    dry_run: bool = False
    """Say which inputs would be done and why, and write nothing."""
    limit: int | None = None
    """Take only the first so many inputs, to try a pipeline out."""
    max_failures: int | None = None
    """Stop once more inputs or rows than this have failed."""
    metrics_port: int | None = None
    """Serve Prometheus metrics on this port while the run lasts."""
    metrics_host: str | None = None
    """The address to serve them on, such as 0.0.0.0; by default 127.0.0.1."""

    def __post_init__(self) -> None:
        for name, least in (("cpus", 1), ("gpus", 0), ("seed", 0), ("limit", 1), ("max_failures", 0)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise UsageError(f"--{name.replace('_', '-')} {value}: must be at least {least}")
        if self.seed >= 2**32:
            raise UsageError(f"--seed {self.seed}: must be below 2^32")
        if self.item_timeout is not None and self.item_timeout <= 0:
            raise UsageError(f"--item-timeout {self.item_timeout:g}: must be above 0")
        if self.metrics_port is not None and not 1 <= self.metrics_port <= 65535:
            raise UsageError(f"--metrics-port {self.metrics_port}: must be from 1 to 65535")
        if self.metrics_host and not self.metrics_port:
            raise UsageError("--metrics-host needs --metrics-port")
        if self.address and self.executor == "inline":
            raise UsageError("--address needs Ray: leave out --executor inline")
        if is_url(self.out):
            object.__setattr__(self, "out", working_path(self.out, "--out"))
        elif isinstance(self.out, str | os.PathLike):
            object.__setattr__(self, "out", persistent_path(Path(self.out)))


@dataclass(frozen=True)
class Field:
    """A config field as flags and files see it."""

    name: str
    kind: Any
    """The type of one value, without its `| None` or its `tuple[…]`."""
    container: type | None
    optional: bool
    positional: bool
    default: Any
    """`dataclasses.MISSING` if the field is required."""
    secret: bool = False
    common: str | None = None
    """The field of `RunConfig` that it stands for."""
    urls: str = "fetched"
    """What becomes of a path in a bucket. The marks `Local` and `Unfetched` change it."""

    @property
    def flag(self) -> str:
        return self.name.upper() if self.positional else "--" + self.name.replace("_", "-")

    @property
    def takes_commas(self) -> bool:
        """Paths and free text may hold commas of their own."""
        return self.container is not None and self.kind not in (str, Path)

    def convert(self, value: Any, place: str) -> Any:
        if value is None and self.optional:
            return None
        if self.container is None:
            return self._convert_one(value, place)
        values = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        if self.takes_commas:
            values = [part for value in values for part in (_split(value) if isinstance(value, str) else [value])]
        groups = (text for text in values[1:] if self.kind is int and re.fullmatch(r"0\d\d", str(text)))
        if group := next(groups, None):
            raise UsageError(f'{place}: "{group}" looks like the end of a number; write thousands with no comma')
        return self.container(self._convert_one(value, place) for value in values)

    def _convert_one(self, value: Any, place: str) -> Any:
        if self.kind is not Path or not is_url(value):
            return _convert(self.kind, value, place)
        if self.urls == "local":
            refuse_url(value, place)
        return (input_path if self.urls == "fetched" else working_path)(value, place)

    def fetch(self, value: Any, quiet: bool) -> None:
        """Bring the copies of a converted value's files up to date."""
        for path in (value if self.container else [value]) if value and self.urls == "fetched" else ():
            if isinstance(path, Path) and (url := url_of(path)):
                from hybrid.buckets.inputs import fetch

                if not fetch(url, path, quiet=quiet):
                    raise UsageError(f"{self.flag} {url}: no such object or folder")
                companions(path)  # Looking for them fetches them.


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


def _unmarked(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return (typing.get_args(kind)[0], typing.get_args(kind)[1:]) if typing.get_origin(kind) is Annotated else (kind, ())


def common_fields(config_type: Any) -> dict[str, str]:
    """Its fields that stand for `RunConfig`'s, each with its name there.

    A subclass that declares `cpus` again gives it another default. One that declares `force` means its own by it.
    """
    ours, common = RunConfig.__dataclass_fields__, {}
    for field in dataclasses.fields(config_type):
        if "common" in field.metadata:
            common[field.name] = field.metadata["common"]
        elif issubclass(config_type, RunConfig) and field.name in ours:
            common |= {field.name: field.name} if field.name not in ONE_RUN or field is ours[field.name] else {}
    return common


def run_config(config: Any) -> RunConfig:
    """The part of a pipeline's config that the engine obeys."""
    return RunConfig(**{common: getattr(config, name) for name, common in common_fields(type(config)).items()})


def with_options(config: T, options: Mapping[str, Any]) -> T:
    if not options:
        return config
    names = {common: name for name, common in common_fields(type(config)).items()}
    values = {name: getattr(config, name) for name in config_fields(type(config))}
    changed = {names.get(name, name): value for name, value in options.items()}
    return _build(type(config), values | changed, changed)


def with_run_flags(own_type: Any) -> type:
    """A config with a user's fields and those of every run. Where both have a name, ours gets the prefix `run_`."""
    own_type = own_type or RunConfig
    common = common_fields(own_type)
    missing = [field for field in dataclasses.fields(RunConfig) if field.name not in common.values()]
    if not missing:
        return typing.cast(type, own_type)
    own = {field.name: field for field in dataclasses.fields(own_type) if field.init}
    hints = typing.get_type_hints(own_type, include_extras=True)

    def copied(field: dataclasses.Field[Any], stands_for: str | None) -> Any:
        metadata = {"common": stands_for} if stands_for else {}
        return dataclasses.field(default=field.default, default_factory=field.default_factory, metadata=metadata)

    # One seed serves both.
    common = common | {"seed": "seed"}
    fields = [(name, hints[name], copied(field, common.get(name))) for name, field in own.items()]
    for field in missing:
        if not (field.name == "seed" and "seed" in own):
            name = f"run_{field.name}" if field.name in own else field.name
            fields.append((name, field.type, copied(field, field.name)))
    namespace = {"__post_init__": run_config, "documented_by": own_type}
    return dataclasses.make_dataclass("Config", fields, namespace=namespace, frozen=True, kw_only=True)


def config_fields(config_type: type) -> dict[str, Field]:
    hints = typing.get_type_hints(config_type, include_extras=True)
    fields, common = {}, common_fields(config_type)
    for field in dataclasses.fields(config_type):
        if not field.init:
            continue
        (kind, marks), optional, container = _unmarked(hints[field.name]), False, None
        if _is_union(kind) and type(None) in typing.get_args(kind):
            optional = True
            kind = typing.Union[tuple(option for option in typing.get_args(kind) if option is not type(None))]  # noqa: UP007
        kind, inner_marks = _unmarked(kind)
        positional, secret = (mark in (*marks, *inner_marks) for mark in ("positional", "secret"))
        if typing.get_origin(kind) in (tuple, list):
            container, kind = typing.get_origin(kind), typing.get_args(kind)[0]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        urls = next((mark for mark in ("local", "unfetched") if mark in (*marks, *inner_marks)), "fetched")
        urls = "unfetched" if (stands_for := common.get(field.name)) == "out" else urls
        fields[field.name] = Field(field.name, kind, container, optional, positional, default, secret, stands_for, urls)
    return fields


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    if _is_union(kind):
        return " or ".join(map(_describe, typing.get_args(kind)))
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
    if kind not in names:
        raise UsageError(f"a config field cannot have the type {kind}: use str, int, float, bool, Path or Literal")
    return names[kind]


def _whole_number(value: Any) -> int:
    try:
        return int(value) if isinstance(value, str | numbers.Integral) else _exactly(value)
    except ValueError:
        return _exactly(float(value))  # People write a million steps as 1e6.


def _exactly(value: float) -> int:
    if value != int(value):
        raise ValueError(value)
    return int(value)


def _choice(choices: tuple[Any, ...], text: str) -> Any:
    exact = {str(choice): choice for choice in choices}
    return exact[text] if text in exact else {name.lower(): choice for name, choice in exact.items()}[text.lower()]


def _convert(kind: Any, value: Any, place: str) -> Any:
    expected = _describe(kind)
    if value is None:
        raise UsageError(f"{place}: has no value; give {expected}")
    if kind is int and isinstance(value, str) and _GROUPED.fullmatch(value):
        raise UsageError(f"{place}: in {value!r} the point may mark thousands or decimals; write the digits alone")
    for option in typing.get_args(kind) if _is_union(kind) else [kind]:
        try:
            if typing.get_origin(option) is Literal:
                return _choice(typing.get_args(option), str(value))
            if option is bool:
                return _TRUTH[str(value).lower()]
            if isinstance(value, bool):
                continue
            if option is int:
                return _whole_number(value)
            if option is float and not math.isnan(float(value)):
                return float(value)
            if option is str and isinstance(value, str | os.PathLike):
                return os.fspath(value)
            if option is Path and os.fspath(value) and "\0" not in os.fspath(value):
                return Path(value).expanduser()
        except (KeyError, ValueError, TypeError, OverflowError, RuntimeError):
            continue
    raise UsageError(f"{place}: {shortened(repr(value), 80)} is not {expected}")


def unknown_setting(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f'there is no setting "{shortened(name, 80)}"' + (f'; did you mean "{close[0]}"?' if close else "")


def build_config(config_type: type[T], values: Mapping[str, Any]) -> T:
    """A config from loosely typed values, such as a function's keywords. A bad one raises `UsageError`.

    Args:
        config_type: A dataclass.
        values: By field. "4" becomes 4, and a lone "db.fasta" a tuple of one path. A `Path` that is given a bucket's
            URL becomes that of a local copy.

    >>> build_config(RunConfig, {"cpus": "4"}).cpus
    4
    """
    return _build(config_type, values, config_fields(config_type))


def _build(config_type: type[T], values: Mapping[str, Any], to_fetch: Iterable[str]) -> T:
    fields = config_fields(config_type)
    for name in values:
        if name not in fields:
            raise UsageError(unknown_setting(name, fields))
    for field in fields.values():
        if field.default is dataclasses.MISSING and field.name not in values:
            raise UsageError(f"{field.flag} is required")
    converted = {name: fields[name].convert(value, fields[name].flag) for name, value in values.items()}
    config = config_type(**converted)
    for name in to_fetch:
        fields[name].fetch(converted.get(name), quiet=converted.get("quiet") is True)
    return config
