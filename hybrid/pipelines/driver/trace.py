"""The events that describe the machinery of a run. The report draws them, and `hybrid plan` replays them."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Literal

from hybrid.cluster.machine import Machine, Node, local_machine
from hybrid.pipelines.graph import Graph, StageSpec
from hybrid.pipelines.scheduler.allocation import Allocation, StageAllocation
from hybrid.pipelines.scheduler.messages import Call, Lost, Ready, ReplicaId, Returned, WorkerEvent

_COPIED: tuple[str, ...] = (
    "name",
    "after",
    "source",
    "local",
    "gpus",
    "memory",
    "batch",
    "wait",
    "join",
    "weight",
    "gang",
    "stateful",
)
_COPIED += ("closes", "save_every", "reads_cache_of")
_BOUNDLESS = Machine(1 << 16, (Node(1 << 12, 1 << 60),))


class Trace:
    """`log` writes an event, and `now` gives the seconds since the run began."""

    def __init__(self, log: Callable[..., None], now: Callable[[], float]) -> None:
        self._log, self._now = log, now
        self._sent: dict[ReplicaId, deque[tuple[float, Call]]] = {}
        self._free_since: dict[ReplicaId, float] = {}
        self._keys: dict[str, dict[Hashable, int]] = {}
        self._driver = {"launch_seconds": 0.0, "call_seconds": 0.0, "input_seconds": 0.0}
        self.begin_work()

    def start(self, graph: Graph, allocation: Allocation, machine: Machine, executor: str) -> None:
        self._log(
            "start",
            time=time.time(),
            executor=executor,
            cpus=machine.cpus,
            gpus=machine.gpus,
            # --cpus may claim more cores than there are.
            real_cpus=min(machine.cpus, local_machine(gpus=0).cpus) if len(machine.nodes) == 1 else machine.cpus,
            stages=[_describe(spec, allocation.stages[spec.name]) for spec in graph.stages],
            feedback=[dataclasses.asdict(link) for link in graph.feedback],
            scoped=graph.scoped,
            window=graph.window,
        )

    def launch(self, replica: ReplicaId) -> None:
        self._sent[replica] = deque()
        self._log("launch", stage=replica.stage, replica=replica.number)

    def kill(self, replica: ReplicaId) -> None:
        del self._sent[replica]
        self._free_since.pop(replica, None)
        self._log("kill", stage=replica.stage, replica=replica.number)

    def send(self, call: Call) -> None:
        self._sent[call.replica].append((self._now(), call))

    def hear(self, event: WorkerEvent) -> None:
        who = {"stage": event.replica.stage, "replica": event.replica.number}
        if isinstance(event, Returned):
            self._log("call", **who, **self._measure(event))
        elif isinstance(event, Ready):
            self._log("ready", **who, node=event.node, devices=event.devices)
        elif isinstance(event, Lost):
            self._sent[event.replica].popleft()
        else:
            self._log("lost", **who)

    def _measure(self, event: Returned) -> dict[str, Any]:
        sent, call = self._sent[event.replica].popleft()
        now = self._now()
        began = max(sent, self._free_since.get(event.replica, sent))
        self._free_since[event.replica] = now
        sizes = [envelope.size for result in event.results for envelope in result.outputs]
        fields: dict[str, Any] = {
            "items": sum(not (result.done or result.stream is not None) for result in event.results),
            "seconds": round(event.seconds, 6),
            "overhead": round(now - began - event.seconds, 6),
            "outputs": len(sizes),
            "bytes": sum(sizes),
        }
        if call.streams or any(result.stream is not None for result in event.results):
            fields["streams"] = True
        if call.is_checkpoint:
            fields["checkpoint"] = True
        if call.key is not None:
            keys = self._keys.setdefault(event.replica.stage, {})
            fields |= {"key": keys.setdefault(call.key, len(keys)), "cold": call.cold}
        return fields

    def begin_work(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.thread_time()

    def spent(self, on: Literal["launch", "call", "input"]) -> None:
        """Count the driver's own time since `begin_work` or the last count, by what it grows with."""
        wall, cpu = self._wall, self._cpu
        self.begin_work()
        # Reading an input may wait for a disk. Any other wait is for a core, of which a larger machine has more.
        self._driver[f"{on}_seconds"] += self._wall - wall if on == "input" else self._cpu - cpu

    def end(self, writer_seconds: float) -> None:
        self._driver["writer_seconds"] = writer_seconds
        self._log("driver", **{name: round(seconds, 6) for name, seconds in self._driver.items()})


def _describe(spec: StageSpec, resources: StageAllocation) -> dict[str, Any]:
    replicas = spec.replicas
    return {name: getattr(spec, name) for name in _COPIED} | {
        "device": resources.device,
        "wants_gpu": spec.gpus > 0,
        "cores": resources.cores,
        "members": resources.members,
        "least": resources.least,
        "most": resources.most,
        "replicas": "machine" if callable(replicas) else replicas,
        "ceiling": _ceiling(replicas) if callable(replicas) else None,
        "queue": {"items": spec.queue.items, "bytes": spec.queue.bytes, "keep": spec.queue.keep},
    }


def _ceiling(replicas: Callable[[Machine], int]) -> int | None:
    """The most replicas that a function of the machine would ever ask for."""
    try:
        return int(replicas(_BOUNDLESS))
    except Exception:  # noqa: BLE001 - It was written for real machines, and only `plan` is the poorer.
        return None
