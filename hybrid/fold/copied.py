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

    def find(self, source: object) -> dict[str, Any] | None:
        """The row that was made of `source`, if its files are still as they were written."""
        record = self._records.get(content_id([VERSION, source])) if self._records else None
        if not record or any(digest_of(self._folder.path / name) != mark for name, mark in record["files"].items()):
            return None
        self._folder.outputs.claim(record["files"])
        return dict(record["row"])

    def add(self, source: object, row: dict[str, Any], names: Iterable[str]) -> None:
        if self._folder.mirror:
            files = {name: digest_of(self._folder.path / name) for name in names}
            self._path.parent.mkdir(exist_ok=True)
            with contextlib.closing(JsonLines(self._path)) as log:
                log.append({"source": content_id([VERSION, source]), "row": row, "files": files})
