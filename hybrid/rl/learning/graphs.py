"""Replaying an update as one CUDA graph, where running it would launch thousands of small kernels one by one."""

import gc
from collections.abc import Callable

import torch

Work = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(work: Work) -> Work:
    """A function that repeats the kernels of `work`, on the same tensors. Capturing also runs `work`.

    `work` must not wait for the device, and whatever it does in Python alone is not repeated.
    """
    # Libraries allocate, compile and choose algorithms in their first calls, and a capture allows none of that.
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Learners have reference cycles, and the collector must not free an old learner's graph during this capture.
    gc.collect()
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        # "thread_local", since another thread pins memory during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    finally:
        if was_collecting:
            gc.enable()
    return graph.replay
