"""The settings of a SAT run."""

import math
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.accelerators.selfcheck import Kernels
from hybrid.errors import UsageError
from hybrid.jobpaths import persistent_path
from hybrid.pipelines import Positional, RunConfig

Lane = Literal["cdcl", "gradient", "walk", "guided"]
Objective = Literal["product", "softmin"]
LANES: tuple[Lane, ...] = typing.get_args(Lane)


@dataclass(frozen=True, kw_only=True)
class SatConfig(RunConfig):
    inputs: Positional[tuple[Path, ...]] = ()
    """DIMACS CNF files (plain, gz, bz2 or xz), folders of them, or - for standard input."""
    timeout: float | None = None
    """Seconds allowed for each formula, reading included. No limit by default."""
    proof: Path | None = None
    """Write a DRAT proof here if the formula is unsatisfiable."""
    lanes: tuple[Lane, ...] = LANES
    """The searches that race."""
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
        if self.proof is not None:
            object.__setattr__(self, "proof", persistent_path(self.proof))
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout {self.timeout:g}: must be a positive number; leave it out for no limit")
        if self.strict and self.relaxed:
            raise UsageError("--strict contradicts --relaxed: leave out one of them")
        if not self.lanes:
            raise UsageError(f"--lanes is empty: name one or more of {', '.join(LANES)}")
        if self.kernels != "auto" and "gradient" not in self.lanes:
            raise UsageError(f"--kernels {self.kernels} is for the gradient lane: add gradient to --lanes")
        if self.proof is not None and "cdcl" not in self.lanes:
            raise UsageError("--proof needs the cdcl lane, which writes it: add cdcl to --lanes")
