"""This machine's NVIDIA and AMD GPUs, and whether JAX and torch can use them, found without importing either.

`python -m hybrid.accelerators.gpus` prints the extra that suits NVIDIA's driver, and needs nothing installed.
"""

import importlib.metadata
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import Literal

from hybrid.errors import UsageError

Framework = Literal["JAX", "torch"]

_KFD, _KFD_NODES = Path("/dev/kfd"), Path("/sys/class/kfd/kfd/topology/nodes")
# What CUDA 13 needs: a driver of this version, and a card of this compute capability (Turing).
_CUDA_13_DRIVER, _CUDA_13_CARD = 580, 7.5


def count_gpus() -> int:
    """A slice of a partitioned (MIG) card counts as one. Other makes need `--gpus`."""
    if cards := _nvidia_cards():
        return _visible("CUDA_VISIBLE_DEVICES", sum(map(len, cards)))
    # The kernel lists CPUs here too, with an id of 0.
    present = sum(path.read_text().strip() != "0" for path in _KFD_NODES.glob("*/gpu_id")) if _KFD.exists() else 0
    # HIP_VISIBLE_DEVICES selects among the GPUs that ROCR_VISIBLE_DEVICES leaves visible.
    return _visible("HIP_VISIBLE_DEVICES", _visible("ROCR_VISIBLE_DEVICES", present))


def ray_variables(gpus: int) -> dict[str, str]:
    """What Ray must be told, if it is to give each worker a GPU or a slice of its own."""
    variables = {}
    if "ROCR_VISIBLE_DEVICES" in os.environ and "HIP_VISIBLE_DEVICES" not in os.environ:
        # Slurm sets the first, and Ray refuses to start without the second.
        variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    if gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        names = [name for card in _nvidia_cards() for name in card]
        # CUDA knows a slice only by its UUID.
        if any(name.startswith("MIG-") for name in names):
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables


def cuda_extra() -> str | None:
    """None where there is no NVIDIA card."""
    if not _nvidia_cards():
        return None
    cards = re.findall(
        r"^(\d+)\S*, (\d+\.\d+)$", _ask("--query-gpu=driver_version,compute_cap", "--format=csv,noheader"), re.M
    )
    is_old = any(int(driver) < _CUDA_13_DRIVER or float(card) < _CUDA_13_CARD for driver, card in cards)
    return "cuda12" if is_old else "cuda"


def describe_gpus() -> list[str]:
    """Each NVIDIA card's name, memory and driver."""
    query = "--query-gpu=name,memory.total,driver_version"
    return _ask(query, "--format=csv,noheader").splitlines() if _nvidia_cards() else []


def how_to_enable(framework: Framework) -> str:
    extra = cuda_extra() or (None if _KFD.exists() else "cuda")
    if framework == "JAX":
        return f'run pip install ".[{extra or "rocm"}]" in hybrid\'s checkout'
    build = {"cuda": "CUDA 13", "cuda12": "CUDA 12", None: "ROCm"}[extra]
    return f"install torch's build for {build} (https://pytorch.org/get-started)"


def is_supported(framework: Framework) -> bool:
    """Whether what is installed was built for this machine's GPUs."""
    extra = cuda_extra()
    cuda_versions = {"cuda": ("12", "13"), "cuda12": ("12",), None: ()}[extra]
    if framework == "JAX":
        wanted = tuple(f"xla_cuda{version}" for version in cuda_versions) or ("xla_rocm",)
        plugins = [entry.name for entry in importlib.metadata.entry_points(group="jax_plugins")]
        # A plugin that was built from source need not be registered.
        package = importlib.util.find_spec("jax_plugins")
        for folder in (package and package.submodule_search_locations) or ():
            plugins += [path.name for path in Path(folder).iterdir()]
        return any(name.startswith(wanted) for name in plugins)
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    return str(build["cuda"]).startswith(cuda_versions) if extra else bool(build["hip"])


def _ask(*flags: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"nvidia-smi does not answer ({error}); pass --gpus N, or --gpus 0 for CPUs alone") from None


def _nvidia_cards() -> list[list[str]]:
    """For each card, its slices' UUIDs, or its own if it is whole."""
    cards = re.split(r"^GPU ", _ask("-L"), flags=re.MULTILINE)[1:] if shutil.which("nvidia-smi") else []
    return [re.findall(r"UUID: (MIG-[^)]+)", card) or re.findall(r"UUID: ([^)]+)", card) or [""] for card in cards]


def _visible(variable: str, present: int) -> int:
    if variable not in os.environ:
        return present
    return min(present, sum(name.strip() not in ("", "-1", "NoDevFiles") for name in os.environ[variable].split(",")))


if __name__ == "__main__":
    print(cuda_extra() or "")
