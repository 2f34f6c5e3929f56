"""Files and programs that have to be on a node before a stage can run there."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.cluster.machine import Node
from hybrid.errors import UsageError

_PATIENCE = 60.0
_MOST_SHOWN = 3


@dataclass(frozen=True)
class Need:
    what: Path | str
    size: int | None = None
    """A file's size where the driver is. Another version of a database would quietly give other results."""

    @classmethod
    def of(cls, what: Path | str) -> "Need":
        if isinstance(what, str):
            return cls(what)
        return cls(what.absolute(), what.stat().st_size if what.is_file() else None)

    def problem(self) -> str | None:
        """What is wrong with it on this node."""
        if isinstance(self.what, str):
            return None if shutil.which(self.what) else f"has no program {self.what} on its PATH: install it there"
        if not os.access(self.what, os.R_OK):
            return f"cannot read {self.what}: copy or mount it there, at the same path"
        if self.size is not None and (size := self.what.stat().st_size) != self.size:
            return f"has another {self.what}, of {size:,} bytes and not {self.size:,}: copy it there again"
        return None


def first_problem(needs: Sequence[Need]) -> str | None:
    return next(filter(None, (need.problem() for need in needs)), None)


def check_nodes(needs: Mapping[Node, Sequence[Need]]) -> None:
    """Raises UsageError, naming node and path. A node that does not answer is checked when a replica starts there."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    check = ray.remote(first_problem)
    asked = {
        check.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(
            wanted
        ): node
        for node, wanted in needs.items()
        if wanted
    }
    answered = set(ray.wait(list(asked), num_returns=len(asked), timeout=_PATIENCE)[0]) if asked else set()
    problems = []
    for answer, node in asked.items():
        try:
            if answer in answered and (problem := ray.get(answer)):
                problems.append(f"node {node.name} {problem}")
        except ray.exceptions.RayError:
            continue
    if problems:
        more = [f"and so for {len(problems) - _MOST_SHOWN} more nodes"] if len(problems) > _MOST_SHOWN else []
        raise UsageError("\n".join([*problems[:_MOST_SHOWN], *more]))
