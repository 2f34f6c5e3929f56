"""Making numerical libraries use the threads and the device that a stage was given."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from hybrid.errors import UsageError

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",  # XLA's CPU pool obeys this, and none of the others.
)


def worker_environment(threads: int, gpus: float) -> dict[str, str]:
    """The variables that a worker must have before it imports anything."""
    environment = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    if gpus == 0:
        # Ray leaves GPUs visible to an actor that asked for none.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    elif gpus < 1:
        # JAX would take 75% of a GPU that others share.
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return environment


def cache_folder(name: str) -> Path:
    """A folder for things that are slow to make and safe to delete. `HYBRID_CACHE` moves it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid"
    return Path(os.environ.get("HYBRID_CACHE") or default) / name


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in hybrid\'s checkout'


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on without an extra's modules. Imports none of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"{module} is not installed: run {install_command(extra)}")


def prepare_jax(device: str, warn: Callable[[str], None] = warnings.warn) -> str:
    """Keep compiled programs between runs, and make sure that JAX computes on `device` ("cpu" or "gpu").

    Returns the device. It differs only on a node whose owner has told JAX to keep to the CPU.
    """
    import jax

    configure = jax.config.update
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        configure("jax_compilation_cache_dir", str(cache_folder("jax")))  # type: ignore[no-untyped-call]
    configure("jax_persistent_cache_min_compile_time_secs", 0.1)  # type: ignore[no-untyped-call]
    if device == "cpu":
        # Under the inline executor nothing has hidden the GPUs.
        if jax.default_backend() != "cpu":
            configure("jax_default_device", jax.devices("cpu")[0])  # type: ignore[no-untyped-call]
    elif os.environ.get("JAX_PLATFORMS") == "cpu":
        warn("JAX_PLATFORMS=cpu is set on a GPU's node, so a stage holds that GPU but computes on CPU cores")
        return "cpu"
    elif jax.default_backend() == "cpu":
        raise UsageError(f"JAX cannot use the GPU: run {install_command('cuda')}, or pass --gpus 0 to use CPUs")
    return device
