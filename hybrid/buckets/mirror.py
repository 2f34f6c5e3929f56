"""A run's working copy, and the commits that carry its changes to the bucket.

A new or changed file is found by looking through the working copy. A missing one means nothing, since files are
downloaded only when they are needed, and dropped again. So removals are told to `remove`.
"""

import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from hybrid.buckets.bucket import Bucket, BucketError, each
from hybrid.buckets.commits import UPLOADS, CommitLog, Record, Upload
from hybrid.buckets.view import Object, View, stamp
from hybrid.console import say
from hybrid.files import PARTIAL_PREFIX, SOFT_SUFFIX

LOGS = ("ledger.jsonl", "events.jsonl", "written.jsonl", ".hybrid/copied.jsonl")
"""They only grow, so a commit carries their new lines."""
# These change in place, and no ledger entry counts on them. Each is sent again after as long as this rate would take.
_UNHURRIED, _UNHURRIED_RATE, _UNHURRIED_SECONDS = ("logs/", "tensorboard/", ".hybrid/cache-"), 1e6, 10.0
_NEVER_SENT = (".lock", f".lock{SOFT_SUFFIX}", ".hybrid/commit.json")
_OURS = (*LOGS, "report.html")
_DROPPED_AFTER_SECONDS = 60.0
_RECORDS_IN_A_BASE, _LOG_BYTES_FOR_A_RECORD = 256, 256 << 10


