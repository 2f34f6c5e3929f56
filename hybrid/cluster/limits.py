"""The cores and memory that this process may use: the least of the machine's, its cgroups' and Slurm's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LOW_MEMORY = 0.1
# In cgroup v2 and in v1: the files of the limit and of the use, and the prefix of the page cache in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(*limits, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or limits[0])


def memory() -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += _numbers(*(folder / name for folder in _cgroups("memory") for name, *_ in _MEMORY_FILES))
    # Not every site makes cgroups for its jobs. Slurm counts in MiB, and --mem=0 means the whole node.
    asked = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    return min(*limits, asked << 20 or limits[0])


def is_short_of_memory() -> bool:
    """Whether this node is near the 95% at which Ray starts to kill workers, or near a cgroup's limit."""
    import psutil

    try:
        system = psutil.virtual_memory()
        spaces = [(system.available, system.total), *_cgroup_memory(system.total)]
    except (OSError, KeyError):
        return False
    return any(free < _LOW_MEMORY * total for free, total in spaces)


def _cgroup_memory(physical: int) -> Iterator[tuple[int, int]]:
    """The free bytes and the limit of each cgroup that has one."""
    for folder in _cgroups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            match _numbers(folder / limit_file, folder / use_file):
                case [limit, used] if limit < physical:
                    # Files that were read count as used, but give way.
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield limit - used + int(stat[f"{prefix}inactive_file"]) + int(stat[f"{prefix}active_file"]), limit


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's own and those above it. A container may see only the root, which is then its own."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _CGROUPS / controller if controllers else _CGROUPS, PurePosixPath(name).relative_to("/")
                yield from (root / folder for folder in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """A missing file, "max" and -1 all mean no limit."""
    words: list[str] = []
    for file in files:
        with contextlib.suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdigit()]


def _slurm(name: str) -> int:
    """0 outside a job's step or script. The shell that `salloc` opens is on a login node."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() and "SLURMD_NODENAME" in os.environ else 0
