"""Joins that wait for their parts, with each distinct part computed once."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from hybrid.pipelines.scheduler.messages import Envelope
from hybrid.pipelines.scheduler.state import InputState, Part, PendingJoin

_REMEMBERED_BYTES = 32 << 20
_BOOKKEEPING_BYTES = 1024


class Joins:
    def __init__(self) -> None:
        self.running: dict[Hashable, Part] = {}
        self._finished: OrderedDict[Hashable, Part] = OrderedDict()
        self._finished_bytes = 0

    def open(
        self, origin: InputState, join: str, whole: Envelope, parts: Sequence[Envelope]
    ) -> tuple[PendingJoin, dict[Part, Envelope]]:
        """A new join, and those of its parts that nobody has computed or is computing."""
        pending = PendingJoin(origin, whole, [None] * len(parts), len(parts))
        new = {}
        for position, envelope in enumerate(parts):
            # A part's result may depend on its scope's shared value.
            identity = join, origin.scope.number, envelope.digest
            if identity in self._finished:
                self._finished.move_to_end(identity)
                _fill(pending, position, self._finished[identity])
                continue
            if identity not in self.running:
                self.running[identity] = Part(None, origin.scope, identity=identity, join=join)
                new[self.running[identity]] = envelope
            self.running[identity].waiters.append((pending, position))
        return pending, new

    def finish(self, part: Part, result: Envelope) -> list[PendingJoin]:
        """The joins that this part completes."""
        part.result = result
        complete = []
        for pending, position in self.close(part):
            _fill(pending, position, part)
            if not pending.missing:
                complete.append(pending)
        self._finished[part.identity] = part
        self._finished_bytes += _cost(part)
        while self._finished_bytes > _REMEMBERED_BYTES:
            self._finished_bytes -= _cost(self._finished.popitem(last=False)[1])
        return complete

    def close(self, part: Part) -> list[tuple[PendingJoin, int]]:
        """Take a part off the books, and return who still waits for it."""
        del self.running[part.identity]
        part.closed = True
        waiters, part.waiters = part.waiters, []
        return [(pending, position) for pending, position in waiters if not pending.origin.closed]

    def forget_results(self) -> None:
        self._finished.clear()
        self._finished_bytes = 0

    def close_unwanted(self) -> None:
        for part in list(self.running.values()):
            if all(pending.origin.closed for pending, _ in part.waiters):
                self.close(part)


def _fill(pending: PendingJoin, position: int, part: Part) -> None:
    pending.parts[position] = part.result
    pending.missing -= 1
    pending.origin.files.update(part.files)


def _cost(part: Part) -> int:
    return _BOOKKEEPING_BYTES + (part.result.size if part.result else 0)
