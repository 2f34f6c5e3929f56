"""What a container or a Slurm job may use, and what users and nodes that share a disk keep apart."""

import os
import sys

import pytest

from hybrid.cache import code_cache_folder
from hybrid.cluster import limits
from hybrid.cluster.machine import local_machine
from hybrid.errors import UsageError
from hybrid.files import write_atomically

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")

MIB = 1 << 20
V2, V1 = "0::/slurm/job_7/step_0\n", "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n2:pids:/other\n"


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)

    def write(own, files):
        for name, content in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    return write


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/\n", {"memory.max": 100 * MIB, "cpu.max": "250000 100000"}),
        (V2, {"slurm/job_7/memory.max": 100 * MIB, "slurm/job_7/step_0/memory.max": "max", "slurm/cpu.max": "3 1"}),
        (
            V1,
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 100 * MIB,
                "cpu/cpu.cfs_quota_us": 3,
                "cpu/cpu.cfs_period_us": 1,
            },
        ),
    ],
)
def test_the_tightest_of_a_processs_own_cgroups_counts(own, files, cgroups):
    cgroups(own, files | {"slurm/job_8/memory.max": MIB})
    assert (local_machine(gpus=0).cpus, local_machine(gpus=0).memory) == (3, 100 * MIB)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_NODE": 500}, (4, 500 * MIB)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_CPU": 50}, (8, 400 * MIB)),
        ({"MEM_PER_NODE": 0}, None),
    ],
)
def test_slurms_variables_count_on_a_jobs_node_and_not_on_the_login_node(variables, expected, monkeypatch):
    whole = limits.cores(), limits.memory()
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (limits.cores(), limits.memory()) == whole
    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    assert (limits.cores(), limits.memory()) == (expected or whole)


@pytest.mark.parametrize(("used", "cached", "is_short"), [(50, 0, False), (95, 0, True), (95, 30, False)])
@pytest.mark.parametrize(
    ("own", "folder", "limit", "use", "prefix"),
    [
        (V2, "slurm/job_7", "max", "current", ""),
        (V1, "memory/slurm/job_7", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
)
def test_memory_is_short_near_a_jobs_limit_unless_it_holds_cached_files(
    used, cached, is_short, own, folder, limit, use, prefix, cgroups
):
    files = {
        limit: 100 * MIB,
        use: used * MIB,
        "stat": f"{prefix}inactive_file {cached * MIB}\n{prefix}active_file 0\n",
    }
    cgroups(own, {f"{folder}/memory.{name}": content for name, content in files.items()})
    assert limits.is_short_of_memory() == is_short


def test_writers_with_one_process_number_do_not_mix_their_files(tmp_path):
    class Interleaved:
        parts = iter([b"first ", b"file", b""])

        def read(self, size):
            write_atomically(tmp_path / "other", "from another node")
            return next(self.parts)

    write_atomically(tmp_path / "own", Interleaved())
    assert [(tmp_path / name).read_text() for name in ("own", "other")] == ["first file", "from another node"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_compiled_code_is_never_taken_from_another_users_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first = code_cache_folder("jax")
    assert (first, first.stat().st_mode & 0o777) == (tmp_path / "jax", 0o700)
    os.chown(first, 1234, 1234)
    second = code_cache_folder("jax")
    assert (second, second.stat().st_mode & 0o777) == (tmp_path / "hybrid-jax-0", 0o700)
    os.chown(second, 1234, 1234)
    with pytest.raises(UsageError, match="another user's"):
        code_cache_folder("jax")
