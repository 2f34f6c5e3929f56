"""The workers of the parallel search. Each solves for a slice, and swaps learnt clauses between slices."""

from __future__ import annotations

import itertools
import time
import uuid
import weakref
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pysat.solvers import Cadical300

from hybrid.sat import native
from hybrid.sat.cdcl import Background, KissatSearch, Refuted, Tuning, assignment_from, take_proof
from hybrid.sat.cubes import Cube
from hybrid.sat.formula import Assignment, Formula
from hybrid.sat.pacing import KISSAT_WEIGHT, SLICE_SECONDS, cdcl_weight

# The options behind CaDiCaL's own --sat, its defaults, and variations. Each slice would leave the stable mode that has
# most to gain from a long stay, so half of the workers keep to it.
_OPTIONS: tuple[dict[str, int], ...] = (
    {"stabilizeonly": 1, "elimeffort": 10, "subsumeeffort": 60},
    {},
    {"stabilizeonly": 1, "phase": 0},
    {"stabilize": 0, "walk": 0},
    {"stabilizeonly": 1, "elim": 0},
    {"phase": 0, "target": 2, "chrono": 0},
)
_FIRST_CONFLICTS = 500
SHORT = 8
"""A learnt clause of up to this many literals is always looked at for sharing."""
_LONGEST = 60


@dataclass(frozen=True)
class Plan:
    """What the workers and the exchange agree on."""

    workers: int
    """Those that share clauses."""
    seed: int = 0
    assumed: int = 0
    """The formula's last clauses are this many assumptions."""
    with_proof: bool = False
    shares: bool = True
    cubes_after: float = 200_000
    """Conflicts in all, after which the search is split into cubes. So few workers share for longer than many."""
    most_conflicts: int = 1_000_000
    """In one slice."""
    kissats: int = 0
    """Further workers, numbered after those, which search alone."""

    @classmethod
    def for_cores(cls, cores: int, seed: int = 0, assumed: int = 0, with_proof: bool = False) -> Plan:
        """Kissat is the stronger solver alone, so it gets a core that has no other to share with, and one in eight."""
        kissats = 0 if assumed or with_proof or native.problem() else 1 if cores == 1 else cores // 8
        return cls(cores - kissats, seed, assumed, with_proof, kissats=kissats)

    @property
    def slice_seconds(self) -> float:
        """Each slice restarts CaDiCaL's schedule of modes, and costs the driver a call."""
        return 0.5 if self.workers == 1 else max(0.15, 0.004 * self.workers)

    @property
    def literals_per_second(self) -> float:
        """What one worker may share. Together they share more as they grow in number, but not in proportion."""
        return float(min(25_000 * self.workers**0.5, 120_000) / self.workers)


@dataclass(frozen=True, eq=False)
class Report:
    """What a worker achieved in one slice."""

    worker: int
    life: str = ""
    """Names the solver, since a worker that is replaced starts again."""
    serial: int = 0
    conflicts: int = 0
    learnt: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """Its shortest new clauses, with a 0 after each."""
    core: tuple[int, ...] | None = None
    """Assumptions, and literals of its cube, that no model has all of."""
    proof: bytes = b""
    exchange: str = ""


@dataclass(frozen=True, eq=False)
class Board:
    """What the exchange tells all workers. Only its latest value is kept, so it repeats the recent clauses."""

    buffers: tuple[tuple[int, int, NDArray[np.int32]], ...] = ()
    """Each has a rising number, the worker that it came from, and clauses with a 0 after each."""
    cubes: dict[int, Cube] = field(default_factory=dict)
    exchange: str = ""
    """Names the exchange. One that has been replaced knows nothing of earlier lemmas, so the workers start again."""


def split(terminated: Iterable[int]) -> list[list[int]]:
    return [list(clause) for is_clause, clause in itertools.groupby(terminated, bool) if is_clause]


def join(clauses: Iterable[Iterable[int]]) -> NDArray[np.int32]:
    return np.array([literal for clause in clauses for literal in (*clause, 0)], np.int32)


