"""How busy a worker's NVIDIA GPUs really are, from NVML. A stage can be in a call while its GPU does nothing."""

import os
import socket
import threading
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

_PERIOD_SECONDS = 1.0
_MOST_WAITING = 4096


class Sample(NamedTuple):
    gpu: str
    age: float
    """Seconds between the sample and `take`. The clocks of two nodes cannot be compared."""
    percent: int
    gibibytes: float


class Sampler:
    """Samples the first `count` GPUs that this process can see, until it is dropped. Without NVML it has no samples."""

    def __init__(self, count: int) -> None:
        # On the thread this would race with the worker's reordering of sys.path, and could miss the module.
        import pynvml

        self._waiting: deque[Sample] = deque(maxlen=_MOST_WAITING)
        dropped = threading.Event()
        weakref.finalize(self, dropped.set)
        arguments = [pynvml, count, self._waiting, dropped]
        threading.Thread(target=_sample, args=arguments, name="hybrid-nvml", daemon=True).start()

    def take(self) -> list[Sample]:
        samples = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return [sample._replace(age=time.monotonic() - sample.age) for sample in samples]


def _sample(pynvml: Any, count: int, waiting: deque[Sample], dropped: threading.Event) -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    try:
        handles = _visible(pynvml, count)
        while True:
            for name, handle in handles.items():
                percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
                used = pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**30
                waiting.append(Sample(name, time.monotonic(), percent, round(used, 2)))
            if dropped.wait(_PERIOD_SECONDS):
                return
    except pynvml.NVMLError:  # A partition of a GPU (MIG) has no utilisation, and a GPU may fall off the bus.
        return
    finally:
        pynvml.nvmlShutdown()


def _visible(nvml: Any, count: int) -> dict[str, Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES, which names GPUs by index or by UUID."""
    every = ",".join(map(str, range(nvml.nvmlDeviceGetCount())))
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if name.strip()]
    handles = [
        nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else nvml.nvmlDeviceGetHandleByUUID(name)
        for name in names[:count]
    ]
    return {f"GPU {nvml.nvmlDeviceGetIndex(handle)} on {socket.gethostname()}": handle for handle in handles}
