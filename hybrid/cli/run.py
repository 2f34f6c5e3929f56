"""`hybrid run`: a listed pipeline, or a user's own as `FILE.py:NAME` or `module:NAME`."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hybrid import registry
from hybrid.buckets.inputs import check_unwritten, unchecked_copies
from hybrid.cli.flags import parse
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.pipelines import Command, Outcome, Pipeline, load, open_run
from hybrid.pipelines.worker.usercode import load_file, located
from hybrid.runs.codec import as_json
from hybrid.runs.config import config_fields, with_run_flags


def main(argv: list[str]) -> int:
    if not argv:
        raise UsageError(f"name a pipeline: {_choices()}")
    target, *flags = argv
    command = find_command(target)
    prog = f"hybrid run {target}"
    config: object = parse(command.config, command.rewrite_flags(flags), prog=prog, description=command.description)
    copies, code = unchecked_copies(), command.run(config)
    check_unwritten(copies)
    return code


def find_command(target: str) -> Command:
    target = with_name(target)
    found = load(target) if ":" in target else registry.find_pipeline(target)
    if found is None:
        raise UsageError(f'"{target}" is not a pipeline: {_choices()}')
    if isinstance(found, Command):
        return dataclasses.replace(found, config=with_run_flags(found.config))
    own_type = _config_type(found, target)
    run = functools.partial(_run_built, found, own_type, target)
    return Command(config=with_run_flags(own_type), run=run, description=inspect.getdoc(found))


def with_name(target: str) -> str:
    """`FILE.py` stands for its one pipeline."""
    if not target.endswith(".py"):
        return target
    module = load_file(target)
    names = [name for name, value in vars(module).items() if _is_pipeline(value, module) and not name.startswith("_")]
    if len(names) == 1:
        return f"{target}:{names[0]}"
    if not names:
        raise UsageError(f"{target} has no function that makes a Pipeline; name the one to run, as FILE.py:NAME")
    raise UsageError(f"{target} has several pipelines; choose one: {', '.join(f'{target}:{name}' for name in names)}")


def _is_pipeline(value: Any, module: ModuleType) -> bool:
    if not (inspect.isfunction(value) and value.__globals__ is vars(module)):
        return isinstance(value, Command)
    try:
        _config_type(value, "")
    except (UsageError, NameError):
        return False
    return "Pipeline" in value.__code__.co_names or "Pipeline" in str(value.__annotations__.get("return"))


def _choices() -> str:
    return f"use {', '.join(registry.installed())}, FILE.py:NAME or module:NAME"


def _config_type(build: Any, target: str) -> type | None:
    if not inspect.isfunction(build):
        raise UsageError(f"{target} must be a function that takes a config and returns (pipeline, items), or a Command")
    parameters = list(inspect.signature(build).parameters)
    if not parameters:
        return None
    kind = typing.get_type_hints(build).get(parameters[0])
    if len(parameters) > 1 or not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise UsageError(f"{target} must take one argument, annotated with a dataclass, as in (config: Config)")
    return kind


def _run_built(build: Callable[..., Any], own_type: type | None, target: str, config: Any) -> int:
    own = {name: getattr(config, name) for name in config_fields(own_type)} if own_type else {}
    try:
        built = build(own_type(**own)) if own_type else build()
    except Exception as error:
        file = target.rpartition(":")[0]
        raise located(error, file if file.endswith(".py") else build.__code__.co_filename) from error
    match built:
        case Pipeline() as pipeline:
            items = ()
        case (Pipeline() as pipeline, items):
            pass
        case _:
            raise UsageError(f"{target} must return (pipeline, items) or a pipeline, not {type(built).__name__}")
    with open_run(config) as session:
        run = pipeline.run(items, config, out=session.folder(pipeline.name), on_result=_show)
    if run.failures and run.folder:
        say(f"{len(run.failures)} failed; the tracebacks are in {run.folder / 'events.jsonl'}")
    return 0 if run.status in ("done", "planned") else 1


def _show(outcome: Outcome) -> None:
    if outcome.error is not None:
        place = f'{outcome.name}, in stage "{outcome.stage}": ' if outcome.stage else ""
        say(f"error: {place}{outcome.error}")
    for value in outcome.values:
        print(as_json(value), flush=True)
