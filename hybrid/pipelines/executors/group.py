"""Every worker of a run, whichever executor has it, addressed by the scheduler's replicas."""

import dataclasses
import itertools

from hybrid.cluster.machine import Machine
from hybrid.cluster.session import Session
from hybrid.pipelines.executors.base import Executor, Mailbox
from hybrid.pipelines.executors.inline import InlineExecutor
from hybrid.pipelines.executors.process import ProcessExecutor
from hybrid.pipelines.executors.ray import RayExecutor
from hybrid.pipelines.executors.thread import ThreadExecutor
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, Ready, ReplicaId, Returned
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.pipelines.worker.spec import WorkerSpec
from hybrid.pipelines.worker.usercode import ImportContext


class Gang:
    def __init__(self, replica: ReplicaId, size: int) -> None:
        self._replica = replica
        self.members = [replica._replace(number=rank) for rank in range(size)]
        self._awaited = size
        self._is_broken = False
        self._replies: dict[int, WorkerReply] = {}

    def deal(self, call: Call) -> list[Call]:
        """Contiguous shares, as equal as can be. Their states are alike, so only the first member saves."""
        inputs, size = call.inputs, len(self.members)
        if inputs is None:
            closing = [
                dataclasses.replace(call, replica=member, save=False) for member in self.members[1:] if call.close
            ]
            self._awaited = 1 + len(closing)
            return [call, *closing]
        self._awaited = size
        edges = [-(-len(inputs) * rank // size) for rank in range(size + 1)]
        return [
            dataclasses.replace(call, replica=member, inputs=inputs[start:end], save=call.save and not member.number)
            for member, (start, end) in zip(self.members, itertools.pairwise(edges), strict=True)
        ]

    def merge(self, reply: WorkerReply) -> list[WorkerReply]:
        """What the scheduler should hear, now that one member has reported."""
        event, rank = reply.event, reply.event.replica.number
        if self._is_broken:
            return []
        # The others may be waiting for this member in a collective, so any trouble is the end of them all.
        self._is_broken = not (isinstance(event, Ready) or (isinstance(event, Returned) and not event.fault))
        if isinstance(event, Returned) and event.fault:
            return [dataclasses.replace(reply, event=Died(self._replica, event.fault))]
        if isinstance(event, Lost):
            return [
                WorkerReply(Lost(self._replica)),
                WorkerReply(Died(self._replica, Fault("a member lost its inputs"))),
            ]
        if not isinstance(event, Ready | Returned):
            return [dataclasses.replace(reply, event=dataclasses.replace(event, replica=self._replica))]
        self._replies[rank] = reply
        if len(self._replies) < self._awaited:
            return []
        first, *others = (self._replies.pop(rank) for rank in range(self._awaited))
        for other in others:
            first.warnings += other.warnings
            first.gpu_samples += other.gpu_samples
            first.printed += other.printed
            first.wrote += other.wrote
            first.log += other.log
            if isinstance(first.event, Ready) and isinstance(other.event, Ready):
                first.event.other_nodes = (*first.event.other_nodes, other.event.node)
            if isinstance(first.event, Returned) and isinstance(other.event, Returned):
                first.event.results = [*first.event.results, *other.event.results]
                first.event.save_fault = first.event.save_fault or other.event.save_fault
                first.event.seconds = max(first.event.seconds, other.event.seconds)
        return [first]


_YIELDING = 10


class WorkerGroup:
    def __init__(
        self,
        mailbox: Mailbox,
        graph: Graph,
        allocation: Allocation,
        seed: int,
        session: Session | None,
        watched: tuple[str, ...],
        bucket: str | None,
    ) -> None:
        imports = ImportContext.here(with_sources=session is not None and not session.is_private)
        self.sent = [name for files in imports.sources.values() for name in files]
        """The user's own files that go to the cluster's nodes."""
        self._specs = {
            spec.name: WorkerSpec.of(
                graph, spec, imports, allocation.stages[spec.name], seed, allocation.is_cluster, watched, bucket
            )
            for spec in graph.stages
        }
        # A local stage that owns its core keeps it, even while Ray boots.
        nice = _YIELDING if any(spec.local and spec.weight is None for spec in graph.stages) else 0
        local = ProcessExecutor(mailbox, {spec.name: 0 if spec.weight is None else nice for spec in graph.stages})
        self.inline = InlineExecutor(mailbox)
        self.ray = RayExecutor(mailbox, session, graph, allocation, nice) if session else None
        self.workers: dict[str, Executor] = {
            spec.name: local if spec.local else self.ray or self.inline for spec in graph.stages
        }
        self.workers |= {spec.name: ThreadExecutor(mailbox) for spec in graph.stages if spec.local == "thread"}
        readers = ThreadExecutor(mailbox) if self.ray else self.inline
        self.workers |= {spec.name: readers for spec in graph.stages if spec.reads_cache_of}
        self.live: set[ReplicaId] = set()
        self._gangs: dict[str, Gang] = {}

    def resize(self, machine: Machine, allocation: Allocation) -> None:
        for name, resources in allocation.stages.items():
            self._specs[name] = dataclasses.replace(self._specs[name], resources=resources)
        if self.ray:
            self.ray.resize(machine, allocation)

    def _members(self, replica: ReplicaId) -> list[ReplicaId]:
        return self._gangs[replica.stage].members if replica.stage in self._gangs else [replica]

    def launch(self, replica: ReplicaId, state: bytes | None) -> None:
        worker_spec = self._specs[replica.stage]
        if worker_spec.resources.members > 1:
            self._gangs[replica.stage] = Gang(replica, worker_spec.resources.members)
        for member in self._members(replica):
            self.live.add(member)
            self.workers[replica.stage].launch(member, worker_spec, state)

    def call(self, call: Call) -> None:
        gang = self._gangs.get(call.replica.stage)
        for share in gang.deal(call) if gang else [call]:
            self.workers[call.replica.stage].call(share)

    def kill(self, replica: ReplicaId) -> str:
        """Returns its last output."""
        self.live.difference_update(members := self._members(replica))
        return "".join(self.workers[replica.stage].kill(member) for member in members)

    def hear(self, reply: WorkerReply) -> list[WorkerReply]:
        """What a worker's report means for the scheduler. One that was killed may still be heard from."""
        worker = reply.event.replica
        if worker not in self.live:
            return []
        return self._gangs[worker.stage].merge(reply) if worker.stage in self._gangs else [reply]
