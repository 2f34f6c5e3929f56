"""What the incomplete searches hand to each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.sat.formula import Assignment


@dataclass(frozen=True, eq=False)
class Candidate:
    """An assignment that may leave clauses unsatisfied. `confidence` is in [0, 1] for each variable."""

    values: Assignment
    confidence: NDArray[np.float16]
    unsatisfied: int

    @classmethod
    def without_confidence(cls, values: Assignment, unsatisfied: int) -> Candidate:
        return cls(values, np.zeros(len(values), np.float16), unsatisfied)


def quality(candidate: Candidate) -> float:
    """The score by which queues and feedback keep the best."""
    return -candidate.unsatisfied
