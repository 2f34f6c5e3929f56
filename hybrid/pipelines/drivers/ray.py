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

from hybrid.cluster.frameworks import worker_environment
from hybrid.cluster.machine import Machine
from hybrid.cluster.needs import Need, check_nodes
from hybrid.cluster.session import Session
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.drivers.actor import Replica, Slot, parcels_for_stages
from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.host import Report, fault_of
from hybrid.pipelines.drivers.packing import Packed
from hybrid.pipelines.drivers.spread import Seat, Spread
from hybrid.pipelines.drivers.workers import Mailbox, PayloadLostError, with_payloads
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, Ready, ReplicaId, SetupFailed

# Ray would copy a larger argument into the store again for each call that takes it.
_PUT_BYTES = 100_000
_PLACEMENT_PATIENCE = 30.0


class Stored(NamedTuple):
    """A payload in a block in the object store. The block is freed when its last `Stored` is."""

    block: Any
    position: int

    def fetch(self) -> Packed:
        import ray

        try:
            packed: Packed = ray.get(self.block)[self.position]
        except ray.exceptions.ObjectLostError as error:
            raise PayloadLostError from error
        return packed


@dataclass
class _Actor:
    handle: Any
    placed: "Future[None]"
    launched: float
    pending: deque[tuple["Future[Report]", Any]] = field(default_factory=deque)
    """Each call in flight, with the block that it will return."""


class RayWorkers:
    """Ray boots at the first launch, in the background, and launches wait for it."""

    def __init__(self, mailbox: Mailbox, session: Session, graph: Graph, plan: Plan, nice: int) -> None:
        self._mailbox, self._session, self._graph, self._plan, self._nice = mailbox, session, graph, plan, nice
        self._waiting: dict[ReplicaId, Callable[[], None]] = {}
        self._actors: dict[ReplicaId, _Actor] = {}
        self._spread = Spread(session.machine, plan)
        self._blueprints: dict[str, Any] = {}
        self._rendezvous: dict[str, Any] = {}
        self.when_connected: Callable[[], None] = lambda: None
        self._booting = False
        self._failure: Fault | None = None
        self._ray: Any = None

    @property
    def booting(self) -> bool:
        return self._booting and not (self._ray or self._failure)

    def launch(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None:
        if self._ray:
            self._create(replica, blueprint, state)
            return
        self._waiting[replica] = functools.partial(self._create, replica, blueprint, state)
        if not self._booting:
            self._booting = True
            try:
                self._session.boot(self._nice)
            except OSError as error:
                self._give_up(HybridError(f"Ray did not start: {error}"))
            else:
                threading.Thread(target=self._connect, daemon=True).start()
        elif self._failure:
            self._mailbox.put(Report(SetupFailed(replica, self._failure)))

    def _give_up(self, error: BaseException) -> None:
        """Ray's stages cannot start. If all are optional, the local ones may still find the answer."""
        if isinstance(error, UsageError) or not all(spec.optional or spec.local for spec in self._graph.stages):
            raise error
        fault = fault_of(error)
        self._failure = fault._replace(message=fault.message.partition("\n")[0].rstrip(":"))
        for replica in self._waiting:
            self._mailbox.put(Report(SetupFailed(replica, self._failure)))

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
                Need.of(what, self._plan.is_cluster)
                for spec in self._graph.stages
                if not spec.local and (node.gpus if self._plan.stages[spec.name].gpus else node.cpus)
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

    def resize(self, machine: Machine, plan: Plan) -> None:
        self._spread.resize(machine, plan)
        self._blueprints.clear()

    def _create(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        place, stage = blueprint.place, replica.stage
        strategy: Any = "DEFAULT"
        if place.gpus:
            seat = self._spread.seat(replica, Seat("", place.cores, 0))
        else:
            seat = self._spread.choose(replica, place.cores, time.monotonic())
            if seat.node:
                strategy = NodeAffinitySchedulingStrategy(seat.node, soft=True, _spill_on_unavailable=True)
        handle = self._class.options(
            num_cpus=seat.cpu,
            num_gpus=place.gpus,
            memory=None if self._session.is_private else self._graph[stage].memory or None,
            runtime_env={"env_vars": worker_environment(place.threads, place.gpus)},
            scheduling_strategy=strategy,
            enable_task_events=False,
        ).remote()
        self._actors[replica] = _Actor(handle, handle.placed.remote().future(), time.monotonic())
        if place.members > 1 and replica.number == 0:
            self._rendezvous[stage] = handle.rendezvous.remote()
        if stage not in self._blueprints:
            # A stage may hold large data, which is stored once for all its replicas.
            self._blueprints[stage] = self._ray.put(blueprint) if blueprint.role.size > _PUT_BYTES else blueprint
        report = handle.setup.remote(self._blueprints[stage], replica, state, self._rendezvous.get(stage))
        self._watch(replica, report, None)

    def call(self, call: Call) -> None:
        blocks: dict[Any, int] = {}

        def refer(payload: Any) -> Any:
            if isinstance(payload, Packed):
                if payload.size <= _PUT_BYTES:
                    return payload
                payload.stored = payload.stored or Stored(self._ray.put([payload]), 0)
                payload = payload.stored
            return Slot(blocks.setdefault(payload.block, len(blocks)), payload.position)

        request = with_payloads(call, refer)
        report, block = self._actors[call.replica].handle.call._remote(args=[request, *blocks], num_returns=2)
        self._watch(call.replica, report, block)

    def _watch(self, replica: ReplicaId, report: Any, block: Any) -> None:
        future = report.future()
        self._actors[replica].pending.append((future, block))
        future.add_done_callback(lambda _: self._mailbox.put(functools.partial(self._collect, replica)))

    def _collect(self, replica: ReplicaId) -> None:
        """Post a replica's finished calls, oldest first, whatever the order in which Ray told of them."""
        pending = self._actors[replica].pending if replica in self._actors else deque()
        while pending and pending[0][0].done():
            future, block = pending.popleft()
            if error := future.exception():
                self._mailbox.put(Report(self._mishap(replica, error)))
                continue
            if isinstance(event := future.result().event, Ready):
                self._spread.arrived(replica, event.node if self._plan.is_cluster else "")
            for parcel in parcels_for_stages(future.result(), is_last=False):
                if isinstance(parcel.payload, int):
                    parcel.payload = Stored(block, parcel.payload)
            self._mailbox.put(future.result())

    def _mishap(self, replica: ReplicaId, error: BaseException) -> Lost | Died:
        exceptions = self._ray.exceptions
        if isinstance(error, exceptions.RayTaskError) and isinstance(error.cause, exceptions.ObjectLostError):
            return Lost(replica)
        with_node = isinstance(error, exceptions.ActorUnavailableError | exceptions.ObjectLostError)
        self._spread.died(replica, with_node, time.monotonic())
        return Died(replica, _death(error))

    def unplaced(self) -> set[str]:
        """The stages that Ray has kept waiting for suspiciously long."""
        cutoff = time.monotonic() - _PLACEMENT_PATIENCE
        return {one.stage for one, actor in self._actors.items() if actor.launched < cutoff and not actor.placed.done()}

    def kill(self, replica: ReplicaId) -> None:
        if self._waiting.pop(replica, None) is None:
            self._spread.leave(replica)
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
