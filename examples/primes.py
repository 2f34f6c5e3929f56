"""Count the primes below a limit: hybrid run examples/primes.py:primes --limit 100000000"""

from dataclasses import dataclass

import numpy as np

from hybrid.pipelines import Pipeline


@dataclass
class Config:
    limit: int = 10_000_000
    """Look at the numbers below this one."""
    span: int = 2_000_000
    """Numbers per item."""


class Sieve:
    def __call__(self, spans: list[range]) -> list[np.ndarray]:
        return [self.primes_in(span) for span in spans]

    def primes_in(self, span: range) -> np.ndarray:
        is_prime = np.arange(span.start, span.stop) > 1
        for factor in range(2, int(span.stop**0.5) + 1):
            is_prime[max(factor * factor - span.start, -span.start % factor) :: factor] = False
        return span.start + np.flatnonzero(is_prime)


def count(batch: list[np.ndarray]) -> list[dict[str, int]]:
    return [{"primes": len(found), "largest": int(found.max(initial=0))} for found in batch]


def primes(config: Config) -> tuple[Pipeline, list[range]]:
    """Sieve spans of numbers on every core, and count the primes in each."""
    spans = [range(start, min(start + config.span, config.limit)) for start in range(0, config.limit, config.span)]
    return Pipeline("primes").stage(Sieve(), replicas="auto").stage(count), spans
