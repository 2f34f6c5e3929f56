"""The settings of `hybrid bench`."""

import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.buckets.urls import Local
from hybrid.errors import UsageError
from hybrid.runs.config import Positional

Name = Literal["fold", "rl", "sat"]
PIPELINES: tuple[Name, ...] = typing.get_args(Name)


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    pipelines: Positional[tuple[Name, ...]] = ()
    """Any of fold, rl and sat. By default all that are installed."""
    out: Local[Path | None] = None
    """The folder for bench.json and each section's log; by default a new one under runs."""
    executor: Literal["ray", "inline"] | None = None
    """For the pipelines' runs: ray if it is installed. Inline, an accelerator is idle while any other stage works."""
    gpus: int | None = None
    """0 measures the CPU on a machine that has a GPU. Otherwise one GPU is measured."""
    timeout: float = 300.0
    """Seconds after which a section counts as hung."""

    def __post_init__(self) -> None:
        if self.gpus not in (None, 0, 1):
            raise UsageError(f"--gpus {self.gpus}: give 0 or 1")
        if not 0 < self.timeout <= 86_400:
            raise UsageError(f"--timeout {self.timeout:g}: must be above 0 and at most 86,400")
