"""Wiring stages into a pipeline, and running it."""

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
from hybrid.runs.config import RunConfig, unknown_setting, with_options
from hybrid.runs.folder import RunFolder
from hybrid.runs.metrics.history import Description


class StageOptions(TypedDict, total=False):
    """`Pipeline.stage` gives the meaning and the default of each."""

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
        settings: All that the results depend on besides the inputs. A resumed run starts again only if this changes.
            By default it watches the stages' attributes and code, the files that they name, the seed and `shared`.
        window: The most inputs in progress at once. With a join, 256 by default.
        boot_after: Seconds for which `local` stages have the machine to themselves, before Ray starts.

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
        """Add a stage, and return the pipeline.

        Args:
            stage: A function or object that is called with a list of items, and returns one result for each. It is
                copied to each replica. An object may have `setup(context)`, and for state `save()` and
                `restore(state)`.
            name: By default its class's or function's, in snake case.
            after: The stage or stages whose items it takes. By default the one added before it, or else `INPUT`.

        Resources:
            cpus: Threads for each replica; 1. With 0 it never waits for a core. May be a function of the `Machine`.
            gpus: GPUs for each replica, or a fraction of one; 0. With no GPU, the stage runs on CPU cores.
            memory: Bytes for each replica; 0. A run that cannot fit is refused before it starts.
            replicas: How many copies run at once; 1. `"auto"` fills the GPUs, or follows the work on CPUs. May be a
                function of the `Machine`.
            needs: `Path`s, and names of programs, that must be on each node that could run it.
            weight: Its share of the cores when stages compete for them; 1. With None it never waits for a core.

        Batches:
            batch: The most items in a call. `"auto"`, the default, grows a batch until a call lasts 50 ms.
            wait: Seconds for which a batch that is not full may wait for more; 0.
            key: A function of an item. A batch has one key, and prefers a replica that has seen it.
            queue: Its input `Queue`.
            join: The name of the stage whose `Split`s it joins. Its items are then `Joined`.
            gang: Its replicas start, are called and are replaced together, as collectives need; False.

        Faults:
            retries: Further tries for an item that raises or kills its worker; 2.
            timeout: Seconds for one item, after which its worker counts as hung. By default `item_timeout`, or none.
            optional: Its failures are reported, and fail neither the input nor the run; False.
            save_every: Seconds between saves of its state while sources feed it; 0.

        Races:
            local: Run in a child process of the driver, which starts at once while Ray boots; False.
            grace: Seconds for which a call may outlast its scope before its replica is replaced; 1, or 0 if local.

        >>> def lengths(words):
        ...     return [len(word) for word in words]
        >>> Pipeline("words").stage(lengths, replicas="auto", batch=64).run(["a", "bc"], executor="inline").results
        [1, 2]
        """
        if after is None:
            after = self._graph.stages[-1].name if self._graph.stages else INPUT
        return self._add(stage, name, after, False, options)

    def source(
        self, stage: Any, name: str | None = None, *, after: str | Sequence[str] = (), **options: Unpack[StageOptions]
    ) -> Self:
        """Add a stage that needs no input. Each replica is called again and again, until it returns `Done()`.

        Args:
            stage: Is called with no argument, and returns one result.
            name: As for `stage`.
            after: If this is given, each call gets a list of the items that wait for it, which may be empty.
            options: As for `stage`.

        >>> from hybrid.pipelines import Done
        >>> class Countdown:
        ...     left = 3
        ...     def __call__(self):
        ...         self.left -= 1
        ...         return self.left or Done()
        >>> Pipeline("countdown").source(Countdown()).run(executor="inline").results
        [2, 1]
        """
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
        """Carry a value backwards, as a learner sends its weights to the stages that feed it.

        Args:
            name: What `context.publish` and `context.latest` call it. Only the latest value is kept.
            publishers: The stage or stages that publish it.
            readers: Those that read it.
            lag: How many calls a reader may be ahead of the publisher. 0 is lock-step, and None has no limit.

        >>> from hybrid.pipelines import Stop
        >>> class Guess:
        ...     def setup(self, context):
        ...         self.context = context
        ...     def __call__(self):
        ...         return self.context.latest("root") or 1.0
        >>> class Improve(Guess):
        ...     def __call__(self, guesses):
        ...         self.context.publish("root", root := (guesses[0] + 9 / guesses[0]) / 2)
        ...         return [Stop(root) if root == guesses[0] else None]
        >>> loop = Pipeline("newton").source(Guess()).stage(Improve()).feedback("root", "improve", "guess", lag=0)
        >>> loop.run(executor="inline").results
        [3.0]
        """
        spec = FeedbackSpec(name, _names(publishers), _names(readers), lag)
        self._graph = dataclasses.replace(self._graph, feedback=(*self._graph.feedback, spec))
        return self

    def scoped(self, time_limit: float | None = None, at_once: int = 1) -> Self:
        """Make the sources race on each input. They see it as `context.shared`, and the first `Stop` ends it.

        Args:
            time_limit: Seconds for each input.
            at_once: How many inputs are raced at a time.

        >>> from hybrid.pipelines import Stop
        >>> class Root:
        ...     def setup(self, context):
        ...         self.context = context
        ...     def __call__(self):
        ...         return Stop(self.context.shared**0.5)
        >>> Pipeline("roots").scoped(time_limit=60).source(Root()).run([4, 9], executor="inline").results
        [2.0, 3.0]
        """
        require(is_count(at_once), f"at_once must be at least 1, not {at_once}")
        self._graph = dataclasses.replace(self._graph, scoped=True, scope_limit=time_limit, window=at_once)
        return self

    def describe(self, **facts: Any) -> Self:
        """Tell the progress display, the verdict and the report what they cannot measure. It changes no result.

        Args:
            unit: What the inputs are, in the plural.
            total: How many there are, if `items` has no length.
            goal: `{figure: value}`: the run ends when a figure from `context.record` rises to that value.
            seconds: The stages end the run this long after start-up, at the latest.
            lowest: Figures that are shown as their lowest so far in the scope, and not as their latest.
            setup: `{stage: text}`: what its `setup` is doing.
            advice: `{stage: text}`: what would help if it is the bottleneck. It follows "Try more cores, or".
            section: Is given a `hybrid.runs.report.Subject`, and returns the HTML of the report's results.

        >>> Pipeline("ocr").describe(unit="pages", setup={"read": "loading the model"}).name
        'ocr'
        """
        for fact in facts.keys() - Description.__annotations__.keys():
            raise UsageError(f"describe: {unknown_setting(fact, Description.__annotations__)}")
        self._description = dataclasses.replace(self._description, **facts)
        return self

    def run(
        self,
        items: Iterable[Any] = (),
        config: Any = None,
        *,
        shared: Any = None,
        time_limit: float | None = None,
        on_result: Callable[[Outcome], object] | None = None,
        **options: Any,
    ) -> Run:
        """Run to the end.

        Args:
            items: The inputs. They are read lazily, in this process. Wrap one in `Input` to name it or give it an id.
            config: A `RunConfig`, or any config that `Command.run` is given.
            shared: A value that every stage sees as `context.shared`.
            time_limit: Seconds after which the run ends, and unfinished inputs get the status `timeout`.
            on_result: Is given each `Outcome` as soon as it is known. The `Run` then keeps only the failures.
            options: Override the fields of `config`: `out`, `seed`, `cpus`, `gpus`, `address`, `executor`,
                `item_timeout`, `quiet`, `force` and `dry_run`. `out` may be an open `RunFolder`.

        Raises:
            HybridError: The run cannot go on. An input that fails raises nothing.
            Interrupted: After Ctrl-C or SIGTERM, once state is saved.

        >>> pipeline = Pipeline("twice").stage(lambda batch: [2 * x for x in batch])
        >>> pipeline.run([1, 2], out="runs/twice", executor="inline", quiet=True).results
        [2, 4]
        >>> run = pipeline.run([1, 2, 3], out="runs/twice", executor="inline", quiet=True)
        >>> [outcome.resumed for outcome in run.outcomes]
        [True, True, False]
        """
        # A worker imports this module too, and has no use for the driver.
        from hybrid.pipelines.driver.start import start

        graph = self._graph
        graph.check()
        require(not isinstance(items, str | bytes | os.PathLike), f"items must be a collection: pass [{items!r:.80}]")
        if not graph.takes_input:
            require(not list(zip(items, [0], strict=False)), f'pipeline "{self.name}" has only sources: give no items')
        folder = options.pop("out") if isinstance(options.get("out"), RunFolder) else None
        description = self._description
        if graph.takes_input and isinstance(items, Sized):
            description = dataclasses.replace(description, total=len(items))
        config = with_options(config or RunConfig(), options)
        return start(graph, self._settings, description, config, folder, items, shared, time_limit, on_result)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _default_name(stage: Any) -> str:
    name = getattr(stage, "__name__", type(stage).__name__).strip("<>_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
