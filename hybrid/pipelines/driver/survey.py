"""Looking for what no worker reports: nodes that have come, gone or failed, and cores that other jobs hold."""

import math

from hybrid.cluster.machine import Machine
from hybrid.cluster.session import Session
from hybrid.console import counted
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.executors.group import WorkerGroup
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.scheduler.allocation import Allocation, resize
from hybrid.pipelines.scheduler.messages import Crowded, Event, Exclude, NodeLost, Resized


class Survey:
    """Each method gives the events that the scheduler has to hear."""

    def __init__(
        self, graph: Graph, allocation: Allocation, session: Session, workers: WorkerGroup, recorder: Recorder
    ) -> None:
        self._graph, self._allocation, self._session = graph, allocation, session
        self._workers, self._recorder = workers, recorder
        self._left_out: set[str] = set()
        self._lost: set[str] = set()
        self._free: float = math.inf

    def look(self) -> list[Event]:
        events: list[Event] = []
        if self._allocation.is_cluster:
            machine = self._session.refresh().without(self._left_out)
            gone = {node.id for node in self._session.machine.nodes} - {node.id for node in machine.nodes}
            for node in sorted(gone):
                events += self.node_lost(node)
            events += self._resize(machine) + self._count_free_cores()
        for name in self._workers.ray.unplaced() if self._workers.ray else ():
            self._recorder.warn(f'Ray has found no room for stage "{name}" yet: its node may be gone, or in other use')
        return events

    def node_lost(self, node: str) -> list[Event]:
        if node in self._lost:
            return []
        self._lost.add(node)
        return [*self._leave_out(node), NodeLost(node)]

    def exclude(self, decision: Exclude) -> list[Event]:
        names = (node.name for node in self._session.machine.nodes if node.id == decision.node)
        name = next(names, decision.node)
        self._recorder.warn(f'node {name} is left out: stage "{decision.stage}" keeps failing there, and not elsewhere')
        return self._leave_out(decision.node)

    def _leave_out(self, node: str) -> list[Event]:
        self._left_out.add(node)
        if self._workers.ray:
            self._workers.ray.left_out.add(node)
        return self._resize(self._session.machine.without({node}))

    def _resize(self, machine: Machine) -> list[Event]:
        if machine == self._session.machine:
            return []
        self._session.machine, self._allocation = machine, resize(self._graph, self._allocation, machine)
        self._workers.resize(machine, self._allocation)
        self._recorder.log("machine", cpus=machine.cpus, gpus=machine.gpus, nodes=len(machine.nodes))
        self._recorder.note(f"the cluster now has {machine.cpus} cores and {machine.gpus} GPUs")
        return [Resized(self._allocation)]

    def _count_free_cores(self) -> list[Event]:
        held = self._workers.ray.held_by_others() if self._workers.ray else 0
        total = sum(node.cpus for node in self._session.machine.nodes)
        free = max(1, total - held) if held else math.inf
        if free == self._free:
            return []
        if free < self._allocation.cores <= self._free:
            self._recorder.note(f"other jobs hold {counted(held, 'core')}, so the run keeps to the rest while they do")
        self._free = free
        return [Crowded(free)]
