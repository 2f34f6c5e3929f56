"""A run folder in a bucket as its last commit left it. A file is downloaded when it is asked for."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hybrid.buckets.bucket import Bucket, BucketError
from hybrid.buckets.commits import COMMITS, HEARTBEAT, UPLOADS, Record, Upload
from hybrid.files import file_digest, writing

Stamp = tuple[int, int, int]


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(slots=True)
class Object:
    digest: str | None = None
    """None until it is read, for a file that no run is known to have written."""
    upload: Upload | None = None
    """Where its content is, until it is published."""


class View:
    """`path` is an empty folder for the copies. `records` are the log's, and `modified` is the last one's date."""

    def __init__(self, bucket: Bucket, path: Path, records: Sequence[Record], modified: float) -> None:
        self.bucket, self.path, self._modified = bucket, path, modified
        # The driver's loop reads files while the writer's thread commits.
        self._lock = threading.RLock()
        self._objects: dict[str, Object] = {}
        self._children: defaultdict[str, set[str]] = defaultdict(set)
        self._appended: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._copies: dict[str, Stamp] = {}
        """The local files that equal the bucket's."""
        self._used: dict[str, float] = {}
        """When a file or its folder was last asked for. One that never was is the user's own, and stays."""
        self._versions: dict[str, str] = {}
        """Of each object in its place."""
        self._leftovers: list[str] = []
        digests: dict[str, tuple[str, str]] = {}
        for record in records:
            digests |= record.digests
            for name in (*record.uploads, *record.removed):
                self._appended.pop(name, None)
            for name, piece in record.appended.items():
                self._appended[name].append(piece)
        for name, stat in bucket.listing().items():
            if name.startswith(f"{UPLOADS}/"):
                self._leftovers.append(name)
            elif not name.startswith((f"{COMMITS}/", HEARTBEAT)):
                self._versions[name] = stat.version
                version, digest = digests.get(name, (None, None))
                self._add(name, Object(digest if version == stat.version else None))
        for last in records[-1:]:
            self._include(last)

    def _include(self, last: Record) -> None:
        """Its run may not have finished publishing it."""
        unpublished = set(self._leftovers)
        for name, upload in last.uploads.items():
            if f"{UPLOADS}/{upload.name}" in unpublished:
                self._add(name, Object(digest=upload.digest, upload=upload))
        for name in last.removed:
            self._objects.pop(name, None)

    def _add(self, name: str, found: Object) -> None:
        self._objects[name] = found
        while name:
            name, _, child = name.rpartition("/")
            self._children[name].add(child)

    def touch(self, name: str) -> None:
        with self._lock:
            self._used[name] = self._used[name.rpartition("/")[0]] = time.monotonic()

    def has(self, name: str) -> bool:
        return name in self._objects or (self.path / name).is_file()

    def entries(self, folder: str) -> set[str]:
        with self._lock:
            names = {child: f"{folder}/{child}".lstrip("/") for child in self._children.get(folder, ())}
            return {child for child, name in names.items() if name in self._objects or self.entries(name)}

    def _places(self, name: str) -> list[str]:
        """An upload is deleted only once it is in its place."""
        if not (found := self._objects.get(name)):
            return []
        return [f"{UPLOADS}/{upload.name}", name] if (upload := found.upload) else [name]

    def fetch(self, name: str) -> None:
        path = self.path / name
        with self._lock:
            self.touch(name)
            if path.exists() or not (places := self._places(name)):
                return
        if not (partial := next(filter(None, (self.bucket.download(place, path) for place in places)), None)):
            return
        with writing(path), self._lock:
            if pieces := self._appended.get(name):
                with partial.open("r+b") as file:
                    file.seek(min(pieces[0][0], partial.stat().st_size))
                    file.truncate()
                    file.writelines(text.encode("latin-1") for _, text in pieces)
                os.utime(partial, (self._modified, self._modified))
            if path.exists() or name not in self._objects:
                partial.unlink()
            else:
                self._copies[name] = stamp(partial.replace(path).stat())

    def digest(self, name: str) -> str | None:
        with self._lock:
            self.touch(name)
            found, was_absent = self._objects.get(name), not (self.path / name).exists()
        if was_absent and found and found.digest:
            return found.digest
        self.fetch(name)
        digest = file_digest(self.path / name) if (self.path / name).is_file() else None
        if was_absent and found:
            found.digest = digest
        return digest

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[IO[bytes]]:
        if (found := self._objects.get(name)) and found.upload:
            self.fetch(name)
        with (self.path / name).open("rb") if (self.path / name).exists() else self.bucket.opened(name) as file:
            yield file

    def remove(self, name: str) -> None:
        raise BucketError(f"{self.bucket.url} is open only for reading")
