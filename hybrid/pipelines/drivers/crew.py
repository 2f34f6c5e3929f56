"""Every worker of a run, of whatever kind, addressed by the scheduler's replicas."""

import dataclasses

from hybrid.cluster.machine import Machine
from hybrid.cluster.session import Session
from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.gangs import Gang
from hybrid.pipelines.drivers.host import Report
from hybrid.pipelines.drivers.inline import InlineWorkers
from hybrid.pipelines.drivers.local import LocalWorkers
from hybrid.pipelines.drivers.ray import RayWorkers
from hybrid.pipelines.drivers.workers import Mailbox, Workers
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.messages import Call, ReplicaId
from hybrid.pipelines.usercode import Surroundings

_YIELDING = 10


class Crew:
    def __init__(self, mailbox: Mailbox, graph: Graph, plan: Plan, seed: int, session: Session | None) -> None:
        surroundings = Surroundings.here(with_sources=session is not None and not session.is_private)
        self.sent = [name for files in surroundings.sources.values() for name in files]
        """The user's own files that go to the cluster's nodes."""
        self._blueprints = {
            spec.name: Blueprint.of(graph, spec, surroundings, plan.stages[spec.name], seed, plan.is_cluster)
            for spec in graph.stages
        }
        # A local stage that owns its core keeps it, even while Ray boots.
        nice = _YIELDING if any(spec.local and spec.weight is None for spec in graph.stages) else 0
        local = LocalWorkers(mailbox, {spec.name: 0 if spec.weight is None else nice for spec in graph.stages})
        self.inline = InlineWorkers(mailbox)
        self.ray = RayWorkers(mailbox, session, graph, plan, nice) if session else None
        self.workers: dict[str, Workers] = {
            spec.name: local if spec.local else self.ray or self.inline for spec in graph.stages
        }
        self.live: set[ReplicaId] = set()
        self._gangs: dict[str, Gang] = {}

    def resize(self, machine: Machine, plan: Plan) -> None:
        for name, place in plan.stages.items():
            self._blueprints[name] = dataclasses.replace(self._blueprints[name], place=place)
        if self.ray:
            self.ray.resize(machine, plan)

    def _members(self, replica: ReplicaId) -> list[ReplicaId]:
        return self._gangs[replica.stage].members if replica.stage in self._gangs else [replica]

    def launch(self, replica: ReplicaId, state: bytes | None) -> None:
        blueprint = self._blueprints[replica.stage]
        if blueprint.place.members > 1:
            self._gangs[replica.stage] = Gang(replica, blueprint.place.members)
        for member in self._members(replica):
            self.live.add(member)
            self.workers[replica.stage].launch(member, blueprint, state)

    def call(self, call: Call) -> None:
        gang = self._gangs.get(call.replica.stage)
        for share in gang.deal(call) if gang else [call]:
            self.workers[call.replica.stage].call(share)

    def kill(self, replica: ReplicaId) -> None:
        for member in self._members(replica):
            self.live.remove(member)
            self.workers[replica.stage].kill(member)

    def hear(self, report: Report) -> list[Report]:
        """What a worker's report means for the scheduler. One that was killed may still be heard from."""
        worker = report.event.replica
        if worker not in self.live:
            return []
        return self._gangs[worker.stage].merge(report) if worker.stage in self._gangs else [report]
