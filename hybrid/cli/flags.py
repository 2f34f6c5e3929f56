"""Flags from a config dataclass."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import textwrap
import typing
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from hybrid.buckets.access import here, is_file
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.runs.config import Field, RunConfig, build_config, config_fields
from hybrid.runs.secrets import from_environment

T = TypeVar("T")

_FILE = "config file"
# Resources and budgets.
_SAME_WORK = {"cpus", "gpus", "address", "executor", "item_timeout", "quiet", "device", "collectors", "learners"}
_SAME_WORK |= {"kernels", "steps", "time_limit", "target_return", "timeout", "checkpoint_every"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(config_type: type[T], argv: list[str], *, prog: str, description: str | None = None) -> T:
    """The config that the flags give, over any `--config` file, over the defaults."""
    values = given(config_type, argv, prog=prog, description=description)
    return build_config(config_type, from_environment(config_type) | values)


def given(config_type: type, argv: list[str], *, prog: str, description: str | None = None) -> dict[str, Any]:
    """The settings in the flags and any `--config` file, not yet checked."""
    options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    # A user's own --help replaces ours, which leaves -h.
    parser = _Parser(prog=prog, description=description, conflict_handler="resolve", **options)
    fields = config_fields(config_type)
    # Reading the source for docstrings takes time that only --help should pay.
    docs = _docstrings(RunConfig) | _docstrings(config_type) if {"-h", "--help"} & set(argv) else {}
    common = parser.add_argument_group("every run")
    for field in fields.values():
        doc = docs.get(field.name) or docs.get(field.common or "", "")
        group = common if field.common else parser
        group.add_argument(field.name if field.positional else field.flag, **_options(field, doc))
    if any(field.common for field in fields.values()):
        name, doc = "--run-config" if "config" in fields else "--config", "Settings in YAML. Flags override them."
        common.add_argument(name, dest=_FILE, type=Path, metavar="FILE", help=doc)
    # Intermixed parsing lets files follow flags, but in Python 3.11 it loses "--".
    parsed = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    values = {name: value for name, value in vars(parsed).items() if value not in ([], argparse.SUPPRESS)}
    if _FILE in values:
        from hybrid.runs.config_file import read_config

        path = here(values.pop(_FILE))
        saved = read_config(path, config_type)
        out = next(field for field in fields.values() if field.common == "out")
        if saved.get(out.name) and out.name not in values and (flag := _other_work(path, saved, values, fields)):
            folder = saved.pop(out.name)
            say(f"{flag} differs from {path}, so this run gets a folder of its own; {out.flag} {folder} overrides that")
        values = saved | values
    return values


def _other_work(path: Path, saved: dict[str, Any], values: dict[str, Any], fields: dict[str, Field]) -> str | None:
    """A flag that asks for other results than those in the file's `out`, which they would replace."""
    is_a_runs_own = is_file(path.with_name("run.json"))
    for name in sorted(values.keys() & saved.keys() - _SAME_WORK):
        field = fields[name]
        if (is_a_runs_own or field.positional) and field.convert(values[name], field.flag) != saved[name]:
            return field.flag
    return None


def _options(field: Field, doc: str) -> dict[str, Any]:
    default = field.default
    if default not in (dataclasses.MISSING, None, (), [], "") and default is not False:
        doc += f" (default: {','.join(map(str, default)) if field.container else default})"
    options: dict[str, Any] = {"help": doc.replace("%", "%%")}
    if field.positional:
        # A --config file may give it, so the check that it is there comes later.
        return options | {"nargs": "*" if field.container else "?", "metavar": field.flag}
    if field.kind is bool and not field.container:
        return options | {"action": "store_true" if default is False else argparse.BooleanOptionalAction}
    if typing.get_origin(field.kind) is Literal:
        options["metavar"] = ("," if field.container else "|").join(map(str, typing.get_args(field.kind)))
    else:
        options["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(field.kind, "TEXT")
    return options | ({"action": "append"} if field.container else {})


def _docstrings(config_type: type) -> dict[str, str]:
    """The text under each field, which Python itself does not keep."""
    docs = {}
    for kind in reversed(getattr(config_type, "documented_by", config_type).__mro__):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
        except (OSError, TypeError):  # `object`, or a class that was made at run time.
            continue
        for pair in itertools.pairwise(getattr(definition, "body", [])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[name] = " ".join(text.split())
    return docs
