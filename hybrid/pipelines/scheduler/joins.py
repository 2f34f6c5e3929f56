"""Joins that wait for their parts, with each distinct part computed once."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from hybrid.pipelines.scheduler.messages import Parcel
from hybrid.pipelines.scheduler.work import Gather, Job, Part

_REMEMBERED_BYTES = 32 << 20
_BOOKKEEPING_BYTES = 1024


class Joins:
    def __init__(self) -> None:
        self.running: dict[Hashable, Part] = {}
        self._finished: OrderedDict[Hashable, Part] = OrderedDict()
        self._finished_bytes = 0

    def open(self, job: Job, join: str, whole: Parcel, parts: Sequence[Parcel]) -> tuple[Gather, dict[Part, Parcel]]:
        """A new join, and those of its parts that nobody has computed or is computing."""
        gather = Gather(job, whole, [None] * len(parts), len(parts))
        new = {}
        for position, parcel in enumerate(parts):
            # A part's result may depend on its scope's shared value.
            identity = join, job.scope.number, parcel.digest
            if identity in self._finished:
                self._finished.move_to_end(identity)
                _fill(gather, position, self._finished[identity])
                continue
            if identity not in self.running:
                self.running[identity] = Part(None, job.scope, identity=identity, join=join)
                new[self.running[identity]] = parcel
            self.running[identity].waiters.append((gather, position))
        return gather, new

    def finish(self, part: Part, result: Parcel) -> list[Gather]:
        """The joins that this part completes."""
        part.result = result
        complete = []
        for gather, position in self.close(part):
            _fill(gather, position, part)
            if not gather.missing:
                complete.append(gather)
        self._finished[part.identity] = part
        self._finished_bytes += _cost(part)
        while self._finished_bytes > _REMEMBERED_BYTES:
            self._finished_bytes -= _cost(self._finished.popitem(last=False)[1])
        return complete

    def close(self, part: Part) -> list[tuple[Gather, int]]:
        """Take a part off the books, and return who still waits for it."""
        del self.running[part.identity]
        part.closed = True
        waiters, part.waiters = part.waiters, []
        return [(gather, position) for gather, position in waiters if not gather.job.closed]

    def forget_results(self) -> None:
        self._finished.clear()
        self._finished_bytes = 0

    def close_unwanted(self) -> None:
        for part in list(self.running.values()):
            if all(gather.job.closed for gather, _ in part.waiters):
                self.close(part)


def _fill(gather: Gather, position: int, part: Part) -> None:
    gather.parts[position] = part.result
    gather.missing -= 1
    gather.job.files.update(part.files)


def _cost(part: Part) -> int:
    return _BOOKKEEPING_BYTES + (part.result.size if part.result else 0)
