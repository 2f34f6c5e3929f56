"""A formula in conjunctive normal form, held in flat arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import UsageError
from hybrid.pipelines import stored_as

MAX_VARIABLE = 50_000_000
MAX_CLAUSES = 100_000_000
MAX_LITERALS = 400_000_000

Assignment = NDArray[np.bool_]
"""One truth value for each variable that a formula uses: entry i belongs to its variable i + 1."""

_CLAUSES_AT_ONCE = 1 << 16
_PROPAGATION_ROUNDS = 16


@stored_as("hybrid.sat.formula:Formula")
@dataclass(frozen=True, eq=False)
class Formula:
    """Clauses in their given order, over variables renumbered 1..n so that memory follows the formula's size."""

    literals: NDArray[np.int32]
    starts: NDArray[np.int32]
    """Clause i is `literals[starts[i]:starts[i + 1]]`."""
    names: NDArray[np.int32]
    """The user's number for each variable, ascending."""
    declared: int
    """A model lists the user's variables 1..declared, used or not."""

    @classmethod
    def from_terminated(cls, numbers: NDArray[np.int32], declared: int = 0) -> Formula:
        """Build from DIMACS numbers: literals, with a 0 after each clause."""
        ends = np.flatnonzero(numbers == 0).astype(np.int32)
        starts = np.zeros(len(ends) + 1, np.int32)
        starts[1:] = ends - np.arange(len(ends), dtype=np.int32)
        literals, names = _renumber(numbers[numbers != 0])
        return cls(literals, starts, names, max(declared, int(names.max(initial=0))))

    @classmethod
    def from_clauses(cls, clauses: Iterable[Iterable[int]], declared: int = 0) -> Formula:
        numbers: list[int] = []
        for index, clause in enumerate(clauses, 1):
            numbers += checked_literals(clause, f"clause {index}")
            numbers.append(0)
        return cls.from_terminated(np.array(numbers, np.int32), declared)

    @property
    def variable_count(self) -> int:
        return len(self.names)

    @property
    def clause_count(self) -> int:
        return len(self.starts) - 1

    @property
    def widths(self) -> NDArray[np.int32]:
        return np.diff(self.starts)

    def clauses(self) -> Iterator[list[int]]:
        """Each clause as Python integers, which is all that python-sat accepts."""
        for first in range(0, self.clause_count, _CLAUSES_AT_ONCE):
            starts = self.starts[first : first + _CLAUSES_AT_ONCE + 1]
            literals = self.literals[starts[0] : starts[-1]].tolist()
            for start, end in itertools.pairwise((starts - starts[0]).tolist()):
                yield literals[start:end]

    def with_units(self, units: list[int]) -> Formula:
        """This formula and one unit clause for each of `units`, which are in the user's numbering."""
        if not units:
            return self
        own = self.names[np.abs(self.literals) - 1] * np.sign(self.literals)
        literals, names = _renumber(np.concatenate([own, np.array(units, np.int32)]))
        starts = np.concatenate([self.starts, self.starts[-1] + np.arange(1, len(units) + 1, dtype=np.int32)])
        return Formula(literals, starts, names, max(self.declared, int(names[-1])))

    def without_units(self, count: int) -> tuple[Formula, list[int]]:
        """Take back the last `count` units, as literals in this formula's own numbering."""
        end = len(self.literals) - count
        base = Formula(self.literals[:end], self.starts[: len(self.starts) - count], self.names, self.declared)
        return base, self.literals[end:].tolist()

    def with_clauses(self, clauses: list[list[int]]) -> Formula:
        """Other clauses over this formula's variables, in its own numbering."""
        starts = np.cumsum([0, *map(len, clauses)], dtype=np.int32)
        literals = np.fromiter(itertools.chain.from_iterable(clauses), np.int32, starts[-1])
        return Formula(literals, starts, self.names, self.declared)

    def named(self, literals: Iterable[int]) -> list[int]:
        """In the user's numbering."""
        return [int(self.names[abs(literal) - 1]) * (1 if literal > 0 else -1) for literal in literals]

    def count_unsatisfied(self, values: Assignment) -> int:
        true = values[np.abs(self.literals) - 1] == (self.literals > 0)
        return int(np.count_nonzero(self._count_by_clause(true) == 0))

    def simplified(self) -> Formula:
        """An equivalent formula with no repeated literal or tautology, and with unit clauses propagated.

        Incomplete searches count true literals, which repeats would upset. Units stay as clauses, so the variables
        and the models are unchanged. Propagation stops after a few rounds because each one reads the whole formula.
        """
        owner = np.repeat(np.arange(self.clause_count, dtype=np.int64), self.widths)
        keys = np.sort((owner << 32) | literal_codes(self.literals))
        codes = (keys & 0xFFFFFFFF).astype(np.int32)
        ordered = Formula(((codes >> 1) + 1) * (1 - 2 * (codes & 1)), self.starts, self.names, self.declared)
        change = np.concatenate([np.full(min(1, len(keys)), -1), keys[1:] ^ keys[:-1]])
        formula = ordered._select(ordered._count_by_clause(change == 1) == 0, change != 0)
        for _ in range(_PROPAGATION_ROUNDS):
            propagated = formula._propagate()
            if len(propagated.literals) == len(formula.literals) or not propagated.widths.all():
                break
            formula = propagated
        return formula

    def _propagate(self) -> Formula:
        is_unit = self.widths == 1
        if not is_unit.any():
            return self
        codes = literal_codes(self.literals)
        holds = np.zeros(2 * self.variable_count, np.bool_)
        holds[codes[self.starts[:-1][is_unit]]] = True
        return self._select(is_unit | (self._count_by_clause(holds[codes]) == 0), ~holds[codes ^ 1])

    def _select(self, clauses: NDArray[np.bool_], literals: NDArray[np.bool_]) -> Formula:
        kept = literals & np.repeat(clauses, self.widths)
        starts = np.zeros(np.count_nonzero(clauses) + 1, np.int32)
        np.cumsum(self._count_by_clause(kept)[clauses], out=starts[1:])
        return Formula(self.literals[kept], starts, self.names, self.declared)

    def _count_by_clause(self, marked: NDArray[np.bool_]) -> NDArray[np.int32]:
        running = np.zeros(len(marked) + 1, np.int32)
        np.cumsum(marked, out=running[1:])
        return np.diff(running[self.starts])


