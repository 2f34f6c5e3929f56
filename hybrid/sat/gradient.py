"""Batched gradient search on one formula: sizing the batch, restarts, and the candidates that it hands on."""

from __future__ import annotations

import jax
import numpy as np

from hybrid.sat.candidate import Candidate
from hybrid.sat.config import Objective
from hybrid.sat.formula import Assignment, Formula
from hybrid.sat.objectives import Batch, Rates, descend, group_clauses, restart

CPU_BATCH = 8
"""One vector register of candidates. On a CPU, more steps solve sooner than more candidates do."""

_LARGEST_BATCH = 4096
_MEMORY_SHARE = 0.5
_FIRST_PATIENCE = 4000
_PATIENCE_GROWTH = 1.5
_HINT_ATTRACTION = 0.45


def batch_size(variables: int, clauses: int, literals: int, memory: int | None) -> int:
    """The number of candidates, a power of two, that fits in a device's `memory` in bytes (None for a CPU)."""
    if memory is None:
        return CPU_BATCH
    # Weights and their temporaries, one gathered value per literal, and the arrays of `Batch` with theirs.
    per_candidate = 4 * (4 * clauses + literals + 12 * variables)
    # XLA indexes an array with 32 bits.
    fitting = min(int(_MEMORY_SHARE * memory) // per_candidate, 2**31 // max(literals, 2 * variables), _LARGEST_BATCH)
    return 1 << max(0, fitting.bit_length() - 1)


class GradientSearch:
    """Search `formula`, which must be `simplified` and have no empty clause, on JAX's default device."""

    def __init__(
        self, formula: Formula, rng: np.random.Generator, objective: Objective = "product", size: int | None = None
    ) -> None:
        self._variable_count, self._rng, self._objective = formula.variable_count, rng, objective
        variables, groups = group_clauses(formula)
        self._groups = jax.device_put(groups)
        self.size = size or batch_size(
            variables,
            sum(group.shape[1] for group in groups),
            sum(group.size for group in groups),
            (self._groups[0].device.memory_stats() or {}).get("bytes_limit"),
        )
        # A variable's force grows with its number of clauses. The constants were fitted on random 3-, 5- and 7-SAT.
        step = 4.6 * (len(formula.literals) / self._variable_count) ** -0.3 if objective == "product" else 0.05
        spread = np.linspace(0, 1, self.size, dtype=np.float32)
        self._rates = jax.device_put(Rates(step * 1.25 ** (1 - 2 * spread), 0.007 * 2.5**spread))  # type: ignore[arg-type]
        shape = (variables, self.size)
        position = rng.random(shape, np.float32) - 0.5
        velocity, average, best = (np.zeros(shape, np.float32) for _ in range(3))
        weights = tuple(np.ones((group.shape[1], self.size), np.float32) for group in groups)
        arrays = (position, velocity, average, weights, best, np.zeros(self.size, np.float32))
        self._batch = Batch(*jax.device_put(arrays))
        self._record = np.full(self.size, np.inf)
        self._stalled = np.zeros(self.size)
        self._patience = np.full(self.size, float(_FIRST_PATIENCE))

    def advance(self, steps: int, hint: Assignment | None = None, keep: int = 1) -> list[Candidate]:
        """Take `steps` steps, and return the best assignments that the `keep` best candidates met, best first.

        A candidate that has stalled starts again: near `hint` half of the time, and otherwise at random.
        """
        self._restart_stalled(hint)
        self._batch = descend(self._groups, self._batch, self._rates, steps, self._objective)
        fewest = np.array(self._batch.fewest)
        self._stalled = np.where(fewest < self._record, 0, self._stalled + steps)
        self._record = np.minimum(fewest, self._record)
        leaders = np.argsort(fewest, kind="stable")[:keep]
        # A large batch stays on its device. A small one is cheaper to copy than to compile a gather for.
        best = self._batch.best
        columns = np.array(best)[:, leaders] if self.size <= CPU_BATCH else np.array(best[:, leaders])
        return [
            Candidate(column > 0, (np.abs(column) - 1).astype(np.float16), int(unsatisfied))
            for column, unsatisfied in zip(columns[: self._variable_count].T, fewest[leaders], strict=True)
        ]

    def _restart_stalled(self, hint: Assignment | None) -> None:
        chosen = self._stalled > self._patience
        if not chosen.any():
            return
        centre = np.zeros(len(self._batch.position), np.float32)
        if hint is not None:
            centre[: self._variable_count] = np.where(hint, 1, -1)
        attraction = np.float32(_HINT_ATTRACTION) * (self._rng.random(self.size) < 0.5)
        self._batch = restart(self._batch, chosen, centre, attraction, int(self._rng.integers(2**31)))
        self._record[chosen], self._stalled[chosen] = np.inf, 0
        self._patience[chosen] *= _PATIENCE_GROWTH
