"""A driver with no workers: calls take the time that a model says, and the clock jumps from event to event."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybrid.errors import HybridError
from hybrid.pipelines.graph import INPUT, Graph, StageSpec
from hybrid.pipelines.planning.service import Service
from hybrid.pipelines.scheduler.allocation import Allocation
from hybrid.pipelines.scheduler.messages import (
    Admitted,
    Call,
    Checkpoint,
    Envelope,
    Finish,
    InputEnded,
    Kill,
    Launch,
    Ready,
    ReplicaId,
    Resolved,
    Result,
    Returned,
)
from hybrid.pipelines.scheduler.scheduler import Scheduler

_ADMISSION_SECONDS = 0.005


class DriverCosts(NamedTuple):
    """In seconds. The driver does one thing at a time."""

    boot: float
    launch: float
    call: float
    input: float
    commit: float = 0.0
    """For each input, in the writer's thread."""


class Crowding(NamedTuple):
    """Starting a process keeps a core busy for `seconds`, so workers that start together wait for each other."""

    seconds: float
    cores: float

    def delay(self, starting: int) -> float:
        return self.seconds * max(0.0, starting / self.cores - 1)


@dataclass
class StageModel:
    service: Service
    startup: float
    fan_out: float
    speedup: float = 1.0
    calls_left: int = 0
    """For a source."""
    save_seconds: float = 0.0
    chunks: int = 1
    """The calls that an item takes, if it gives a stream."""
    work: float = 0.0
    """The seconds spent on items so far, without warm-ups."""
    keys: Iterator[int | None] = field(init=False)
    _owed: float = 0.5

    def __post_init__(self) -> None:
        self.keys = self.service.keys()

    def outputs(self) -> int:
        """Whole numbers whose mean, over an item's calls, is `fan_out`."""
        count, self._owed = divmod(self._owed + self.fan_out / self.chunks, 1)
        return int(count)


