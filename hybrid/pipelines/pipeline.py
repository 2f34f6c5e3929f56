"""Wiring stages into a pipeline, and running it."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self, TypedDict, Unpack

from hybrid.cluster.machine import Machine
from hybrid.errors import UsageError
from hybrid.pipelines.graph import (
    CALLS_AT_ONCE,
    INPUT,
    FeedbackSpec,
    Graph,
    Queue,
    StageSpec,
    is_async,
    is_count,
    require,
)
from hybrid.pipelines.outcome import Outcome, Run
from hybrid.pipelines.sink import Format, Reader, Sink
from hybrid.pipelines.stream import Stream
from hybrid.runs.config import RunConfig, run_config, unknown_setting, with_options
from hybrid.runs.folder import RunFolder, check_artifact_name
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
    local: bool | Literal["thread"]
    grace: float | None
    save_every: float
    gang: bool
    timeout: float | None
    needs: Sequence[Path | str]
    cache: bool | Literal["memory"]


class Pipeline:
    """Stages joined by bounded queues.

    Args:
        name: Marks its run folders.
        settings: All that the results depend on besides the inputs. A resumed run starts again only if this changes.
            By default it watches the stages' attributes and code, the files that they name, the seed and `shared`.
        window: The most inputs in progress at once. By default, as many as the queues and the machine's memory hold.
        boot_after: Seconds for which `local` stages have the machine to themselves, before Ray starts.

    >>> Pipeline("twice").stage(lambda batch: [2 * x for x in batch]).run([1, 2], executor="inline").results
    [2, 4]
    """

    def __init__(self, name: str, *, settings: Any = None, window: int | None = None, boot_after: float = 0) -> None:
        require(window is None or is_count(window), f"window must be at least 1, not {window}")
        self.graph = Graph(name=name, window=window, boot_after=boot_after)
        self._settings, self._description = settings, Description()

    @property
    def name(self) -> str:
        return self.graph.name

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
                copied to each replica. An object may have `setup(context)`, `close()`, and for state `save()` and
                `restore(state)`.
            name: By default its class's or function's, in snake case.
            after: The stage or stages whose items it takes. By default the one added before it, or else `INPUT`.
            cache: Equal items give equal results, so keep each in the run folder, and compute equal parts of a join
                once; False. `"memory"` does only the second.

        Resources:
            cpus: Threads for each replica; 1. With 0 it never waits for a core. May be a function of the `Machine`.
            gpus: GPUs for each replica, or a fraction of one; 0. With no GPU, the stage runs on CPU cores.
            memory: Bytes for each replica; 0. A run that cannot fit is refused before it starts.
            replicas: How many copies run at once; 1. `"auto"` fills the GPUs, or follows the work on CPUs. May be a
                function of the `Machine`.
            needs: `Path`s, and names of programs, that must be on each node that could run it.
            weight: Its share of the cores when stages compete for them; 1. With None it never waits for a core.

        Batches:
            batch: The most items in a call. `"auto"`, the default, grows a batch while that raises throughput.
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
            local: Run in a child process of the driver, which starts at once while Ray boots; False. With
                `"thread"`, run on a thread of the driver itself, where a call cannot be killed and should be short.
            grace: Seconds for which a call may outlast its scope before its replica is replaced; 1, or 0 if local.

        >>> def lengths(words):
        ...     return [len(word) for word in words]
        >>> Pipeline("words").stage(lengths, replicas="auto", batch=64).run(["a", "bc"], executor="inline").results
        [1, 2]
        """
        return self._add(stage, name, after, options)

    def map(
        self,
        function: Any,
        name: str | None = None,
        *,
        after: str | Sequence[str] | None = None,
        **options: Unpack[StageOptions],
    ) -> Self:
        """Add a stage that is called with one item at a time. An item that raises is tried again alone.

        Args:
            function: Returns one result, or yields any number. It may be an object, as for `stage`. If it is `async`,
                each replica awaits `batch` items at once: 32 by default.
            name, after, options: As for `stage`.

        >>> def letters(word):
        ...     yield from word
        >>> Pipeline("spell").map(letters).map(str.upper).run(["ab"], executor="inline").results
        ['A', 'B']
        """
        if is_async(function):
            options.setdefault("batch", CALLS_AT_ONCE)
        return self._add(function, name, after, options, per_item=True)

    def read(self, reader: Reader, name: str = "read", **options: Unpack[StageOptions]) -> Self:
        """Add a first stage that reads each input as a file of rows. From then on, a bad row fails alone.

        Args:
            reader: A format from `hybrid.data`.
            name, options: As for `stage`. By default it has a replica for each core, as the work needs them.

        >>> from hybrid.data import Csv, files
        >>> _ = Path("pets.csv").write_text("name,legs\\nRex,4\\n")
        >>> Pipeline("pets").read(Csv()).run(files("pets.csv"), executor="inline").results
        [{'name': 'Rex', 'legs': '4'}]
        """
        require(hasattr(reader, "unit"), "read() takes a format, such as hybrid.data.Parquet()")
        require(not self.graph.stages, f'pipeline "{self.name}": read() must come before its other stages')
        self.graph = dataclasses.replace(self.graph, row_unit=reader.unit)
        options.setdefault("replicas", "auto")
        return self.map(reader, name, **options)

    def write(self, format: Format, folder: str = "rows") -> Self:
        """Write the results as rows of a dataset in the run folder, each exactly once. The `Run` then has none.

        Args:
            format: `Parquet()` or `Jsonl()`, from `hybrid.data`.
            folder: The dataset's place in the run folder.

        >>> from hybrid.data import Jsonl
        >>> pipeline = Pipeline("squares").map(lambda x: {"square": x * x}).write(Jsonl())
        >>> run = pipeline.run([3], out="runs/squares", executor="inline", quiet=True)
        >>> [file.read_text() for file in run.folder.glob("rows/*")]
        ['{"square": 9}\\n']
        """
        require(hasattr(format, "encoder"), "write() takes Parquet() or Jsonl(), from hybrid.data")
        require(not self.graph.sink, f'pipeline "{self.name}" already writes a dataset')
        try:
            check_artifact_name(folder)
        except ValueError:
            raise UsageError(
                f"write(): {folder!r} must be a subfolder of the run folder; choose that with out"
            ) from None
        self.graph = dataclasses.replace(self.graph, sink=Sink(format, str(PurePosixPath(folder))))
        return self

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
        return self._add(stage, name, after, options, source=True)

    def _add(
        self, stage: Any, name: str | None, after: str | Sequence[str] | None, options: StageOptions, **kind: Any
    ) -> Self:
        require(not self.graph.sink, f'pipeline "{self.name}": write() must come after its stages')
        if after is None:
            after = self.graph.stages[-1].name if self.graph.stages else INPUT
        if not name:
            name, taken = _default_name(stage), {spec.name for spec in self.graph.stages}
            # Several lambdas in a row are usual with `map`.
            names = (f"lambda_{count}" for count in itertools.count(2))
            name = next(other for other in names if other not in taken) if name == "lambda" and name in taken else name
        for option in options.keys() - StageOptions.__annotations__.keys():
            raise UsageError(f'stage "{name}": {unknown_setting(option, StageOptions.__annotations__)}')
        spec = StageSpec(name=name, stage=stage, after=_names(after), **kind, **options)
        self.graph = dataclasses.replace(self.graph, stages=(*self.graph.stages, spec))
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
        self.graph = dataclasses.replace(self.graph, feedback=(*self.graph.feedback, spec))
        return self

    def scoped(self, time_limit: float | None = None, at_once: int = 1, focused: str | Sequence[str] = ()) -> Self:
        """Make the sources race on each input. They see it as `context.shared`, and the first `Stop` ends it.

        Args:
            time_limit: Seconds for each input.
            at_once: How many inputs are raced at a time.
            focused: Sources that work on the oldest of those inputs. The others take turns among all of them.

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
        self.graph = dataclasses.replace(
            self.graph, scoped=True, scope_limit=time_limit, window=at_once, focused=_names(focused)
        )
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
        on_record: Callable[[dict[str, Any]], object] | None = None,
        **options: Any,
    ) -> Run:
        """Run to the end.

        Args:
            items: The inputs. They are read lazily, in this process. Wrap one in `Input` to name it or give it an id.
            config: A `RunConfig`, or any config that `Command.run` is given.
            shared: A value that every stage sees as `context.shared`.
            time_limit: Seconds after which the run ends, and unfinished inputs get the status `timeout`.
            on_result: Is given each `Outcome` as soon as it is known. The `Run` then keeps only the failures.
            on_record: Is given the figures of each `context.record`.
            options: Override the fields of `config`: `out`, `seed`, `cpus`, `gpus`, `address`, `executor`,
                `item_timeout`, `quiet`, `force`, `dry_run`, `limit`, `max_failures`,
                `metrics_port` and `metrics_host`. `out` may be an open
                `RunFolder`.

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
        return self._prepare(items, config, shared, time_limit, options, on_result, on_record)(None)

    def stream(
        self,
        items: Iterable[Any] = (),
        config: Any = None,
        *,
        ordered: bool = False,
        shared: Any = None,
        time_limit: float | None = None,
        **options: Any,
    ) -> Stream:
        """The results as they come, for a loop. The run waits for a slow reader, and stops when the loop is left.

        Args:
            ordered: Give them in the order of the inputs. Each input's own results are always in order.
            items, config, shared, time_limit, options: As for `run`. `items` is read in another thread.

        >>> import itertools
        >>> for square in Pipeline("squares").map(lambda x: x * x).stream(itertools.count(), executor="inline"):
        ...     if square > 50:
        ...         break
        >>> square
        64
        """
        require(not self.graph.sink, f'pipeline "{self.name}" writes its results, so it has none to stream: use run()')
        return Stream(self._prepare(items, config, shared, time_limit, options), ordered)

    def _prepare(
        self,
        items: Iterable[Any],
        config: Any,
        shared: Any,
        time_limit: float | None,
        options: dict[str, Any],
        on_result: Callable[[Outcome], object] | None = None,
        on_record: Callable[[dict[str, Any]], object] | None = None,
    ) -> Callable[[Any], Run]:
        # A worker imports this module too, and has no use for the driver.
        from hybrid.pipelines.driver.start import Request, start

        graph = self.graph
        graph.check()
        require(not isinstance(items, str | bytes | os.PathLike), f"items must be a collection: pass [{items!r:.80}]")
        if not graph.takes_input:
            require(not list(zip(items, [0], strict=False)), f'pipeline "{self.name}" has only sources: give no items')
        folder = options.pop("out") if isinstance(options.get("out"), RunFolder) else None
        config = with_options(config or RunConfig(), options)
        total = len(items) if graph.takes_input and isinstance(items, Sized) else self._description.total
        limit = run_config(config).limit
        request = Request(
            graph=graph,
            settings=self._settings,
            description=dataclasses.replace(self._description, total=min(total, limit) if total and limit else total),
            config=config,
            folder=folder,
            items=items,
            shared=shared,
            time_limit=time_limit,
            on_result=on_result,
            on_record=on_record,
        )
        return functools.partial(start, request)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _default_name(stage: Any) -> str:
    name = getattr(stage, "__name__", type(stage).__name__).strip("<>_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
