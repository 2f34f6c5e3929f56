"""A stage's bounded input queue, with one lane for each scope, key and node to avoid."""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from hybrid.pipelines.graph import Queue
from hybrid.pipelines.scheduler.work import Item, Scope

_DEFAULT_ITEMS = 1024
_DEFAULT_ITEMS_PER_REPLICA = 64
_DEFAULT_BYTES = 32 << 20
_TIGHT_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Lane:
    scope: Scope
    key: Hashable
    avoid: str
    items: deque[Item] = field(default_factory=deque)
    passed_over: int = 0
    """Batches served from other lanes while this one held the oldest item."""


class Inbox:
    def __init__(self, queue: Queue) -> None:
        self._queue, self.keep = queue, queue.keep
        self.most_bytes = queue.bytes or _DEFAULT_BYTES
        self.size_for(2)
        self.lanes: dict[tuple[Scope, Hashable, str], Lane] = {}
        self.items = self.bytes = 0
        self.promised_items = self.promised_bytes = 0
        """Room that is kept for the outputs of calls in flight, and for items that rest before another try."""
        self.is_tight = False
        """Memory is short, so large items pass one at a time."""
        self._resting: list[tuple[float, int, Item]] = []
        self._serials = itertools.count()

    def size_for(self, workers: int) -> None:
        """`workers` counts those on both sides of the queue."""
        self.most_items = self._queue.items or max(_DEFAULT_ITEMS, _DEFAULT_ITEMS_PER_REPLICA * workers)
        # However large items are, this many fit. Otherwise the default would idle replicas, and any bound could jam.
        self._always_fit = 1 if self._queue.bytes else workers

    def room(self, wanted: int, items_each: float = 1, bytes_each: float = 0) -> int:
        """For how many of `wanted` inputs a producer may start, if each gives about this many items and bytes."""
        held = self.items + self.promised_items
        most_bytes = min(self.most_bytes, _TIGHT_BYTES) if self.is_tight else self.most_bytes
        free_items, free_bytes = self.most_items - held, most_bytes - self.bytes - self.promised_bytes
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
            bisect.insort(items, item, key=lambda one: (-one.score, -one.serial))
        else:
            items.append(item)
        dropped = []
        while self.keep != "all" and self.items > 1 and (self.items > self.most_items or self.bytes > self.most_bytes):
            if self.keep == "best":
                lane = min(self.lanes.values(), key=lambda one: one.items[-1].score)
                dropped += self._leave(lane, [lane.items.pop()])
            else:
                dropped += self.take(self.oldest(), 1)
        return dropped

    def put_back(self, items: list[Item]) -> None:
        for item in reversed(items):
            self._enter(item).appendleft(item)

    def rest(self, items: list[Item], until: float) -> None:
        """Keep items out of their lanes for a while, so that others pass them."""
        for item in items:
            heapq.heappush(self._resting, (until, item.serial, item))
            self._reserve(item, 1)

    @property
    def next_waking(self) -> float:
        return self._resting[0][0] if self._resting else math.inf

    def wake(self, now: float) -> None:
        while self.next_waking <= now:
            item = heapq.heappop(self._resting)[2]
            self._reserve(item, -1)
            self.put_back([item])

    def _reserve(self, item: Item, sign: int) -> None:
        self.promised_items += sign
        self.promised_bytes += sign * item.size

    def holds(self, scope: Scope) -> bool:
        return any(one is scope for one, *_ in self.lanes) or any(one.job.scope is scope for *_, one in self._resting)

    def oldest(self) -> Lane:
        return min(self.lanes.values(), key=lambda lane: lane.items[0].serial)

    def take(self, lane: Lane, most: int) -> list[Item]:
        """Up to `most` items. Those that are being tried again come in the smaller batches that they ask for."""
        taken = [lane.items.popleft()]
        limit = taken[0].most
        while lane.items and len(taken) < min(most, limit) and lane.items[0].most == limit:
            taken.append(lane.items.popleft())
        return self._leave(lane, taken)

    def remove(self, unwanted: Callable[[Item], bool]) -> list[Item]:
        removed = [item for _, _, item in self._resting if unwanted(item)]
        if removed:
            self._resting = sorted(entry for entry in self._resting if not unwanted(entry[2]))
            for item in removed:
                self._reserve(item, -1)
        for lane in list(self.lanes.values()):
            if gone := [item for item in lane.items if unwanted(item)]:
                lane.items = deque(item for item in lane.items if not unwanted(item))
                removed += self._leave(lane, gone)
        return removed

    def _enter(self, item: Item) -> deque[Item]:
        self.items += 1
        self.bytes += item.size
        name = item.job.scope, item.key, item.avoid
        if name not in self.lanes:
            self.lanes[name] = Lane(*name)
        return self.lanes[name].items

    def _leave(self, lane: Lane, items: list[Item]) -> list[Item]:
        self.items -= len(items)
        self.bytes -= sum(item.size for item in items)
        if not lane.items:
            del self.lanes[lane.scope, lane.key, lane.avoid]
        return items
