"""Looking for what no worker reports: nodes that come, go or fail, and cores that other jobs hold or wait for."""

import math

from hybrid.cluster.machine import Machine
from hybrid.cluster.nodes import this_worker
from hybrid.cluster.ray_internals import draining_nodes, live_jobs, waiting_work
from hybrid.cluster.session import Session
from hybrid.console import counted
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.executors.group import WorkerGroup
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.scheduler.allocation import Allocation, resize
from hybrid.pipelines.scheduler.messages import Crowded, Draining, Event, Exclude, Interrupt, NodeLost, Resized


class Survey:
    """Each method gives the events that the scheduler has to hear."""

    def __init__(
        self, graph: Graph, allocation: Allocation, session: Session, workers: WorkerGroup, recorder: Recorder
    ) -> None:
        self._graph, self._allocation, self._session = graph, allocation, session
        self._workers, self._recorder = workers, recorder
        self._left_out: set[str] = set()
        self._lost: set[str] = set()
        self._draining: set[str] = set()
        self._free: float = math.inf

    def look(self) -> list[Event]:
        events: list[Event] = []
        if self._allocation.is_cluster:
            alive = self._session.refresh()
            for node in sorted(draining_nodes() - self._draining):
                events += self._drain(node)
            machine = alive.without(self._left_out)
            gone = {*(node.id for node in self._session.machine.nodes), *self._draining} - {
                node.id for node in alive.nodes
            }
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
        name = self._name(decision.node)
        self._recorder.warn(f'node {name} is left out: stage "{decision.stage}" keeps failing there, and not elsewhere')
        return self._leave_out(decision.node)

    def _drain(self, node: str) -> list[Event]:
        self._draining.add(node)
        if node == this_worker()[0]:
            self._recorder.warn("this node has been given notice, so the run stops; the same command resumes it")
            return [Interrupt()]
        self._recorder.warn(f"node {self._name(node)} has been given notice, so its replicas save and move")
        return [*self._leave_out(node), Draining(node)]

    def _name(self, node: str) -> str:
        return next((known.name for known in self._session.machine.nodes if known.id == node), node)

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
        if wanted := self._wanted_by_others():
            # The run keeps an equal share whoever waits.
            held = max(held, min(held + wanted, total - math.ceil(total / live_jobs())))
        free = max(1, total - held) if held else math.inf
        if free == self._free:
            return []
        if free < self._allocation.cores <= self._free:
            self._recorder.note(
                f"other jobs hold or want {counted(held, 'core')}, so the run keeps to the rest while they do"
            )
        self._free = free
        return [Crowded(free)]

    def _wanted_by_others(self) -> int:
        """The cores that they wait for, where nothing but cores keeps them waiting."""
        if not (executor := self._workers.ray) or not executor.is_connected:
            return 0
        widest = max((node.cpus for node in self._session.machine.nodes), default=0)
        wanted = (
            resources["CPU"] * count
            for resources, count in waiting_work()
            if resources.keys() == {"CPU"} and resources["CPU"] <= widest
        )
        return max(0, round(sum(wanted) - executor.unplaced_cpus()))
