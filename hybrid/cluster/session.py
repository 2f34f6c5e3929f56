"""Which Ray a run uses: the caller's, the one at an address, or a private one."""

import logging
import os
import socket
import sys
from urllib.parse import urlsplit

from hybrid.cluster.demand import Demand
from hybrid.cluster.machine import Machine, local_machine
from hybrid.cluster.nodes import cluster_machine
from hybrid.cluster.private import PrivateRay
from hybrid.errors import UsageError


class Session:
    """Knows its `machine` at once. A private Ray is not started until `boot`."""

    def __init__(self, address: str | None, cpus: int | None, gpus: int | None) -> None:
        self._private: PrivateRay | None = None
        self._joined = False
        self._cpus, self._gpus = cpus, gpus
        self.demand = Demand(cpus, gpus)
        address = address or os.environ.get("RAY_ADDRESS")
        # An abandoned boot may still be importing Ray in its thread.
        running = hasattr(sys.modules.get("ray"), "is_initialized") and sys.modules["ray"].is_initialized()
        self.is_private = not running and address in (None, "", "local")
        if self.is_private:
            self.machine = local_machine(cpus, gpus)
            return
        if address and not running:
            _join(address)
            self._joined = True
        try:
            self.machine = cluster_machine().limited(cpus, gpus)
        except UsageError:
            self.close()
            raise

    def refresh(self) -> Machine:
        whole = cluster_machine()
        return whole.limited(self._cpus, self._gpus and min(self._gpus, whole.gpus))

    def boot(self, nice: int) -> None:
        if self.is_private:
            self._private = PrivateRay(self.machine, nice)

    def connect(self) -> None:
        """Block until Ray can take actors, or until `close` is called from another thread."""
        if self._private:
            self._private.connect()

    def close(self) -> None:
        self.demand.close()
        if self._private:
            self._private.close()
        if self._joined:
            sys.modules["ray"].shutdown()


def _join(address: str) -> None:
    if "://" in address:
        raise UsageError(f"--address {address}: give the head node's HOST:PORT, or auto, from a node of the cluster")
    if address != "auto":
        # Ray would retry a closed port for minutes.
        try:
            target = urlsplit(f"//{address}")
            if not target.hostname or not target.port:
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((target.hostname, target.port), timeout=10).close()
        except (OSError, ValueError) as error:
            raise UsageError(f"--address {address}: cannot reach a Ray cluster there ({error})") from None

    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UsageError(f"--address {address}: {str(error).strip().splitlines()[0]}") from None
