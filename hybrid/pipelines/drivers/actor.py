"""The Ray actor that a replica runs in."""

from typing import Any, NamedTuple

from hybrid.cluster.nodes import this_worker
from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.host import Host, Report
from hybrid.pipelines.drivers.packing import Packed
from hybrid.pipelines.drivers.workers import with_payloads
from hybrid.pipelines.scheduler.messages import Call, Parcel, Ready, ReplicaId, Returned

# Smaller items travel with the report, which costs less than an entry in the object store.
_BY_REFERENCE_BYTES = 2048


class Slot(NamedTuple):
    """Where a payload is among the blocks that come with a call."""

    block: int
    position: int


def parcels_for_stages(report: Report, is_last: bool) -> list[Parcel]:
    """A report's parcels, but for those that the driver itself will open."""
    event = report.event
    if not isinstance(event, Returned):
        return []
    parcels = [published.parcel for published in event.published]
    for result in event.results:
        if not is_last and not result.stop:
            parcels += [*result.outputs, *([result.whole] if result.whole else [])]
    return parcels


class Replica:
    def __init__(self) -> None:
        self._host = Host(own_process=True, copy=False)

    def placed(self) -> None:
        """Returns as soon as Ray has found the actor a node."""

    def setup(self, blueprint: Blueprint, replica: ReplicaId, state: bytes | None) -> Report:
        report = self._host.setup(blueprint, replica, state)
        if isinstance(report.event, Ready):
            report.event.node, report.event.devices = this_worker()
        return report

    def call(self, call: Call, *blocks: list[Packed]) -> tuple[Report, list[Packed]]:
        """Ray fetches `blocks` before the call. The block that is returned stays in the store for the next stage."""

        def find(payload: Any) -> Any:
            return blocks[payload.block][payload.position] if isinstance(payload, Slot) else payload

        report = self._host.call(with_payloads(call, find))
        block: list[Packed] = []
        for parcel in parcels_for_stages(report, self._host.role.is_last):
            if parcel.size > _BY_REFERENCE_BYTES:
                block.append(parcel.payload)
                parcel.payload = len(block) - 1
        return report, block
