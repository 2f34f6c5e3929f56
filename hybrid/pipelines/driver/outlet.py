"""The buffer between a run and the reader of its stream. It never blocks the loop, but says when it is full."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from hybrid.pipelines.scheduler.messages import NOBODY

_MOST_BYTES = 32 << 20
# So that about a thousand small results fill it too.
_VALUE_BYTES = 32 << 10

_Chunk = tuple[Iterable[Any], int]


class Outlet:
    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered
        self._changed = threading.Condition()
        self._ready: deque[_Chunk] = deque()
        self._early: dict[int, list[_Chunk]] = {}
        """The results of inputs whose turn has not come."""
        self._ended: set[int] = set()
        self._ready_bytes = self._early_bytes = self._next = 0
        self._given: Counter[int] = Counter()
        self._repeated: Counter[int] = Counter()
        """How many of an input's next results were given before it started again."""
        self._complete: set[int] = set()
        """Inputs that have given all their results, and have yet to be reported."""
        self._is_closed = self.is_abandoned = False
        self.wake: Callable[[], None] = lambda: None

    @property
    def awaited(self) -> int | None:
        return NOBODY if self._ready_bytes > _MOST_BYTES else self._next if self._early_bytes > _MOST_BYTES else None

    def put(self, index: int | None, values: Iterable[Any], size: int) -> None:
        if index in self._complete:
            return
        if index is not None and isinstance(values, list):
            repeated = min(self._repeated[index], len(values))
            self._repeated[index] -= repeated
            values = values[repeated:]
            self._given[index] += len(values)
        size += _VALUE_BYTES * (len(values) if isinstance(values, Sized) else 1)
        if self._ordered and index not in (None, self._next):
            self._early.setdefault(index or 0, []).append((values, size))
            self._early_bytes += size
        else:
            self._release([(values, size)])

    def withdraw(self, index: int) -> None:
        self._repeated[index] = self._given[index]

    def complete(self, index: int) -> None:
        """No more results will come of an input that is yet to `end`."""
        if index not in self._complete:
            self.end(index, has_failed=False)
            self._complete.add(index)

    def end(self, index: int, has_failed: bool) -> None:
        if index in self._complete:
            self._complete.remove(index)
            return
        del self._given[index], self._repeated[index]
        if has_failed:
            self._take_early(index)
        self._ended.update([index] * self._ordered)
        while self._next in self._ended:
            self._ended.remove(self._next)
            self._next += 1
            self._release(self._take_early(self._next))

    def _take_early(self, index: int) -> list[_Chunk]:
        chunks = self._early.pop(index, [])
        self._early_bytes -= sum(size for _, size in chunks)
        return chunks

    def _release(self, chunks: Iterable[_Chunk]) -> None:
        with self._changed:
            for chunk in chunks:
                self._ready.append(chunk)
                self._ready_bytes += chunk[1]
            self._changed.notify()

    def close(self) -> None:
        """The run has ended."""
        with self._changed:
            self._is_closed = True
            self._release(itertools.chain.from_iterable(map(self._take_early, sorted(self._early))))

    def abandon(self) -> None:
        """The reader has left."""
        self.is_abandoned = True
        self.wake()

    def __iter__(self) -> Iterator[Any]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._is_closed)
                if not self._ready:
                    return
                values, size = self._ready.popleft()
                was_full, self._ready_bytes = self._ready_bytes > _MOST_BYTES, self._ready_bytes - size
            if was_full:
                self.wake()
            yield from values
