"""A made-up machine that obeys the scheduler and checks its bounds after every step.

A stage here is a function `(payload, call) -> Result`, which may raise Raise or Crash.
"""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from hybrid.cluster.machine import Machine, Node
from hybrid.pipelines.scheduler import messages as m
from hybrid.pipelines.scheduler.allocation import allocate, resize
from hybrid.pipelines.scheduler.routing import Options
from hybrid.pipelines.scheduler.scheduler import Scheduler


class Raise(Exception):
    pass


class Crash(Exception):
    pass


class Simulation:
    def __init__(self, pipeline, inputs=(), cpus=2, gpus=0, serial=False, seconds=None, seed=0, **options):
        self.graph = pipeline.graph
        self.graph.check()
        self.nodes = [f"node{number}" for number in range(options.pop("nodes", 0))]
        self.node_cores, self.places = options.pop("node_cores", 0), {}
        self.store = options.pop("store", 0)
        self.plan = allocate(self.graph, self.machine(cpus, gpus), serial)
        self.node_losses = options.pop("node_losses", 0)
        self.drains = options.pop("drains", 0)
        self.homes, self.lost, self.wants = {}, {}, []
        self.random = random.Random(seed)
        self.seconds = seconds or (lambda call: 0.01 * max(1, len(call.inputs or ())))
        self.startup = options.pop("startup", 0.0)
        self.size = options.pop("size", 100)
        self.deaths = options.pop("deaths", 0)
        self.interrupt_at = options.pop("interrupt_at", None)
        self.chunk, self.holds = options.pop("chunk", 0), options.pop("holds", 0)
        self.streams, self.emitted = defaultdict(dict), defaultdict(list)
        # What each worker's state holds, what it has saved for a checkpoint, and what is committed.
        self.states, self.staged, self.committed = {}, {}, defaultdict(list)
        self.excluded = []
        self.scheduler = Scheduler(self.graph, self.plan, Options(**options))
        self.inputs = enumerate(inputs)
        self.now = 0.0
        self.calls, self.resolved, self.kills, self.launches, self.notices = [], [], [], [], []
        self.running = {}
        self.fullest = Counter()
        self.most_cores = 0
        self.admitted = 0
        self.end = None
        self._agenda, self._order = [], itertools.count()
        self._ended = defaultdict(set)

    def machine(self, cpus, gpus):
        if self.node_cores:
            return Machine(cpus, tuple(Node(0, 1 << 40, self.node_cores, id=node) for node in self.nodes))
        return Machine(cpus, (Node(gpus, 1 << 40, store=self.store, id="".join(self.nodes)),))

    def resize(self, cpus, gpus=0):
        self.plan = resize(self.graph, self.plan, self.machine(cpus, gpus))
        self.scheduler.handle(self.now, m.Resized(self.plan))

    def node_of(self, replica):
        nodes = [node for node in self.nodes if node not in self.excluded]
        return self.places.setdefault(replica, nodes[(replica.number + replica.restarts) % len(nodes)] if nodes else "")

    def lose_node(self):
        """Its workers die, the tuples that they made are gone, and an empty node takes its place."""
        node = self.random.choice(self.nodes)
        self.nodes[self.nodes.index(node)] = f"{node}'"
        self.lost |= self.homes.pop(node, {})
        for replica in [one for one in self.running if self.node_of(one) == node]:
            self.kill(replica)
        if self.random.random() < 0.5:
            self.at(self.random.random(), lambda: self.scheduler.handle(self.now, m.NodeLost(node)))

    def drain_node(self):
        """An empty node takes its place at once, and its workers live on."""
        node = self.random.choice(self.nodes)
        for replica in self.running:
            self.node_of(replica)
        self.nodes[self.nodes.index(node)] = f"{node}'"
        self.scheduler.handle(self.now, m.Draining(node))

    def hold(self):
        """As the reader of an ordered stream does: it waits for the first unfinished input, or for none."""
        first = min(self.scheduler.router.inputs, default=None)
        self.scheduler.handle(self.now, m.Hold(awaited := self.random.choice([m.NOBODY, first])))
        if awaited == m.NOBODY:
            self.at(self.random.random(), lambda: self.scheduler.handle(self.now, m.Hold(None)))

    def envelope(self, value, producer):
        stages = self.graph.consumers(producer)
        keys = {stage.name: stage.key(value) for stage in stages if stage.key}
        scores = {stage.name: stage.queue.score(value) for stage in stages if stage.queue.score}
        return m.Envelope(value, self.size, keys, scores, repr(value))

    def at(self, delay, action):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action))

    def run(self):
        if self.interrupt_at is not None:
            self.at(self.interrupt_at, lambda: self.scheduler.handle(self.now, m.Interrupt()))
        for _ in range(self.deaths):
            self.at(self.random.expovariate(3), self.kill_somebody)
        for _ in range(self.node_losses):
            self.at(self.random.expovariate(1), self.lose_node)
        for _ in range(self.drains):
            self.at(self.random.expovariate(1), self.drain_node)
        for _ in range(self.holds):
            self.at(self.random.expovariate(1), self.hold)
        for _ in range(200_000):
            while self.scheduler.wants_input():
                self.admit()
            for decision in self.scheduler.decide(self.now):
                self.obey(decision)
            self.check()
            if self.end:
                assert not self.running
                return self
            if self.scheduler.wants_input():
                continue
            wake = min(self.scheduler.wake_at(), self._agenda[0][0] if self._agenda else math.inf)
            assert wake < math.inf, f"deadlock at {self.now}: {self.scheduler.summary()}"
            self.now = wake
            if self._agenda and self._agenda[0][0] <= wake:
                heapq.heappop(self._agenda)[2]()
        raise AssertionError("livelock")

    def admit(self):
        index, value = next(self.inputs, (None, None))
        self.admitted += index is not None
        event = m.InputEnded() if index is None else m.Admitted(index, self.envelope(value, "<input>"))
        self.scheduler.handle(self.now, event)

    def obey(self, decision):
        assert self.end is None
        match decision:
            case m.Launch(replica):
                assert replica not in self.running
                self.launches.append((self.now, replica))
                self.running[replica], self.states[replica] = deque(), list(self.committed[replica.stage])
                self.at(
                    self.startup, lambda: self.scheduler.handle(self.now, m.Ready(replica, node=self.node_of(replica)))
                )
            case m.Call():
                self.calls.append((self.now, decision))
                self.running[decision.replica].append(decision)
                if len(self.running[decision.replica]) == 1:
                    self.begin(decision)
            case m.Kill(replica):
                self.kills.append((self.now, replica))
                del self.running[replica]
                self.staged.pop(replica.stage, None)
            case m.Emit(index, values):
                self.emitted[index] += values
            case m.Withdraw(index):
                self.emitted.pop(index)
            case m.Resolved():
                decision.values = [*self.emitted.pop(decision.index, ()), *decision.values]
                self.resolved.append(decision)
            case m.Checkpoint(resolved):
                self.committed |= self.staged
                self.staged = {}
                for one in resolved:
                    self.obey(one)
            case m.Exclude(node):
                self.excluded.append(node)
            case m.Notice():
                self.notices.append(decision)
            case m.ResourceRequest():
                self.wants.append(decision)
            case m.Finish():
                self.end = decision

    def begin(self, call):
        seconds = self.seconds(call)
        self.at(seconds, lambda: self.complete(call, seconds))

    def complete(self, call, seconds):
        queue = self.running.get(call.replica)
        if not queue:
            return
        spec = self.graph[call.replica.stage]
        event = m.Returned(call.replica, seconds)
        try:
            if any(id(one) in self.lost for given in call.inputs or () for one in flat(given)):
                event = m.Lost(call.replica)
            elif call.is_checkpoint:
                self.staged[call.replica.stage] = list(self.states[call.replica])
            elif call.streams:
                event.results = [self.cut(call, self.streams[call.replica].pop(number)) for number in call.streams]
            elif call.inputs is not None and call.scope not in self._ended[call.replica]:
                view = SimpleNamespace(
                    sim=self, event=event, replica=call.replica, scope=call.scope, inputs=call.inputs
                )
                event.results = [spec.stage(one, view) for one in ([call.inputs] if spec.source else call.inputs)]
                for envelope in (envelope for one in event.results for envelope in one.outputs):
                    if self.node_losses and isinstance(envelope.payload, tuple):
                        envelope.nodes = (node := self.node_of(call.replica),)
                        self.homes.setdefault(node, {})[id(envelope.payload)] = envelope.payload
                if self.chunk and spec.can_stream:
                    event.results = [one if one.whole else self.cut(call, one) for one in event.results]
                if any(one.stop or one.done for one in event.results):
                    self._ended[call.replica].add(call.scope)
        except Raise:
            event.fault = m.Fault("raised")
        except Crash:
            queue.clear()
            self.scheduler.handle(self.now, m.Died(call.replica, m.Fault("crashed")))
            return
        queue.popleft()
        if queue:
            self.begin(queue[0])
        self.scheduler.handle(self.now, event)

    def cut(self, call, result):
        """The first few outputs. The worker keeps the rest as a stream."""
        if len(result.outputs) <= self.chunk:
            return result
        number, (*_, last) = next(self._order), result.outputs[: self.chunk]
        self.streams[call.replica][number] = m.Result(result.outputs[self.chunk :])
        return m.Result(result.outputs[: self.chunk], stream=number, next_number=last.number + 1)

    def kill_somebody(self):
        if self.running:
            self.kill(self.random.choice(sorted(self.running)))

    def kill(self, replica):
        if replica in self.running:
            self.running[replica].clear()
            self.scheduler.handle(self.now, m.Died(replica, m.Fault("killed")))

    def check(self):
        # It takes time in proportion to the inputs in progress.
        if len(self.scheduler.router.inputs) < 50 or len(self.calls) % 50 == 0:
            self.scheduler.validate()
        assert all(len(queue) <= 2 for queue in self.running.values())
        counts = Counter(replica.stage for replica in self.running)
        assert self.nodes or all(count <= self.plan.stages[name].most for name, count in counts.items())
        busy = [
            self.graph[replica.stage] for replica, queue in self.running.items() if queue and not queue[0].is_checkpoint
        ]
        places = [self.plan.stages[spec.name] for spec in busy if spec.weight is not None]
        held = [one.held for one in places if one.cores and not one.gpus]
        cores = sum(held)
        self.most_cores = max(self.most_cores, cores)
        if not self.scheduler.router.end:
            assert cores <= self.plan.cores or len(held) == 1
            assert not self.plan.serial or sum(not spec.local for spec in busy) <= 1
        for name, stage in self.scheduler.stages.items():
            self.fullest[name] = max(self.fullest[name], stage.queue.items)

    def calls_of(self, stage):
        return [call for _, call in self.calls if call.replica.stage == stage]

    def values(self):
        return [value for one in self.resolved for value in one.values]


def flat(payload):
    return payload if isinstance(payload, list) else [payload]


def costs(**each):
    return lambda call: each[call.replica.stage] * max(1, len(call.inputs or ()))


def give(call, *values):
    outputs = [call.sim.envelope(value, call.replica.stage) for value in values]
    for number, envelope in enumerate(outputs if len(outputs) > 1 else ()):
        envelope.number = number
    return m.Result(outputs)


def same(value, call):
    return give(call, value)


def split(call, whole, parts):
    join = call.sim.graph.join_of(call.replica.stage)
    keys = {join.name: join.key(whole)} if join.key else {}
    return m.Result([call.sim.envelope(part, call.replica.stage) for part in parts], m.Envelope(whole, 1, keys))


class Counting:
    """A source that gives `(name, replica, 0)` and so on, `count` times per replica and scope."""

    def __init__(self, count):
        self.count, self.given = count, Counter()

    def __call__(self, batch, call):
        who = call.scope, call.replica.number
        if self.given[who] >= self.count:
            return m.Result(done=True)
        self.given[who] += 1
        return give(call, (call.replica.stage, call.replica.number, self.given[who] - 1))
