"""Choosing the learner's device."""

from collections.abc import Callable

import torch

from hybrid.errors import UsageError
from hybrid.rl.config import RLConfig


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


def device_name(device: str) -> str:
    if device in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name())
    return "the CPU" if device == "cpu" else "Apple's GPU"
