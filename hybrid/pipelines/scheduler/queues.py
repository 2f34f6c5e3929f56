"""A stage's bounded input queue, in one partition for each scope, key and node to avoid.

The bound gives backpressure: a producer starts a call only if its likely outputs fit, and that room is reserved until
the call ends. A batch always comes from one partition.
"""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from hybrid.pipelines.graph import Queue
from hybrid.pipelines.scheduler.state import Item, Scope

ALL_KEYS = 16
"""With more partitions than this, they are indexed, and only a shortlist is looked at."""
_DEFAULT_ITEMS = 1024
_DEFAULT_ITEMS_PER_REPLICA = 64
_DEFAULT_BYTES, _DEFAULT_BYTES_PER_REPLICA = 32 << 20, 2 << 20
_TIGHT_BYTES = 1 << 20

Name = tuple[Scope, Hashable, str]


@dataclass(eq=False, slots=True)
class Partition:
    scope: Scope
    key: Hashable
    avoid: str
    items: deque[Item] = field(default_factory=deque)
    passed_over: int = 0
    """Batches served from other partitions while this one held the oldest item."""


def _name(item: Item) -> Name:
    return item.origin.scope, item.key, item.avoid


class StageQueue:
    """`when_new` hears of each partition as it is made."""

    def __init__(self, queue: Queue, when_new: Callable[[Partition], None]) -> None:
        self._queue, self.keep, self._when_new = queue, queue.keep, when_new
        self.size_for(2)
        self.partitions: dict[Name, Partition] = {}
        self.items = self.bytes = 0
        self.reserved_items = self.reserved_bytes = 0
        """Room that is kept for the outputs of calls in flight, and for items that wait for a retry."""
        self.is_tight = False
        """Memory is short, so large items pass one at a time."""
        self._backing_off: list[tuple[float, int, Item]] = []
        self._heads: list[tuple[int, int, Partition]] = []
        """A heap of partitions by their first item's serial. An entry counts only while that item is still first."""
        self._serials = itertools.count()

    def size_for(self, workers: int) -> None:
        """`workers` counts those on both sides of the queue."""
        self.most_items = self._queue.items or max(_DEFAULT_ITEMS, _DEFAULT_ITEMS_PER_REPLICA * workers)
        self.most_bytes = self._queue.bytes or max(_DEFAULT_BYTES, _DEFAULT_BYTES_PER_REPLICA * workers)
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

    def push(self, item: Item, is_late: bool = False) -> list[Item]:
        """Add an item, and return those that had to be dropped for it. One that `is_late` goes to the front."""
        item.serial = next(self._serials)
        if is_late and self.keep == "all":
            item.serial = -1 - item.serial
            self.put_back([item])
            return []
        partition = self._enter(item)
        if self.keep == "best":
            bisect.insort(partition.items, item, key=lambda other: (-other.score, -other.serial))
        else:
            partition.items.append(item)
        if partition.items[0] is item:
            self._note_head(partition)
        dropped = []
        while self.keep != "all" and self.items > 1 and (self.items > self.most_items or self.bytes > self.most_bytes):
            if self.keep == "best":
                partition = min(self.partitions.values(), key=lambda other: other.items[-1].score)
                dropped += self._leave(partition, [partition.items.pop()])
            else:
                dropped += self.take(self.oldest(1)[0], 1)
        return dropped

    def put_back(self, items: list[Item]) -> None:
        for item in reversed(items):
            (partition := self._enter(item)).items.appendleft(item)
            self._note_head(partition)

    def back_off(self, items: list[Item], until: float) -> None:
        """Keep items out of their partitions for a while, so that others pass them."""
        for item in items:
            heapq.heappush(self._backing_off, (until, item.serial, item))
            item.is_queued = True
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
            item.origin.scope is scope for item in self.backing_off
        )

    def oldest(self, count: int) -> list[Partition]:
        """The partitions whose first items came first."""
        if len(self.partitions) == 1:
            return list(self.partitions.values())
        found: dict[Partition, tuple[int, int, Partition]] = {}
        while self._heads and len(found) < count:
            serial, _, partition = entry = heapq.heappop(self._heads)
            if partition.items and partition.items[0].serial == serial:
                found[partition] = entry
        for entry in found.values():
            heapq.heappush(self._heads, entry)
        return list(found)

    def take(self, partition: Partition, most: int, most_bytes: float = math.inf) -> list[Item]:
        """Up to `most` items. Those that are being tried again come in the smaller batches that they ask for."""
        items = partition.items
        taken = [items.popleft()]
        limit, size = taken[0].max_batch, taken[0].size
        most = int(min(most, limit))
        while items and len(taken) < most and items[0].max_batch == limit:
            if (size := size + items[0].size) > most_bytes:
                break
            taken.append(items.popleft())
        return self._leave(partition, taken)

    def remove(self, items: Iterable[Item]) -> list[Item]:
        """Only the partitions that hold these queued items are looked through."""
        unwanted = set(items)
        removed = [item for item in self.backing_off if item in unwanted] if unwanted else []
        if removed:
            self._backing_off = sorted(entry for entry in self._backing_off if entry[2] not in unwanted)
            for item in removed:
                item.is_queued = False
                self.reserve(-1, -item.size)
        for name in dict.fromkeys(map(_name, sorted(unwanted.difference(removed), key=lambda item: item.serial))):
            partition = self.partitions[name]
            gone = [item for item in partition.items if item in unwanted]
            partition.items = deque(item for item in partition.items if item not in unwanted)
            removed += self._leave(partition, gone)
        return removed

    def _enter(self, item: Item) -> Partition:
        self.items += 1
        self.bytes += item.size
        item.is_queued = True
        if (partition := self.partitions.get(name := _name(item))) is None:
            partition = self.partitions[name] = Partition(*name)
            self._when_new(partition)
        return partition

    def _leave(self, partition: Partition, items: list[Item]) -> list[Item]:
        self.items -= len(items)
        for item in items:
            self.bytes -= item.size
            item.is_queued = False
        if partition.items:
            self._note_head(partition)
        else:
            del self.partitions[partition.scope, partition.key, partition.avoid]
        return items

    def _note_head(self, partition: Partition) -> None:
        if len(self._heads) > 4 * len(self.partitions) + 16:
            self._heads = sorted((other.items[0].serial, id(other), other) for other in self.partitions.values())
        heapq.heappush(self._heads, (partition.items[0].serial, id(partition), partition))
