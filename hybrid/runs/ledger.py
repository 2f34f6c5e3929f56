"""Which inputs are finished. An input enters `ledger.jsonl` only after its artifacts are on disk."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from hybrid.buckets.access import digest_of
from hybrid.files import JsonLines

LEDGER = "ledger.jsonl"
_READ_AHEAD = 31


@dataclass(frozen=True)
class Entry:
    id: str
    status: str
    values: list[Any] | None = None
    """The results, as `codec.encode` gives them, unless they are in the file `results`."""
    files: dict[str, str] = field(default_factory=dict)
    """Each artifact's path in the run folder, and its SHA-256."""
    stage: str | None = None
    seconds: float = 0.0
    time_limit: float | None = None
    depends: str | None = None
    """A digest of the code and the files that the input reaches, where its id does not cover them."""
    named: str | None = None
    """A digest of a file's name, by which an input that has changed can be told from a new one."""
    results: str | None = None
    rows: list[list[Any]] | None = None
    """For each of a sink's files that has rows of it: the file, its first row there, their count, and the file's."""
    is_counted: bool | None = None
    """A saved state includes it, even if it failed with `error`."""
    error: str | None = None
    bad_rows: list[list[str]] | None = None
    """The place, the stage and the message of each."""

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


_FIELDS = {field.name for field in dataclasses.fields(Entry)}


class Ledger:
    """What earlier runs recorded. Nothing is written before `open_for_adding`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Only positions are kept, so memory does not follow the size of the results.
        self._places: dict[int, int] = {}
        self._replaced: dict[int, list[int]] = {}
        """Where an id's earlier entries are."""
        self.names: set[str] = set()
        self.counted_names: set[str] = set()
        # Many inputs share a shard.
        self._shard_digest = functools.cache(self._digest)
        self._reader: BinaryIO | None = None
        self._writer: JsonLines | None = None
        place = 0
        with contextlib.suppress(FileNotFoundError):
            self._reader = (folder / LEDGER).open("rb")
        for line in self._reader or ():
            if entry := _parse(line):
                if (key := hash(entry.id)) in self._places:
                    self._replaced.setdefault(key, []).append(self._places[key])
                self._places[key] = place
                self.names.update([entry.named] if entry.named else ())
                self.counted_names.update([entry.named] if entry.named and entry.is_counted else ())
            place += len(line)

    def find(self, input_id: str, back: int = 0) -> Entry | None:
        """The latest entry, or the one that is `back` entries before it."""
        key = hash(input_id)
        if not self._reader or key not in self._places or back > len(self._replaced.get(key, ())):
            return None
        self._reader.seek(self._replaced[key][-back] if back else self._places[key])
        entry = _parse(self._reader.readline())
        return entry if entry and entry.id == input_id else None

    def following(self, entry: Entry) -> list[Entry]:
        """It, and the few that were entered next. A resumed run is likely to ask for them in about that order."""
        if not (self._reader and self.find(entry.id)):
            return [entry]
        return [entry, *filter(None, map(_parse, itertools.islice(self._reader, _READ_AHEAD)))]

    def changed_artifact(self, entry: Entry) -> str | None:
        """One of its files that is no longer as the run left it."""
        shards = {span[0] for span in entry.rows or ()}
        digests = ((name, self._shard_digest(name) if name in shards else self._digest(name)) for name in entry.files)
        return next((name for name, digest in digests if digest != entry.files[name]), None)

    def _digest(self, name: str) -> str | None:
        return digest_of(self._folder / name)

    def open_for_adding(self) -> None:
        self._writer = JsonLines(self._folder / LEDGER)

    def add(self, entry: Entry) -> None:
        assert self._writer
        self._writer.append(entry.record())

    def flush(self, durably: bool) -> None:
        if self._writer:
            self._writer.flush(durably)

    def close(self) -> None:
        for file in (self._reader, self._writer):
            if file:
                file.close()


def read_entries(folder: Path) -> Iterator[Entry]:
    with (folder / LEDGER).open("rb") as file:
        yield from filter(None, map(_parse, file))


def _parse(line: bytes) -> Entry | None:
    """A line that is damaged or cut short only means that its input is done again."""
    try:
        record = json.loads(line) if line.endswith(b"\n") else {}
        entry = Entry(**{name: value for name, value in record.items() if name in _FIELDS})
        return entry if isinstance(entry.id, str) and (entry.values is not None or entry.results) else None
    except (ValueError, TypeError, AttributeError):
        return None
