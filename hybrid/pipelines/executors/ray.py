"""Replicas on Ray actors, with large payloads passed from actor to actor by reference."""

import functools
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.accelerators.environment import worker_environment
from hybrid.cluster.machine import Machine
from hybrid.cluster.ray_internals import call_with_two_results, prefer_node
from hybrid.cluster.requirements import Requirement, check_nodes
from hybrid.cluster.session import Session
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.executors.base import Mailbox, PayloadLostError
from hybrid.pipelines.executors.node_placement import Assignment, NodePlacer
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, Ready, ReplicaId, SetupFailed
from hybrid.pipelines.worker.actor import Replica, Slot, envelopes_for_stages
from hybrid.pipelines.worker.runner import WorkerReply, fault_of
from hybrid.pipelines.worker.serialization import Serialized, with_payloads
from hybrid.pipelines.worker.spec import WorkerSpec

# Ray would copy a larger argument into the store again for each call that takes it.
_PUT_BYTES = 100_000
_PLACEMENT_PATIENCE = 30.0


class Stored(NamedTuple):
    """A payload in a block in the object store. The block is freed when its last `Stored` is."""

    block: Any
    position: int

    def fetch(self) -> Serialized:
        import ray

        try:
            serialized: Serialized = ray.get(self.block)[self.position]
        except ray.exceptions.ObjectLostError as error:
            raise PayloadLostError from error
        return serialized


@dataclass
class _Actor:
    handle: Any
    placed: "Future[None]"
    launched: float
    pending: deque[tuple["Future[WorkerReply]", Any]] = field(default_factory=deque)
    """Each call in flight, with the block that it will return."""


