"""Wiring stages into a pipeline, and running it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

from hybrid.cluster.machine import Machine
from hybrid.errors import UsageError
from hybrid.pipelines.graph import INPUT, FeedbackSpec, Graph, Queue, StageSpec, is_count, require
from hybrid.pipelines.outcome import Outcome, Run
from hybrid.runs.config import RunConfig, build_config, config_fields, unknown_setting
from hybrid.runs.description import Description
from hybrid.runs.folder import RunFolder
from hybrid.runs.secrets import secret_values


class StageOptions(TypedDict, total=False):
    """`docs/pipelines.md` gives the meaning and the default of each."""

    cpus: int | Callable[[Machine], int]
    gpus: float
    memory: int
    replicas: int | Literal["auto"] | Callable[[Machine], int]
    batch: int | Literal["auto"]
    wait: float
    key: Callable[[Any], Hashable] | None
    queue: Queue
    join: str | None
    weight: float | None
    retries: int
    optional: bool
    local: bool
    grace: float | None
    save_every: float
    gang: bool
    timeout: float | None
    needs: Sequence[Path | str]


class Pipeline:
    """Stages joined by bounded queues.

    Args:
        name: Marks its run folders.
        settings: Whatever affects results. By default, the stages' attributes and code, the seed and `shared`.
        window: The most inputs in progress at once.
        boot_after: Seconds for which local stages have the machine to themselves.

    >>> Pipeline("twice").stage(lambda batch: [2 * x for x in batch]).run([1, 2], executor="inline").results
    [2, 4]
    """

    def __init__(self, name: str, *, settings: Any = None, window: int | None = None, boot_after: float = 0) -> None:
        require(window is None or is_count(window), f"window must be at least 1, not {window}")
        self._graph = Graph(name=name, window=window, boot_after=boot_after)
        self._settings, self._description = settings, Description()

    @property
    def name(self) -> str:
        return self._graph.name

    def stage(
        self,
        stage: Any,
        name: str | None = None,
        *,
        after: str | Sequence[str] | None = None,
        **options: Unpack[StageOptions],
    ) -> Self:
        """Add a stage that takes the items of `after`: by default the stage added before it, or the run's input."""
        if after is None:
            after = self._graph.stages[-1].name if self._graph.stages else INPUT
        return self._add(stage, name, after, False, options)

    def source(
        self, stage: Any, name: str | None = None, *, after: str | Sequence[str] = (), **options: Unpack[StageOptions]
    ) -> Self:
        """Add a stage that is called until it is `Done`. With `after`, each call gets the items that wait, if any."""
        return self._add(stage, name, after, True, options)

    def _add(
        self, stage: Any, name: str | None, after: str | Sequence[str], source: bool, options: StageOptions
    ) -> Self:
        name = name or _default_name(stage)
        for option in options.keys() - StageOptions.__annotations__.keys():
            raise UsageError(f'stage "{name}": {unknown_setting(option, StageOptions.__annotations__)}')
        spec = StageSpec(name=name, stage=stage, after=_names(after), source=source, **options)
        self._graph = dataclasses.replace(self._graph, stages=(*self._graph.stages, spec))
        return self

    def feedback(
        self, name: str, publishers: str | Sequence[str], readers: str | Sequence[str], lag: int | None = None
    ) -> Self:
        """Carry the latest value that `publishers` give to `readers`, which may run `lag` calls ahead."""
        spec = FeedbackSpec(name, _names(publishers), _names(readers), lag)
        self._graph = dataclasses.replace(self._graph, feedback=(*self._graph.feedback, spec))
        return self

    def scoped(self, time_limit: float | None = None, at_once: int = 1) -> Self:
        """Let each input open a scope of its own, with `time_limit` seconds."""
        require(is_count(at_once), f"at_once must be at least 1, not {at_once}")
        self._graph = dataclasses.replace(self._graph, scoped=True, scope_limit=time_limit, window=at_once)
        return self

    def describe(self, **facts: Any) -> Self:
        """Tell the progress display, the verdict and the report what they cannot measure: `Description`'s fields."""
        for fact in facts.keys() - Description.__annotations__.keys():
            raise UsageError(f"describe: {unknown_setting(fact, Description.__annotations__)}")
        self._description = dataclasses.replace(self._description, **facts)
        return self

    def run(
        self,
        items: Iterable[Any] = (),
        config: RunConfig | None = None,
        *,
        shared: Any = None,
        time_limit: float | None = None,
        on_result: Callable[[Outcome], object] | None = None,
        **options: Any,
    ) -> Run:
        """Run to the end. `options` override the fields of `config`, and `out` may be an open `RunFolder`."""
        # A worker imports this module too, and has no use for the driver.
        from hybrid.pipelines.drivers.loop import drive
        from hybrid.pipelines.feed import Feed
        from hybrid.pipelines.recorder import Recorder

        graph = self._graph
        graph.check()
        require(not isinstance(items, str | bytes | os.PathLike), f"items must be a collection: pass [{items!r:.80}]")
        if not graph.takes_input:
            require(not list(zip(items, [0], strict=False)), f'pipeline "{self.name}" has only sources: give no items')
        folder = options.pop("out") if isinstance(options.get("out"), RunFolder) else None
        config = _configure(config or RunConfig(), options)
        graph = graph.with_timeout(config.item_timeout)
        with contextlib.ExitStack() as stack:
            settings = self._fingerprint(config, shared) if folder or config.out else ""
            if folder is None and config.out is not None:
                # A saved state cannot be redone in part, so it is tied to the settings that made it.
                identity = {"stages and settings": settings} if any(spec.stateful for spec in graph.stages) else {}
                folder = stack.enter_context(RunFolder.open(Path(config.out), self.name, config, identity))
            description = self._description
            if graph.takes_input and isinstance(items, Sized):
                description = dataclasses.replace(description, total=len(items))
            recorder = Recorder(graph, description, folder, config.quiet, on_result, secret_values(config))
            stack.callback(recorder.close)
            return drive(graph, config, Feed(graph, items, settings, recorder), recorder, shared, time_limit)

    def _fingerprint(self, config: RunConfig, shared: Any) -> str:
        from hybrid.runs.content import content_id

        if self._settings is not None:
            return content_id(self._settings)
        stages = [(spec.name, spec.after, spec.join, spec.stage) for spec in self._graph.stages]
        return content_id([stages, config.seed, shared])


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _default_name(stage: Any) -> str:
    name = getattr(stage, "__name__", type(stage).__name__).strip("<>_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _configure(config: RunConfig, options: dict[str, Any]) -> RunConfig:
    if not options:
        return config
    return build_config(type(config), {name: getattr(config, name) for name in config_fields(type(config))} | options)
