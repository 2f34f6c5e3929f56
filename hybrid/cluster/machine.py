"""The cores, GPUs and memory that a run may use."""

from collections.abc import Container
from dataclasses import dataclass, replace

from hybrid.accelerators.gpus import count_gpus
from hybrid.cluster import limits
from hybrid.errors import UsageError

# What Ray gives to its object store.
_STORE_SHARE = 0.3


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
    """This computer, within the limits of its container or its Slurm job. A count that is given is taken on trust."""
    cpus, memory = cpus or limits.cores(), limits.memory()
    return Machine(cpus, (Node(count_gpus() if gpus is None else gpus, memory, cpus, int(_STORE_SHARE * memory)),))
