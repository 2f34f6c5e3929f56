"""What the driver's loop asks of a way to run replicas."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from hybrid.pipelines.scheduler.messages import Call, ReplicaId
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.pipelines.worker.spec import WorkerSpec

Mailbox = SimpleQueue[WorkerReply | Callable[[], None]]
"""Any thread may post a report, or a function for the loop to call. A replica's reports come in order."""


class PayloadLostError(Exception):
    """The node that held it is gone."""


class Executor(Protocol):
    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None: ...

    def call(self, call: Call) -> None: ...

    def kill(self, replica: ReplicaId) -> str:
        """Returns what it has printed since its last reply, if that can be had at once."""

    def close(self) -> None:
        """End every worker that is left, and wait until it has gone."""