class Worker:
    def __init__(self, formula: Formula, number: int, plan: Plan) -> None:
        self._number, self._plan, self._variables = number, plan, formula.variable_count
        self._life, self._serials = uuid.uuid4().hex, itertools.count()
        self._solver = solver = Cadical300(with_proof=plan.with_proof)
        turn, kind = divmod(number, len(_OPTIONS))
        # Lucky phases would be tried again in every slice.
        solver.configure({**_OPTIONS[kind], "seed": (plan.seed + number) % 2**30, "lucky": 0})
        solver.configure({"shuffle": 1, "shufflerandom": 1} if turn else {})
        base, self._assumptions = formula.without_units(plan.assumed)
        solver.append_formula(base.clauses())
        self._port = None if native.problem() else native.Port(solver, SHORT)
        self._budget, self._conflicts = min(_FIRST_CONFLICTS, plan.most_conflicts), 0
        self._seen = -1
        self._refuted: list[set[int]] = []
        self.imported = 0
        self.weight = cdcl_weight(0)

    def advance(self, board: Board) -> Report | Assignment:
        began, solver = time.thread_time(), self._solver
        self._import(board)
        solver.conf_budget(self._budget)
        satisfiable = solver.solve_limited([*self._assumptions, *self._cube(board)])
        if satisfiable:
            return assignment_from(solver.get_model(), self._variables)
        core = None if satisfiable is None else tuple(solver.get_core() or ())
        seconds = time.thread_time() - began + 1e-6
        if core is None:
            budget = self._budget * min(2, self._plan.slice_seconds / seconds)
            self._budget = min(max(int(budget), 100), self._plan.most_conflicts)
        else:
            self._refuted.append(set(core))
        before, self._conflicts = self._conflicts, solver.accum_stats()["conflicts"]
        conflicts, proof = self._conflicts - before, take_proof(solver) if self._plan.with_proof else b""
        learnt = self._export(conflicts, max(seconds * self._plan.literals_per_second, 100))
        return Report(self._number, self._life, next(self._serials), conflicts, learnt, core, proof, board.exchange)

    def _cube(self, board: Board) -> Cube:
        """Assuming an eliminated variable would bring back clauses that the proof has deleted, so those are left out.

        Until the exchange has dealt the next cube, a worker that has refuted its own searches the whole formula.
        """
        cube = board.cubes.get(self._number, ())
        known = {*cube, *self._assumptions}
        if not self._port or any(core <= known for core in self._refuted):
            return ()
        return tuple(itertools.filterfalse(self._port.is_eliminated, cube))

    def _import(self, board: Board) -> None:
        fresh = [clauses for number, author, clauses in board.buffers if number > self._seen and author != self._number]
        self._seen = board.buffers[-1][0] if board.buffers else self._seen
        if fresh and self._port:
            self._port.add_learnt(clauses := split(np.concatenate(fresh).tolist()))
            self.imported += len(clauses)

    def _export(self, conflicts: int, quota: float) -> NDArray[np.int32]:
        """The shortest clauses that fit the quota. The limit on their length follows what there is room for."""
        if not self._port:
            return join(())
        clauses, longest = sorted(split(self._port.learnt), key=len), self._port.longest
        self._port.learnt.clear()
        lengths = np.array([len(clause) for clause in clauses], np.int32)
        self.weight = cdcl_weight(int(np.count_nonzero(lengths <= SHORT)) / max(conflicts, 1))
        if self._plan.workers == 1:
            return join(())
        count = int(np.searchsorted(np.cumsum(lengths), quota, "right"))
        longest.value = max(SHORT, min(lengths[count] if count < len(lengths) else longest.value + 4, _LONGEST))
        return join(clauses[:count])


class KissatWorker:
    """Kissat cannot pause. So its thread yields to all others, and a slice only keeps a core free for it."""

    imported, weight = 0, KISSAT_WEIGHT

    def __init__(self, formula: Formula, number: int, plan: Plan) -> None:
        tuning = Tuning(plan.seed + 1 + number, "sat" if (number - plan.workers) % 2 else "default")
        self._number, self._started = number, Background(KissatSearch(formula, tuning), yields=True).__enter__()
        weakref.finalize(self, self._started.search.stop)

    def advance(self, board: Board) -> Report | Assignment | None:
        if not wait([self._started.answer], 2 * SLICE_SECONDS).done:
            return None
        answer = self._started.answer.result()
        return Report(self._number, core=(), exchange=board.exchange) if isinstance(answer, Refuted) else answer
