"""How many replicas each stage may have on a machine, and what each is given."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from hybrid.cluster.machine import Machine
from hybrid.errors import UsageError
from hybrid.pipelines.graph import Graph, StageSpec, is_count, require

_SLACK = 1e-9


@dataclass(frozen=True)
class StageAllocation:
    cores: int
    """Held by a worker while it is in a call."""
    gpus: float
    least: int
    """Replicas that start at once."""
    share: int
    """Replicas that the stage may have even when no core is free, until it has been measured."""
    most: int
    members: int = 1
    """A gang counts as one replica, of this many workers."""
    elastic: bool = False
    """Replicas come and go with the work."""

    @property
    def held(self) -> int:
        return self.cores * self.members

    @property
    def threads(self) -> int:
        return max(self.cores, 1)

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        return "gpu" if self.gpus else "cpu"


@dataclass(frozen=True)
class Allocation:
    cores: int
    stages: dict[str, StageAllocation]
    serial: bool = False
    """Stages that are not local run one call at a time."""
    is_cluster: bool = False
    """Nodes may come and go."""
    queue_bytes: float = math.inf
    """What all queues together may hold before Ray would have to spill to disk."""
    node_cores: dict[str, int] = field(default_factory=dict)
    """Empty for a single node, and where `--cpus` claims more cores than the nodes have."""
    gpu_nodes: frozenset[str] = frozenset()


def allocate(graph: Graph, machine: Machine, serial: bool = False, local_cpus: int | None = None) -> Allocation:
    """`local_cpus` are the driver's. Raises UsageError, with the arithmetic, if GPUs or memory cannot suffice."""
    cores = {stage.name: _cores(stage, machine) for stage in graph.stages}
    gpus = {stage.name: stage.gpus if machine.gpus else 0 for stage in graph.stages}
    fixed = {stage.name: _fixed_replicas(stage, machine, serial) for stage in graph.stages}
    least = {name: count or 1 for name, count in fixed.items()}
    # Stages that take turns in one process can take turns on one GPU.
    if problem := _misfit(graph, machine, least, dict.fromkeys(gpus, 0) if serial else gpus):
        raise UsageError(problem)
    allocation = replace(_size(graph, machine, cores, gpus, fixed), serial=serial)
    for name in [stage.name for stage in graph.stages if stage.local and stage.replicas == "auto"]:
        wide = allocation.stages[name]
        most = max(1, min(wide.most, (local_cpus or machine.cpus) // wide.threads))
        allocation.stages[name] = replace(wide, least=min(wide.least, most), share=min(wide.share, most), most=most)
    return allocation


def resize(graph: Graph, allocation: Allocation, machine: Machine) -> Allocation:
    """The allocation for a cluster whose nodes have changed. Replicas that no longer fit wait for a node."""
    fixed: dict[str, int | None] = {
        name: resources.most * resources.members for name, resources in allocation.stages.items()
    }
    following = [stage for stage in graph.stages if stage.follows_machine]
    for stage in following:
        if not callable(stage.replicas):
            fixed[stage.name] = None
        # With its GPUs gone, a function would answer for a stage on CPU cores, which this one cannot become.
        elif machine.gpus or not allocation.stages[stage.name].gpus:
            fixed[stage.name] = max(1, stage.replicas(machine))
    cores = {name: resources.cores for name, resources in allocation.stages.items()}
    new = _size(graph, machine, cores, {name: resources.gpus for name, resources in allocation.stages.items()}, fixed)
    return replace(new, stages=allocation.stages | {stage.name: new.stages[stage.name] for stage in following})


def _size(
    graph: Graph, machine: Machine, cores: dict[str, int], gpus: dict[str, float], fixed: dict[str, int | None]
) -> Allocation:
    auto = [name for name, count in fixed.items() if count is None]
    on_cpu = [name for name in auto if not gpus[name]]
    most = {name: count or 1 for name, count in fixed.items()}
    _grow(graph, machine, most, gpus, {name: int(machine.gpus / gpus[name] + _SLACK) for name in auto if gpus[name]})
    spare = machine.cpus - sum(most[name] * cores[name] for name in most if name not in on_cpu)
    even = {name: max(1, spare // len(on_cpu) // max(cores[name], 1)) for name in on_cpu}
    _grow(graph, machine, most, gpus, even)
    share = dict(most)
    # A source's replicas often divide its work between them, so their number is settled now.
    elastic = [name for name in on_cpu if not graph[name].source]
    _grow(graph, machine, most, gpus, {name: machine.cpus // max(cores[name], 1) for name in elastic})

    def resources_of(name: str) -> StageAllocation:
        if graph[name].gang:
            return StageAllocation(cores[name], gpus[name], 1, 1, 1, members=most[name])
        least = 1 if name in elastic else most[name]
        return StageAllocation(cores[name], gpus[name], least, share[name], most[name], elastic=name in elastic)

    is_spread = len(machine.nodes) > 1 and machine.cpus <= sum(node.cpus for node in machine.nodes)
    return Allocation(
        machine.cpus,
        {name: resources_of(name) for name in most},
        is_cluster=any(node.id for node in machine.nodes),
        # The other half is for the items that calls are working on.
        queue_bytes=sum(node.store for node in machine.nodes) / 2 or math.inf,
        node_cores={node.id: node.cpus for node in machine.nodes if is_spread},
        gpu_nodes=frozenset(node.id for node in machine.nodes if node.gpus),
    )


def _cores(stage: StageSpec, machine: Machine) -> int:
    wanted = stage.cpus(machine) if callable(stage.cpus) else stage.cpus
    require(is_count(wanted, 0), f'stage "{stage.name}": cpus must be a whole number of threads, not {wanted}')
    # A worker's threads cannot span nodes.
    widest = max(node.cpus for node in machine.nodes) if len(machine.nodes) > 1 else 0
    return min(wanted, machine.cpus, widest or machine.cpus)


def _fixed_replicas(stage: StageSpec, machine: Machine, serial: bool) -> int | None:
    if stage.replicas == "auto":
        return 1 if stage.stateful or (serial and not stage.local) else None
    count = stage.replicas(machine) if callable(stage.replicas) else stage.replicas
    require(is_count(count), f'stage "{stage.name}": replicas must be at least 1, not {count}')
    require(
        not (stage.gang and serial and count > 1),
        f'stage "{stage.name}": its {count} replicas must run at the same time, so leave out --executor inline',
    )
    return count


def _grow(graph: Graph, machine: Machine, counts: dict[str, int], gpus: dict[str, float], caps: dict[str, int]) -> None:
    """Give the stages in `caps` one more replica each, in turn, for as long as everything fits."""
    counts |= {name: max(cap, counts[name]) for name, cap in caps.items() if not (gpus[name] or graph[name].memory)}
    growing = [name for name in caps if counts[name] < caps[name]]

    def grown(rounds: int) -> dict[str, int]:
        return counts | {name: min(counts[name] + rounds, caps[name]) for name in growing}

    while growing:
        rounds = range(1, max(caps[name] - counts[name] for name in growing) + 1)
        counts |= grown(
            bisect.bisect(rounds, False, key=lambda extra: bool(_misfit(graph, machine, grown(extra), gpus)))
        )
        for name in list(growing):
            if counts[name] >= caps[name] or _misfit(graph, machine, counts | {name: counts[name] + 1}, gpus):
                growing.remove(name)
            else:
                counts[name] += 1


def _misfit(graph: Graph, machine: Machine, counts: dict[str, int], gpus: dict[str, float]) -> str | None:
    wanted = {name: need for name, need in gpus.items() if need}
    if wanted and not _gpus_fit(machine, [need for name, need in wanted.items() for _ in range(counts[name])]):
        total = sum(counts[name] * need for name, need in wanted.items())
        terms = " + ".join(f"{counts[name]} × {need:g} ({name})" for name, need in wanted.items())
        why = "" if total > machine.gpus else ", and a replica's share cannot span GPUs or nodes"
        return f"the stages need {terms} = {total:g} GPUs, but there are {machine.gpus}{why}: lower replicas or gpus"
    memory = {stage.name: stage.memory for stage in graph.stages if stage.memory}
    needs = [need for name, need in memory.items() for _ in range(counts[name])]
    if not _pack(list(needs), [node.memory for node in machine.nodes]):
        terms = " + ".join(f"{counts[name]} × {need / 2**30:.3g} GiB ({name})" for name, need in memory.items())
        why = "" if sum(needs) > machine.memory else ", and a replica cannot span nodes"
        return (
            f"the stages need {terms} = {sum(needs) / 2**30:.3g} GiB of memory, "
            f"but there are {machine.memory / 2**30:.3g} GiB{why}: lower replicas or memory"
        )
    return None


def _gpus_fit(machine: Machine, needs: list[float]) -> bool:
    free: list[float] = [node.gpus for node in machine.nodes]
    return _pack([need for need in needs if need >= 1], free) and _pack(
        [need for need in needs if need < 1], [1.0] * round(sum(free))
    )


def _pack(needs: list[float], bins: list[float]) -> bool:
    """First fit, largest first. Takes what it places out of `bins`."""
    for need, left in sorted(Counter(needs).items(), reverse=True):
        for index, room in enumerate(bins):
            taken = min(left, int((room + _SLACK) / need))
            bins[index], left = room - taken * need, left - taken
        if left:
            return False
    return True
