"""What must hold after every `decide`. Checking takes time in proportion to the whole state, so only tests do it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from hybrid.pipelines.scheduler.routing import Router
from hybrid.pipelines.scheduler.stages import InFlightCall, StageState
from hybrid.pipelines.scheduler.state import InputState, Item, PendingJoin


def violations(router: Router) -> Iterator[str]:
    stages = router.stages.values()
    for stage in stages:
        rules = _replica_rules(stage) | _queue_rules(stage, router)
        yield from (f'stage "{stage.name}": {rule}' for rule, holds in rules.items() if not holds)
    if router.end:
        return
    live: defaultdict[InputState, set[Item | PendingJoin]] = defaultdict(set)
    for stage in stages:
        streams = (item for replica in stage.replicas.all.values() for item in replica.streams)
        for item in (*stage.queue, *streams, *(item for call in _calls(stage) for item in call.items)):
            live[item.origin].add(item)
    for join in (join for part in router.joins.running.values() for join, _ in part.waiters if join.is_waiting):
        live[join.origin].add(join)
    for origin in (*router.inputs.values(), router.root.origin):
        if origin.closed or origin.live != live[origin]:
            yield f"input {origin.index} counts {len(origin.live)} live items, and has {len(live[origin])}"
    cores: Counter[str] = Counter()
    for stage in stages:
        for replica in stage.replicas.busy.values():
            cores[replica.node] += stage.resources.held
    if +cores != +router.busy_cores:
        yield "the nodes' busy cores are not those of the busy replicas"
    # Inputs that start again after a checkpoint was missed come back all at once.
    may_roll_back = any(stage.wiring.is_checkpointed for stage in stages)
    if router.graph.window and len(router.inputs) > router.graph.window and not may_roll_back:
        yield "more inputs are admitted than the window allows"


def _calls(stage: StageState) -> list[InFlightCall]:
    return [call for replica in stage.replicas.all.values() for call in replica.in_flight]


def _replica_rules(stage: StageState) -> dict[str, bool]:
    replicas = stage.replicas
    calls = {number: len(replica.in_flight) for number, replica in replicas.all.items()}
    return {
        "each replica is starting, idle or busy": sorted(calls)
        == sorted([*replicas.starting, *replicas.idle, *replicas.busy]),
        "a replica is busy if it has a call": set(replicas.busy) == {number for number in calls if calls[number]},
        "only a replica with one call can prefetch": set(replicas.can_prefetch)
        == {number for number in calls if calls[number] == 1},
        "a replica has at most two calls": max(calls.values(), default=0) <= 2,
        "the warm keys are those of its replicas": Counter(
            {key: len(holders) for key, holders in replicas.warm.items()}
        )
        == Counter(key for replica in replicas.all.values() for key in replica.warm),
    }


def _queue_rules(stage: StageState, router: Router) -> dict[str, bool]:
    queue = stage.queue
    ready = [item for partition in queue.partitions.values() for item in partition.items]
    producers = (producer for producer in router.stages.values() if queue in producer.backpressure)
    reserved = [call.reserved for producer in producers for call in _calls(producer)]
    reserved += [(1, item.size) for item in queue.backing_off]
    return {
        "its queue counts what it holds": (queue.items, queue.bytes) == (len(ready), sum(item.size for item in ready)),
        "no partition is empty": all(partition.items for partition in queue.partitions.values()),
        "its queue keeps room for calls in flight and for retries": (queue.reserved_items, queue.reserved_bytes)
        == (sum(items for items, _ in reserved), sum(size for _, size in reserved)),
    }
