"""Replicas on Ray actors, with large payloads passed from actor to actor by reference."""

import functools
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.cluster.frameworks import worker_environment
from hybrid.cluster.session import Session
from hybrid.pipelines.drivers.actor import Replica, Slot, parcels_for_stages
from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.host import Report
from hybrid.pipelines.drivers.packing import Packed
from hybrid.pipelines.drivers.workers import Mailbox, with_payloads
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, ReplicaId

# Ray would copy a larger argument into the store again for each call that takes it.
_PUT_BYTES = 100_000
_PLACEMENT_PATIENCE = 30.0


class Stored(NamedTuple):
    """A payload in a block in the object store. The block is freed when its last `Stored` is."""

    block: Any
    position: int

    def fetch(self) -> Packed:
        import ray

        packed: Packed = ray.get(self.block)[self.position]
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
        self._booting = False
        self._ray: Any = None

    @property
    def booting(self) -> bool:
        return self._booting and not self._ray

    def launch(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None:
        if self._ray:
            self._create(replica, blueprint, state)
            return
        self._waiting[replica] = functools.partial(self._create, replica, blueprint, state)
        if not self._booting:
            self._booting = True
            self._session.boot(self._nice)
            threading.Thread(target=self._connect, daemon=True).start()

    def _connect(self) -> None:
        outcome: Future[None] = Future()
        try:
            self._session.connect()
            outcome.set_result(None)
        except Exception as error:  # noqa: BLE001 - The loop raises it.
            outcome.set_exception(error)
        self._mailbox.put(functools.partial(self._connected, outcome))

    def _connected(self, outcome: "Future[None]") -> None:
        outcome.result()
        import ray

        self._ray = ray
        self._class: Any = ray.remote(Replica)
        # The scheduler grants the cores. Ray is asked only for a share that always fits, to spread actors over nodes.
        wanted = sum(place.most * place.cores for place in self._plan.stages.values())
        self._cpu_share = 0.9 * ray.cluster_resources().get("CPU", 0) / max(wanted, 1)
        while self._waiting:
            self._waiting.pop(next(iter(self._waiting)))()

    def _create(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None:
        place = blueprint.place
        handle = self._class.options(
            num_cpus=0 if place.gpus else math.floor(min(1, place.cores * self._cpu_share) * 1e4) / 1e4,
            num_gpus=place.gpus,
            memory=None if self._session.is_private else self._graph[replica.stage].memory or None,
            runtime_env={"env_vars": worker_environment(place.threads, place.gpus)},
            scheduling_strategy="DEFAULT" if place.gpus else "SPREAD",
            enable_task_events=False,
        ).remote()
        self._actors[replica] = _Actor(handle, handle.placed.remote().future(), time.monotonic())
        self._watch(replica, handle.setup.remote(blueprint, replica, state), None)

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
                self._mailbox.put(Report(Died(replica, _death(error))))
                continue
            for parcel in parcels_for_stages(future.result(), is_last=False):
                if isinstance(parcel.payload, int):
                    parcel.payload = Stored(block, parcel.payload)
            self._mailbox.put(future.result())

    def unplaced(self) -> set[str]:
        """The stages that Ray has kept waiting for suspiciously long."""
        cutoff = time.monotonic() - _PLACEMENT_PATIENCE
        return {one.stage for one, actor in self._actors.items() if actor.launched < cutoff and not actor.placed.done()}

    def kill(self, replica: ReplicaId) -> None:
        if self._waiting.pop(replica, None) is None:
            self._ray.kill(self._actors.pop(replica).handle)

    def close(self) -> None:
        for replica in [*self._waiting, *self._actors]:
            self.kill(replica)


def _death(error: BaseException) -> Fault:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if "OOM" in text.partition("Worker exit detail")[0] or "running low on memory" in text:
        return Fault("its worker was killed because the node ran out of memory", text)
    if type(error).__name__ in ("ActorDiedError", "ActorUnavailableError") and "Traceback" not in text:
        return Fault("its worker died", text)
    return Fault(f"its worker failed: {text.strip().splitlines()[-1]}", text)
