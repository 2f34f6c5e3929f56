"""How many replicas each stage should have.

A pipeline runs at the pace of its slowest stage. So each stage's target is the share of the cores that its measured
cost for one input calls for, as in DS2 (Kalavri et al. 2018). A stage that cannot grow, such as one on the GPUs, caps
the stages before it. A replica is added only while work waits for it, and is retired only after a long idle spell,
since starting one takes seconds.
"""

import math

from hybrid.pipelines.graph import INPUT
from hybrid.pipelines.scheduler.batching import batch_limit, capacity
from hybrid.pipelines.scheduler.messages import Decision, Kill, Launch, ResourceRequest
from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import StageState

_BALANCE_SECONDS = 0.25
# A stage that feeds the bottleneck at exactly its pace would never refill the queue after a slow item.
_HEADROOM = 1.25
_LEAST_LINGER = 10.0
_LINGER_PER_STARTUP = 10
# A GPU that is given back may go to another job, or cost a node's boot to get again.
_LEAST_GPU_LINGER = 120.0
_WANT_SECONDS = 5.0
# A new node takes minutes to come, so it is asked for only if each of its cores or GPUs would have this much to do.
_WORTH_A_NODE = 60.0


class Autoscaler:
    def __init__(self, router: Router, decisions: list[Decision]) -> None:
        self._router, self._decisions = router, decisions
        self._stages = list(router.stages.values())
        self._balanced = self._asked = -math.inf
        self._request = ResourceRequest(0, 0)

    def adjust(self, local_only: bool) -> None:
        now = self._router.now
        if now - self._balanced >= _BALANCE_SECONDS:
            self._balanced = now
            self._balance()
            self._retire()
        for stage in self._stages:
            self._release_if_starved(stage)
        stages = [
            stage for stage in self._stages if (stage.spec.local or not local_only) and not self._is_released(stage)
        ]
        # Ray places GPU shares as they come, so the largest go first, as in placement.
        for stage in sorted(stages, key=lambda stage: -stage.resources.gpus):
            while len(stage.replicas.all) < stage.resources.least and self._is_wanted(stage):
                self._decisions.append(Launch(stage.replicas.launch(now).id))
        for stage in stages:
            while self._needs_replica(stage):
                self._decisions.append(Launch(stage.replicas.launch(now).id))

    def _is_wanted(self, stage: StageState) -> bool:
        """A stage whose cache may hold every item waits for the first that it does not."""
        return not stage.health.disabled and bool(stage.queue.items or not stage.cache_reader)

    def wake_times(self) -> list[float]:
        return [self._release_at(stage) for stage in self._stages]

    def _release_if_starved(self, stage: StageState) -> None:
        """Hold no GPU through hours of work upstream, such as a search. The next item brings the replicas back.

        They do start with the run, so that a broken set-up shows at once and a short wait hides their start-up.
        """
        router = self._router
        has_feedback = any(stage.name in (*link.publishers, *link.readers) for link in router.graph.feedback)
        if (
            not (stage.resources.gpus and stage.spec.follows_machine)
            or router.allocation.serial
            or router.graph.scoped
            or has_feedback
            or stage.spec.closes
        ):
            return
        is_starved = not (
            stage.queue.items or stage.replicas.busy or stage.replicas.starting or stage.replicas.streaming
        ) and any(stage.replicas.launches.values())
        stage.scaling.starved_since = min(stage.scaling.starved_since, router.now) if is_starved else math.inf
        if self._is_released(stage):
            for replica in list(stage.replicas.all.values()):
                stage.replicas.remove(replica)
                self._decisions.append(Kill(replica.id))

    def _release_at(self, stage: StageState) -> float:
        restart = stage.costs.startup_seconds + stage.costs.warm_up
        return stage.scaling.starved_since + max(_LEAST_GPU_LINGER, _LINGER_PER_STARTUP * restart)

    def _is_released(self, stage: StageState) -> bool:
        return self._router.now >= self._release_at(stage)

    def _needs_replica(self, stage: StageState) -> bool:
        if (
            len(stage.replicas.all) >= min(stage.resources.most, stage.scaling.useful)
            or stage.replicas.idle
            or self._router.is_short_of_memory
        ):
            return False
        if stage.queue.items <= len(stage.replicas.starting) * batch_limit(stage) or not capacity(stage, 1):
            return False
        taken = sum(
            (len(stage.replicas.busy) + len(stage.replicas.starting)) * stage.resources.held for stage in self._stages
        )
        return len(stage.replicas.all) < stage.scaling.target or self._router.cores - taken >= stage.resources.cores

    def _loads(self) -> dict[StageState, float]:
        """The seconds that one input costs a replica of each stage. They are 0 until the stage has been measured."""
        items: dict[str, float] = {}
        given = {INPUT: 1.0}
        for stage in self._stages:
            spec = stage.spec
            arriving = items[spec.join] if spec.join else sum(given[name] for name in spec.after)
            items[spec.name] = 1.0 if spec.source else arriving
            given[spec.name] = items[spec.name] * stage.costs.fan_out
        return {stage: items[stage.name] * stage.costs.item_seconds for stage in self._stages}

    def _cap_by_consumers(self) -> None:
        """Work out how many items a second the stages after each one can take, and so how many replicas it can use."""
        rates: dict[StageState, float] = {}
        for stage in reversed(self._stages):
            rate, seconds = math.inf, stage.costs.item_seconds
            # A queue that drops holds nobody back.
            for consumer in [
                consumer
                for consumer in stage.consumers
                if consumer.queue.keep == "all" and not consumer.health.disabled
            ]:
                parts = self._router.stages[consumer.spec.join].costs.fan_out if consumer.spec.join else 1.0
                rate = min(rate, rates[consumer] * max(parts, 1e-9) / max(stage.costs.fan_out, 1e-9))
            stage.scaling.useful = max(1, _HEADROOM * rate * seconds) if seconds else math.inf
            is_fixed = seconds and not (stage.resources.elastic or stage.spec.source)
            rates[stage] = min(rate, stage.resources.most / seconds) if is_fixed else rate

    def _balance(self) -> None:
        self._cap_by_consumers()
        drained = {INPUT} if self._router.input_ended else set()
        loads = self._loads()
        for stage in self._stages:
            is_flowing = stage.spec.source and (
                self._router.graph.scoped or self._router.serves(stage, self._router.root)
            )
            has_work = is_flowing or stage.replicas.busy or stage.replicas.streaming or stage.queue.items
            if not has_work and drained.issuperset(stage.spec.after):
                drained.add(stage.name)
                loads[stage] = 0.0
        core_seconds = sum(load * stage.resources.held for stage, load in loads.items())
        for stage, load in loads.items():
            if not stage.resources.elastic:
                stage.scaling.target = stage.resources.most
            elif stage.name in drained:
                stage.scaling.target = 1
            elif load and stage.resources.cores:
                share = min(self._router.cores * load / core_seconds, stage.scaling.useful, stage.resources.most)
                stage.scaling.target = max(1, math.ceil(share - 1e-6))
            else:
                stage.scaling.target = stage.resources.share
        if self._router.allocation.is_cluster and self._router.now - self._asked >= _WANT_SECONDS:
            self._ask()

    def _ask(self) -> None:
        """Say what more hardware could be put to use."""
        router = self._router
        self._asked = router.now
        cpus = gpus = 0.0
        for stage in self._stages:
            replicas = stage.resources.least
            if stage.spec.follows_machine and (stage.resources.elastic or stage.resources.gpus):
                replicas = len(stage.replicas.busy) + int(
                    stage.queue.items * min(1.0, stage.costs.item_seconds / _WORTH_A_NODE)
                )
                # The queue shows only the start of a long input.
                if (
                    not router.input_ended
                    and router.now >= _WORTH_A_NODE
                    and stage.queue.items > len(stage.replicas.all)
                ):
                    replicas = max(replicas, 2 * len(stage.replicas.busy))
                replicas = math.ceil(min(replicas, stage.scaling.useful))
            replicas *= not self._is_released(stage)
            cpus += replicas * stage.resources.held
            gpus += replicas * stage.resources.members * stage.resources.gpus
        if not all(stage.costs.calls for stage in self._stages):
            # A stage that has not been measured yet may turn out to set the pace.
            cpus = min(cpus, 2 * router.allocation.cores)
        request = ResourceRequest(math.ceil(cpus), math.ceil(gpus - 1e-6))
        if request != self._request:
            self._request = request
            self._decisions.append(request)

    def _retire(self) -> None:
        """End replicas that are not needed, and give their memory and their cores back."""
        is_pressed = self._router.is_short_of_memory or self._router.free_cores < self._router.allocation.cores
        for stage in self._stages:
            linger = max(_LEAST_LINGER, _LINGER_PER_STARTUP * stage.costs.startup_seconds)
            # A replica that is starting may be waiting for a node that is gone, so it goes before any that works.
            # Work goes to the replica that was last busy, so among the idle a surplus collects at the front.
            waiting = stage.replicas.starting.values() if len(stage.replicas.all) > stage.resources.most else ()
            spare = (replica for replica in stage.replicas.idle.values() if not (replica.streams or stage.spec.closes))
            for replica in [*waiting, *spare]:
                is_idle = replica.id.number in stage.replicas.idle
                is_stale = is_idle and (is_pressed or self._router.now - replica.since >= linger)
                if len(stage.replicas.all) <= (
                    max(stage.scaling.target, stage.resources.least) if is_stale else stage.resources.most
                ):
                    break
                stage.replicas.remove(replica)
                self._decisions.append(Kill(replica.id))
