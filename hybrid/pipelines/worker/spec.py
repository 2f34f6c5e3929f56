"""Everything that a worker needs to become a replica of a stage."""

from dataclasses import dataclass
from typing import Any

from hybrid.cluster.requirements import Requirement
from hybrid.errors import UsageError
from hybrid.pipelines.graph import Graph, StageSpec, is_async
from hybrid.pipelines.scheduler.allocation import StageAllocation
from hybrid.pipelines.scheduler.costs import CALL_BYTES, CALL_OUTPUTS
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError, Serialized, culprit, serialize
from hybrid.pipelines.worker.usercode import ImportContext


@dataclass(frozen=True)
class Role:
    """A stage with its place in the graph."""

    stage: Any
    is_source: bool
    takes_batch: bool
    is_last: bool
    carries_parts: bool
    publishes: frozenset[str]
    outputs: EnvelopeMaker
    whole: EnvelopeMaker | None
    """Set if the stage splits."""
    per_item: bool
    one_at_a_time: bool
    """It can stop after any item."""
    bisects: bool
    reads_cache: bool
    room: tuple[int, int] | None
    """The outputs and bytes at which a call leaves the rest for later. None if it cannot."""
    timeout: float | None
    has_set_batch: bool


@dataclass(frozen=True)
class WorkerSpec:
    role: Serialized
    """Opened only when `imports` have made its modules importable."""
    imports: ImportContext
    resources: StageAllocation
    seed: int
    needs: tuple[Requirement, ...]
    watched: tuple[str, ...]
    """Files that the stages name. A worker says if it writes one."""
    bucket: str | None
    """The run folder's URL, if it has one."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        spec: StageSpec,
        imports: ImportContext,
        resources: StageAllocation,
        seed: int,
        is_cluster: bool,
        watched: tuple[str, ...],
        bucket: str | None,
    ) -> "WorkerSpec":
        place = spec.reads_cache_of or spec.name
        is_whole = not (graph.carries_parts(place) or graph.join_of(place) or spec.reads_cache_of)
        role = Role(
            stage=spec.stage,
            is_source=spec.source,
            takes_batch=bool(spec.after),
            is_last=not graph.consumers(place),
            carries_parts=graph.carries_parts(place),
            publishes=frozenset(link.name for link in graph.feedback if spec.name in link.publishers),
            outputs=EnvelopeMaker.after(graph, place),
            whole=EnvelopeMaker.into_join(graph, place),
            per_item=spec.per_item,
            one_at_a_time=spec.per_item and spec.can_stream and not is_async(spec.stage),
            bisects=bool(graph.row_unit and spec.can_stream and is_whole),
            reads_cache=bool(spec.reads_cache_of),
            room=_room(graph.consumers(place)) if spec.can_stream else None,
            timeout=spec.timeout,
            has_set_batch=spec.batch != "auto",
        )
        needs = tuple(Requirement.of(what, is_cluster) for what in spec.needs)
        try:
            return cls(serialize(role, together=True), imports, resources, seed, needs, watched, bucket)
        except SerializationError as error:
            raise UsageError(
                f'stage "{spec.name}" cannot be copied to a worker, because {culprit(spec.stage)} cannot be pickled '
                f"({error.__cause__}): make such things in setup()"
            ) from None


def _room(consumers: list[StageSpec]) -> tuple[int, int]:
    """Half of a small queue, so that its consumer has work while the next outputs are made."""
    queues = [spec.queue for spec in consumers if spec.queue.keep == "all"]
    return (
        min([CALL_OUTPUTS, *(-(-queue.items // 2) for queue in queues if queue.items)]),
        min([CALL_BYTES, *(-(-queue.bytes // 2) for queue in queues if queue.bytes)]),
    )
