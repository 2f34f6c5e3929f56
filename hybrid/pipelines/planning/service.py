"""What one stage's calls cost, as a model that can answer for other batch sizes and more items."""

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_GOLDEN = 0.6180339887498949
_MOST_TIMES = 100_000


class Sample(NamedTuple):
    """One recorded call."""

    items: int
    seconds: float
    overhead: float
    outputs: int
    size: int
    key: int | None
    cold: bool
    """The replica's first call, or its first with this key."""


class Service:
    """A call costs `fixed`, plus the next recorded times of its key's items, plus the key's warm-up if it is cold."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.items, self.calls = sum(sample.items for sample in samples), len(samples)
        outputs = sum(sample.outputs for sample in samples)
        self.fan_out = outputs / self.items
        self.size = sum(sample.size for sample in samples) // max(outputs, 1)
        self.overhead = max(0.0, statistics.median(sample.overhead for sample in samples))
        by_key = defaultdict(list)
        for sample in samples:
            by_key[sample.key].append(sample)
        self._counts = Counter({key: sum(call.items for call in calls) for key, calls in by_key.items()})
        warm = {key: kept for key, calls in by_key.items() if (kept := [call for call in calls if not call.cold])}
        self.fixed = _fixed_cost(list(warm.values()))
        self._times = {key: self._item_times(calls, self.fixed) for key, calls in warm.items()}
        self._warm_up = {key: self._excess(by_key[key], statistics.fmean(self._times[key])) for key in warm}
        typical = statistics.fmean(self._warm_up.values()) if warm else 0.0
        for key in by_key.keys() - warm.keys():
            self._warm_up[key] = min(typical, min(sample.seconds for sample in by_key[key]) * 0.9)
            self._times[key] = self._item_times(by_key[key], self.fixed + self._warm_up[key])
        self.only_cold = sum(count for key, count in self._counts.items() if key not in warm) / self.items
        """The share of items whose key was never seen warm, so that their warm-up is a guess."""
        self._streams = {key: itertools.cycle(times) for key, times in self._times.items()}

    @staticmethod
    def _item_times(calls: Sequence[Sample], fixed: float) -> list[float]:
        stride = 1 + sum(call.items for call in calls) // _MOST_TIMES
        each = (itertools.repeat(max(call.seconds - fixed, 0) / call.items, call.items) for call in calls)
        return list(itertools.islice(itertools.chain.from_iterable(each), 0, None, stride))

    def _excess(self, calls: Sequence[Sample], item_seconds: float) -> float:
        excess = [call.seconds - self.fixed - call.items * item_seconds for call in calls if call.cold]
        return max(0.0, statistics.fmean(excess)) if excess else 0.0

    def seconds(self, key: int | None, items: int) -> float:
        return self.fixed + sum(itertools.islice(self._streams[key], items))

    def warm_up(self, key: int | None) -> float:
        return self._warm_up[key]

    def keys(self) -> Iterator[int | None]:
        """Keys without end, evenly mixed, in their recorded shares."""
        keys, edges = list(self._counts), list(itertools.accumulate(self._counts.values()))
        return (keys[bisect.bisect(edges, count * _GOLDEN % 1 * self.items)] for count in itertools.count())


def _fixed_cost(groups: list[list[Sample]]) -> float:
    """The intercept of seconds against batch size, such as the reading of a database. No call can cost less."""
    intercepts = []
    for calls in groups:
        if len({call.items for call in calls}) > 1:
            intercepts.append(statistics.linear_regression([c.items for c in calls], [c.seconds for c in calls])[1])
    if not intercepts:
        return 0.0
    return max(0.0, min(statistics.median(intercepts), *(call.seconds for calls in groups for call in calls)))
