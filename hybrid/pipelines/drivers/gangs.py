"""A gang is one replica to the scheduler, and several workers to the driver. This translates between the two."""

import dataclasses
import itertools

from hybrid.pipelines.drivers.host import Report
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, Ready, ReplicaId, Returned


class Gang:
    def __init__(self, replica: ReplicaId, size: int) -> None:
        self._replica = replica
        self.members = [replica._replace(number=rank) for rank in range(size)]
        self._awaited = size
        self._is_broken = False
        self._reports: dict[int, Report] = {}

    def deal(self, call: Call) -> list[Call]:
        """Contiguous shares, as equal as can be. Their states are alike, so only the first member saves."""
        inputs, size = call.inputs, len(self.members)
        if inputs is None:
            self._awaited = 1
            return [call]
        self._awaited = size
        edges = [-(-len(inputs) * rank // size) for rank in range(size + 1)]
        return [
            dataclasses.replace(call, replica=member, inputs=inputs[start:end], save=call.save and not member.number)
            for member, (start, end) in zip(self.members, itertools.pairwise(edges), strict=True)
        ]

    def merge(self, report: Report) -> list[Report]:
        """What the scheduler should hear, now that one member has reported."""
        event, rank = report.event, report.event.replica.number
        if self._is_broken:
            return []
        # The others may be waiting for this member in a collective, so any trouble is the end of them all.
        self._is_broken = not (isinstance(event, Ready) or (isinstance(event, Returned) and not event.fault))
        if isinstance(event, Returned) and event.fault:
            return [dataclasses.replace(report, event=Died(self._replica, event.fault))]
        if isinstance(event, Lost):
            return [Report(Lost(self._replica)), Report(Died(self._replica, Fault("a member lost its inputs")))]
        if not isinstance(event, Ready | Returned):
            return [dataclasses.replace(report, event=dataclasses.replace(event, replica=self._replica))]
        self._reports[rank] = report
        if len(self._reports) < self._awaited:
            return []
        first, *others = (self._reports.pop(rank) for rank in range(self._awaited))
        for other in others:
            first.warnings += other.warnings
            first.gpu_samples += other.gpu_samples
            first.printed += other.printed
            if isinstance(first.event, Returned) and isinstance(other.event, Returned):
                first.event.results = [*first.event.results, *other.event.results]
                first.event.seconds = max(first.event.seconds, other.event.seconds)
        return [first]
