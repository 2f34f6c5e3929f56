"""The settings of a SAT run."""

import math
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.accelerators.selfcheck import Kernels
from hybrid.buckets.urls import Local
from hybrid.errors import UsageError
from hybrid.jobpaths import persistent_path
from hybrid.pipelines import Machine, Positional, RunConfig

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
Lane = Literal["cdcl", "parallel", "gradient", "walk", "guided"]
Objective = Literal["product", "softmin"]
LANES: tuple[Lane, ...] = typing.get_args(Lane)


@dataclass(frozen=True, kw_only=True)
class SatConfig(RunConfig):
    inputs: Positional[tuple[Path, ...]] = ()
    """DIMACS CNF files (plain, gz, bz2 or xz), folders of them, or - for standard input."""
    timeout: float | None = None
    """Seconds allowed for each formula, reading included. No limit by default."""
    proof: Local[Path | None] = None
    """Write a DRAT proof if the formula is unsatisfiable: to a file, which may end in .gz, .bz2 or .xz, a pipe or -."""
    binary: bool = False
    """Write the proof in DRAT's binary form."""
    lanes: tuple[Lane, ...] | None = None
    """The searches that race. By default cdcl, parallel and walk, and with a GPU the other two as well."""
    objective: Objective = "product"
    """What the gradient lane descends: the clause-weighted product relaxation, or TurboSAT's soft minimum."""
    kernels: Kernels = "auto"
    """For the gradient lane. tuned is float16 with no scatter. auto picks tuned on a GPU if it agrees with plain."""
    strict: bool = False
    """Refuse a file with a missing or wrong header, instead of warning."""
    relaxed: bool = False
    """Solve a file that looks cut off, with fewer clauses than its header declares or no 0 after the last one."""
    exit_zero: bool = False
    """Exit with 0, not 10 or 20, on an answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.binary and (self.proof is None or str(self.proof) in STANDARD_OUTPUT):
            raise UsageError("--binary is for a proof in a file or a pipe: give --proof FILE")
        if self.proof is not None and str(self.proof) not in STANDARD_OUTPUT:
            object.__setattr__(self, "proof", persistent_path(self.proof))
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout {self.timeout:g}: must be a positive number; leave it out for no limit")
        if self.strict and self.relaxed:
            raise UsageError("--strict contradicts --relaxed: leave out one of them")
        if self.lanes is None:
            return
        if not self.lanes:
            raise UsageError(f"--lanes is empty: name one or more of {', '.join(LANES)}")
        if self._tunes_gradient and "gradient" not in self.lanes:
            flag = f"--kernels {self.kernels}" if self.kernels != "auto" else f"--objective {self.objective}"
            raise UsageError(f"{flag} is for the gradient lane: add gradient to --lanes")
        if self.proof is not None and not {"cdcl", "parallel"} & {*self.lanes}:
            raise UsageError("--proof needs the cdcl lane or the parallel one, which write it: add one to --lanes")

    @property
    def _tunes_gradient(self) -> bool:
        return self.kernels != "auto" or self.objective != "product"

    @property
    def may_descend(self) -> bool:
        return self.lanes is None or "gradient" in self.lanes

    def lanes_on(self, machine: Machine) -> frozenset[str]:
        """On CPU cores the walk finds whatever the gradient would, and sooner. On one core, Kissat has no partner."""
        if self.lanes:
            return frozenset(self.lanes)
        descends = ["gradient", "guided"] if machine.gpus or self._tunes_gradient else []
        return frozenset(["cdcl", "walk", *descends, *["parallel"] * (machine.cpus > 1)])
