"""Joins that wait for their parts. A part with a digest is computed once for all the joins that want it."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from hybrid.pipelines.scheduler.messages import Envelope
from hybrid.pipelines.scheduler.state import Part, PendingJoin

_REMEMBERED_BYTES = 32 << 20
_BOOKKEEPING_BYTES = 1024


class Joins:
    def __init__(self) -> None:
        self.running: dict[Hashable, Part] = {}
        self._finished: OrderedDict[Hashable, Part] = OrderedDict()
        self._finished_bytes = 0
        self._serials = itertools.count()

    def open(self, pending: PendingJoin, join: str, parts: Sequence[Envelope], share: bool) -> dict[Part, Envelope]:
        """Those of a new join's parts that nobody has computed or is computing."""
        new, scope = {}, pending.origin.scope
        for position, envelope in enumerate(parts):
            # A part's result may depend on its scope's shared value.
            identity = (join, scope.number, envelope.digest) if share else next(self._serials)
            if identity in self._finished:
                self._finished.move_to_end(identity)
                _fill(pending, position, self._finished[identity])
                continue
            if (part := self.running.get(identity)) is None:
                part = self.running[identity] = Part(
                    None, scope, name=pending.origin.name, identity=identity, join=join
                )
                new[part] = envelope
            part.waiters.append((pending, position))
            pending.awaited.append(part)
        return new

    def finish(self, part: Part, result: Envelope) -> list[PendingJoin]:
        """The joins that this part completes."""
        part.result = result
        complete = []
        for pending, position in self.close(part):
            _fill(pending, position, part)
            if not pending.missing:
                complete.append(pending)
        if isinstance(part.identity, tuple):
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
        return [(pending, position) for pending, position in waiters if pending.is_waiting]

    def forget_results(self) -> None:
        self._finished.clear()
        self._finished_bytes = 0

    def close_unwanted(self, abandoned: PendingJoin) -> list[Part]:
        """Close and return those of its parts that no other join waits for."""
        parts = [part for part in dict.fromkeys(abandoned.awaited) if not part.closed]
        unwanted = [part for part in parts if not any(pending.is_waiting for pending, _ in part.waiters)]
        for part in unwanted:
            self.close(part)
        return unwanted


def _fill(pending: PendingJoin, position: int, part: Part) -> None:
    pending.parts[position] = part.result
    pending.missing -= 1
    pending.origin.files.update(part.files)


def _cost(part: Part) -> int:
    return _BOOKKEEPING_BYTES + (part.result.size if part.result else 0)
