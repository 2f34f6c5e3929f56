"""Which node a CPU replica goes to, and what it asks of Ray there."""

import math
from collections import Counter
from typing import NamedTuple

from hybrid.cluster.machine import Machine, Node
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.messages import ReplicaId

# Ray takes some seconds to count a node as dead, and would meanwhile accept actors for it.
_SHUNNED_SECONDS = 30.0
_OUR_SHARE = 0.9
# With any CPU at all, an actor keeps off nodes that offer none, and the autoscaler leaves its node alone.
LEAST_CPU = 0.001


class Assignment(NamedTuple):
    node: str
    cores: int
    cpu: float
    """The scheduler grants the cores. Ray is asked only for a share that always fits."""
    memory: int = 0


class NodePlacer:
    """Fills nodes in proportion to their cores."""

    def __init__(self, machine: Machine, allocation: Allocation) -> None:
        self._assignments: dict[ReplicaId, Assignment] = {}
        self._cores: Counter[str] = Counter()
        self._memory: Counter[str] = Counter()
        self._cpu: dict[str, float] = {}
        self._shunned: dict[str, float] = {}
        self._last_death: dict[str, str] = {}
        self.resize(machine, allocation)

    def resize(self, machine: Machine, allocation: Allocation) -> None:
        self._nodes = [node for node in machine.nodes if node.cpus]
        wanted = sum(resources.most * resources.held for resources in allocation.stages.values())
        self._share = _OUR_SHARE * sum(node.cpus for node in self._nodes) / max(wanted, 1)

    def choose(self, replica: ReplicaId, cores: int, memory: int, is_essential: bool, now: float) -> Assignment:
        """A replica that `is_essential` asks for next to no CPU, so that no other job's share can keep it waiting."""
        died_on = self._last_death.pop(replica.stage, None)

        def rank(node: Node) -> tuple[bool, bool, bool, bool, float]:
            load = (self._cores[node.id] + max(cores, 0.01)) / node.cpus
            is_shunned, is_full = (
                self._shunned.get(node.id, -math.inf) > now,
                self._memory[node.id] + memory > node.memory,
            )
            return is_shunned, is_full, load > 1, node.id == died_on and load <= 1, load

        node = min(self._nodes, key=rank, default=Node(0, 0))
        cpu = 0 if is_essential else min(1, cores * self._share, _OUR_SHARE * node.cpus - self._cpu.get(node.id, 0))
        return self.assign(replica, Assignment(node.id, cores, max(math.floor(cpu * 1e3) / 1e3, LEAST_CPU), memory))

    def assign(self, replica: ReplicaId, assignment: Assignment) -> Assignment:
        self.leave(replica)
        self._assignments[replica] = assignment
        self._count(assignment, 1)
        return assignment

    def __getitem__(self, replica: ReplicaId) -> Assignment:
        return self._assignments[replica]

    def arrived(self, replica: ReplicaId, node: str) -> None:
        """Ray has the last word on where an actor goes."""
        self.assign(replica, self._assignments[replica]._replace(node=node))

    def died(self, replica: ReplicaId, with_node: bool, now: float) -> None:
        node = self._last_death[replica.stage] = self._assignments[replica].node
        if with_node:
            self._shunned[node] = now + _SHUNNED_SECONDS

    def leave(self, replica: ReplicaId) -> None:
        if assignment := self._assignments.pop(replica, None):
            self._count(assignment, -1)

    def _count(self, assignment: Assignment, sign: int) -> None:
        self._cores[assignment.node] += sign * assignment.cores
        self._memory[assignment.node] += sign * assignment.memory
        self._cpu[assignment.node] = self._cpu.get(assignment.node, 0) + sign * assignment.cpu
