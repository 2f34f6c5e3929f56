"""Answers, and the competition's output format."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import HybridError
from hybrid.pipelines import stored_as
from hybrid.sat.formula import Assignment, Formula

Status = Literal["SAT", "UNSAT", "UNKNOWN", "ERROR"]

_STATUS_LINES = {"SAT": "s SATISFIABLE", "UNSAT": "s UNSATISFIABLE"}
_LITERALS_PER_LINE = 20
_LITERALS_AT_ONCE = 1000 * _LITERALS_PER_LINE


@stored_as("hybrid.sat.answer:Model")
@dataclass(frozen=True, eq=False)
class Model:
    """Values for the user's variables 1..declared. Only the true ones are listed, so unused ones cost nothing."""

    true: NDArray[np.int32]
    declared: int

    @classmethod
    def checked(cls, formula: Formula, values: Assignment) -> Model:
        """The model that `values` gives, once it has passed every clause of `formula`."""
        if unsatisfied := formula.count_unsatisfied(values):
            raise HybridError(f"a search gave a model that fails {unsatisfied} clauses; please report this formula")
        return cls(formula.names[values], formula.declared)

    def chunks(self) -> Iterator[list[int]]:
        """The model's literals, a part at a time."""
        firsts = range(1, self.declared + 1 + _LITERALS_AT_ONCE, _LITERALS_AT_ONCE)
        cuts = np.searchsorted(self.true, firsts)
        for first, start, end in zip(firsts, cuts, cuts[1:], strict=False):
            literals = -np.arange(first, min(first + _LITERALS_AT_ONCE, self.declared + 1))
            literals[self.true[start:end] - first] *= -1
            yield literals.tolist()


@stored_as("hybrid.sat.answer:Verdict")
@dataclass(frozen=True, eq=False)
class Verdict:
    """A lane's answer, which ends the race: a model, or None for UNSAT, with the name of any proof file."""

    model: Model | None
    proof: str | None = None
    core: tuple[int, ...] | None = None
    """The assumptions that a refutation needed, if the lane can tell."""


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome for one formula. The status is ERROR only in a run of several files."""

    status: Status
    seconds: float
    found_by: str | None = None
    """The lane that answered."""
    file: str | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    assignment: Model | None = None
    core: list[int] | None = None
    """If the status is UNSAT: assumptions that cannot all hold. It need not be the smallest such set."""

    @functools.cached_property
    def model(self) -> list[int] | None:
        """One literal for each variable from 1 to the highest declared or used, or None unless the status is SAT."""
        return [literal for chunk in self.assignment.chunks() for literal in chunk] if self.assignment else None

    def competition_output(self, comments: bool = True, model: bool = True) -> Iterator[str]:
        """The `c`, `s` and `v` lines, several at a time."""
        if self.found_by and comments:
            yield f"c found by {self.found_by} in {self.seconds:.2f} s\n"
        yield _STATUS_LINES.get(self.status, "s UNKNOWN") + "\n"
        if self.assignment and model:
            for chunk in self.assignment.chunks():
                lines = (
                    chunk[start : start + _LITERALS_PER_LINE] for start in range(0, len(chunk), _LITERALS_PER_LINE)
                )
                yield "".join(f"v {' '.join(map(str, line))}\n" for line in lines)
            yield "v 0\n"

    def _repr_html_(self) -> str:
        from hybrid.sat.report import answer_html

        model = self.assignment
        return answer_html(vars(self), next(model.chunks(), None) if model else None, model.declared if model else None)


class Results(list[Result]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        from hybrid.sat.report import answers_html

        return answers_html([vars(result) for result in self])