class RayExecutor:
    """Ray boots at the first launch, in the background, and launches wait for it."""

    def __init__(self, mailbox: Mailbox, session: Session, graph: Graph, allocation: Allocation, nice: int) -> None:
        self._mailbox, self._session, self._graph, self._allocation, self._nice = (
            mailbox,
            session,
            graph,
            allocation,
            nice,
        )
        self._waiting: dict[ReplicaId, Callable[[], None]] = {}
        self._actors: dict[ReplicaId, _Actor] = {}
        self._placer = NodePlacer(session.machine, allocation)
        self._specs: dict[str, Any] = {}
        self._rendezvous: dict[str, Any] = {}
        self.when_connected: Callable[[], None] = lambda: None
        self._booting = False
        self._failure: Fault | None = None
        self._ray: Any = None

    @property
    def booting(self) -> bool:
        return self._booting and not (self._ray or self._failure)

    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        if self._ray:
            self._create(replica, worker_spec, state)
            return
        self._waiting[replica] = functools.partial(self._create, replica, worker_spec, state)
        if not self._booting:
            self._booting = True
            try:
                self._session.boot(self._nice)
            except OSError as error:
                self._give_up(HybridError(f"Ray did not start: {error}"))
            else:
                threading.Thread(target=self._connect, daemon=True).start()
        elif self._failure:
            self._mailbox.put(WorkerReply(SetupFailed(replica, self._failure)))

    def _give_up(self, error: BaseException) -> None:
        """Ray's stages cannot start. If all are optional, the local ones may still find the answer."""
        if isinstance(error, UsageError) or not all(spec.optional or spec.local for spec in self._graph.stages):
            raise error
        fault = fault_of(error)
        self._failure = fault._replace(message=fault.message.partition("\n")[0].rstrip(":"))
        for replica in self._waiting:
            self._mailbox.put(WorkerReply(SetupFailed(replica, self._failure)))

    def _connect(self) -> None:
        outcome: Future[None] = Future()
        try:
            self._session.connect()
            if not self._session.is_private:
                self._check_needs()
            outcome.set_result(None)
        except Exception as error:  # noqa: BLE001 - The loop raises it.
            outcome.set_exception(error)
        self._mailbox.put(functools.partial(self._connected, outcome))

    def _check_needs(self) -> None:
        needs = {
            node: [
                Requirement.of(what, self._allocation.is_cluster)
                for spec in self._graph.stages
                if not spec.local and (node.gpus if self._allocation.stages[spec.name].gpus else node.cpus)
                for what in spec.needs
            ]
            for node in self._session.machine.nodes
        }
        check_nodes(needs)

    def _connected(self, outcome: "Future[None]") -> None:
        if error := outcome.exception():
            self._give_up(error)
            return
        import ray

        self._ray = ray
        self._class: Any = ray.remote(Replica)
        self.when_connected()
        while self._waiting:
            self._waiting.pop(next(iter(self._waiting)))()

    def resize(self, machine: Machine, allocation: Allocation) -> None:
        self._placer.resize(machine, allocation)
        self._specs.clear()

    def _create(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        resources, stage = worker_spec.resources, replica.stage
        strategy: Any = "DEFAULT"
        if resources.gpus:
            assignment = self._placer.assign(replica, Assignment("", resources.cores, 0))
        else:
            assignment = self._placer.choose(replica, resources.cores, time.monotonic())
            if assignment.node:
                strategy = prefer_node(assignment.node)
        handle = self._class.options(
            num_cpus=assignment.cpu,
            num_gpus=resources.gpus,
            memory=None if self._session.is_private else self._graph[stage].memory or None,
            runtime_env={"env_vars": worker_environment(resources.threads, resources.gpus)},
            scheduling_strategy=strategy,
            enable_task_events=False,
        ).remote()
        self._actors[replica] = _Actor(handle, handle.placed.remote().future(), time.monotonic())
        if resources.members > 1 and replica.number == 0:
            self._rendezvous[stage] = handle.rendezvous.remote()
        if stage not in self._specs:
            # A stage may hold large data, which is stored once for all its replicas.
            self._specs[stage] = self._ray.put(worker_spec) if worker_spec.role.size > _PUT_BYTES else worker_spec
        reply = handle.setup.remote(self._specs[stage], replica, state, self._rendezvous.get(stage))
        self._watch(replica, reply, None)

    def call(self, call: Call) -> None:
        blocks: dict[Any, int] = {}

        def refer(payload: Any) -> Any:
            if isinstance(payload, Serialized):
                if payload.size <= _PUT_BYTES:
                    return payload
                payload.stored = payload.stored or Stored(self._ray.put([payload]), 0)
                payload = payload.stored
            return Slot(blocks.setdefault(payload.block, len(blocks)), payload.position)

        request = with_payloads(call, refer)
        reply, block = call_with_two_results(self._actors[call.replica].handle.call, [request, *blocks])
        self._watch(call.replica, reply, block)

    def _watch(self, replica: ReplicaId, reply: Any, block: Any) -> None:
        future = reply.future()
        self._actors[replica].pending.append((future, block))
        future.add_done_callback(lambda _: self._mailbox.put(functools.partial(self._collect, replica)))

    def _collect(self, replica: ReplicaId) -> None:
        """Post a replica's finished calls, oldest first, whatever the order in which Ray told of them."""
        pending = self._actors[replica].pending if replica in self._actors else deque()
        while pending and pending[0][0].done():
            future, block = pending.popleft()
            if error := future.exception():
                self._mailbox.put(WorkerReply(self._mishap(replica, error)))
                continue
            if isinstance(event := future.result().event, Ready):
                self._placer.arrived(replica, event.node if self._allocation.is_cluster else "")
            for envelope in envelopes_for_stages(future.result(), is_last=False):
                if isinstance(envelope.payload, int):
                    envelope.payload = Stored(block, envelope.payload)
            self._mailbox.put(future.result())

    def _mishap(self, replica: ReplicaId, error: BaseException) -> Lost | Died:
        exceptions = self._ray.exceptions
        if isinstance(error, exceptions.RayTaskError) and isinstance(error.cause, exceptions.ObjectLostError):
            return Lost(replica)
        with_node = isinstance(error, exceptions.ActorUnavailableError | exceptions.ObjectLostError)
        self._placer.died(replica, with_node, time.monotonic())
        return Died(replica, _death(error))

    def unplaced(self) -> set[str]:
        """The stages that Ray has kept waiting for suspiciously long."""
        cutoff = time.monotonic() - _PLACEMENT_PATIENCE
        return {
            replica.stage
            for replica, actor in self._actors.items()
            if actor.launched < cutoff and not actor.placed.done()
        }

    def kill(self, replica: ReplicaId) -> None:
        if self._waiting.pop(replica, None) is None:
            self._placer.leave(replica)
            self._ray.kill(self._actors.pop(replica).handle)

    def close(self) -> None:
        for replica in [*self._waiting, *self._actors]:
            self.kill(replica)


def _death(error: BaseException) -> Fault:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if "OOM" in text.partition("Worker exit detail")[0] or "running low on memory" in text:
        return Fault("its worker was killed because the node ran out of memory", text)
    if type(error).__name__.startswith(("ActorDied", "ActorUnavailable", "Object")) and "Traceback" not in text:
        return Fault("its worker died", text)
    return Fault(f"its worker failed: {text.strip().splitlines()[-1]}", text)
