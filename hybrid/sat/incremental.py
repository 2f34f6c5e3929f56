"""An incremental solver with python-sat's interface."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterable
from concurrent.futures import wait
from typing import Any, Self

import numpy as np
from pysat.solvers import Cadical300

from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import build_config
from hybrid.sat import native
from hybrid.sat.cdcl import Answer, Background, CadicalSearch, Refuted, assignment_from
from hybrid.sat.config import SatConfig
from hybrid.sat.formula import Assignment, Formula, checked_literals
from hybrid.sat.solver import clauses_of, solve_formula

_ALONE_SECONDS = 0.5
# A thread costs an easy call more than its search does. So a few conflicts come first, fewer in a large formula.
_FIRST_CONFLICTS, _FIRST_WORK = 5000, 5 * 10**7
_SETTINGS = {"timeout", "lanes", "seed", "cpus", "gpus", "address", "executor", "objective", "kernels"}


class Solver:
    """Solve a growing formula again and again, under changing assumptions.

    CaDiCaL answers in this process, and keeps what it learns. The other lanes join a call that lasts half a second.

    Args:
        bootstrap_with: Clauses, or a pysat formula, to start with.
        options: `timeout` for each call, `lanes`, `seed`, `cpus`, `gpus` and `address`, as for `hybrid run sat`.

    >>> with Solver([[1, 2], [-1, 3]]) as solver:
    ...     solver.add_clause([-2])
    ...     print(solver.solve(), solver.get_model())
    ...     print(solver.solve(assumptions=[4, -3]), solver.get_core())
    True [1, -2, 3]
    False [-3]
    """

    def __init__(self, bootstrap_with: Iterable[Iterable[int]] | None = None, **options: Any) -> None:
        self._config = build_config(SatConfig, {"quiet": True, **options})
        for name in options.keys() - _SETTINGS:
            raise UsageError(f"Solver takes no {name}; its settings are {', '.join(sorted(_SETTINGS))}")
        if self._config.lanes is not None and "cdcl" not in self._config.lanes:
            raise UsageError("Solver's own CaDiCaL is the cdcl lane: add cdcl to lanes")
        self._cadical: Cadical300 | None = Cadical300()
        self._cadical.configure({"seed": self._config.seed % 2**30})
        self._own: dict[int, int] = {}
        """Variables are numbered as they come, since one clause on variable 5,000,000 would cost CaDiCaL 1 GB."""
        self._names = array("i", [0])
        self._highest = 0
        self._numbers, self._starts = array("q"), array("q")
        """The clauses in that numbering, with a 0 after each, and where each one starts."""
        self._model: tuple[Assignment, list[int], int] | None = None
        """The values and the assumptions in that numbering, and how many clauses they are for."""
        self._core: list[int] | None = None
        self.append_formula(() if bootstrap_with is None else bootstrap_with)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.delete()

    def delete(self) -> None:
        """Free the solver's memory. It cannot be used again."""
        self._cadical, self._numbers, self._model = None, array("q"), None

    def add_clause(self, clause: Iterable[int]) -> None:
        """Add a clause, as integers with no closing 0."""
        literals = self._translated(clause, f"clause {len(self._starts) + 1}")
        self._solver.add_clause(literals)
        literals.append(0)
        self._starts.append(len(self._numbers))
        self._numbers.extend(literals)

    def append_formula(self, formula: Iterable[Iterable[int]]) -> None:
        """Add clauses, or a pysat formula."""
        clauses, declared = clauses_of(formula)
        self._highest = max(self._highest, declared)
        for clause in clauses:
            self.add_clause(clause)

    def nof_vars(self) -> int:
        """The highest variable so far."""
        return self._highest

    def nof_clauses(self) -> int:
        """How many have been added."""
        return len(self._starts)

    def solve(self, assumptions: Iterable[int] = ()) -> bool:
        """Whether the clauses can be satisfied with every one of `assumptions` true.

        Raises:
            TimeoutError: `timeout` has passed. The solver can still be used.
        """
        began, assumed = time.monotonic(), self._translated(assumptions, "assumptions")
        self._model = self._core = answer = None
        # A stop that came just too late for the last call ends this one at once, with no answer.
        while answer is None:
            answer = self._search(assumed, began)
        if isinstance(answer, Refuted):
            self._core = [self._names[abs(own)] * (1 if own > 0 else -1) for own in answer.core or ()]
            return False
        self._model = answer, assumed, len(self._starts)
        return True

    def get_model(self) -> list[int] | None:
        """After True: a literal for each variable up to the highest. It has been checked against the clauses."""
        if not self._model:
            return None
        values, assumed, length = self._model
        is_true, zero = np.concatenate([~values[::-1], [False], values]), len(values)
        starts = np.frombuffer(self._starts, np.int64)
        numbers = np.frombuffer(self._numbers, np.int64, starts[length] if length < len(starts) else -1)
        counts = np.cumsum(is_true.take(numbers + zero), dtype=np.int32)
        ends = np.append(starts[1:length], len(numbers))[:length] - 1
        if not (np.diff(counts[ends], prepend=0).all() and all(is_true[zero + own] for own in assumed)):
            raise HybridError("a search gave a model that fails a clause; please report this formula")
        model = -np.arange(1, self._highest + 1)
        true = np.frombuffer(self._names, np.int32)[1 : len(values) + 1][values]
        model[true - 1] = true
        literals: list[int] = model.tolist()
        return literals

    def get_core(self) -> list[int] | None:
        """After False: assumptions that cannot all hold. As in python-sat, None if it needed none."""
        return self._core or None

    @property
    def _solver(self) -> Cadical300:
        if self._cadical is None:
            raise UsageError("this Solver has been deleted; make another")
        return self._cadical

    def _translated(self, literals: Iterable[int], place: str) -> list[int]:
        checked, own = checked_literals(literals, place), self._own
        for literal in checked:
            if literal not in own:
                own[abs(literal)], own[-abs(literal)] = len(self._names), -len(self._names)
                self._names.append(abs(literal))
                self._highest = max(self._highest, abs(literal))
        return [own[literal] for literal in checked]

    def _search(self, assumed: list[int], began: float) -> Answer:
        search = CadicalSearch(self._solver, len(self._names) - 1, assumed)
        self._solver.conf_budget(min(_FIRST_CONFLICTS, 1 + _FIRST_WORK // (len(self._numbers) + 1)))
        if (answer := search.run()) is not None:
            return answer
        if native.problem():
            return self._race(assumed, began, None)
        with Background(search) as started:
            if wait([started.answer], min(_ALONE_SECONDS, self._config.timeout or _ALONE_SECONDS)).done:
                return started.answer.result()
            return self._race(assumed, began, started)

    def _race(self, assumed: list[int], began: float, started: Background | None) -> Answer:
        # Every variable is named, so that the race numbers them as this solver does.
        variables = np.arange(1, len(self._names), dtype=np.int32)
        numbers = np.array(self._numbers, np.int32)
        literals = np.append(numbers[numbers != 0], assumed)
        starts = np.append(self._starts - np.arange(len(self._starts)), len(literals) + np.arange(-len(assumed), 1))
        formula = Formula(literals.astype(np.int32), starts.astype(np.int32), variables, len(variables))
        result = solve_formula(self._config, formula, assumed, began, started=started)
        if result.status == "UNKNOWN":
            if not self._config.timeout or time.monotonic() - began < self._config.timeout:
                return None
            raise TimeoutError(f"no answer within {self._config.timeout:g} s")
        if result.core is not None:
            return Refuted(tuple(result.core))
        return assignment_from(result.model or [], len(variables))
