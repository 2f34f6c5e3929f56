"""From `Pipeline.run` to the loop: opening the folder, and finding out what is left to do."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from hybrid.pipelines.driver.inputs import InputReader, dry_run
from hybrid.pipelines.driver.loop import drive
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.resume import Resume
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Outcome, Run
from hybrid.runs.config import run_config
from hybrid.runs.folder import RunFolder
from hybrid.runs.metrics.history import Description, History
from hybrid.runs.secrets import secret_values


def start(
    graph: Graph,
    settings: Any,
    description: Description,
    config: Any,
    folder: RunFolder | None,
    items: Iterable[Any],
    shared: Any,
    time_limit: float | None,
    on_result: Callable[[Outcome], object] | None,
) -> Run:
    common = run_config(config)
    graph = graph.with_timeout(common.item_timeout)
    with contextlib.ExitStack() as stack:
        if folder is None and common.out is not None:
            folder = stack.enter_context(RunFolder.open(common.out, graph.name, dry_run=common.dry_run))
        resume = None
        if folder:
            resume = stack.enter_context(contextlib.closing(Resume(graph, settings, common, shared, folder.path)))
        if common.dry_run:
            path = folder.path if folder else None
            outcomes = dry_run(items, resume) if graph.takes_input else []
            return Run(status="planned", outcomes=outcomes, summary={}, folder=path, history=History())
        if folder and resume:
            from hybrid.runs.config_file import config_text

            resume.begin(folder)
            folder.write_own("config.yaml", config_text(config))
        recorder = Recorder(graph, description, folder, common.quiet, on_result, secret_values(config), resume)
        stack.callback(recorder.close)
        return drive(graph, common, InputReader(graph, items, resume, recorder), recorder, shared, time_limit)
