"""How many replicas each stage should have: from measured costs, the cores that keep every stage at one pace."""

import math

from hybrid.pipelines.graph import INPUT
from hybrid.pipelines.scheduler.flow import Flow
from hybrid.pipelines.scheduler.messages import Decision, Kill, Launch, Want
from hybrid.pipelines.scheduler.offers import batch_limit, room
from hybrid.pipelines.scheduler.pool import Pool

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


class Elastic:
    def __init__(self, flow: Flow, decisions: list[Decision]) -> None:
        self._flow, self._decisions = flow, decisions
        self._pools = list(flow.pools.values())
        self._balanced = self._asked = -math.inf
        self._want = Want(0, 0)

    def adjust(self, local_only: bool) -> None:
        now = self._flow.now
        if now - self._balanced >= _BALANCE_SECONDS:
            self._balanced = now
            self._balance()
            self._retire()
        for pool in self._pools:
            self._release_if_starved(pool)
        pools = [pool for pool in self._pools if (pool.spec.local or not local_only) and not self._is_released(pool)]
        # Ray places GPU shares as they come, so the largest go first, as in placement.
        for pool in sorted(pools, key=lambda one: -one.place.gpus):
            while len(pool.replicas) < pool.place.least and not pool.disabled:
                self._decisions.append(Launch(pool.launch(now).id))
        for pool in pools:
            while self._needs_replica(pool):
                self._decisions.append(Launch(pool.launch(now).id))

    def wake_times(self) -> list[float]:
        return [self._release_at(pool) for pool in self._pools]

    def _release_if_starved(self, pool: Pool) -> None:
        """Hold no GPU through hours of work upstream, such as a search. The next item brings the replicas back.

        They do start with the run, so that a broken set-up shows at once and a short wait hides their start-up.
        """
        flow = self._flow
        has_feedback = any(pool.name in (*link.publishers, *link.readers) for link in flow.graph.feedback)
        if not (pool.place.gpus and pool.spec.follows_machine) or flow.plan.serial or flow.graph.scoped or has_feedback:
            return
        is_starved = not (pool.inbox.items or pool.busy or pool.starting) and any(pool.launches.values())
        pool.starved_since = min(pool.starved_since, flow.now) if is_starved else math.inf
        if self._is_released(pool):
            for replica in list(pool.replicas.values()):
                pool.remove(replica)
                self._decisions.append(Kill(replica.id))

    def _release_at(self, pool: Pool) -> float:
        restart = pool.startup_seconds + pool.costs.warm_up
        return pool.starved_since + max(_LEAST_GPU_LINGER, _LINGER_PER_STARTUP * restart)

    def _is_released(self, pool: Pool) -> bool:
        return self._flow.now >= self._release_at(pool)

    def _needs_replica(self, pool: Pool) -> bool:
        if len(pool.replicas) >= min(pool.place.most, pool.useful) or pool.idle or self._flow.is_short_of_memory:
            return False
        if pool.inbox.items <= len(pool.starting) * batch_limit(pool) or not room(pool, 1):
            return False
        taken = sum((len(one.busy) + len(one.starting)) * one.place.held for one in self._pools)
        return len(pool.replicas) < pool.target or self._flow.plan.cores - taken >= pool.place.cores

    def _loads(self) -> dict[Pool, float]:
        """The seconds that one input costs a replica of each stage. They are 0 until the stage has been measured."""
        items: dict[str, float] = {}
        given = {INPUT: 1.0}
        for pool in self._pools:
            spec = pool.spec
            arriving = items[spec.join] if spec.join else sum(given[name] for name in spec.after)
            items[spec.name] = 1.0 if spec.source else arriving
            given[spec.name] = items[spec.name] * pool.costs.fan_out
        return {pool: items[pool.name] * pool.costs.item_seconds for pool in self._pools}

    def _bound(self) -> None:
        """Work out how many items a second the stages after each one can take, and so how many replicas it can use."""
        rates: dict[Pool, float] = {}
        for pool in reversed(self._pools):
            rate, seconds = math.inf, pool.costs.item_seconds
            # A queue that drops holds nobody back.
            for consumer in [one for one in pool.consumers if one.inbox.keep == "all" and not one.disabled]:
                parts = self._flow.pools[consumer.spec.join].costs.fan_out if consumer.spec.join else 1.0
                rate = min(rate, rates[consumer] * max(parts, 1e-9) / max(pool.costs.fan_out, 1e-9))
            pool.useful = max(1, _HEADROOM * rate * seconds) if seconds else math.inf
            is_fixed = seconds and not (pool.place.elastic or pool.spec.source)
            rates[pool] = min(rate, pool.place.most / seconds) if is_fixed else rate

    def _balance(self) -> None:
        self._bound()
        drained = {INPUT} if self._flow.input_ended else set()
        loads = self._loads()
        for pool in self._pools:
            is_flowing = pool.spec.source and (self._flow.graph.scoped or self._flow.serves(pool, self._flow.root))
            if not (is_flowing or pool.busy or pool.inbox.items) and drained.issuperset(pool.spec.after):
                drained.add(pool.name)
                loads[pool] = 0.0
        core_seconds = sum(load * pool.place.held for pool, load in loads.items())
        for pool, load in loads.items():
            if not pool.place.elastic:
                pool.target = pool.place.most
            elif pool.name in drained:
                pool.target = 1
            elif load and pool.place.cores:
                share = min(self._flow.plan.cores * load / core_seconds, pool.useful, pool.place.most)
                pool.target = max(1, math.ceil(share - 1e-6))
            else:
                pool.target = pool.place.share
        if self._flow.plan.is_cluster and self._flow.now - self._asked >= _WANT_SECONDS:
            self._ask()

    def _ask(self) -> None:
        """Say what more hardware could be put to use."""
        flow = self._flow
        self._asked = flow.now
        cpus = gpus = 0.0
        for pool in self._pools:
            replicas = pool.place.least
            if pool.spec.follows_machine and (pool.place.elastic or pool.place.gpus):
                replicas = len(pool.busy) + int(pool.inbox.items * min(1.0, pool.costs.item_seconds / _WORTH_A_NODE))
                # The queue shows only the start of a long input.
                if not flow.input_ended and flow.now >= _WORTH_A_NODE and pool.inbox.items > len(pool.replicas):
                    replicas = max(replicas, 2 * len(pool.busy))
                replicas = math.ceil(min(replicas, pool.useful))
            replicas *= not self._is_released(pool)
            cpus += replicas * pool.place.held
            gpus += replicas * pool.place.members * pool.place.gpus
        if not all(pool.costs.calls for pool in self._pools):
            # A stage that has not been measured yet may turn out to set the pace.
            cpus = min(cpus, 2 * flow.plan.cores)
        want = Want(math.ceil(cpus), math.ceil(gpus - 1e-6))
        if want != self._want:
            self._want = want
            self._decisions.append(want)

    def _retire(self) -> None:
        """End replicas that are not needed, and give their memory back."""
        for pool in self._pools:
            linger = max(_LEAST_LINGER, _LINGER_PER_STARTUP * pool.startup_seconds)
            # A replica that is starting may be waiting for a node that is gone, so it goes before any that works.
            # Work goes to the replica that was last busy, so among the idle a surplus collects at the front.
            waiting = pool.starting.values() if len(pool.replicas) > pool.place.most else ()
            for replica in [*waiting, *pool.idle.values()]:
                is_idle = replica.id.number in pool.idle
                is_stale = is_idle and (self._flow.is_short_of_memory or self._flow.now - replica.since >= linger)
                if len(pool.replicas) <= (max(pool.target, pool.place.least) if is_stale else pool.place.most):
                    break
                pool.remove(replica)
                self._decisions.append(Kill(replica.id))
