"""Asking each library what it sees, in a process of its own: a broken driver can make an import crash or hang."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO

from hybrid.accelerators.gpus import count_gpus, ray_variables
from hybrid.cluster.processes import die_with_parent, python_command
from hybrid.cluster.ray_internals import visible_gpus

_ENVIRONMENT = {
    # A probe must not take the memory of a GPU that a run is using, nor ask a cloud's metadata server about TPUs.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TPU_SKIP_MDS_QUERY": "1",
}


@dataclass(frozen=True)
class Sight:
    version: str = ""
    devices: list[str] = field(default_factory=list)
    """Its accelerators, by name."""
    error: str = ""


def look(libraries: Iterable[str], seconds: float) -> dict[str, Sight]:
    """Import each library, all at once, and ask those that support accelerators which ones they see."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        started = {}
        for library in libraries:
            # Files and not pipes: a pipe would stay open as long as any process that the library started lives.
            answer, noise = stack.enter_context(tempfile.TemporaryFile()), stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [*python_command(__name__), library, str(answer.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=noise,
                stderr=noise,
                pass_fds=[answer.fileno()],
                env=os.environ | _ENVIRONMENT,
                process_group=0,
            )
            stack.callback(_end, process)
            started[library] = process, answer, noise
        return {library: _await(*parts, deadline, seconds) for library, parts in started.items()}


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck inside a GPU's driver cannot be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def _await(
    process: subprocess.Popen[bytes], answer: IO[bytes], noise: IO[bytes], deadline: float, seconds: float
) -> Sight:
    try:
        code = process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return Sight(error=f"it gave no answer in {seconds:g} s")
    answer.seek(0)
    if text := answer.read():
        return Sight(**json.loads(text))
    noise.seek(max(noise.seek(0, os.SEEK_END) - 1000, 0))
    cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    last_words = noise.read().decode(errors="replace").strip().splitlines()[-1:]
    return Sight(error=": ".join([f"it crashed with {cause}", *last_words]))


def _ray() -> list[str]:
    """The GPUs that a Ray node would offer. Starting Ray to ask is slow, and a stock Ray contacts other hosts."""
    os.environ.update(ray_variables(count_gpus()))
    return visible_gpus()


def _jax() -> list[str]:
    import jax

    devices = jax.devices()
    # A mismatch between JAX and CUDA shows only once something is computed.
    jax.numpy.ones(2).sum().block_until_ready()
    return [device.device_kind for device in devices if device.platform != "cpu"]


def _torch() -> list[str]:
    import torch

    for kind in (torch.cuda, torch.xpu):
        if kind.is_available():
            torch.ones(2, device="cuda" if kind is torch.cuda else "xpu").sum().item()
            return [kind.get_device_name(index) for index in range(kind.device_count())]
    return ["Apple GPU (mps)"] if torch.backends.mps.is_available() else []


def _nvml() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [pynvml.nvmlDeviceGetName(handle) for handle in handles]


_QUESTIONS: dict[str, Callable[[], list[str]]] = {"ray": _ray, "jax": _jax, "torch": _torch, "pynvml": _nvml}


def main() -> None:
    die_with_parent()
    library, descriptor = sys.argv[1:]
    version, devices, failure = "", [], ""
    try:
        version = str(getattr(importlib.import_module(library), "__version__", ""))
        devices = _QUESTIONS.get(library, list)()
    except Exception as error:  # noqa: BLE001 - The error is reported as the probe's result.
        failure = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    os.write(int(descriptor), json.dumps(vars(Sight(version, devices, failure))).encode())
    # A library may hang as it shuts down, too.
    os._exit(0)
