"""Batched gradient search on one formula: sizing the batch, restarts, and the candidates that it hands on."""

from __future__ import annotations

import math

import jax
import numpy as np

from hybrid.sat.candidate import Candidate
from hybrid.sat.config import Objective
from hybrid.sat.descent import Rates, descend, first_batch, leaders, restart
from hybrid.sat.formula import Assignment, Formula
from hybrid.sat.matrix import Matrix, group_clauses, list_occurrences

CPU_BATCH = 8
"""One vector register of candidates. On a CPU, more steps solve sooner than more candidates do."""

# A GPU reads 64 bytes at a time, which is this many candidates' values.
_SMALLEST_BATCH, _LARGEST_BATCH = 32, 4096
# The bytes that a GPU moves in the time that it takes to launch a step's kernels: 30 µs at 2 TB/s.
_STEP_BYTES = 64 << 20
# The bytes that one call of `descend` should move: enough to hide its dispatch, yet a time slice holds many calls.
_CALL_BYTES = {"cpu": 32 << 20, "gpu": 2 << 30}
_LEAST_TRIPS, _MOST_TRIPS = 4, 64
_MEMORY_SHARE = 0.5
_FIRST_PATIENCE = 4000
_PATIENCE_GROWTH = 1.5
_HINT_ATTRACTION = 0.45


def candidate_bytes(variables: int, clauses: int, literals: int) -> int:
    """About what a tuned step reads and writes for each candidate."""
    return 2 * (4 * clauses + 2 * literals + 12 * variables)


def batch_size(variables: int, clauses: int, literals: int, memory: int | None) -> int:
    """The number of candidates, a power of two, that solves soonest on a device with `memory` bytes (None for a CPU).

    Four times as many candidates need only half as many steps. So a larger batch helps only while a step's time is
    mostly kernel launches.
    """
    if memory is None:
        return CPU_BATCH
    moved = candidate_bytes(variables, clauses, literals)
    fastest = min(max(_STEP_BYTES // moved, _SMALLEST_BATCH), _LARGEST_BATCH)
    # The plain path's arrays are twice as wide, and XLA indexes an array with 32 bits.
    size = min(fastest, int(_MEMORY_SHARE * memory) // (2 * moved), 2**31 // max(2 * literals, 8 * variables))
    return 1 << max(0, size.bit_length() - 1)


class GradientSearch:
    """Search `formula`, which must be `simplified` and have no empty clause, on JAX's default device.

    The plain path is in float32, and scatters. The `tuned` one keeps its arrays in float16 and only gathers, which
    suits a GPU. On a CPU the tuned path takes three times as long.
    """

    def __init__(
        self,
        formula: Formula,
        rng: np.random.Generator,
        objective: Objective = "product",
        size: int | None = None,
        tuned: bool = False,
    ) -> None:
        self._variable_count, self._rng, self._objective = formula.variable_count, rng, objective
        variables, groups = group_clauses(formula)
        self.matrix = jax.device_put(Matrix(groups, list_occurrences(variables, groups) if tuned else None))
        clauses = tuple(group.shape[1] for group in groups)
        shape = variables, sum(clauses), sum(group.size for group in groups)
        memory = (self.matrix.groups[0].device.memory_stats() or {}).get("bytes_limit")
        self.size = size or batch_size(*shape, memory)
        trips = _CALL_BYTES["gpu" if memory else "cpu"] // (self.size * candidate_bytes(*shape))
        self.trips = min(max(trips, _LEAST_TRIPS), _MOST_TRIPS)
        """The steps in one call of the compiled program."""
        # A variable's force grows with its number of clauses. The constants were fitted on random 3-, 5- and 7-SAT.
        step = 4.6 * (len(formula.literals) / self._variable_count) ** -0.3 if objective == "product" else 0.05
        spread = np.linspace(0, 1, self.size, dtype=np.float32)
        self.rates = jax.device_put(Rates(step * 1.25 ** (1 - 2 * spread), 0.007 * 2.5**spread))  # type: ignore[arg-type]
        dtype = np.float16 if tuned else np.float32
        self.batch = first_batch(int(rng.integers(2**31)), variables, clauses, self.size, dtype)
        self._record = np.full(self.size, np.inf)
        self._stalled = np.zeros(self.size)
        self._patience = np.full(self.size, float(_FIRST_PATIENCE))

    def advance(self, steps: int, hint: Assignment | None = None, keep: int = 1) -> list[Candidate]:
        """Take `steps` steps, rounded up to a multiple of `trips`.

        Returns the best assignment that each of the `keep` best candidates met, best first.

        A candidate that has stalled starts again: near `hint` half of the time, and otherwise at random.
        """
        self._restart_stalled(hint)
        calls = math.ceil(steps / self.trips)
        for _ in range(calls):
            self.batch = descend(self.matrix, self.batch, self.rates, self.trips, self._objective)
        *found, reset = leaders(self.batch.best, self.batch.fewest, keep)
        assignments, counts, fewest = jax.device_get((*found, self.batch.fewest))
        self.batch = self.batch._replace(fewest=reset)
        self._stalled = np.where(fewest < self._record, 0, self._stalled + calls * self.trips)
        self._record = np.minimum(fewest, self._record)
        return [
            Candidate(assignment > 0, (np.abs(assignment) - 1).astype(np.float16), int(unsatisfied))
            for assignment, unsatisfied in zip(assignments[:, : self._variable_count], counts, strict=True)
        ]

    def _restart_stalled(self, hint: Assignment | None) -> None:
        chosen = self._stalled > self._patience
        if not chosen.any():
            return
        centre = np.zeros(len(self.batch.position), np.float32)
        if hint is not None:
            centre[: self._variable_count] = np.where(hint, 1, -1)
        attraction = np.float32(_HINT_ATTRACTION) * (self._rng.random(self.size) < 0.5)
        self.batch = restart(self.batch, chosen, centre, attraction, int(self._rng.integers(2**31)))
        self._record[chosen], self._stalled[chosen] = np.inf, 0
        self._patience[chosen] *= _PATIENCE_GROWTH
