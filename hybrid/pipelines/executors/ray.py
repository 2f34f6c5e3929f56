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
from hybrid.cluster.nodes import is_gone
from hybrid.cluster.ray_internals import call_with_two_results, prefer_node
from hybrid.cluster.requirements import Requirement, check_nodes
from hybrid.cluster.reservation import Reservation
from hybrid.cluster.session import Session
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.executors.base import Mailbox, PayloadLostError
from hybrid.pipelines.executors.node_placement import LEAST_CPU, Assignment, NodePlacer
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, Ready, ReplicaId, SetupFailed
from hybrid.pipelines.worker.actor import Replica, Slot, envelopes_for_stages
from hybrid.pipelines.worker.outputs import fault_of
from hybrid.pipelines.worker.printed import last_words
from hybrid.pipelines.worker.runner import WorkerReply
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
    placed: "Future[tuple[str, str]]"
    launched: float
    pending: deque[tuple["Future[WorkerReply]", Any]] = field(default_factory=deque)
    """Each call in flight, with the block that it will return."""
    is_silent: bool = False
    """It has died, so its last output has not been sent."""

    @property
    def place(self) -> tuple[str, str]:
        """Its node and its output's file, or nothing while it waits for a node."""
        return self.placed.result() if self.placed.done() and not self.placed.exception() else ("", "")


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
        self.when_node_lost: Callable[[str], None] = lambda node: None
        self.when_output_comes: Callable[[ReplicaId, str], None] = lambda replica, text: None
        self.left_out: set[str] = set()
        self._held = 0
        self._probing: set[str] = set()
        self._reservation: Reservation | None = None
        self._booting = False
        self._failure: Fault | None = None
        self._ray: Any = None

    @property
    def booting(self) -> bool:
        return self._booting and not (self._ray or self._failure)

    @property
    def is_connected(self) -> bool:
        return self._ray is not None

    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        self._waiting[replica] = functools.partial(self._create, replica, worker_spec, state)
        if self._ray:
            self._create_waiting(replica)
            return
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
        # Ray ends a node that has been given notice once it is idle. An object counts as work, and a driver does not.
        self._anchor = ray.put(b"")
        self.when_connected()
        self._create_waiting(*self._waiting)

    def _is_essential(self, stage: str, number: int) -> bool:
        """Whether it is in the least set of replicas that can finish a run."""
        return number == 0 or self._graph[stage].source or self._graph[stage].gang

    @functools.cached_property
    def _scarce(self) -> dict[tuple[str, int], dict[str, float]]:
        """The GPUs and memory of the essential replicas. Jobs that each held a part of theirs could wait for ever."""
        bundles = {}
        for spec in [] if self._session.is_private else self._graph.stages:
            resources = self._allocation.stages[spec.name]
            wanted = {name: amount for name, amount in (("GPU", resources.gpus), ("memory", spec.memory)) if amount}
            for number in range(resources.least * resources.members if wanted and not spec.local else 0):
                if self._is_essential(spec.name, number):
                    bundles[spec.name, number] = wanted | {"CPU": LEAST_CPU}
        # Memory alone is held for a run's whole length, and would keep the GPUs' reservation from ever ending.
        on_gpus = {place: bundle for place, bundle in bundles.items() if "GPU" in bundle}
        return chosen if len(chosen := on_gpus or bundles) > 1 else {}

    def _create_waiting(self, *replicas: ReplicaId) -> None:
        for replica in replicas:
            if (replica.stage, 0) in self._scarce:
                if not self._reservation:
                    self._reservation = Reservation(self._scarce, functools.partial(self._mailbox.put, self._reserved))
                if not self._reservation.is_ready:
                    continue
            self._waiting.pop(replica)()

    def _reserved(self) -> None:
        self._create_waiting(*self._waiting)

    def held_by_others(self) -> int:
        """The cluster's cores that other jobs hold."""
        if not self._ray:
            return 0
        ours = sum(self._placer[replica].cpu for replica, actor in self._actors.items() if actor.placed.done())
        taken = self._ray.cluster_resources().get("CPU", 0) - self._ray.available_resources().get("CPU", 0)
        # Ray's count lags, so what a run has just given back may look like another's for a moment.
        self._held, held = round(taken - ours), min(self._held, round(taken - ours))
        return max(0, int(held))

    def unplaced_cpus(self) -> float:
        return sum(self._placer[replica].cpu for replica, actor in self._actors.items() if not actor.placed.done())

    def resize(self, machine: Machine, allocation: Allocation) -> None:
        self._placer.resize(machine, allocation)
        self._specs.clear()

    def _create(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        resources, stage = worker_spec.resources, replica.stage
        memory = 0 if self._session.is_private else self._graph[stage].memory
        is_essential = self._is_essential(stage, replica.number) and not self._session.is_private
        placement: dict[str, Any] = {}
        if self._reservation and (stage, replica.number) in self._scarce:
            assignment = self._placer.assign(replica, Assignment("", resources.cores, LEAST_CPU, memory))
            placement["scheduling_strategy"] = self._reservation.strategy((stage, replica.number))
        elif resources.gpus:
            assignment = self._placer.assign(replica, Assignment("", resources.cores, 0, memory))
            if self.left_out:
                placement["label_selector"] = {"ray.io/node-id": f"!in({','.join(self.left_out)})"}
        else:
            assignment = self._placer.choose(replica, resources.cores, memory, is_essential, time.monotonic())
            if assignment.node:
                placement["scheduling_strategy"] = prefer_node(assignment.node)
        handle = self._class.options(
            num_cpus=assignment.cpu,
            num_gpus=resources.gpus,
            memory=memory or None,
            runtime_env={"env_vars": worker_environment(resources.threads, resources.gpus)},
            enable_task_events=False,
            **placement,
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
            elif isinstance(event, SetupFailed):
                event.node = self._node_of(replica)
                self._placer.died(replica, False, time.monotonic())
            for envelope in envelopes_for_stages(future.result(), is_last=False):
                if isinstance(envelope.payload, int):
                    envelope.payload, envelope.nodes = Stored(block, envelope.payload), (self._node_of(replica),)
            self._mailbox.put(future.result())

    def _mishap(self, replica: ReplicaId, error: BaseException) -> Lost | Died:
        exceptions = self._ray.exceptions
        if isinstance(error, exceptions.RayTaskError) and isinstance(error.cause, exceptions.ObjectLostError):
            return Lost(replica)
        with_node = isinstance(error, exceptions.ActorUnavailableError | exceptions.ObjectLostError)
        self._placer.died(replica, with_node, time.monotonic())
        self._actors[replica].is_silent = True
        self._probe(node := self._node_of(replica))
        return Died(replica, _death(error), node)

    def _node_of(self, replica: ReplicaId) -> str:
        return self._actors[replica].place[0] or self._placer[replica].node

    def _probe(self, name: str) -> None:
        """A worker has died, and its node may have too."""
        nodes = self._session.machine.nodes
        if len(nodes) > 1 and name not in self._probing and (node := next((n for n in nodes if n.id == name), None)):
            self._probing.add(name)

            def probe() -> None:
                if is_gone(node):
                    self._mailbox.put(lambda: self.when_node_lost(name))
                self._probing.remove(name)

            threading.Thread(target=probe, daemon=True).start()

    def unplaced(self) -> set[str]:
        """The stages that cannot work, since Ray has kept them waiting for suspiciously long."""
        cutoff = time.monotonic() - _PLACEMENT_PATIENCE
        late = [
            replica for replica, actor in self._actors.items() if actor.launched < cutoff and not actor.placed.done()
        ]
        late += self._waiting if self._reservation and self._reservation.asked < cutoff else ()
        return {replica.stage for replica in late if self._is_essential(replica.stage, replica.number)}

    def kill(self, replica: ReplicaId) -> str:
        words = ""
        if self._waiting.pop(replica, None) is None:
            self._placer.leave(replica)
            actor = self._actors.pop(replica)
            words = self._last_words(replica, *actor.place) if actor.is_silent or actor.pending else ""
            self._ray.kill(actor.handle)
        is_last = self._reservation and (replica.stage, 0) in self._scarce
        if is_last and not any((other.stage, 0) in self._scarce for other in (*self._actors, *self._waiting)):
            self._end_reservation()
        return words

    def _end_reservation(self) -> None:
        assert self._reservation
        self._reservation.close()
        self._reservation = None

    def _last_words(self, replica: ReplicaId, node: str, path: str) -> str:
        """From another machine they come later, and go only to the log."""
        if (words := last_words(path) if path else "") is not None or node in self.left_out:
            return words or ""
        read = self._ray.remote(last_words).options(num_cpus=0, max_retries=0, scheduling_strategy=prefer_node(node))

        def hear(answer: "Future[str | None]") -> None:
            if not answer.exception():
                self._mailbox.put(lambda: self.when_output_comes(replica, answer.result() or ""))

        read.remote(path).future().add_done_callback(hear)
        return ""

    def close(self) -> None:
        for actor in self._actors.values():
            actor.pending.clear()
        for replica in [*self._waiting, *self._actors]:
            self.kill(replica)


def _death(error: BaseException) -> Fault:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if "OOM" in text.partition("Worker exit detail")[0] or "running low on memory" in text:
        return Fault("its worker was killed because the node ran out of memory", text)
    if type(error).__name__.startswith(("ActorDied", "ActorUnavailable", "Object")) and "Traceback" not in text:
        return Fault("its worker died", text)
    return Fault(f"its worker failed: {text.strip().splitlines()[-1]}", text)
