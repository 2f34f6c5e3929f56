"""A stage's bounded input queue, in one partition for each scope, key and node to avoid.

The bound gives backpressure: a producer starts a call only if its likely outputs fit, and that room is reserved until
the call ends. A batch always comes from one partition.
"""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from hybrid.pipelines.graph import Queue
from hybrid.pipelines.scheduler.state import Item, Scope

_DEFAULT_ITEMS = 1024
_DEFAULT_ITEMS_PER_REPLICA = 64
_DEFAULT_BYTES = 32 << 20
_TIGHT_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Partition:
    scope: Scope
    key: Hashable
    avoid: str
    items: deque[Item] = field(default_factory=deque)
    passed_over: int = 0
    """Batches served from other partitions while this one held the oldest item."""


class StageQueue:
    def __init__(self, queue: Queue) -> None:
        self._queue, self.keep = queue, queue.keep
        self.most_bytes = queue.bytes or _DEFAULT_BYTES
        self.size_for(2)
        self.partitions: dict[tuple[Scope, Hashable, str], Partition] = {}
        self.items = self.bytes = 0
        self.reserved_items = self.reserved_bytes = 0
        """Room that is kept for the outputs of calls in flight, and for items that wait for a retry."""
        self.is_tight = False
        """Memory is short, so large items pass one at a time."""
        self._backing_off: list[tuple[float, int, Item]] = []
        self._serials = itertools.count()

    def size_for(self, workers: int) -> None:
        """`workers` counts those on both sides of the queue."""
        self.most_items = self._queue.items or max(_DEFAULT_ITEMS, _DEFAULT_ITEMS_PER_REPLICA * workers)
        # This many items fit however large they are, so that the default bound leaves no replica idle.
        self._always_fit = 1 if self._queue.bytes else workers

    def capacity(self, wanted: int, items_each: float = 1, bytes_each: float = 0) -> int:
        """For how many of `wanted` inputs a producer may start, if each gives about this many items and bytes."""
        held = self.items + self.reserved_items
        most_bytes = min(self.most_bytes, _TIGHT_BYTES) if self.is_tight else self.most_bytes
        free_items, free_bytes = self.most_items - held, most_bytes - self.bytes - self.reserved_bytes
        fit = min(wanted, int(free_items / items_each), int(free_bytes / max(bytes_each, 1)))
        # Refilling a nearly full queue item by item would undo the batching, so a part batch waits until half is free.
        if fit == wanted or (fit > 0 and 2 * free_items >= self.most_items and 2 * free_bytes >= most_bytes):
            return fit
        return int(held == 0 or (held < self._always_fit and free_items >= items_each and not self.is_tight))

    def push(self, item: Item) -> list[Item]:
        """Add an item, and return those that had to be dropped for it."""
        item.serial = next(self._serials)
        items = self._enter(item)
        if self.keep == "best":
            bisect.insort(items, item, key=lambda other: (-other.score, -other.serial))
        else:
            items.append(item)
        dropped = []
        while self.keep != "all" and self.items > 1 and (self.items > self.most_items or self.bytes > self.most_bytes):
            if self.keep == "best":
                partition = min(self.partitions.values(), key=lambda partition: partition.items[-1].score)
                dropped += self._leave(partition, [partition.items.pop()])
            else:
                dropped += self.take(self.oldest(), 1)
        return dropped

    def put_back(self, items: list[Item]) -> None:
        for item in reversed(items):
            self._enter(item).appendleft(item)

    def back_off(self, items: list[Item], until: float) -> None:
        """Keep items out of their partitions for a while, so that others pass them."""
        for item in items:
            heapq.heappush(self._backing_off, (until, item.serial, item))
            self.reserve(1, item.size)

    @property
    def next_retry(self) -> float:
        return self._backing_off[0][0] if self._backing_off else math.inf

    def wake(self, now: float) -> None:
        while self.next_retry <= now:
            item = heapq.heappop(self._backing_off)[2]
            self.reserve(-1, -item.size)
            self.put_back([item])

    def reserve(self, items: int, size: int) -> None:
        self.reserved_items += items
        self.reserved_bytes += size

    @property
    def backing_off(self) -> list[Item]:
        return [item for *_, item in self._backing_off]

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain(self.backing_off, *(partition.items for partition in self.partitions.values()))

    def holds(self, scope: Scope) -> bool:
        return any(owner is scope for owner, *_ in self.partitions) or any(
            item.origin.scope is scope for *_, item in self._backing_off
        )

    def oldest(self) -> Partition:
        return min(self.partitions.values(), key=lambda partition: partition.items[0].serial)

    def take(self, partition: Partition, most: int) -> list[Item]:
        """Up to `most` items. Those that are being tried again come in the smaller batches that they ask for."""
        taken = [partition.items.popleft()]
        limit = taken[0].max_batch
        while partition.items and len(taken) < min(most, limit) and partition.items[0].max_batch == limit:
            taken.append(partition.items.popleft())
        return self._leave(partition, taken)

    def remove(self, unwanted: Callable[[Item], bool]) -> list[Item]:
        removed = [item for _, _, item in self._backing_off if unwanted(item)]
        if removed:
            self._backing_off = sorted(entry for entry in self._backing_off if not unwanted(entry[2]))
            for item in removed:
                self.reserve(-1, -item.size)
        for partition in list(self.partitions.values()):
            if gone := [item for item in partition.items if unwanted(item)]:
                partition.items = deque(item for item in partition.items if not unwanted(item))
                removed += self._leave(partition, gone)
        return removed

    def _enter(self, item: Item) -> deque[Item]:
        self.items += 1
        self.bytes += item.size
        name = item.origin.scope, item.key, item.avoid
        if name not in self.partitions:
            self.partitions[name] = Partition(*name)
        return self.partitions[name].items

    def _leave(self, partition: Partition, items: list[Item]) -> list[Item]:
        self.items -= len(items)
        self.bytes -= sum(item.size for item in items)
        if not partition.items:
            del self.partitions[partition.scope, partition.key, partition.avoid]
        return items
