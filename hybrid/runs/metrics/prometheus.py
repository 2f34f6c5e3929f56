"""A live run's figures, served to Prometheus."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.runs.metrics.history import History

_COUNTS = {
    "items": "Items that the stage has finished.",
    "calls": "Calls of the stage.",
    "failed": "Items that have failed in the stage for good.",
    "retried": "Items that the stage was given again.",
    "dropped": "Items that the stage's queue has dropped.",
    "deaths": "Workers of the stage that have died.",
}
_STATES = ("busy", "starved", "blocked", "waiting", "startup")


@contextlib.contextmanager
def serving(pipeline: str, history: History, host: str, port: int) -> Iterator[None]:
    require_extra("cluster", "prometheus_client")
    from prometheus_client import CollectorRegistry, start_http_server

    registry = CollectorRegistry()
    registry.register(_Collector(pipeline, history))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"--metrics-port {port}: cannot listen on {host}: {error.strerror}") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


class _Collector:
    """Reads a history that another thread is writing, so it copies a collection before it loops over it."""

    def __init__(self, pipeline: str, history: History) -> None:
        self._pipeline, self._history = pipeline, history

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        def family(kind: Any, name: str, meaning: str, labels: list[str], rows: list[tuple[Any, ...]]) -> Any:
            metric = kind(f"hybrid_{name}", meaning, labels=["pipeline", *labels])
            for *values, number in rows:
                metric.add_metric([self._pipeline, *values], number)
            return metric

        history = self._history
        stages, tracks, outcomes = list(history.stages.items()), list(history.tracks.items()), dict(history.outcomes)
        for name, meaning in _COUNTS.items():
            yield family(Counter, f"stage_{name}", meaning, ["stage"], [(stage, of[name]) for stage, of in stages])
        seconds = [(stage, state, of[f"{state}_seconds"]) for stage, of in stages for state in _STATES]
        yield family(Counter, "stage_seconds", "The time of the stage's replicas.", ["stage", "state"], seconds)
        ready = [stage for (stage, _), track in tracks if track.ready is not None]
        replicas = [(stage, of["device"], ready.count(stage) * history.members(stage)) for stage, of in stages]
        yield family(Gauge, "stage_replicas", "Replicas that are ready.", ["stage", "device"], replicas)
        queues = [(stage, of["queued"]) for stage, of in stages]
        yield family(Gauge, "queue_items", "Items that wait for the stage.", ["stage"], queues)
        ended = [(status, outcomes.get(status, 0)) for status in ("done", "failed", "dropped", "timeout")]
        yield family(Counter, "inputs", "Inputs that have ended, in earlier runs too.", ["status"], ended)
        yield family(Counter, "bad_rows", "Rows that have failed alone.", [], [(outcomes.get("bad_rows", 0),)])
        total = [(history.description.total,)] * (history.description.total is not None)
        yield family(Gauge, "inputs_expected", "All the inputs, where their number is known.", [], total)
        gpus = [
            (gpu, use.last[1], held.last[1])
            for gpu, (use, held) in list(history.gpus.items())
            if use.last and held.last
        ]
        yield family(Gauge, "gpu_utilisation_ratio", "By NVML.", ["gpu"], [(gpu, use / 100) for gpu, use, _ in gpus])
        yield family(Gauge, "gpu_memory_bytes", "In use.", ["gpu"], [(gpu, held * 2**30) for gpu, _, held in gpus])
        figures = [(*place, series.last[1]) for place, series in list(history.figures.items()) if series.last]
        yield family(Gauge, "figure", "The latest that a stage has recorded.", ["stage", "name"], figures)
