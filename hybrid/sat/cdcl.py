"""Complete solvers that run to their end in one call: Kissat, and CaDiCaL where Kissat cannot do what is asked."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pysolvers  # type: ignore[import-not-found]
from pysat.solvers import Cadical300, Kissat404

from hybrid.errors import UsageError
from hybrid.sat import native
from hybrid.sat.answer import Model, Verdict
from hybrid.sat.formula import Assignment, Formula

PROOF = "cdcl.drat"
_CLAUSES_AT_ONCE = 20_000
# The options behind Kissat's own --sat and --unsat.
_BIASES: dict[str, dict[str, int]] = {"default": {}, "sat": {"target": 2, "restartint": 50}, "unsat": {"stable": 0}}


@dataclass(frozen=True)
class Refuted:
    core: tuple[int, ...] | None = None
    """The assumptions that were needed, if the solver can tell."""


Answer = Assignment | Refuted | None
"""None if the solver was stopped, or met its limit."""


def verdict_of(formula: Formula, answer: Answer, proof: str | None = None) -> Verdict | None:
    if isinstance(answer, Refuted):
        return Verdict(None, proof, None if answer.core is None else tuple(formula.named(answer.core)))
    return None if answer is None else Verdict(Model.checked(formula, answer))


@dataclass(frozen=True)
class Tuning:
    """Kissat's options."""

    seed: int = 0
    bias: Literal["default", "sat", "unsat"] = "default"
    conflicts: int | None = None


class Search:
    """One call of one solver. Another thread may `stop` it."""

    def __init__(self) -> None:
        self.loaded = threading.Event()
        self._is_stopped = False
        self._running: Any = None
        self._lock = threading.Lock()

    def run(self) -> Answer:
        raise NotImplementedError

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._running:
                native.terminate(self._running)

    def _load(self, solver: Any, formula: Formula) -> None:
        clauses = formula.clauses()
        while not self._is_stopped and (some := list(itertools.islice(clauses, _CLAUSES_AT_ONCE))):
            solver.append_formula(some)

    def _solve(self, solver: Any, assumptions: Sequence[int] = ()) -> bool | None:
        self.loaded.set()
        if native.problem():
            answer: bool | None = solver.solve_limited(list(assumptions))
            return answer
        with self._lock:
            if self._is_stopped:
                return None
            self._running = solver
        try:
            return native.solve(solver, assumptions)
        finally:
            with self._lock:
                self._running = None


class KissatSearch(Search):
    """With the default tuning, this is stock Kissat on the clauses as given. Its proof is binary DRAT."""

    def __init__(self, formula: Formula, tuning: Tuning, proof: Path | None = None) -> None:
        super().__init__()
        self._formula, self._tuning, self._proof = formula, tuning, proof

    def run(self) -> Answer:
        tuning = self._tuning
        # Kissat aborts the process on a second solve, so each formula gets a fresh one.
        with Kissat404() as solver, contextlib.ExitStack() as stack:
            if not native.problem():
                native.set_options(solver, {"seed": tuning.seed % 2**31, **_BIASES[tuning.bias]})
            elif tuning.bias != "default":
                raise UsageError(f"--{tuning.bias} cannot be passed to Kissat: {native.problem()}")
            if tuning.conflicts is not None:
                solver.conf_budget(tuning.conflicts)
            if self._proof:
                stack.enter_context(native.tracing(solver, self._proof))
            self._load(solver, self._formula)
            if satisfiable := self._solve(solver):
                return assignment_from(solver.get_model(), self._formula.variable_count)
            return None if satisfiable is None else Refuted()


class CadicalSearch(Search):
    """Adds `formula`'s clauses to `solver`, and solves under assumptions. A proof needs a solver that keeps one."""

    def __init__(
        self,
        solver: Cadical300,
        variables: int,
        assumptions: Sequence[int] = (),
        formula: Formula | None = None,
        proof: Path | None = None,
    ) -> None:
        super().__init__()
        self._solver, self._variables, self._assumptions = solver, variables, assumptions
        self._formula, self._proof = formula, proof

    def run(self) -> Answer:
        if self._formula:
            self._load(self._solver, self._formula)
        if satisfiable := self._solve(self._solver, self._assumptions):
            return assignment_from(self._solver.get_model(), self._variables)
        if satisfiable is None:
            return None
        if self._proof:
            self._proof.write_bytes(take_proof(self._solver))
        return Refuted(tuple(self._solver.get_core() or ()))


def search_for(formula: Formula, assumed: int, tuning: Tuning, proof: Path | None) -> Search:
    """The last `assumed` clauses are assumptions, which Kissat could only take as units and so give no core."""
    if not (assumed or (proof and native.problem())):
        return KissatSearch(formula, tuning, proof)
    solver = Cadical300(with_proof=bool(proof))
    solver.configure({"seed": tuning.seed % 2**30})
    base, assumptions = formula.without_units(assumed)
    return CadicalSearch(solver, formula.variable_count, assumptions, base, proof)


_in_background: weakref.WeakValueDictionary[int, Background] = weakref.WeakValueDictionary()


class Background:
    """A search on a thread of this process, for the length of a `with` block. It costs no start-up."""

    def __init__(self, search: Search, yields: bool = False) -> None:
        self.search, self._yields = search, yields
        self.answer: Future[Answer] = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)
        _in_background[id(self)] = self

    def __enter__(self) -> Background:
        self._thread.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.search.stop()
        self._thread.join()

    def __reduce__(self) -> tuple[Any, ...]:
        """A stage is copied even to a thread, and its copy must follow the same search."""
        return _find, (id(self),)

    def _run(self) -> None:
        if self._yields and sys.platform == "linux":
            # There each thread has a priority of its own.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        try:
            self.answer.set_result(self.search.run())
        except Exception as error:  # noqa: BLE001 - Whoever waits for the answer raises it.
            self.answer.set_exception(error)
        self.search.loaded.set()


def _find(key: int) -> Background:
    return _in_background[key]


def take_proof(solver: Cadical300) -> bytes:
    """The binary DRAT that a solver has written since the last time. `get_proof` would decode it byte by byte."""
    pysolvers.flushpr(solver.prfp)
    with io.FileIO(solver.prfile.fileno(), "r+", closefd=False) as file:
        file.seek(0)
        steps = file.readall()
        file.seek(0)
        file.truncate()
    if steps[-1:].strip(b"\0") or (not native.problem() and native.has_lost_proof(solver)):
        raise OSError(f"CaDiCaL could not write all of its proof to {tempfile.gettempdir()}; is that disk full?")
    return steps


def assignment_from(model: list[int], variable_count: int) -> Assignment:
    """python-sat's models are in order, and stop at the highest variable that the solver saw."""
    values = np.zeros(variable_count, np.bool_)
    values[: len(model)] = np.fromiter(model, np.int32, len(model)) > 0
    return values
