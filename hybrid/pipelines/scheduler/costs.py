"""What a stage's calls have cost so far, and the batch size that follows from it.

Each call has a fixed cost in the driver, so small items are batched. But a long call delays every decision about its
replica, and its outputs come in a burst. So a batch grows until its call lasts 50 ms, much as Clipper's does against a
latency target (Crankshaw et al. 2017). A stage may have a fixed cost of its own, such as a GPU's launches, which a time
limit alone would never amortise. So a batch four times as large is also tried, and is kept if throughput rises.
"""

import math
from dataclasses import dataclass

CALL_BYTES = 8 << 20
# A call costs the driver and Ray 1.7 ms, so one of 50 ms loses 3% and still reacts quickly.
_CALL_SECONDS, _DRIVER_SECONDS = 0.05, 0.0017
CALL_OUTPUTS = 256
"""Once a call has given this many outputs beyond one for each item, or `CALL_BYTES`, the rest wait in streams."""
_LARGEST_BATCH = 1024
_GROWTH = 8
_FAN_OUT_CALLS = 32
_PROBE, _WORTHWHILE, _LONGEST_PROBED = 4, 1.1, 1.0
# A stage with no fixed cost to speak of gets its batch in slices, so that the worker can stop if outputs grow large.
_SLICE, _NEGLIGIBLE_SECONDS = 16, 0.0005


def _blend(old: float, new: float) -> float:
    return (old + new) / 2


@dataclass
class Costs:
    calls: int = 0
    call_seconds: float = 0.0
    item_seconds: float = 0.0
    items_out: float = 1.0
    """Per input, and never below 1, since a filter may start to let everything through."""
    bytes_out: float = 0.0
    fan_out: float = 1.0
    """The recent mean of outputs per input."""
    batch: int = 1
    startup_seconds: float = 0.0
    """Of the replica that started last."""
    streams: bool = False
    """The latest item has taken several calls, so one is work enough for a replica."""
    _bytes_in: float = 0.0
    _largest: int = 0
    _warm_calls: int = 0
    _cold_seconds: float = 0.0
    _cold_items: int = 0
    _shortest_seconds: float = math.inf
    _proven: tuple[int, float] = (0, 0.0)
    """The largest batch that was worth its size, and its seconds for each item."""
    _is_probing: bool = True
    _next_probe: int = 48

    @property
    def warm_up(self) -> float:
        """What a replica pays for meeting a key for the first time."""
        return max(0.0, self._cold_seconds - self._cold_items * self.item_seconds)

    @property
    def slice(self) -> int:
        return _SLICE if self._shortest_seconds < _NEGLIGIBLE_SECONDS else 0

    def observe(
        self, items: int, seconds: float, bytes_in: int, items_out: int, bytes_out: int, cold: bool, busy: int = 1
    ) -> None:
        """`busy` counts the replicas at work in all stages, whose calls the driver has to keep up with."""
        each = seconds / items
        if cold:
            self._cold_seconds, self._cold_items = seconds, items
        if not self._warm_calls or (not cold and each < self.item_seconds / 4):
            # Early calls pay for imports and compiles, and are soon forgotten.
            self.item_seconds, self.call_seconds = each, seconds
        elif not cold:
            self.item_seconds, self.call_seconds = _blend(self.item_seconds, each), _blend(self.call_seconds, seconds)
        self.calls += 1
        self.fan_out += (items_out / items - self.fan_out) / min(self.calls, _FAN_OUT_CALLS)
        self._warm_calls += not cold
        # The estimates rise at once and fall slowly, because reserving too little would overfill the next queue.
        self.items_out = max(1.0, items_out / items, _blend(self.items_out, items_out / items))
        self.bytes_out = max(bytes_out / items, _blend(self.bytes_out, bytes_out / items))
        self._bytes_in = max(bytes_in / items, _blend(self._bytes_in, bytes_in / items))
        self._largest, self._shortest_seconds = max(self._largest, items), min(self._shortest_seconds, seconds)
        if self._warm_calls > 1 and not cold:
            self._judge(items, seconds)
        by_time = round(max(_CALL_SECONDS, 2 * _DRIVER_SECONDS * busy) / max(self.item_seconds, 1e-9))
        by_gain = self._proven[0] * (_PROBE if self._is_probing else 1)
        by_size = int(CALL_BYTES / max(self.bytes_out, self._bytes_in, 1))
        by_count = int(CALL_OUTPUTS / max(self.items_out - 1, 1e-3))
        largest = 1 if self.streams else min(_GROWTH * self._largest, by_count, _LARGEST_BATCH)
        self.batch = max(1, min(max(by_time, by_gain), by_size, largest))

    def _judge(self, items: int, seconds: float) -> None:
        size, each = self._proven
        if items > 2 * size and self._is_probing:
            gains = not size or seconds / items * _WORTHWHILE <= each
            self._proven = (items, seconds / items) if gains else self._proven
            self._is_probing = gains and seconds < _LONGEST_PROBED
        elif items == size and seconds / items > _PROBE * each:
            # The items have become dearer, so what was learnt from the earlier ones no longer holds.
            self._proven, self._is_probing = (0, 0.0), True
        elif items == size:
            self._proven = size, _blend(each, seconds / items)
        if self.calls >= self._next_probe:
            # The first try shares its cores with workers that are starting, so it is repeated, ever more rarely.
            self._next_probe *= _PROBE
            self._is_probing = seconds < _LONGEST_PROBED / _PROBE
