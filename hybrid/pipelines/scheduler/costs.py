"""What a stage's calls have cost so far, and the batch size that follows from it.

Each call has a fixed cost in the driver, so small items are batched. But a long call delays every decision about its
replica, and its outputs come in a burst. So a batch grows only until its call lasts 50 ms. Clipper (Crankshaw et al.
2017) sizes its batches the same way, against a latency target.
"""

from dataclasses import dataclass

# A call costs the driver and Ray over a millisecond, so one of 50 ms loses 3% and still reacts quickly.
_CALL_SECONDS = 0.05
_CALL_BYTES = 8 << 20
_LARGEST_BATCH = 1024
_GROWTH = 8
_FAN_OUT_CALLS = 32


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
    _bytes_in: float = 0.0
    _largest: int = 0
    _warm_calls: int = 0
    _cold_seconds: float = 0.0
    _cold_items: int = 0

    @property
    def warm_up(self) -> float:
        """What a replica pays for meeting a key for the first time."""
        return max(0.0, self._cold_seconds - self._cold_items * self.item_seconds)

    def observe(self, items: int, seconds: float, bytes_in: int, items_out: int, bytes_out: int, cold: bool) -> None:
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
        self._largest = max(self._largest, items)
        by_time = round(_CALL_SECONDS / max(self.item_seconds, 1e-9))
        by_size = int(_CALL_BYTES / max(self.bytes_out, self._bytes_in, 1))
        self.batch = max(1, min(by_time, by_size, _GROWTH * self._largest, _LARGEST_BATCH))
