"""The Ray actor that a replica runs in."""

import os
import signal
import tempfile
from typing import Any, NamedTuple

from hybrid.cluster.nodes import free_address, this_worker
from hybrid.cluster.processes import leave_sigterm_to_driver
from hybrid.cluster.ray_internals import log_folder
from hybrid.pipelines.scheduler.messages import Call, Envelope, Ready, ReplicaId, Returned
from hybrid.pipelines.worker.runner import StageRunner, WorkerReply
from hybrid.pipelines.worker.serialization import Serialized, with_payloads
from hybrid.pipelines.worker.spec import WorkerSpec

# Smaller items travel with the report, which costs less than an entry in the object store.
_BY_REFERENCE_BYTES = 2048


class Slot(NamedTuple):
    """Where a payload is among the blocks that come with a call."""

    block: int
    position: int


def envelopes_for_stages(reply: WorkerReply, is_last: bool) -> list[Envelope]:
    """A report's items for the next stages. Feedback goes through the driver, so that no lost node can take it."""
    if is_last or not isinstance(reply.event, Returned):
        return []
    results = [result for result in reply.event.results if not result.stop]
    return [envelope for result in results for envelope in (*result.outputs, result.whole) if envelope]


class Replica:
    def __init__(self) -> None:
        # A private Ray blocks the signal. Any other ends its node on SIGTERM, and the workers with it.
        if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            leave_sigterm_to_driver()
        descriptor, self._output = tempfile.mkstemp(".log", "hybrid-", log_folder())
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        self._runner = StageRunner(own_process=True, copy=False)

    def placed(self) -> tuple[str, str]:
        """Returns as soon as Ray has found the actor a node: that node, and the file that takes its output."""
        return this_worker()[0], self._output

    def rendezvous(self) -> tuple[str, int]:
        return free_address()

    def setup(
        self, worker_spec: WorkerSpec, replica: ReplicaId, state: bytes | None, rendezvous: tuple[str, int] | None
    ) -> WorkerReply:
        reply = self._runner.setup(worker_spec, replica, state, rendezvous)
        if isinstance(reply.event, Ready):
            reply.event.node, reply.event.devices = this_worker()
        return reply

    def call(self, call: Call, *blocks: list[Serialized]) -> tuple[WorkerReply, list[Serialized]]:
        """Ray fetches `blocks` before the call. The block that is returned stays in the store for the next stage."""

        def find(payload: Any) -> Any:
            return blocks[payload.block][payload.position] if isinstance(payload, Slot) else payload

        reply = self._runner.call(with_payloads(call, find))
        block: list[Serialized] = []
        for envelope in envelopes_for_stages(reply, self._runner.role.is_last):
            if envelope.size > _BY_REFERENCE_BYTES:
                block.append(envelope.payload)
                envelope.payload = len(block) - 1
        return reply, block
