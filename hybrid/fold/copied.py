"""Which queries' files have been copied out of the store, so that a resumed run in a bucket need not download it."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from hybrid.buckets.access import digest_of, here
from hybrid.files import JsonLines
from hybrid.pipelines import RunFolder, content_id

# Raise this when a change to the code changes the files or the row that are made of one bundle.
VERSION = 1


class Copied:
    """On a disk it keeps nothing, since there the copies are quickly made again."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / ".hybrid/copied.jsonl"
        self._records: dict[str, dict[str, Any]] = {}
        if folder.mirror and here(self._path).exists():
            with self._path.open("rb") as file:
                self._records = {record["source"]: record for record in map(json.loads, file)}

    def source(self, stored: Iterable[str], settings: object) -> str:
        """An id for all that a query's copies are made of."""
        if not self._folder.mirror:
            return ""
        return content_id([VERSION, [digest_of(self._folder.path / name) for name in stored], settings])

    def find(self, source: str) -> dict[str, Any] | None:
        """The `row` and the `files` that were made of it, if those are still as they were written."""
        record = self._records.get(source)
        if not record or any(digest_of(self._folder.path / name) != mark for name, mark in record["files"].items()):
            return None
        self._folder.outputs.claim(record["files"])
        return record

    def add(self, source: str, row: dict[str, Any], names: Iterable[str]) -> None:
        if self._folder.mirror:
            files = {name: digest_of(self._folder.path / name) for name in names}
            self._path.parent.mkdir(exist_ok=True)
            with contextlib.closing(JsonLines(self._path)) as log:
                log.append({"source": source, "row": row, "files": files})