class Mirror(View):
    """For the run that has just appended an empty record to `log`, after `records`."""

    def __init__(self, bucket: Bucket, path: Path, log: CommitLog, records: list[Record], owner: str) -> None:
        super().__init__(bucket, path, records, log.modified)
        self._log, self._owner, self._since_base = log, owner, len(records)
        self._next = Record(owner)
        self._sent: dict[str, float] = {}
        self._committed = self._scan_seconds = 0.0
        self.error: BaseException | None = None
        """After a commit has failed, nobody knows how much of it happened, and no other is tried."""

    def roll_forward(self, last: Record) -> None:
        uploads = {name: found.upload for name, found in self._objects.items() if found.upload}
        self._publish(Record(self._owner, uploads, last.removed))
        each(self.bucket.delete, set(self._leftovers) - {f"{UPLOADS}/{upload.name}" for upload in uploads.values()})

    def adopt(self, name: str, upload: Upload) -> None:
        """The next commit publishes a file that is in the bucket already."""
        with self._lock:
            self.remove(name)
            self._stage(name, upload)

    def _stage(self, name: str, upload: Upload) -> None:
        self._add(name, Object(digest=upload.digest, upload=upload))
        self._next.uploads[name] = upload

    def remove(self, name: str) -> None:
        with self._lock:
            (self.path / name).unlink(missing_ok=True)
            self._copies.pop(name, None)
            self._next.uploads.pop(name, None)
            if self._objects.pop(name, None):
                self._next.removed.append(name)

    def copy(self, name: str, to: str) -> None:
        """Of a file that has no local copy."""
        upload = Upload(uuid.uuid4().hex, self.digest(name) or "")
        if not any(self.bucket.copy(place, f"{UPLOADS}/{upload.name}") for place in self._places(name)):
            raise BucketError(f"{self.path / name} was deleted during the run")
        self.adopt(to, upload)

    def is_due(self, seconds: float) -> bool:
        return time.monotonic() - self._committed >= max(seconds, 10 * self._scan_seconds)

    def commit(self, is_last: bool = False) -> None:
        """Call it when the working copy could be resumed from, and while nothing changes its ledger or its state."""
        if self.error:
            raise self.error
        try:
            logged = sum(self._copies[name][1] for name in LOGS if name in self._copies)
            is_base = is_last or self._since_base > max(_RECORDS_IN_A_BASE, logged / _LOG_BYTES_FOR_A_RECORD)
            self._commit(is_base, is_last)
            if is_base:
                self._write_base(is_last)
        except BaseException as error:
            self.error = error
            raise
        self._committed = time.monotonic()

    def _commit(self, is_base: bool, is_last: bool) -> None:
        began = time.monotonic()
        changed = [name for name in self._changed(is_last) if name not in LOGS]
        self._scan_seconds = time.monotonic() - began
        each(self._upload, changed)
        # After the files, since `written.jsonl` must know each of them.
        each(lambda name: self._send_log(name, is_base), LOGS)
        with self._lock:
            record = self._next
            record.removed = sorted({*record.removed} - record.uploads.keys())
            if not (record.uploads or record.removed or record.appended):
                return
            self._next = Record(self._owner)
        self._keep_edits(record)
        self._log.append(record)
        self._since_base += 1
        self._publish(record)

    def _keep_edits(self, record: Record) -> None:
        """Of the objects that it replaces or removes, those that somebody has changed during this run."""
        names = [name for name in (*record.uploads, *record.removed) if name in self._versions and name not in _OURS]
        for name, stat in zip(names, each(self.bucket.stat, names), strict=True):
            upload = Upload(uuid.uuid4().hex, digest="")
            if stat and stat.version != self._versions[name] and self.bucket.copy(name, f"{UPLOADS}/{upload.name}"):
                with self._lock:
                    place = next(p for n in itertools.count(1) if not self.has(p := f"kept/{n}/{name}"))
                    self._add(place, Object(upload=upload))
                record.uploads[place] = upload
                say(f"warning: {self.path / name} may have been edited, so it is kept as {self.path / place}")

    def _changed(self, is_last: bool) -> Iterator[str]:
        now, open_files = time.monotonic(), {file.path for file in psutil.Process().open_files()}
        for folder, _, files in os.walk(self.path):
            prefix = f"{folder}/".removeprefix(f"{self.path}/")
            for file in () if prefix == ".hybrid/staged/" else files:
                if file.startswith(PARTIAL_PREFIX) or (name := prefix + file) in _NEVER_SENT:
                    continue
                with contextlib.suppress(FileNotFoundError), self._lock:
                    found = stamp(os.stat(f"{folder}/{file}"))  # noqa: PTH116
                    if found == self._copies.get(name):
                        self._drop_if_unused(name, now, open_files)
                        continue
                    pause = max(_UNHURRIED_SECONDS, found[1] / _UNHURRIED_RATE) * name.startswith(_UNHURRIED)
                    if not is_last and now < self._sent.get(name, -pause) + pause:
                        continue
                yield name

    def _drop_if_unused(self, name: str, now: float, open_files: set[str]) -> None:
        """So that this machine's disk need not hold the run."""
        is_kept = (
            "/" not in name or name.startswith((*_UNHURRIED, *LOGS, "state/")) or f"{self.path}/{name}" in open_files
        )
        if not is_kept and now - self._used.get(name, now) > _DROPPED_AFTER_SECONDS:
            (self.path / name).unlink()
            del self._copies[name], self._used[name]
            self._sent.pop(name, None)
            # A folder for each input would slow every search for changes.
            if "/" in (folder := name.rpartition("/")[0]) and now - self._used[folder] > _DROPPED_AFTER_SECONDS:
                with contextlib.suppress(OSError):
                    (self.path / folder).rmdir()

    def _upload(self, name: str, size: int | None = None) -> None:
        try:
            file = (self.path / name).open("rb")
        except FileNotFoundError:
            return
        with file:
            status, place = os.fstat(file.fileno()), uuid.uuid4().hex
            size = status.st_size if size is None else size
            upload = Upload(place, self.bucket.upload(f"{UPLOADS}/{place}", file, size))
        with self._lock:
            # It may have been removed meanwhile.
            if (self.path / name).exists():
                self._stage(name, upload)
                self._copies[name], self._sent[name] = (status.st_ino, size, status.st_mtime_ns), time.monotonic()

    def _send_log(self, name: str, is_base: bool) -> None:
        if is_base and name in self._appended:
            self.fetch(name)
        # One that came from elsewhere may have ended within a line, which opening it has removed.
        start = self._copies[name][1] if name in self._copies and self._objects[name].digest else 0
        if not start and not (self.path / name).exists():
            return
        try:
            with (self.path / name).open("rb") as file:
                file.seek(start)
                new = file.read()
        except FileNotFoundError:
            raise BucketError(f"the working copy of {self.path} was deleted; run the same command again") from None
        new = new[: new.rfind(b"\n") + 1]
        if (not start and (new or name not in self._objects)) or (is_base and (new or name in self._appended)):
            self._upload(name, start + len(new))
            self._appended.pop(name, None)
        elif new:
            with self._lock:
                self._next.appended[name] = start, new.decode("latin-1")
                self._copies[name] = 0, start + len(new), 0
                # Only that there is some is needed from here on, since the local file is never dropped.
                self._appended[name] = []

    def _publish(self, record: Record) -> None:
        def publish(name: str) -> None:
            upload = record.uploads[name]
            if not self.bucket.copy(f"{UPLOADS}/{upload.name}", name) or not (stat := self.bucket.stat(name)):
                raise BucketError(f"{self.bucket.url}: another run has taken over this folder, or it was deleted")
            with self._lock:
                self._versions[name] = stat.version
                if (found := self._objects.get(name)) and found.upload == upload:
                    found.upload = None
                    self._next.digests[name] = stat.version, upload.digest

        each(publish, record.uploads)
        each(self.bucket.delete, [*record.removed, *(f"{UPLOADS}/{one.name}" for one in record.uploads.values())])

    def _write_base(self, is_closed: bool) -> None:
        with self._lock:
            digests = {
                name: (self._versions[name], found.digest)
                for name, found in self._objects.items()
                if found.digest and not found.upload
            }
        # What workers uploaded for results that were not used. The record then proves that they are no other run's.
        unused = [f"{UPLOADS}/{name}" for name in (self.bucket.listing(UPLOADS) if is_closed else ())]
        self._log.append(Record(self._owner, digests=digests, is_base=True, is_closed=is_closed))
        each(self.bucket.delete, unused)
        self._since_base = 0
