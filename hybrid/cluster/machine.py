"""The cores, GPUs and memory that a run may use."""

import contextlib
import math
import os
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid.accelerators.gpus import count_gpus
from hybrid.errors import UsageError

_CGROUP = Path("/sys/fs/cgroup")
# What Ray gives to its object store.
_STORE_SHARE = 0.3
_LOW_MEMORY = 0.1


@dataclass(frozen=True)
class Node:
    gpus: int
    memory: int
    cpus: int = 0
    store: int = 0
    """The bytes of its object store."""
    id: str = ""
    name: str = ""
    address: tuple[str, int] = ("", 0)
    """Where its raylet listens."""


@dataclass(frozen=True)
class Machine:
    """One computer or a whole cluster. `memory` is in bytes."""

    cpus: int
    nodes: tuple[Node, ...]

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def memory(self) -> int:
        return sum(node.memory for node in self.nodes)

    def without(self, ids: Container[str]) -> "Machine":
        nodes = tuple(node for node in self.nodes if node.id not in ids)
        return self if nodes == self.nodes else Machine(max(1, min(self.cpus, sum(node.cpus for node in nodes))), nodes)

    def limited(self, cpus: int | None, gpus: int | None) -> "Machine":
        """The part of a cluster that `--cpus` and `--gpus` ask for."""
        if gpus is not None and gpus > self.gpus:
            raise UsageError(f"--gpus {gpus}: the Ray cluster has {self.gpus}")
        left = self.gpus if gpus is None else gpus
        nodes = []
        for node in self.nodes:
            nodes.append(replace(node, gpus=min(node.gpus, left)))
            left -= nodes[-1].gpus
        return Machine(cpus or max(self.cpus, 1), tuple(nodes))


def local_machine(cpus: int | None = None, gpus: int | None = None) -> Machine:
    """This computer, within its container's limits. A count that is given is taken on trust."""
    cpus, memory = cpus or _cores(), _memory()
    return Machine(cpus, (Node(count_gpus() if gpus is None else gpus, memory, cpus, int(_STORE_SHARE * memory)),))


def _numbers(*names: str) -> list[int]:
    """The positive numbers in some cgroup files. "max", -1 and a missing file all mean no limit."""
    words: list[str] = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (_CGROUP / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def _memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_numbers("memory.max", "memory/memory.limit_in_bytes")])


def is_short_of_memory() -> bool:
    """Whether this node is near the 95% at which Ray starts to kill workers."""
    import psutil

    try:
        free = psutil.virtual_memory().available
        if (limit := _numbers("memory.max")) and (used := _numbers("memory.current")):
            # Files that were read count as used, but give way.
            cached = _table(_CGROUP / "memory.stat")
            free = min(free, limit[0] - used[0] + cached["inactive_file"] + cached["active_file"])
    except (OSError, KeyError):
        return False
    return free < _LOW_MEMORY * _memory()


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
