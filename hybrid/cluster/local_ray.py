"""A Ray of our own, which listens on loopback only and contacts nobody."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid.accelerators.gpus import ray_variables
from hybrid.cluster.machine import Machine, local_machine
from hybrid.cluster.processes import python_command
from hybrid.cluster.ray_internals import driver_flags, hush_native_log, reread_environment
from hybrid.cluster.supervisor import RAY_FOLDER
from hybrid.errors import HybridError

_ENVIRONMENT = {
    # Despite its name, this is what binds Ray to loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Every actor has variables of its own, so a worker started in advance would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray would give workers so low a priority that any other program on the machine starves them.
    "RAY_worker_niceness": "0",
    # By default a consumed item stays in the store for up to a second, outside any queue's bound.
    "RAY_free_objects_period_milliseconds": "0",
}
# Nothing reads a private Ray's metrics or task events.
_SILENT = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
# Socket paths below Ray's folder may not pass 107 bytes.
_LONGEST_PARENT = 18
_LEAST_STORE = 80 << 20


class LocalRay:
    """Starts to boot at once. `connect` may run in one thread while another calls `close`."""

    def __init__(self, machine: Machine, nice: int = 0) -> None:
        parent = tempfile.gettempdir()
        self._folder = Path(tempfile.mkdtemp(prefix="hy-", dir=parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
        self._auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._variables = self._auth | ray_variables(machine.gpus)
        self._waiting, self._connecting = threading.Lock(), threading.Lock()
        self._address: str | None = None
        self._closed = False
        self._undo = contextlib.ExitStack()
        self._pipe, write = os.pipe()
        request = {"cpus": machine.cpus, "gpus": machine.gpus, "folder": str(self._folder), "nice": nice, "pipe": write}
        request["store"] = _store_bytes(machine)
        with (self._folder / "boot.log").open("wb") as log:
            self._supervisor = subprocess.Popen(
                [*python_command("hybrid.cluster.supervisor"), json.dumps(request)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[write],
                env=os.environ | _ENVIRONMENT | _SILENT | self._variables,
                process_group=0,  # Ctrl-C is for the driver alone.
            )
        os.close(write)

    def connect(self) -> None:
        """Wait for the boot, and make this process the driver. Returns early if `close` came first."""
        import ray

        with self._waiting:
            if self._address is None:
                with os.fdopen(self._pipe) as pipe:
                    self._address = pipe.readline().strip()
        with self._connecting:
            if self._closed or ray.is_initialized():
                return
            if not self._address:
                log = (self._folder / "boot.log").read_text(errors="replace")
                raise HybridError("Ray did not start:\n" + "\n".join(log.splitlines()[-12:]))
            self._undo.enter_context(driver_flags(loopback_only=True))
            self._undo.enter_context(_driver_settings(self._variables))
            self._undo.callback(ray.shutdown)
            init_quietly(self._address, _temp_dir=str(self._folder / RAY_FOLDER))

    def close(self) -> None:
        # A driver that loses its Ray while connected is ended by Ray, so it lets go first.
        with self._connecting:
            self._closed = True
            try:
                self._undo.close()
            finally:
                # Closing the pipe would not do, since a fork of this process may hold it open.
                self._supervisor.communicate(b"\n")


def _store_bytes(machine: Machine) -> int | None:
    """Ray's own choice knows a container's limit but not a Slurm job's. It also keeps within /dev/shm, as this does."""
    if "SLURMD_NODENAME" not in os.environ:
        return None
    return max(_LEAST_STORE, min(machine.nodes[0].store, int(0.9 * shutil.disk_usage("/dev/shm").free)))


def init_quietly(address: str, **options: Any) -> None:
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    hush_native_log()


@contextlib.contextmanager
def _driver_settings(variables: dict[str, str]) -> Iterator[None]:
    """Point this process at the private Ray, and afterwards leave it able to use any other."""
    wanted = variables | _SILENT
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    reread_environment()
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)
        reread_environment()


@contextlib.contextmanager
def private_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """One private Ray for several runs, which then share the cost of its boot."""
    with contextlib.closing(LocalRay(local_machine(cpus, gpus))) as cluster:
        cluster.connect()
        yield
