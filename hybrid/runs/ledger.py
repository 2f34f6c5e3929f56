"""Which inputs are finished. An input enters `ledger.jsonl` only after its artifacts are on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid.runs.content import file_digest
from hybrid.runs.files import JsonLines


@dataclass(frozen=True)
class Entry:
    id: str
    status: str
    values: list[Any]
    """The results, as `plain.encode` gives them."""
    files: dict[str, str]
    """Each artifact's path in the run folder, and its SHA-256."""
    stage: str | None
    seconds: float
    time_limit: float | None


class Ledger(JsonLines):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Only positions are kept, so memory does not follow the size of the results.
        self._places: dict[str, int] = {}
        self._reader = path.open("rb")
        place = 0
        for line in self._reader:
            if entry := _parse(line):
                self._places[entry.id] = place
            place += len(line)

    def find(self, content_id: str) -> Entry | None:
        """What an earlier run recorded for an input, if all its artifacts are still as it left them."""
        if content_id not in self._places:
            return None
        self._reader.seek(self._places[content_id])
        entry = _parse(self._reader.readline())
        if entry is None:
            return None
        try:
            intact = all(file_digest(self.path.parent / name) == digest for name, digest in entry.files.items())
        except OSError:
            return None
        return entry if intact else None

    def add(self, entry: Entry) -> None:
        self.append(vars(entry))

    def close(self) -> None:
        with self._reader:
            super().close()


def _parse(line: bytes) -> Entry | None:
    """A damaged line only means that its input is done again."""
    try:
        return Entry(**json.loads(line))
    except (ValueError, TypeError):
        return None
