"""Running the sections one after another, and keeping what each found."""

import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid.accelerators.gpus import Framework, describe_gpus
from hybrid.bench.config import PIPELINES, BenchConfig
from hybrid.bench.measures import Setup
from hybrid.bench.section import run_section
from hybrid.cluster.machine import local_machine
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.files import write_atomically
from hybrid.pipelines import open_run

FORMAT_VERSION = 1

_SECTIONS = {
    "fold": ("alphafold2", "contacts", "folding", "pipeline"),
    "rl": ("ppo", "appo", "fastsac", "flashsac", "pixels", "inference", "pipeline"),
    "sat": ("product", "softmin", "pipeline"),
}
_MODULES = {"fold": ("alphafold", "optax"), "rl": ("torch",), "sat": ()}
_FRAMEWORKS: dict[str, Framework] = {"fold": "JAX", "rl": "torch", "sat": "JAX"}
_PACKAGES = ("hybrid", "jax", "jaxlib", "torch", "triton", "numpy", "ray", "mujoco", "alphafold-colabfold", "dm-haiku")


def run_suite(config: BenchConfig, out: Path) -> Iterator[dict[str, Any]]:
    """Yields each section's record. `bench.json` is written after each, so a run that is cut short keeps the rest."""
    executor = config.executor or ("ray" if importlib.util.find_spec("ray") else "inline")
    sections: list[dict[str, Any]] = []
    record = {"format_version": FORMAT_VERSION, "hardware": _hardware(), "versions": _versions(), "executor": executor}
    with tempfile.TemporaryDirectory(prefix="hybrid-bench-") as scratch:
        for pipeline in _installed(config):
            with open_run(framework=_FRAMEWORKS[pipeline], gpus=config.gpus, executor="inline") as session:
                setup = Setup(bool(session.machine.gpus), executor, Path(scratch))
            for name in _SECTIONS[pipeline]:
                section: dict[str, Any] = {"pipeline": pipeline, "section": name, "device": setup.device}
                if pipeline == "rl" and name != "pipeline" and not shutil.which(os.environ.get("CXX") or "c++"):
                    section["skipped"] = "torch.compile needs a C++ compiler"
                else:
                    section |= run_section(pipeline, name, setup, out / f"{pipeline}-{name}.log", config.timeout)
                sections.append(_judged(section))
                write_atomically(out / "bench.json", json.dumps(record | {"sections": sections}, indent=2) + "\n")
                yield section


def _installed(config: BenchConfig) -> list[str]:
    found: list[str] = []
    for pipeline in dict.fromkeys(config.pipelines or PIPELINES):
        try:
            require_extra(pipeline, *_MODULES[pipeline])
            found.append(pipeline)
        except UsageError as error:
            if config.pipelines:
                raise
            say(f"leaving out {pipeline}: {error}")
    return found


def _judged(section: dict[str, Any]) -> dict[str, Any]:
    if "error" in section:
        section["ratio"] = section["tuned"]["per_second"] / section["plain"]["per_second"]
        if not section["error"] <= section["tolerance"]:
            section["failure"] = f"the paths differ by {section['error']:.2g}, and {section['tolerance']:g} is allowed"
        # JSON has no infinity.
        section["error"] = section["error"] if math.isfinite(section["error"]) else None
    return section


def _hardware() -> dict[str, Any]:
    machine, info = local_machine(gpus=0), Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return {
        "cpu": cpu,
        "cores": machine.cpus,
        "memory": machine.memory,
        "gpus": describe_gpus(),
        "system": platform.system(),
    }


def _versions() -> dict[str, str]:
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
    wanted = sorted(name for name in installed if name in _PACKAGES or name.startswith(("jax-cuda", "jax-rocm")))
    return {"python": platform.python_version()} | {name: installed[name] for name in wanted}
