"""Files and programs that have to be on a node before a stage can run there."""

import functools
import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.urls import url_of
from hybrid.cluster.machine import Node
from hybrid.errors import HybridError, UsageError

_PATIENCE = 60.0
_MOST_SHOWN = 3
_READ_WHOLE, _SAMPLES, _SAMPLE_BYTES = 4 << 30, 1024, 1 << 16


@dataclass(frozen=True)
class Requirement:
    what: Path | str
    size: int | None = None
    mark: tuple[int, ...] | None = None
    digest: str | None = None
    """Of the file where the driver is. Other weights, or another version of a database, would give other results."""
    source: tuple[str, str] | None = None
    """The URL that a node can get it from, and the version that the driver has."""

    @classmethod
    def of(cls, what: Path | str, is_cluster: bool) -> "Requirement":
        if isinstance(what, str):
            return cls(what)
        if url := url_of(what):
            from hybrid.buckets.inputs import version_of

            return cls(what, source=(url, version_of(what)))
        if not what.is_file():
            return cls(what.absolute())
        mark = _mark(what)
        digest = _digest(what, mark) if is_cluster else None
        return cls(what.absolute(), what.stat().st_size, mark, digest)

    def problem(self) -> str | None:
        """What is wrong with it on this node."""
        if isinstance(self.what, str):
            return None if shutil.which(self.what) else f"has no program {self.what} on its PATH: install it there"
        if self.source:
            from hybrid.buckets.inputs import fetch, version_of

            url, version = self.source
            try:
                if version_of(self.what) != version:
                    fetch(url, self.what, quiet=True, version=version)
            except (HybridError, OSError) as error:
                return f"cannot get its copy of {url}: {error}"
        if not os.access(self.what, os.R_OK):
            return f"cannot read {self.what}: copy or mount it there, at the same path"
        if self.size is not None and (size := self.what.stat().st_size) != self.size:
            return f"has another {self.what}, of {size:,} bytes and not {self.size:,}: copy it there again"
        if self.digest and (mark := _mark(self.what)) != self.mark and _digest(self.what, mark) != self.digest:
            return f"has another {self.what}, of the same size: copy it there again"
        return None


def _mark(path: Path) -> tuple[int, ...]:
    """Equal on two nodes only if they see the very same file."""
    status = path.stat()
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns


@functools.lru_cache(maxsize=256)
def _digest(path: Path, mark: tuple[int, ...]) -> str:
    """Of all of any model's weights. Of a larger database, whose records shift with any edit, an even sample."""
    with path.open("rb") as file:
        if (size := path.stat().st_size) <= _READ_WHOLE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        places = [*range(0, size, size // _SAMPLES), size - _SAMPLE_BYTES]
        return hashlib.sha256(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)).hexdigest()


def first_problem(needs: Sequence[Requirement]) -> str | None:
    return next(filter(None, (need.problem() for need in needs)), None)


def check_nodes(needs: Mapping[Node, Sequence[Requirement]]) -> None:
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
