"""`hybrid run FILE.py:NAME`: a user's own pipeline."""

import dataclasses
import inspect
import json
import typing
from typing import Any

from hybrid.cli.flags import parse
from hybrid.errors import UsageError
from hybrid.pipelines import Outcome, Pipeline, RunConfig, load
from hybrid.pipelines.usercode import located
from hybrid.runs.config import config_fields
from hybrid.runs.folder import default_folder
from hybrid.runs.plain import untagged
from hybrid.runs.progress import say


def main(argv: list[str]) -> int:
    target, *flags = argv
    build = load(target)
    own_type = _config_type(build, target)
    prog, description = f"hybrid run {target}", inspect.getdoc(build)
    config = parse(_with_run_flags(own_type), flags, prog=prog, description=description, docs_from=own_type)
    own = {name: getattr(config, name) for name in config_fields(own_type)} if own_type else {}
    try:
        built = build(own_type(**own)) if own_type else build()
    except Exception as error:
        raise located(error, target.rpartition(":")[0]) from error
    match built:
        case Pipeline() as pipeline:
            items = ()
        case (Pipeline() as pipeline, items):
            pass
        case _:
            raise UsageError(f"{target} must return (pipeline, items) or a pipeline, not {type(built).__name__}")
    out = config.out or default_folder(pipeline.name)
    run = pipeline.run(items, config, out=out, on_result=_show)
    if run.failures:
        say(f"{len(run.failures)} failed; the tracebacks are in {out / 'events.jsonl'}")
    return 0 if run.status == "done" else 1


def config_type(target: str) -> type[RunConfig]:
    """The settings that `hybrid run TARGET` takes."""
    return _with_run_flags(_config_type(load(target), target))


def _show(outcome: Outcome) -> None:
    if outcome.error is not None:
        say(
            f'error: {outcome.name}, in stage "{outcome.stage}": {outcome.error}'
            if outcome.stage
            else f"error: {outcome.error}"
        )
    for value in outcome.values:
        print(json.dumps(_with_text_keys(value), default=lambda one: _with_text_keys(untagged(one))), flush=True)


def _with_text_keys(value: Any) -> Any:
    """JSON takes no tuple as a key, and has no hook for keys."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(one) for key, one in value.items()}
    return [_with_text_keys(one) for one in value] if isinstance(value, list | tuple) else value


def _config_type(build: Any, target: str) -> type | None:
    if not inspect.isfunction(build):
        raise UsageError(f"{target} must be a function that takes a config and returns (pipeline, items)")
    parameters = list(inspect.signature(build).parameters)
    if not parameters:
        return None
    kind = typing.get_type_hints(build).get(parameters[0])
    if len(parameters) > 1 or not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise UsageError(f"{target} must take one argument, annotated with a dataclass, as in (config: Config)")
    return kind


def _with_run_flags(own_type: Any) -> type[RunConfig]:
    """A config with the user's fields and those of every run."""
    if own_type is None:
        return RunConfig
    if issubclass(own_type, RunConfig):
        return typing.cast(type[RunConfig], own_type)
    hints = typing.get_type_hints(own_type, include_extras=True)
    fields = [
        (field.name, hints[field.name], dataclasses.field(default=field.default, default_factory=field.default_factory))
        for field in dataclasses.fields(own_type)
        if field.init
    ]
    for name, *_ in fields:
        if name != "seed" and name in ("config", "help", *RunConfig.__annotations__):
            raise UsageError(f"{own_type.__name__}.{name}: every run has --{name}; rename it, or inherit RunConfig")
    return dataclasses.make_dataclass("Config", fields, bases=(RunConfig,), frozen=True, kw_only=True)
