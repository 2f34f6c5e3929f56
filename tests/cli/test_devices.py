"""`hybrid doctor`, and GPU utilisation. NVIDIA's library and program are stand-ins; all that calls them is real."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hybrid.cli.probes import look

pytestmark = pytest.mark.long

OWN = """
import sys, threading, time
from hybrid.pipelines import Pipeline

def on_gpu(batch):
    # Lasts until the sampler has given up, or is waiting for its next turn.
    for thread in threading.enumerate():
        while thread.name == "hybrid-nvml" and thread.is_alive():
            if getattr(getattr(sys._current_frames().get(thread.ident), "f_code", None), "co_name", "") == "wait":
                break
            time.sleep(0.05)
    return batch

def build():
    return Pipeline("own").stage(on_gpu, gpus=1), [1]
"""


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    """The environment of a machine that has NVIDIA's driver."""
    if not shutil.which("cc") or sys.platform != "linux":
        pytest.skip("the stand-in for NVML needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("nvidia")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Stand-in'; echo 'GPU 1: Stand-in'\n")
    (folder / "nvidia-smi").chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return environment | {"LD_LIBRARY_PATH": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}


def hybrid(*argv, **options):
    return subprocess.run(
        [sys.executable, "-m", "hybrid", *argv], capture_output=True, text=True, check=False, **options
    )


@pytest.mark.parametrize(
    ("executor", "visible", "gpu"),
    [("ray", "1", 1), ("inline", "GPU-second", 1), ("inline", "0,1", 0), ("inline", "7", None)],
)
def test_a_worker_reports_the_utilisation_of_its_own_gpu(two_gpus, tmp_path, executor, visible, gpu):
    (tmp_path / "own.py").write_text(OWN)
    environment = two_gpus | {"CUDA_VISIBLE_DEVICES": visible}
    done = hybrid("run", "own.py:build", "--executor", executor, "--out", "out", cwd=tmp_path, env=environment)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    events = map(json.loads, (tmp_path / "out/events.jsonl").read_text().splitlines())
    samples = {(one["gpu"][:5], *sample[1:]) for one in events if one["event"] == "gpu" for sample in one["samples"]}
    assert samples == (set() if gpu is None else {(f"GPU {gpu}", 11 * (gpu + 1), gpu + 1)})
    if gpu is not None:
        assert f"GPU utilisation</dt><dd>{11 * (gpu + 1)}%" in (tmp_path / "out/report.html").read_text()
        assert f"<title>GPU {gpu} on " in (tmp_path / "out/report.html").read_text()


def test_doctor_names_each_problem_with_its_fix_and_contacts_nobody(two_gpus, tmp_path):
    (tmp_path / "params_model_1_ptm.npz").write_text("cut off")
    (tmp_path / "numba-0.1.dist-info").mkdir()
    (tmp_path / "numba-0.1.dist-info/METADATA").write_text("Name: numba\nVersion: 0.1\n")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def hear(event, details):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo', 'socket.sendto'):\n"
        f"        open({str(tmp_path / 'contacted')!r}, 'w').write(str(details))\n"
        "        raise OSError('refused by the test')\n"
        "sys.addaudithook(hear)\n"
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = hybrid("doctor", "--weights", tmp_path, env=two_gpus | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"})
    assert done.returncode == 1
    for pattern in (
        r"ok +hybrid +will use 2 GPUs",
        r"ok +Ray .* sees 2 × ",
        r"ok +NVML +sees 2 × NVIDIA Stand-in",
        r"PROBLEM +JAX .* sees no GPU\n +fix: .*\[cuda\]",
        r"PROBLEM +base +numba is 0.1, and must be .*\n +fix: run pip install",
        r"PROBLEM +AlphaFold2 .* cut off or damaged\n +fix: .*hybrid download alphafold2",
    ):
        assert re.search(pattern, done.stdout), done.stdout
    assert not (tmp_path / "contacted").exists()


def test_a_library_that_raises_crashes_or_hangs_is_reported_and_ended(tmp_path, monkeypatch):
    (tmp_path / "raises.py").write_text("raise ImportError('libcudart.so.13: not found\\nmore')")
    (tmp_path / "crashes.py").write_text("import os\nprint('last words', flush=True)\nos.abort()")
    (tmp_path / "hangs.py").write_text("import time\ntime.sleep(600)")
    (tmp_path / "chatters.py").write_text("print('{' * 10**6)\n__version__ = '1.2'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before = psutil.Process().children()
    sights = look(["raises", "crashes", "chatters"], 60) | look(["hangs"], 0.5)
    assert {name: sight.error or sight.version for name, sight in sights.items()} == {
        "raises": "ImportError: libcudart.so.13: not found",
        "crashes": "it crashed with signal 6 (Aborted): last words",
        "chatters": "1.2",
        "hangs": "it gave no answer in 0.5 s",
    }
    assert set(psutil.Process().children()) <= set(before)
