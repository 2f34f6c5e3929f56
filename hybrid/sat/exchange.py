"""The hub of the parallel search. It passes learnt clauses on, deals cubes, and joins the workers' proofs into one.

The order in which it hears of lemmas is one in which they can be checked, since no worker gets another's clause
except from here.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybrid.sat import drat
from hybrid.sat.cdcl import Refuted
from hybrid.sat.cubes import Cubes
from hybrid.sat.formula import Formula
from hybrid.sat.simplify import simplify
from hybrid.sat.worker import Board, Plan, Report, join, split

_SLICES_KEPT = 4
_MOST_REMEMBERED = 500_000
_DEEPEST = 12


class Exchange:
    """`formula` is the simplified one that the workers must be given."""

    def __init__(self, original: Formula, plan: Plan, proof: Path | None = None) -> None:
        self._plan, self._proof, self._numbers = plan, proof, itertools.count()
        self._name = uuid.uuid4().hex
        self.formula, steps = simplify(original, plan.assumed, plan.with_proof)
        self._assumptions = set(self.formula.without_units(plan.assumed)[1])
        self._buffers: deque[tuple[int, int, NDArray[np.int32]]] = deque(maxlen=_SLICES_KEPT * plan.workers)
        self._passed_on: set[frozenset[int]] = set()
        self._serials: Counter[str] = Counter()
        self._activity = np.zeros(original.variable_count + 1)
        self._blamed: set[int] = set()
        """The assumptions that the refutations of cubes have needed."""
        self._needed: set[int] = set()
        """Clauses that several workers hold, which none may delete from the proof."""
        self.cubes: Cubes | None = None
        self.conflicts = self.shared = 0
        self.refuted = None if self.formula.widths.all() else Refuted(())
        if proof:
            self._needed.update(drat.fingerprints(self.formula.literals, self.formula.starts).tolist())
            proof.write_bytes(drat.without_deletions(steps, self._needed))

    @property
    def board(self) -> Board:
        return Board(tuple(self._buffers), dict(self.cubes.dealt) if self.cubes else {}, self._name)

    def hear(self, report: Report) -> None:
        if self.refuted or report.exchange != self._name:
            return
        # After a report that was lost, the lemmas of that solver could not be checked.
        if self._proof and report.serial != self._serials[report.life]:
            return
        self._serials[report.life] += 1
        self.conflicts += report.conflicts
        learnt = split(report.learnt.tolist())
        refuting = [] if report.core is None else [[-literal for literal in report.core]]
        if self._proof:
            held = self.formula.with_clauses([*learnt, *refuting])
            self._needed.update(drat.fingerprints(held.literals, held.starts).tolist())
            self._prove(drat.without_deletions(report.proof, self._needed) + drat.additions(refuting))
        if report.core is not None:
            self._close(report.core)
        if self._plan.shares:
            self._pass_on(report.worker, [*filter(None, refuting), *learnt])
        if not self.cubes:
            np.add.at(self._activity, np.abs(report.learnt), 1)
            if self._plan.workers > 1 and self.conflicts >= self._plan.cubes_after:
                self._split()
        if self.cubes:
            self.cubes.deal(range(self._plan.workers))

    def _pass_on(self, worker: int, clauses: Iterable[list[int]]) -> None:
        if len(self._passed_on) > _MOST_REMEMBERED:
            self._passed_on.clear()
        if new := dict.fromkeys(clause for clause in map(frozenset, clauses) if clause not in self._passed_on):
            self._passed_on.update(new)
            self._buffers.append((next(self._numbers), worker, join(new)))
            self.shared += len(new)

    def _split(self) -> None:
        """On the variables most met in learnt clauses, into about eight cubes for each worker."""
        self._activity[[0, *map(abs, self._assumptions)]] = 0
        depth = min(math.ceil(math.log2(self._plan.workers)) + 3, _DEEPEST, np.count_nonzero(self._activity))
        if depth:
            self.cubes = Cubes(np.argsort(-self._activity, kind="stable")[:depth].tolist())

    def _close(self, core: tuple[int, ...]) -> None:
        if self._assumptions.issuperset(core):
            self.refuted = Refuted(core)
        elif self.cubes:
            self._blamed.update(self._assumptions.intersection(core))
            self.cubes.close(set(core) - self._assumptions)
            if not self.cubes.open:
                self._prove(drat.additions(self.cubes.lemmas()))
                self.refuted = Refuted(tuple(self._blamed))

    def _prove(self, steps: bytes) -> None:
        if self._proof:
            with self._proof.open("ab") as file:
                file.write(steps)