class Simulator:
    """A stage with no model takes no time and gives nothing."""

    def __init__(
        self,
        graph: Graph,
        allocation: Allocation,
        models: Mapping[str, StageModel],
        costs: DriverCosts,
        crowding: Crowding,
    ) -> None:
        self._crowding = crowding
        self.scheduler = Scheduler(graph, allocation)
        self.now = self.driver_seconds = self.writer_seconds = self._written_at = 0.0
        self._streams: dict[int, tuple[int, float]] = {}
        """For each open stream, the calls that it has had and the seconds that each takes."""
        self.most_replicas: Counter[str] = Counter()
        self._graph, self._models, self._costs = graph, models, costs
        self._specs = {spec.name: spec for spec in graph.stages}
        self._keyed = {
            name: [
                consumer.name
                for consumer in graph.consumers(name)
                if consumer.key and not consumer.join and consumer.name in models
            ]
            for name in (INPUT, *self._specs)
        }
        self._joins = {spec.join: spec for spec in graph.stages if spec.join}
        self._last = {name for name in self._specs if not graph.consumers(name)}
        self._agenda: list[tuple[float, int, Ready | Returned]] = []
        self._free_at: dict[ReplicaId, float] = {}
        self._fresh: set[ReplicaId] = set()
        self._serials = itertools.count()

    def run(self, inputs: int) -> None:
        scheduler, admitted = self.scheduler, 0
        while True:
            for decision in scheduler.decide(self.now):
                match decision:
                    case Call():
                        self._call(decision)
                    case Launch(replica):
                        self._launch(replica)
                    case Kill(replica):
                        del self._free_at[replica]
                    case Resolved():
                        self._commit(1)
                    case Checkpoint(resolved):
                        self._commit(len(resolved))
                    case Finish():
                        self.now = max(self.now, self._written_at)
                        return
            if scheduler.wants_input():
                deadline = self.now + _ADMISSION_SECONDS
                while scheduler.wants_input() and self.now < deadline:
                    self._spend(self._costs.input)
                    event = Admitted(admitted, self._parcel(INPUT, 0)) if admitted < inputs else InputEnded()
                    scheduler.handle(self.now, event)
                    admitted += 1
            else:
                wake = min(scheduler.wake_at(), self._agenda[0][0] if self._agenda else math.inf)
                if wake == math.inf:
                    raise HybridError("the simulated run came to a halt")
                self.now = max(self.now, wake)
            while self._agenda and self._agenda[0][0] <= self.now:
                scheduler.handle(self.now, heapq.heappop(self._agenda)[2])

    def _spend(self, seconds: float) -> None:
        self.now += seconds
        self.driver_seconds += seconds

    def _commit(self, inputs: int) -> None:
        self.writer_seconds += (seconds := inputs * self._costs.commit)
        self._written_at = max(self._written_at, self.now) + seconds

    def _post(self, time: float, event: Ready | Returned) -> None:
        self._free_at[event.replica] = time
        heapq.heappush(self._agenda, (time, next(self._serials), event))

    def _launch(self, replica: ReplicaId) -> None:
        self._spend(self._costs.launch)
        stage, model = replica.stage, self._models.get(replica.stage)
        self.most_replicas[stage] = max(self.most_replicas[stage], len(self.scheduler.stages[stage].replicas.all))
        self._fresh.add(replica)
        began = self.now if self._specs[stage].local else max(self.now, self._costs.boot)
        starting = sum(len(pool.replicas.starting) * pool.resources.members for pool in self.scheduler.stages.values())
        self._post(began + (model.startup if model else 0) + self._crowding.delay(starting), Ready(replica))

    def _call(self, call: Call) -> None:
        self._spend(self._costs.call)
        spec, model = self._specs[call.replica.stage], self._models.get(call.replica.stage)
        count = 0 if call.inputs is None else 1 if spec.source else len(call.inputs)
        event, overhead = Returned(call.replica, 0.0), 0.0
        if model and call.is_checkpoint:
            event.seconds = model.save_seconds
        elif model and call.streams:
            first, *others = call.streams
            event.seconds, overhead = self._streams[first][1], model.service.overhead
            event.results = [self._chunk(spec, model, first), *(Result(stream=number) for number in others)]
        elif not model or not count or (spec.source and model.calls_left <= 0):
            outputs = [Envelope(None)] if self._graph.carries_parts(spec.name) else []
            event.results = [Result(outputs, done=spec.source) for _ in range(count)]
        else:
            key = call.key if isinstance(call.key, int) else None
            model.calls_left -= 1
            event.seconds = model.service.seconds(key, count) / model.speedup
            model.work += event.seconds
            event.seconds /= count * model.chunks if model.chunks > 1 else 1
            each = event.seconds
            if call.cold or call.replica in self._fresh:
                self._fresh.discard(call.replica)
                event.seconds += model.service.warm_up(key)
            event.results, overhead = [self._result(spec, model) for _ in range(count)], model.service.overhead
            if model.chunks > 1:
                numbers = [next(self._serials) for _ in range(count)]
                self._streams |= dict.fromkeys(numbers, (0, each))
                event.results = [self._chunk(spec, model, numbers[0]), *(Result(stream=one) for one in numbers[1:])]
        self._post(max(self.now, self._free_at[call.replica]) + event.seconds + overhead, event)

    def _chunk(self, spec: StageSpec, model: StageModel, stream: int) -> Result:
        result, (calls, seconds) = self._result(spec, model), self._streams.pop(stream)
        if calls + 1 < model.chunks:
            result.stream, self._streams[stream] = stream, (calls + 1, seconds)
        return result

    def _result(self, spec: StageSpec, model: StageModel) -> Result:
        if spec.name in self._last:
            return Result()
        result = Result([self._parcel(spec.name, model.service.size) for _ in range(model.outputs())])
        if join := self._joins.get(spec.name):
            has_keys = join.key and join.name in self._models
            result.whole = Envelope(None, keys={join.name: next(self._models[join.name].keys)} if has_keys else None)
        return result

    def _parcel(self, producer: str, size: int) -> Envelope:
        keyed = self._keyed[producer]
        return Envelope(None, size, {name: next(self._models[name].keys) for name in keyed} if keyed else None)
