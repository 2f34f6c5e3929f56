"""What a job's package holds, besides the inputs."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.errors import UsageError

FORMAT_VERSION = 1

ORDER = "order.json"
FILES = "files"
"""Stands for the root of the sender's disk, so that relative paths mean what they did there."""
SEED = "seed"
"""The sender's run folder, if it has one and there is room."""
STANDARD_INPUT = "stdin"


@dataclass
class Destination:
    """A run folder on the sender's disk."""

    path: str
    kept: str
    """The name of its twin among the head node's runs."""
    marker: str
    """A file that the sender has just made in it. A job that sees it shares the disk."""
    is_new: bool
    history: tuple[int, str]
    """The size and digest of its `history`."""
    is_seeded: bool = False


@dataclass
class RunOrder:
    job: str
    pipeline: str
    settings: dict[str, Any]
    folder: str
    """The sender's working folder."""
    out: Destination | None = None
    on_head: list[str] = field(default_factory=list)
    """The settings that name an output on the head node."""
    left: dict[str, int | None] = field(default_factory=dict)
    """Inputs that were too large to send, with the sizes of those that are files."""


@dataclass
class FetchOrder:
    sources: dict[str, str]
    """The head node's folders, by the names that they get in the archive."""
    has: dict[str, str]
    """Digests of the files that the sender has already, by their names in the archive."""


def order_text(order: RunOrder | FetchOrder) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, type(order).__name__: dataclasses.asdict(order)})


def read_order(path: Path) -> RunOrder | FetchOrder:
    found = json.loads(path.read_text())
    if found["format_version"] != FORMAT_VERSION:
        raise UsageError("the cluster has another release of hybrid than the machine that sent the job: install one")
    if "FetchOrder" in found:
        return FetchOrder(**found["FetchOrder"])
    order = RunOrder(**found["RunOrder"])
    order.out = found["RunOrder"]["out"] and Destination(**found["RunOrder"]["out"])
    return order


def history(folder: Path) -> bytes:
    """Every run adds to a folder's event log, so a copy that has gone further starts with the other's."""
    try:
        events = (folder / "events.jsonl").read_bytes()
    except FileNotFoundError:
        return b""
    return events[: events.rfind(b"\n") + 1]


def mark(data: bytes) -> tuple[int, str]:
    return len(data), hashlib.sha256(data).hexdigest()
