"""What XLA's compiler makes of each JAX program for an H100. `make test` installs it, and no GPU is needed."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPILER = Path(f"{sys.prefix}/xla-cuda")
MIB, GIB = 1 << 20, 1 << 30
# The most kernel launches and bytes of memory. docs/benchmarks.md has the figures themselves.
BOUNDS = {
    "monomer": (8000, 2 * GIB),
    "monomer, unfused": (26_000, 3 * GIB),
    "monomer, 3,000 residues": (26_000, 22 * GIB),
    "monomer, stacked": (7000, GIB),
    "multimer": (8500, 2 * GIB),
    "monomer's batch": (30, 200 * MIB),
    "multimer's batch": (30, 64 * MIB),
    "self-check": (400, 128 * MIB),
    "contacts": (1500, GIB),
    "annealing": (50_000, 64 * MIB),
    "product": (150, 64 * MIB),
    "softmin": (170, 80 * MIB),
    "restart": (12, 32 * MIB),
    "first batch": (12, 32 * MIB),
    "leaders": (8, 8 * MIB),
}
# The gradient lane's bytes in one step at 40,000 variables and 2,048 candidates, before it was tuned.
UNTUNED_STEP = 26.9e9
FAULTS = ("monomer, plain", "product, plain", "product, open loop")

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="XLA's compiler for NVIDIA's cards is built for Linux"),
    pytest.mark.timeout(1200),
]


@cache
def costs():
    installed = {package.name.replace("_", "-"): package.version for package in distributions(path=[str(COMPILER)])}
    if not installed:
        pytest.skip(f"{COMPILER} is missing: run make test")
    assert installed["jax-cuda13-pjrt"] == version("jaxlib")
    path = os.pathsep.join(filter(None, [str(COMPILER), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "tests.gpu.programs", *BOUNDS, *FAULTS, "product, 2,048 candidates"]
    environment = os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: cost for line in done.stdout.splitlines() for name, cost in json.loads(line).items()}


def excesses(cost, name):
    launches, memory = BOUNDS[name]
    found = {
        "launches": cost["launches"] > launches,
        "memory": cost["memory"] > memory,
        "open loops": cost["open_loops"],
    }
    return [what for what, is_over in found.items() if is_over]


@pytest.mark.parametrize("name", BOUNDS)
def test_a_program_compiles_within_its_bounds(name):
    assert excesses(costs()[name], name) == [], costs()[name]


def test_the_fused_kernels_are_there_where_the_card_has_them():
    fused = {name for name, cost in costs().items() if cost["fused_kernels"]}
    assert fused == {"monomer", "monomer, 3,000 residues", "monomer, stacked", "multimer", "self-check"}


def test_the_gradient_lane_only_gathers_and_moves_a_third_of_the_bytes_at_the_same_batch():
    assert [costs()[name]["scatters"] > 0 for name in ("product", "softmin", "product, plain")] == [False, False, True]
    assert costs()["product, 2,048 candidates"]["bytes_moved"] < UNTUNED_STEP / 3


@pytest.mark.parametrize(("fault", "excess"), list(zip(FAULTS, ["launches", "memory", "open loops"], strict=True)))
def test_a_planted_fault_is_caught(fault, excess):
    assert excess in excesses(costs()[fault], fault.partition(",")[0])
