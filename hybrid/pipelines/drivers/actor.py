"""The Ray actor that a replica runs in."""

import signal
from typing import Any, NamedTuple

from hybrid.cluster.lifetime import leave_sigterm_to_driver
from hybrid.cluster.nodes import free_address, this_worker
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
    """A report's items for the next stages. Feedback goes through the driver, so that no lost node can take it."""
    if is_last or not isinstance(report.event, Returned):
        return []
    results = [result for result in report.event.results if not result.stop]
    return [parcel for result in results for parcel in (*result.outputs, result.whole) if parcel]


class Replica:
    def __init__(self) -> None:
        # A private Ray blocks the signal. Any other ends its node on SIGTERM, and the workers with it.
        if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            leave_sigterm_to_driver()
        self._host = Host(own_process=True, copy=False)

    def placed(self) -> None:
        """Returns as soon as Ray has found the actor a node."""

    def rendezvous(self) -> tuple[str, int]:
        return free_address()

    def setup(
        self, blueprint: Blueprint, replica: ReplicaId, state: bytes | None, rendezvous: tuple[str, int] | None
    ) -> Report:
        report = self._host.setup(blueprint, replica, state, rendezvous)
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
