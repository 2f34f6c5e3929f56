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

CDCL_WEIGHT = 0.5
"""Constant, since CDCL learns from every conflict and never stalls. Other lanes' weights follow their progress."""

_FULL_WEIGHT = 4.0
_LEAST_WEIGHT = 0.05
_HALF_LIFE_SECONDS = 1.0


@dataclass
class Pace:
    """Sizes an incomplete search's slices, and follows its fewest unsatisfied clauses."""

    steps: int
    fewest: float = math.inf
    stalled_seconds: float = 0.0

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
        self.fewest, self.stalled_seconds = unsatisfied, 0.0
        return True

    def weight(self, rival: float = math.inf) -> float:
        """High while the search improves or is a clause or two from a model; low once it stalls, or trails `rival`."""
        fresh = _HALF_LIFE_SECONDS / (_HALF_LIFE_SECONDS + self.stalled_seconds)
        close = 1 / max(self.fewest, 1)
        standing = min(1, (rival + 1) / (self.fewest + 1))
        return max(_LEAST_WEIGHT, _FULL_WEIGHT * max(fresh, close) * standing)
