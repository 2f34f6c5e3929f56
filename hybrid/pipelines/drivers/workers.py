"""What the driver's loop asks of a way to run replicas."""

import dataclasses
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.host import Report
from hybrid.pipelines.drivers.packing import map_payloads
from hybrid.pipelines.scheduler.messages import Call, ReplicaId

Mailbox = SimpleQueue[Report | Callable[[], None]]
"""Any thread may post a report, or a function for the loop to call. A replica's reports come in order."""


class PayloadLostError(Exception):
    """The node that held it is gone."""


class Workers(Protocol):
    def launch(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None: ...

    def call(self, call: Call) -> None: ...

    def kill(self, replica: ReplicaId) -> None: ...

    def close(self) -> None:
        """End every worker that is left, and wait until it has gone."""


def with_payloads(call: Call, change: Callable[[Any], Any]) -> Call:
    """A call with each of its payloads changed."""
    return dataclasses.replace(
        call,
        inputs=map_payloads(call.inputs, change),
        shared=map_payloads(call.shared, change),
        feedback={name: (version, change(payload)) for name, (version, payload) in call.feedback.items()},
    )
