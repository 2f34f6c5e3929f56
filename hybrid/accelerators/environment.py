"""Making numerical libraries use the threads and the device that a stage was given."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable

from hybrid.accelerators.gpus import how_to_enable
from hybrid.cache import code_cache_folder
from hybrid.errors import UsageError

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",  # XLA's CPU pool obeys this, and none of the others.
)
# The rest is left for each process's CUDA context.
_USABLE_MEMORY = 0.9
UNIFIED_MEMORY_FACTOR = 4


def worker_environment(threads: int, gpus: float) -> dict[str, str]:
    """The variables that a worker must have before it imports anything."""
    environment = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    if gpus == 0:
        # Ray leaves GPUs visible to an actor that asked for none.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return environment


def cap_gpu_memory(share: float) -> None:
    """Limit this worker to its `share` of a shared GPU's memory. Call it before JAX or torch is imported."""
    from packaging.version import Version

    fraction = _USABLE_MEMORY * share
    os.environ.update(_jax_memory(fraction))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        # An older torch refuses an option that it does not know.
        if Version(importlib.metadata.version("torch")) >= Version("2.11"):
            name = "PYTORCH_CUDA_ALLOC_CONF"
            given = os.environ.get(name) or os.environ.get("PYTORCH_ALLOC_CONF")
            os.environ[name] = ",".join(filter(None, [f"per_process_memory_fraction:{fraction:.4g}", given]))


def prepare_jax(device: str, warn: Callable[[str], None] = warnings.warn, unified_memory: bool = False) -> str:
    """Keep compiled programs between runs, and make sure that JAX computes on `device` ("cpu" or "gpu").

    Returns the device in use, which differs from `device` only on a node that sets JAX_PLATFORMS=cpu.
    """
    if unified_memory:
        _unify_memory()
    import jax

    configure = jax.config.update
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        configure("jax_compilation_cache_dir", str(code_cache_folder("jax")))  # type: ignore[no-untyped-call]
    configure("jax_persistent_cache_min_compile_time_secs", 0.1)  # type: ignore[no-untyped-call]
    if device == "cpu":
        # Under the inline executor nothing has hidden the GPUs.
        if jax.default_backend() != "cpu":
            configure("jax_default_device", jax.devices("cpu")[0])  # type: ignore[no-untyped-call]
    elif os.environ.get("JAX_PLATFORMS") == "cpu":
        warn("JAX_PLATFORMS=cpu is set on a GPU's node, so a stage holds that GPU but computes on CPU cores")
        return "cpu"
    elif jax.default_backend() == "cpu":
        raise UsageError(f"JAX cannot use the GPU: {how_to_enable('JAX')}, or pass --gpus 0 to use CPUs")
    return device


def _unify_memory() -> None:
    """Let JAX take four times the card's memory, as ColabFold does, but only as it needs it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and not os.environ.get("TF_FORCE_UNIFIED_MEMORY"):
        raise UsageError("--unified-memory: JAX has already started in this process; leave out --executor inline")
    os.environ.update(_jax_memory(UNIFIED_MEMORY_FACTOR), TF_FORCE_UNIFIED_MEMORY="true")


def _jax_memory(fraction: float) -> dict[str, str]:
    # JAX refuses to start if the limit is set under both of its names.
    limit = {"XLA_CLIENT_MEM_FRACTION": f"{fraction:.4g}", "XLA_PYTHON_CLIENT_MEM_FRACTION": ""}
    return limit | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
