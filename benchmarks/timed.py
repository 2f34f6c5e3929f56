"""Stages that sleep, for benchmarks that need more cores than the machine has."""

import random
import time
from dataclasses import dataclass


@dataclass
class Timed:
    """Items are numbers. Those from `shift_at` on cost `later` seconds, and `spread` varies each item's cost."""

    seconds: float
    later: float = 0.0
    shift_at: float = float("inf")
    spread: float = 0.0

    def cost(self, item: int) -> float:
        usual = self.later if item >= self.shift_at else self.seconds
        return usual * (1 + self.spread * random.Random(f"{self.seconds} {item}").uniform(-1, 1))

    def __call__(self, batch: list[int]) -> list[int]:
        time.sleep(sum(map(self.cost, batch)))
        return batch