def literal_codes(literals: NDArray[np.int32]) -> NDArray[np.int32]:
    """Literals as array indices: 2i for variable i + 1 and 2i + 1 for its negation."""
    codes: NDArray[np.int32] = 2 * (np.abs(literals) - 1) + (literals < 0)
    return codes


def checked_literals(literals: Iterable[int], place: str) -> list[int]:
    """Literals given in Python as plain integers, or a UsageError that names `place`."""
    try:
        checked = [operator.index(literal) for literal in literals]
    except TypeError:
        raise UsageError(f"{place} is {literals!r:.60}; expected a list of integers such as [1, -2]") from None
    if 0 in checked:
        raise UsageError(f"{place} holds 0, which is not a literal; leave out the 0 that ends a DIMACS clause")
    if checked and (largest := max(map(abs, checked))) > MAX_VARIABLE:
        raise UsageError(f"{place} holds variable {largest}, past the limit of {MAX_VARIABLE:,}; renumber them")
    return checked


def _renumber(literals: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    variables = np.abs(literals)
    largest = int(variables.max(initial=0))
    if largest > 4 * len(literals):
        names, index = np.unique(variables, return_inverse=True)
        return ((index + 1) * np.sign(literals)).astype(np.int32), names
    used = np.zeros(largest + 1, np.bool_)
    used[variables] = True
    names = np.flatnonzero(used).astype(np.int32)
    if len(names) == largest:
        return literals, names
    return np.cumsum(used, dtype=np.int32)[variables] * np.sign(literals), names
