"""From `Pipeline.run` to the loop: opening the folder, and finding out what is left to do."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from hybrid.buckets.urls import public
from hybrid.errors import UsageError
from hybrid.pipelines.driver.cache import Cache
from hybrid.pipelines.driver.commit import Committer
from hybrid.pipelines.driver.delivery import Delivery
from hybrid.pipelines.driver.inputs import InputReader, dry_run
from hybrid.pipelines.driver.loop import drive
from hybrid.pipelines.driver.outlet import Outlet
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.resume import Resume
from hybrid.pipelines.driver.shards import Shards
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Outcome, Run
from hybrid.pipelines.scheduler.routing import Options
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError, forget_classes
from hybrid.runs import journal
from hybrid.runs.config import RunConfig, run_config
from hybrid.runs.folder import RunFolder, default_folder, saved_state
from hybrid.runs.metrics.history import Description, History
from hybrid.runs.metrics.prometheus import serving
from hybrid.runs.secrets import secret_values

_LEAST_CHECKPOINT_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a run was asked to do."""

    graph: Graph
    settings: Any
    description: Description
    config: Any
    folder: RunFolder | None
    items: Iterable[Any]
    shared: Any
    time_limit: float | None
    on_result: Callable[[Outcome], object] | None
    on_record: Callable[[dict[str, Any]], object] | None


def start(request: Request, outlet: Outlet | None = None) -> Run:
    common, folder = run_config(request.config), request.folder
    graph = request.graph.with_timeout(common.item_timeout)
    if common.limit and not graph.takes_input:
        raise UsageError(f'--limit counts inputs, and pipeline "{graph.name}" takes none')
    with contextlib.ExitStack() as stack:
        if folder is None and (common.out or graph.sink):
            path = common.out or default_folder(graph.name, create=not common.dry_run)
            folder = stack.enter_context(RunFolder.open(path, graph.name, dry_run=common.dry_run))
        resume, history = None, History()
        if common.metrics_port and not common.dry_run:
            stack.enter_context(serving(graph.name, history, common.metrics_host or "127.0.0.1", common.metrics_port))
        if folder:
            if not common.dry_run:
                journal.roll_forward(folder.path)
            resume = Resume(graph, request.settings, common, request.shared, folder.path, is_lazy=outlet is not None)
            stack.callback(resume.close)
        if common.dry_run:
            outcomes = dry_run(itertools.islice(request.items, common.limit), resume) if graph.takes_input else []
            return Run(
                status="planned",
                outcomes=outcomes,
                summary={},
                folder=public(folder.path) if folder else None,
                history=history,
            )
        return _run(replace(request, graph=graph, folder=folder), common, resume, outlet, history, stack)


def _run(
    request: Request,
    common: RunConfig,
    resume: Resume | None,
    outlet: Outlet | None,
    history: History,
    stack: contextlib.ExitStack,
) -> Run:
    graph, folder, shards, cache = request.graph, request.folder, None, None
    states: dict[str, bytes] = {}
    if folder and resume:
        from hybrid.runs.config_file import config_text

        shards = Shards(graph.sink, folder, resume.starts_again) if graph.sink else None
        resume.begin(folder)
        folder.write_own("config.yaml", config_text(request.config))
        stack.enter_context(folder.outputs.syncing_in_groups())
        saved = {spec.name: saved_state(folder.path, spec.name) for spec in graph.stages if spec.stateful}
        states = {name: state for name, state in saved.items() if state is not None}
        if versions := resume.cache_versions(request.shared, common.seed):
            cache = stack.enter_context(contextlib.closing(Cache(folder.path, versions, common.force)))
            # A part comes again when another join wants it, or when its join is lost with a node.
            graph = graph.with_cache_readers(cache.readers(set(filter(graph.carries_parts, versions))))
    recorder = Recorder(
        graph, request.description, folder, common.quiet, secret_values(request.config), resume, history
    )
    recorder.on_record = request.on_record
    stack.callback(recorder.close)
    if not folder and any(spec.cache is True for spec in graph.stages):
        recorder.warn("cache=True keeps results in the run folder, and this run has none: give it `out`")
    committer = Committer(graph.name, folder, resume, shards, cache)
    stack.callback(lambda: committer.spare.close() if committer.spare else None)
    # An inline stage holds the loop for a whole call, so what is finished must be delivered before the next.
    is_threaded = folder is not None and common.executor == "ray"
    delivery = Delivery(graph, committer, recorder, states, request.on_result, outlet, is_threaded)
    stack.callback(delivery.writer.close)
    forget_classes()
    try:
        shared = None if request.shared is None else EnvelopeMaker({}, {}).wrap(request.shared)
    except SerializationError as error:
        raise UsageError(f"shared: {error}") from None
    options = Options(
        shared=shared,
        time_limit=request.time_limit,
        restored=states,
        cached=cache.held if cache else {},
        streams_results=outlet is not None,
        shared_folders=tuple(folder.outputs.kept_folders) if folder else (),
        least_interval=_LEAST_CHECKPOINT_SECONDS,
    )
    inputs = InputReader(graph, request.items, common.limit, resume, shards, recorder, delivery)
    return drive(graph, common, options, inputs, recorder, delivery, lambda: folder or committer.spare)
