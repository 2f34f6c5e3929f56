"""What compiling AlphaFold2 has cost on this machine, so that the next batch's buckets can be chosen by it."""

import contextlib
import importlib.metadata
import json
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.cache import cache_folder
from hybrid.fold.alphafold.buckets import operations
from hybrid.fold.alphafold.settings import Settings
from hybrid.pipelines import content_id

# Used until there is a measurement: seconds to compile and operations a second, for a CPU and (estimated) for a GPU.
# They can be rough, since the best plan changes only with the square root of either.
_GUESS = {False: (12.0, 80e9), True: (60.0, 25e12)}
# The share of a compile's time that goes on tracing, which is repeated even when JAX's cache has the executable.
_LOADING_SHARE = 0.25
_MOST_NOTES = 1000


@dataclass(frozen=True)
class Costs:
    """Times, expressed as the number of operations that the device could have done in them."""

    compiling: float
    loading: dict[int, float] = field(default_factory=dict)
    """For each length that JAX's cache should hold already."""


def note(on_gpu: bool, settings: Settings, length: int, compile_seconds: float, pass_seconds: float) -> None:
    line = [_shape(settings), length, compile_seconds, float(operations(length, settings.clusters)) / pass_seconds]
    with contextlib.suppress(OSError):
        _path(on_gpu).parent.mkdir(parents=True, exist_ok=True)
        with _path(on_gpu).open("a") as file:
            print(json.dumps(line), file=file)


def costs(on_gpu: bool, settings: Settings) -> Costs:
    """The first time noted for a shape is that of compiling it. Later ones are of loading it from JAX's cache."""
    times: dict[tuple[str, int], list[float]] = {}
    rates = []
    with contextlib.suppress(OSError):
        for line in _path(on_gpu).read_bytes().splitlines()[-_MOST_NOTES:]:
            with contextlib.suppress(ValueError, TypeError):
                shape, length, seconds, rate = json.loads(line)
                times.setdefault((shape, length), []).append(seconds)
                rates.append(rate)
    seconds, rate = _GUESS[on_gpu]
    if rates:
        seconds, rate = statistics.median(first for first, *_ in times.values()), statistics.median(rates)
    known = {length: later for (shape, length), (_, *later) in times.items() if shape == _shape(settings)}
    loading = {length: min(later, default=_LOADING_SHARE * seconds) * rate for length, later in known.items()}
    return Costs(seconds * rate, loading)


def _shape(settings: Settings) -> str:
    layers = " templates" * (settings.templates and not settings.multimer) + " dropout" * settings.dropout
    return f"{settings.family} {settings.clusters}:{settings.extra} {settings.precision}{layers}"


def _path(on_gpu: bool) -> Path:
    jax_cache = [os.environ.get("JAX_COMPILATION_CACHE_DIR"), importlib.metadata.version("jaxlib")]
    return cache_folder("compiles") / f"{content_id([on_gpu, jax_cache])}.jsonl"
