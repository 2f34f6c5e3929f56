"""Everything that a worker needs to become a replica of a stage."""

from dataclasses import dataclass
from typing import Any

from hybrid.cluster.requirements import Requirement
from hybrid.errors import UsageError
from hybrid.pipelines.graph import Graph, StageSpec
from hybrid.pipelines.scheduler.allocation import StageAllocation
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
    ) -> "WorkerSpec":
        role = Role(
            stage=spec.stage,
            is_source=spec.source,
            takes_batch=bool(spec.after),
            is_last=not graph.consumers(spec.name),
            carries_parts=graph.carries_parts(spec.name),
            publishes=frozenset(link.name for link in graph.feedback if spec.name in link.publishers),
            outputs=EnvelopeMaker.after(graph, spec.name),
            whole=EnvelopeMaker.into_join(graph, spec.name),
        )
        needs = tuple(Requirement.of(what, is_cluster) for what in spec.needs)
        try:
            return cls(serialize(role, together=True), imports, resources, seed, needs, watched)
        except SerializationError as error:
            raise UsageError(
                f'stage "{spec.name}" cannot be copied to a worker, because {culprit(spec.stage)} cannot be pickled '
                f"({error.__cause__}): make such things in setup()"
            ) from None
