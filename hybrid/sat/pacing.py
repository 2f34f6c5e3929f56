"""How long a lane works at a time, and how much of a contended core it deserves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.05
"""Long enough to hide the cost of a call, and short enough that lanes take turns and stop promptly."""

HEAD_START_SECONDS = 0.2
"""Kissat has a formula to itself for this long, in which it answers the easy ones."""

GUIDED_WEIGHT = 0.5
"""Constant, since CDCL learns from every conflict and never stalls. Other lanes' weights follow their progress."""

KISSAT_WEIGHT = 3.0
"""Of a further Kissat, which tells nothing of its progress."""

_FULL_WEIGHT = 4.0
_LEAST_WEIGHT = 0.05
_HALF_LIFE_SECONDS = 1.0
# An unsatisfiable formula may leave a search one clause from a model for good.
_CLOSE_HALF_LIFE_SECONDS = 20.0


def cdcl_weight(short_share: float) -> float:
    """A worker that learns short clauses is cutting the search down. On large random formulas it learns few."""
    return GUIDED_WEIGHT + 4 * _FULL_WEIGHT * min(short_share, 0.5)


@dataclass
class Pace:
    """Sizes an incomplete search's slices, and follows its fewest unsatisfied clauses."""

    steps: int
    fewest: float = math.inf
    stalled_seconds: float = 0.0
    """Since that number last fell by a tenth."""
    _mark: float = math.inf

    def slice(self, work: Callable[[int], T]) -> T:
        """Call `work(steps)`, and choose the next number of steps by how long that took."""
        start = time.perf_counter()
        result = work(self.steps)
        seconds = time.perf_counter() - start
        self.stalled_seconds += seconds
        self.steps = math.ceil(self.steps * min(4, max(0.5, SLICE_SECONDS / (seconds + 1e-9))))
        return result

    def improved(self, unsatisfied: int) -> bool:
        """Note a slice's result, and say whether it is a new best."""
        if unsatisfied >= self.fewest:
            return False
        self.fewest = unsatisfied
        if unsatisfied <= 0.9 * self._mark:
            self._mark, self.stalled_seconds = unsatisfied, 0.0
        return True

    def weight(self, rival: float = math.inf) -> float:
        """High while the search improves or is a clause or two from a model; low once it stalls, or trails `rival`."""
        fresh = 1 / (1 + (self.stalled_seconds / _HALF_LIFE_SECONDS) ** 2)
        close = _CLOSE_HALF_LIFE_SECONDS / (_CLOSE_HALF_LIFE_SECONDS + self.stalled_seconds) / max(self.fewest, 1)
        standing = min(1, (rival + 1) / (self.fewest + 1))
        return max(_LEAST_WEIGHT, _FULL_WEIGHT * max(fresh, close) * standing)
