"""Finding GPUs and sharing them out. `nvidia-smi` and the kernel's files are stand-ins, and Ray is real."""

import json
import os
import subprocess
import sys

import pytest

from hybrid.accelerators import gpus
from hybrid.cli.main import main

pytestmark = pytest.mark.long

PARTITIONED = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 2g.10gb     Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb)
"""
WITNESS = """
import os
from hybrid.pipelines import Done, Pipeline

class Witness:
    def __call__(self):
        if hasattr(self, "spoke"):
            return Done()
        self.spoke = True
        return {name: os.environ[name] for name in os.environ if name.startswith(("CUDA", "HIP", "ROCR", "XLA", "PYT"))}

def build():
    return Pipeline("witness").source(Witness(), cpus=0, gpus=%s, replicas=%s)
"""


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for make in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{make}_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    def install(listing="GPU 0: Card (UUID: GPU-aa)\n", query="580.65.06, 9.0"):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && printf "{listing}" || echo "{query}"\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.fixture
def amd(tmp_path, monkeypatch):
    """A CPU and three GPUs."""
    for number in range(4):
        (tmp_path / f"nodes/{number}").mkdir(parents=True)
        (tmp_path / f"nodes/{number}/gpu_id").write_text(f"{number * 1234}\n")
    monkeypatch.setattr(gpus, "_nvidia_cards", list)
    monkeypatch.setattr(gpus, "_KFD", tmp_path)
    monkeypatch.setattr(gpus, "_KFD_NODES", tmp_path / "nodes")


def seen_by_workers(folder, share, replicas, *flags):
    (folder / "witness.py").write_text(WITNESS % (share, replicas))
    command = [sys.executable, "-m", "hybrid", "run", "witness.py:build", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_each_slice_of_a_card_goes_to_a_worker_of_its_own(nvidia, tmp_path, monkeypatch):
    nvidia(PARTITIONED)
    assert sorted(seen["CUDA_VISIBLE_DEVICES"] for seen in seen_by_workers(tmp_path, 1, 3)) == [
        "GPU-bb",
        "MIG-a0",
        "MIG-a1",
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a0,MIG-a1")
    assert (gpus.count_gpus(), gpus.ray_variables(2)) == (2, {})


def test_a_share_of_a_gpu_caps_both_frameworks_and_keeps_the_users_options(nvidia, tmp_path, monkeypatch):
    nvidia()
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    (seen,) = seen_by_workers(tmp_path, 0.25, 1)
    assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "per_process_memory_fraction:0.225,expandable_segments:True"
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    monkeypatch.setattr(os, "environ", seen)
    options = generate_pjrt_gpu_plugin_options()
    assert (options["memory_fraction"], options["preallocate"]) == (0.225, False)


@pytest.mark.parametrize(("rocr", "hip", "count"), [(None, None, 3), ("1,2", None, 2), ("1,2", "0", 1), ("", None, 0)])
def test_rocms_variable_limits_the_gpus(amd, monkeypatch, rocr, hip, count):
    for name, value in (("ROCR_VISIBLE_DEVICES", rocr), ("HIP_VISIBLE_DEVICES", hip)):
        if value is not None:
            monkeypatch.setenv(name, value)
    assert gpus.count_gpus() == count


def test_ray_starts_under_slurms_rocm_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5")
    (seen,) = seen_by_workers(tmp_path, 1, 1, "--gpus", "2")
    assert (seen["ROCR_VISIBLE_DEVICES"], seen["HIP_VISIBLE_DEVICES"][0] in "01") == ("4,5", True)


@pytest.mark.parametrize(
    ("query", "extra"), [("580.65.06, 9.0", "cuda"), ("550.54.15, 8.0", "cuda12"), ("580.65.06, 7.0", "cuda12")]
)
def test_the_extra_suits_the_driver_and_the_card_and_is_found_with_nothing_installed(nvidia, query, extra):
    nvidia(query=query)
    command = [sys.executable, "-S", "-m", "hybrid.accelerators.gpus"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == f"{extra}\n"


@pytest.mark.parametrize(("driver", "supported"), [("580.1", {"12", "13"}), ("550.1", {"12"})])
@pytest.mark.parametrize("built_for", ["12", "13"])
def test_a_framework_supports_a_driver_that_is_no_older_than_its_cuda(
    nvidia, tmp_path, monkeypatch, driver, supported, built_for
):
    nvidia(query=f"{driver}, 9.0")
    (tmp_path / f"jax_plugins/xla_cuda{built_for}").mkdir(parents=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('it must not be loaded')")
    (tmp_path / "torch/version.py").write_text(f"cuda, hip = '{built_for}.0', None")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("torch", "jax_plugins"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert [gpus.is_supported("JAX"), gpus.is_supported("torch")] == [built_for in supported] * 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("sat f.cnf --lanes gradient --exit-zero", 'JAX is not installed for this GPU; run pip install ".[rocm]"'),
        ("rl InvertedPendulum-v5 --steps 1", "torch is not installed for this GPU; install torch's build for ROCm"),
    ],
)
def test_a_gpu_that_no_framework_supports_is_left_out_with_advice(amd, tmp_path, monkeypatch, capsys, words, advice):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.cnf").write_text("p cnf 2 2\n1 2 0\n-1 2 0\n")
    assert main(["run", *words.split(), "--executor", "inline", "--quiet", "--out", "run"]) == 0
    assert capsys.readouterr().err.count(f"warning: running on CPU cores, since {advice}") == 1
    assert main(["run", *words.split(), "--executor", "inline", "--quiet", "--gpus", "1"]) == 2
    assert "cannot use the GPU" in capsys.readouterr().err
