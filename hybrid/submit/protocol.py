"""What passes between the machine that sends a job and the head node: an order out, and log lines back.

A job has one log, which must be text. Each line that we write there says which stream it belongs to.

err| run folder: runs/a
out| s SATISFIABLE
out= "a line with a \\r in it, or with bytes that are not UTF-8, or with no end"
job= {"exit": 0}
"""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hybrid.errors import UsageError
from hybrid.files import PARTIAL_PREFIX

FORMAT_VERSION = 1

ORDER = "order.json"
FILES = "files"
"""The package's folder that mirrors the root of the sender's disk, so that relative paths resolve as they did there."""
SEED = "seed"
"""The package's copy of the sender's run folder, if that exists and fits."""
STANDARD_INPUT = "stdin"
DATES = "dates.json"
"""Of the sent files, in nanoseconds. Ray does not keep them, and a resumed run knows a large file by its date."""


@dataclass
class Destination:
    """A run folder on the sender's disk."""

    path: str
    kept: str
    """The name of the head node's copy of it, inside `runs_home`."""
    marker: str
    """A file that the sender has just made in it. If the job sees this file, the two machines share a disk."""
    is_new: bool
    history: tuple[int, str]
    """The size and digest of its `history`."""
    is_seeded: bool = False
    inputs: list[str] = field(default_factory=list)
    """The sent files and folders that lie in it, by their names there."""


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


def marker_of(job: str) -> str:
    """The name of `Destination.marker`."""
    return PARTIAL_PREFIX + job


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
    """The event log's whole lines. Runs only append, so an older copy's log is a prefix of a newer copy's."""
    try:
        events = (folder / "events.jsonl").read_bytes()
    except FileNotFoundError:
        return b""
    return events[: events.rfind(b"\n") + 1]


def mark(data: bytes) -> tuple[int, str]:
    return len(data), hashlib.sha256(data).hexdigest()


Stream = Literal["out", "err", "job"]

_TAGGED = re.compile(r"(out|err|job)([|=]) (.*)", re.DOTALL)


def encode_line(stream: Stream, content: bytes | dict[str, Any]) -> bytes:
    if isinstance(content, dict):
        return f"{stream}= {json.dumps(content)}\n".encode()
    text = content.decode(errors="surrogateescape")
    if text.endswith("\n") and text[:-1].isprintable():
        return f"{stream}| {text}".encode()
    return f"{stream}= {json.dumps(text)}\n".encode()


def decode_line(line: str) -> tuple[str | None, Any]:
    """The stream and the content. The stream is None for a line of Ray's, the shell's or Python's."""
    if not (match := _TAGGED.fullmatch(line)):
        return None, line
    stream, form, rest = match.groups()
    try:
        content = json.loads(rest) if form == "=" else f"{rest}\n"
        if stream != "job" and isinstance(content, str):
            return stream, content.encode(errors="surrogateescape")
        if stream == "job" and isinstance(content, dict):
            return stream, content
    except ValueError:
        pass  # The job was killed within the line.
    return None, line
