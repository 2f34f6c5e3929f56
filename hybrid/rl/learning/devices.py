"""Choosing the learner's device, and the fastest way to train on it."""

import time
from collections.abc import Callable

import torch

from hybrid.errors import UsageError
from hybrid.rl.config import RLConfig
from hybrid.rl.learning.learner import Learner

# A speed-up smaller than this could be noise, and does not pay for lost digits or for compiling.
_WORTHWHILE = 1.1
# Narrower networks gain less from bfloat16, and their presets were tuned in float32.
_WIDE = 256


def choose_device(config: RLConfig, granted_gpu: bool) -> str:
    """The torch device. `granted_gpu` says that the engine found a GPU and set it aside for the learner."""
    usable: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "rocm": lambda: torch.cuda.is_available() and torch.version.hip is not None,
        "xpu": torch.xpu.is_available,
        "mps": torch.backends.mps.is_available,
    }
    if config.device == "cpu" or config.gpus == 0:
        return "cpu"
    wanted = list(usable) if config.device == "auto" else [config.device]
    if found := next((name for name in wanted if usable[name]()), None):
        # torch's ROCm build goes by CUDA's name.
        return "cuda" if found == "rocm" else found
    if config.device == "auto" and not granted_gpu:
        return "cpu"
    what = "the GPU" if config.device == "auto" else f"--device {config.device}"
    raise UsageError(
        f"torch {torch.__version__} cannot use {what}: install the build for it (https://pytorch.org/get-started), "
        "or train on CPUs with --gpus 0"
    )


def accelerate(learner: Learner, config: RLConfig, warn: Callable[[str], None]) -> None:
    """Switch on mixed precision and `torch.compile` as the config says, or where they are faster.

    Only an accelerator is timed. On a CPU the choice is fixed, so that a seed repeats however busy the machine is.
    """

    def attempt(name: str, switch: Callable[[bool], None]) -> None:
        try:
            keep_if_faster(learner, switch)
        except RuntimeError as error:  # Old GPUs lack bfloat16, and many machines lack Triton or a C++ compiler.
            switch(False)
            warn(f"{name} failed, so training goes on without it: {str(error).splitlines()[0]}")

    timed = learner.device.type != "cpu"
    if config.precision != "auto":
        learner.use_mixed_precision(config.precision == "bfloat16")
    elif timed:
        attempt("bfloat16", learner.use_mixed_precision)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
        widest = max(module.out_features for module in learner.modules.modules() if isinstance(module, torch.nn.Linear))
        learner.use_mixed_precision(bool(native) and widest >= _WIDE)

    if config.compile == "on":
        learner.use_compiler(True)
    elif config.compile == "auto" and timed:
        attempt("torch.compile", learner.use_compiler)


def keep_if_faster(learner: Learner, switch: Callable[[bool], None]) -> None:
    """Time a gradient with `switch` off and on, and leave it on if that is worthwhile. No weight changes."""
    seconds = {}
    for setting in (False, True):
        switch(setting)
        seconds[setting] = seconds_per_gradient(learner)
    switch(seconds[True] * _WORTHWHILE < seconds[False])


def seconds_per_gradient(learner: Learner, repeats: int = 10) -> float:
    """The best time for one minibatch's loss and gradient, on made-up samples."""
    parameters = [parameter for parameter in learner.modules.parameters() if parameter.requires_grad]
    # Batch normalisation would remember the samples.
    statistics = {buffer: buffer.clone() for buffer in learner.modules.buffers()}
    times = []
    try:
        for _ in range(repeats):
            start = time.perf_counter()
            torch.autograd.grad(learner.rehearse(), parameters)[0].sum().item()  # Waits for the device.
            times.append(time.perf_counter() - start)
    finally:
        for buffer, value in statistics.items():
            buffer.copy_(value)
    return min(times)
