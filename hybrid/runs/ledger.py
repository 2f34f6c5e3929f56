"""Which inputs are finished. An input enters `ledger.jsonl` only after its artifacts are on disk."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from hybrid.files import JsonLines, file_digest

LEDGER = "ledger.jsonl"


@dataclass(frozen=True)
class Entry:
    id: str
    status: str
    values: list[Any]
    """The results, as `codec.encode` gives them."""
    files: dict[str, str] = field(default_factory=dict)
    """Each artifact's path in the run folder, and its SHA-256."""
    stage: str | None = None
    seconds: float = 0.0
    time_limit: float | None = None
    depends: str | None = None
    """A digest of the code and the files that the input reaches, where its id does not cover them."""
    named: str | None = None
    """A digest of a file's name, by which an input that has changed can be told from a new one."""


_FIELDS = {field.name for field in dataclasses.fields(Entry)}


class Ledger:
    """What earlier runs recorded. Nothing is written before `open_for_adding`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Only positions are kept, so memory does not follow the size of the results.
        self._places: dict[str, int] = {}
        self._replaced: dict[str, list[int]] = {}
        """Where an id's earlier entries are."""
        self.names: set[str] = set()
        self._reader: BinaryIO | None = None
        self._writer: JsonLines | None = None
        place = 0
        with contextlib.suppress(FileNotFoundError):
            self._reader = (folder / LEDGER).open("rb")
        for line in self._reader or ():
            if entry := _parse(line):
                if entry.id in self._places:
                    self._replaced.setdefault(entry.id, []).append(self._places[entry.id])
                self._places[entry.id] = place
                self.names.update([entry.named] if entry.named else ())
            place += len(line)

    def find(self, input_id: str, back: int = 0) -> Entry | None:
        """The latest entry, or the one that is `back` entries before it."""
        if not self._reader or input_id not in self._places or back > len(self._replaced.get(input_id, ())):
            return None
        self._reader.seek(self._replaced[input_id][-back] if back else self._places[input_id])
        return _parse(self._reader.readline())

    def changed_artifact(self, entry: Entry) -> str | None:
        """One of its files that is no longer as the run left it."""
        for name, digest in entry.files.items():
            if not (self._folder / name).is_file() or file_digest(self._folder / name) != digest:
                return name
        return None

    def open_for_adding(self) -> None:
        self._writer = JsonLines(self._folder / LEDGER)

    def add(self, entry: Entry) -> None:
        assert self._writer
        self._writer.append({name: value for name, value in vars(entry).items() if value is not None})

    def flush(self, durably: bool) -> None:
        if self._writer:
            self._writer.flush(durably)

    def close(self) -> None:
        for file in (self._reader, self._writer):
            if file:
                file.close()


def _parse(line: bytes) -> Entry | None:
    """A line that is damaged or cut short only means that its input is done again."""
    try:
        record = json.loads(line) if line.endswith(b"\n") else {}
        return Entry(**{name: value for name, value in record.items() if name in _FIELDS})
    except (ValueError, TypeError, AttributeError):
        return None
