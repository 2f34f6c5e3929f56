"""Which Ray a run uses: the caller's, the one at an address, or a private one."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hybrid.cluster.autoscaler import ResourceRequests
from hybrid.cluster.connect import contact
from hybrid.cluster.local_ray import LocalRay, init_quietly
from hybrid.cluster.machine import Machine, local_machine
from hybrid.cluster.nodes import cluster_machine
from hybrid.cluster.ray_internals import driver_flags
from hybrid.console import say
from hybrid.errors import UsageError

# A cloud's GPU node takes minutes to boot, and more to install the frameworks.
_AUTOSCALER_PATIENCE = 1200.0
_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def _is_running() -> bool:
    # An abandoned boot may still be importing Ray in its thread.
    return hasattr(sys.modules.get("ray"), "is_initialized") and bool(sys.modules["ray"].is_initialized())


@dataclass
class _Shared:
    cpus: int | None
    gpus: int | None
    ray: LocalRay | None = None

    @cached_property
    def machine(self) -> Machine:
        return local_machine(self.cpus, self.gpus)


_shared: list[_Shared] = []


@contextlib.contextmanager
def sharing_local_ray(cpus: int | None, gpus: int | None) -> Iterator[None]:
    """A private Ray that a session boots inside this block serves the later ones too, and ends with the block."""
    if _shared:
        yield
        return
    _shared.append(shared := _Shared(cpus, gpus))
    try:
        yield
    finally:
        _shared.clear()
        if shared.ray:
            shared.ray.close()


def would_be_private(address: str | None) -> bool:
    is_callers = _is_running() and not (_shared and _shared[0].ray)
    return not is_callers and (address or os.environ.get("RAY_ADDRESS")) in (None, "", "local")


class Session:
    """Knows its `machine` at once. A private Ray is not started until `boot`.

    A session that is opened inside another shares its connection.
    """

    def __init__(self, address: str | None, cpus: int | None, gpus: int | None) -> None:
        self._private: LocalRay | None = None
        self._undo = contextlib.ExitStack()
        self._cpus, self._gpus = cpus, gpus
        self.demand = ResourceRequests(cpus, gpus)
        named_by, address = "--address" if address else "RAY_ADDRESS", address or os.environ.get("RAY_ADDRESS")
        self._by_address = address not in (None, "", "local")
        running, self.is_private = _is_running(), would_be_private(address)
        self.is_callers = running and not self.is_private
        """Ray was running before, and goes on afterwards."""
        if self.is_private:
            self.machine = _shared[0].machine.limited(cpus, gpus) if _shared else local_machine(cpus, gpus)
            return
        try:
            if address and not running:
                cluster = contact(address, named_by)
                if cluster.shares_folder:
                    _keep_working_folder()
                self._undo.enter_context(_joined(cluster.address))
                if cluster.autoscales:
                    self._wait_for_nodes()
                else:
                    cluster_machine().limited(cpus, gpus)
            self.machine = self.refresh() if self._by_address else cluster_machine().limited(cpus, gpus)
        except BaseException:
            self.close()
            raise

    def refresh(self) -> Machine:
        """The nodes that are alive now, within `--cpus` and `--gpus`."""
        if self.is_private:
            return self.machine
        whole = cluster_machine()
        # On a Ray of the caller's, as on a private one, more cores than there are may be asked for.
        cpus = self._cpus and min(self._cpus, max(whole.cpus, 1)) if self._by_address else self._cpus
        return whole.limited(cpus, self._gpus and min(self._gpus, whole.gpus))

    def _wait_for_nodes(self) -> None:
        """Have the autoscaler bring what `--cpus` and `--gpus` ask for. Some stages settle their replicas at once."""
        cpus, gpus = self._cpus or 0, self._gpus or 0
        whole, deadline = cluster_machine(), time.monotonic() + _AUTOSCALER_PATIENCE
        if whole.cpus >= cpus and whole.gpus >= gpus:
            return
        self.demand.ask(cpus, gpus)
        say(
            f"waiting up to {_AUTOSCALER_PATIENCE / 60:.0f} minutes for the autoscaler: the cluster has "
            f"{whole.cpus} cores and {whole.gpus} GPUs, and the run wants {max(cpus, whole.cpus)} and {gpus}"
        )
        while (whole.cpus < cpus or whole.gpus < gpus) and time.monotonic() < deadline:
            time.sleep(0.5)
            whole = cluster_machine()
        if gpus and not whole.gpus:
            raise UsageError(f"--gpus {gpus}: the autoscaler has brought no GPU; `ray status` on the head says why")
        if whole.cpus < cpus or whole.gpus < gpus:
            say(f"warning: going on with the {whole.cpus} cores and {whole.gpus} GPUs that have come")

    def boot(self, nice: int) -> None:
        if self.is_private and _shared:
            self._private = _shared[0].ray = _shared[0].ray or LocalRay(_shared[0].machine, nice)
        elif self.is_private:
            self._private = self._undo.enter_context(contextlib.closing(LocalRay(self.machine, nice)))

    def connect(self) -> None:
        """Block until Ray can take actors, or until `close` is called from another thread."""
        if self._private:
            self._private.connect()

    def close(self) -> None:
        with self._undo:
            self.demand.close()


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_flags())
        if is_main := threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        stack.callback(ray.shutdown)
        try:
            init_quietly(address)
        except ConnectionError as error:
            raise UsageError(f"--address {address}: {str(error).strip().splitlines()[0]}") from None
        if is_main:
            # Ray has put in a handler that exits with code 15. Here SIGTERM is an interrupt, like Ctrl-C.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield


def _keep_working_folder() -> None:
    """In a job, each node would delete the driver's working folder to unpack its own copy in the same place."""
    job = json.loads(os.environ.get(_JOB, "{}"))
    runtime = job.get("runtime_env", {})
    # An environment that has to be built may need the folder's files.
    if not runtime.keys() & {"pip", "uv", "conda"} and runtime.pop("working_dir", None):
        os.environ[_JOB] = json.dumps(job)
