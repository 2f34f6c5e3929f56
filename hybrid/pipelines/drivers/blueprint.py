"""Everything that a worker needs to become a replica of a stage."""

from dataclasses import dataclass
from typing import Any

from hybrid.cluster.needs import Need
from hybrid.errors import UsageError
from hybrid.pipelines.drivers.packing import Packed, PackingError, Router, pack
from hybrid.pipelines.graph import Graph, StageSpec
from hybrid.pipelines.placement import Placement
from hybrid.pipelines.usercode import Surroundings


@dataclass(frozen=True)
class Role:
    """A stage with its place in the graph."""

    stage: Any
    is_source: bool
    takes_batch: bool
    is_last: bool
    carries_parts: bool
    publishes: frozenset[str]
    outputs: Router
    whole: Router | None
    """Set if the stage splits."""


@dataclass(frozen=True)
class Blueprint:
    role: Packed
    """Opened only when `surroundings` have made its modules importable."""
    surroundings: Surroundings
    place: Placement
    seed: int
    needs: tuple[Need, ...]

    @classmethod
    def of(
        cls, graph: Graph, spec: StageSpec, surroundings: Surroundings, place: Placement, seed: int, is_cluster: bool
    ) -> "Blueprint":
        role = Role(
            stage=spec.stage,
            is_source=spec.source,
            takes_batch=bool(spec.after),
            is_last=not graph.consumers(spec.name),
            carries_parts=graph.carries_parts(spec.name),
            publishes=frozenset(one.name for one in graph.feedback if spec.name in one.publishers),
            outputs=Router.after(graph, spec.name),
            whole=Router.into_join(graph, spec.name),
        )
        needs = tuple(Need.of(what, is_cluster) for what in spec.needs)
        try:
            return cls(pack(role, together=True), surroundings, place, seed, needs)
        except PackingError as error:
            raise UsageError(
                f'stage "{spec.name}" cannot be copied to a worker ({error.__cause__}): make such things in setup()'
            ) from None
