"""What a section is given, what it finds, and the timing that the sections share."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid.errors import HybridError

_LEAST_REPEATS, _LEAST_SECONDS = 2, 1.0


@dataclass(frozen=True)
class Setup:
    on_gpu: bool
    executor: str
    folder: Path
    """Scratch space that all the sections share."""

    @property
    def device(self) -> str:
        return "gpu" if self.on_gpu else "cpu"

    def run_options(self, name: str) -> dict[str, Any]:
        return {"out": self.folder / name, "executor": self.executor, "gpus": int(self.on_gpu), "quiet": True}


@dataclass(frozen=True)
class Timing:
    per_second: float
    compile_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Kernel:
    case: str
    unit: str
    plain: Timing
    tuned: Timing
    error: float
    """The tuned result's distance from the plain one, over the plain one's norm."""
    tolerance: float
    note: str = ""


@dataclass(frozen=True)
class Busy:
    case: str
    share: float
    """The share of time that the accelerator stage spent in calls, from the end of its first to that of its last."""
    utilisation: float | None
    """The GPU's own figure over that time, from 0 to 1, where NVML gives one."""


def seconds_per_call(call: Callable[[], object]) -> float:
    """The median, after a call that is not counted. `call` must wait for the device."""
    call()
    times: list[float] = []
    while len(times) < _LEAST_REPEATS or sum(times) < _LEAST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compiled(jitted: Any, *arguments: Any) -> tuple[Any, float]:
    """A JAX function's executable, and the seconds that it took."""
    start = time.perf_counter()
    return jitted.lower(*arguments).compile(), time.perf_counter() - start


def busy(case: str, run: Path, stage: str) -> Busy:
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    calls: dict[int, list[dict[str, Any]]] = {}
    for event in events:
        if event["event"] == "call" and event["stage"] == stage:
            calls.setdefault(event["replica"], []).append(event)
    spans = [(first["t"], later[-1]["t"], later) for first, *later in calls.values() if later]
    if not spans:
        raise HybridError(f'the stage "{stage}" made too few calls to be measured')
    worked = sum(call["seconds"] for _, _, later in spans for call in later)
    start, end = min(span[0] for span in spans), max(span[1] for span in spans)
    samples = (sample for event in events if event["event"] == "gpu" for sample in event["samples"])
    percents = [percent for when, percent, _ in samples if start <= when <= end]
    share = min(worked / sum(last - first for first, last, _ in spans), 1)
    return Busy(case, share, statistics.mean(percents) / 100 if percents else None)
