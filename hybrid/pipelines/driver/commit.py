"""Making results durable, in the writer's thread. An input is reported only after its group has ended."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hybrid.buckets.access import here
from hybrid.buckets.commits import Upload
from hybrid.console import say
from hybrid.files import sync_files, writing
from hybrid.pipelines.driver.cache import Cache
from hybrid.pipelines.driver.resume import Lookup, Resume
from hybrid.pipelines.driver.shards import SHARD_BYTES, Rows, Shards
from hybrid.pipelines.scheduler.messages import Fault, ReplicaId, Resolved, RowFault
from hybrid.pipelines.worker.serialization import Serialized
from hybrid.runs import journal
from hybrid.runs.folder import RunFolder, default_folder, state_name
from hybrid.runs.ledger import Entry
from hybrid.runs.outputs import inside
from hybrid.runs.values import StoredValues

_SYNC_SECONDS = 1.0
# Between commits to a bucket: while results wait for one, and otherwise.
_UPLOAD_SECONDS, _IDLE_UPLOAD_SECONDS = 1.0, 5.0
# A shard is written when it is full, or after a tenth of the run so far, within these bounds.
_SHARD_SECONDS = 5.0, 300.0
_MOST_WAITING = 20_000
_LONGEST_LOG = 16 << 20


class Values(NamedTuple):
    """For a stream's reader. With no `values`, the input starts again."""

    of: int | None
    values: list[Any] | None
    size: int = 0
    is_last: bool = False


@dataclass(slots=True)
class Done:
    """An input, from its first result until it is reported."""

    name: str
    lookup: Lookup | None
    resolved: Resolved | None = None
    values: list[Any] = field(default_factory=list)
    stored: StoredValues | None = None
    rows: Rows | None = None
    bad_rows: list[tuple[str, RowFault]] = field(default_factory=list)
    """Each with its place in the input, in words."""
    warning: str | None = None


class Committer:
    def __init__(
        self, name: str, folder: RunFolder | None, resume: Resume | None, shards: Shards | None, cache: Cache | None
    ) -> None:
        self._name, self._folder, self._resume, self._shards, self._cache = name, folder, resume, shards, cache
        self.is_streaming = False
        self.ready: deque[Done | Values] = deque()
        """For the loop to take."""
        self.spare: RunFolder | None = None
        """For the files of a run that was given no folder."""
        self._group: list[Done | Values] = []
        self._unsent: list[Done | Values] = []
        """On this machine's disk, but not yet in the bucket."""
        self._waiting: list[Done] = []
        """Inputs whose rows wait for a shard to fill."""
        self._waiting_bytes = 0
        self._cached: list[tuple[str, str, bytes]] = []
        self._has_failed = self._is_finished = False
        self._began = self._synced = self._waiting_since = time.monotonic()

    def write(self, contents: Mapping[str, bytes | Upload]) -> None:
        if not (folder := self._folder or self.spare):
            folder = self.spare = RunFolder.open(default_folder(self._name), self._name)
            say(f"the run was given no `out`, so the stages' files go to {folder.path}")
        had_failed, self._has_failed = self._has_failed, True
        for name, data in contents.items():
            if isinstance(data, Upload):
                folder.adopt(name, data)
            else:
                folder.outputs.write_artifact(name, data)
        self._has_failed = had_failed

    def save_state(self, stage: str, state: bytes) -> None:
        if self._folder:
            self._folder.write_own(state_name(stage), state)

    def cache(self, stage: str, results: Mapping[str, bytes]) -> None:
        self._cached += ((stage, item, result) for item, result in results.items() if self._cache)

    def log(self, replica: ReplicaId, text: str) -> None:
        if self._folder:
            with writing(path := inside(self._folder.path, f"logs/{replica.stage}-{replica.number}.log")):
                path.parent.mkdir(exist_ok=True)
                if here(path).exists() and path.stat().st_size > _LONGEST_LOG:
                    path.replace(f"{path}.old")
                with path.open("a", encoding="utf-8") as file:
                    file.write(text)

    def emit(self, index: int | None, done: Done, payloads: Sequence[Serialized], is_last: bool = False) -> None:
        had_failed, self._has_failed = self._has_failed, True
        values, size = [payload.deserialize(writable=True) for payload in payloads], sum(one.size for one in payloads)
        if self._shards:
            done.rows = done.rows or Rows()
            self._shards.add(done.rows, values, size)
        else:
            if self._folder and done.lookup:
                done.stored = done.stored or StoredValues(self._folder.path)
                done.stored.add(values, size)
            if self.is_streaming:
                self._group.append(Values(index, values, size, is_last))
            else:
                done.values += values
        self._has_failed = had_failed

    def withdraw(self, index: int, done: Done) -> None:
        _discard(done)
        self._group += [Values(index, None)] * self.is_streaming

    def resolve(self, done: Done) -> None:
        self._collect(done)
        if done.rows:
            self._waiting_since = self._waiting_since if self._waiting else time.monotonic()
            self._waiting.append(done)
            self._waiting_bytes += done.rows.size
            if done.rows.staged or self._waiting_bytes >= SHARD_BYTES or len(self._waiting) >= _MOST_WAITING:
                self.commit()
        elif not self._has_failed:
            if self._resume and (entry := self._entry(done)):
                self._resume.ledger.add(entry)
                if self._shards:
                    self._shards.claim(entry)
            self._group.append(done)

    def checkpoint(self, inputs: list[Done], states: Mapping[str, bytes]) -> None:
        for done in inputs:
            self._collect(done)
        self._waiting += inputs
        self.commit(states)

    def _collect(self, done: Done) -> None:
        resolved = done.resolved
        assert resolved
        if resolved.fault or (self._shards and not resolved.is_counted and not _is_final(resolved)):
            _discard(done)
        elif resolved.values:
            self.emit(resolved.index, done, resolved.values)
        resolved.values = ()

    def commit(self, states: Mapping[str, bytes] | None = None) -> None:
        """Publish the waiting inputs together with their rows and with `states`."""
        inputs, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if self._has_failed:
            # An input may lack a file that could not be written, so the next run has to do them all again.
            return
        if self._folder and self._resume and (inputs or states):
            self._has_failed = True
            files = self._stage(self._folder.path, inputs, states or {})
            entries = [entry for done in inputs if (entry := self._entry(done))]
            self._sync()
            journal.commit(self._folder.path, self._resume.ledger, files, entries)
            for entry in entries if self._shards else ():
                self._shards.claim(entry)  # type: ignore[union-attr]
            self._has_failed = False
        self._group += inputs

    def _stage(self, folder: Path, inputs: list[Done], states: Mapping[str, bytes]) -> dict[str, Path]:
        files: dict[str, Path] = {}
        if self._shards:
            self._shards.stage([done.rows for done in inputs if done.rows])
        for done in inputs:
            if done.rows and done.rows.problem and done.resolved:
                done.resolved.status, done.resolved.fault = "failed", Fault(done.rows.problem)
            files |= done.rows.staged if done.rows else {}
        for stage, state in states.items():
            with writing(path := journal.staging_path(folder)):
                path.write_bytes(state)
            files[state_name(stage)] = path
        return files

    def _entry(self, done: Done) -> Entry | None:
        resolved, stored = done.resolved, done.stored
        assert resolved
        if not (self._resume and self._folder and done.lookup and (resolved.is_counted or _is_final(resolved))):
            _discard_stored(done)
            return None
        if stored and stored.problem:
            then = "will not have some results" if resolved.is_counted else "will do some inputs again"
            done.warning = f"a resumed run {then}, because {stored.problem}"
            if not resolved.is_counted:
                return None
        # A row that raised may pass next time. One that was refused would only be refused again.
        may_mend = any(bad.fault.traceback for bad in resolved.bad_rows)
        results = stored.publish(done.lookup.id) if stored else {}
        self._folder.outputs.claim(results)
        return self._resume.entry(
            done.lookup,
            status="partial" if may_mend and not resolved.is_counted else resolved.status,
            bad_rows=[[place, bad.stage, bad.fault.message] for place, bad in done.bad_rows] or None,
            values=None if results else stored.inline if stored else [],
            files={**resolved.files, **results, **(done.rows.files if done.rows else {})},
            stage=resolved.stage,
            seconds=resolved.seconds,
            results=next(iter(results), None),
            rows=done.rows.spans if done.rows else None,
            is_counted=resolved.is_counted or None,
            error=resolved.fault.message if resolved.fault else None,
        )

    def _sync(self) -> None:
        if folder := self._folder or self.spare:
            sync_files(folder.outputs.take_unsynced())

    def end_group(self) -> None:
        now = time.monotonic()
        patience = min(max(_SHARD_SECONDS[0], (now - self._began) / 10), _SHARD_SECONDS[1])
        if self._waiting and now - self._waiting_since >= patience:
            self.commit()
        group, self._group = self._group, []
        if self._cache and self._cached:
            cached, self._cached = self._cached, []
            self._cache.add(cached)
        self._sync()
        if self._resume:
            self._resume.ledger.flush(durably=(is_due := now - self._synced >= _SYNC_SECONDS))
            self._synced = now if is_due else self._synced
        self._unsent += group
        if self._send():
            self.ready += self._unsent
            self._unsent = []

    def _send(self) -> bool:
        """Whether all that has ended so far is in the bucket, if the folder is in one."""
        if not (self._folder and (mirror := self._folder.mirror)):
            return True
        pause = _UPLOAD_SECONDS if self._unsent else _IDLE_UPLOAD_SECONDS
        # After a failure, a local commit may be half done. Closing the folder finishes it, and sends it.
        if self._has_failed or not (mirror.is_due(pause) or (self._is_finished and self._unsent)):
            return False
        mirror.commit()
        return True

    def finish(self, is_complete: bool) -> None:
        self._is_finished = True
        self.commit()
        if self._shards and self._resume and not self._has_failed:
            self._resume.ledger.flush(durably=False)
            self._shards.sweep(self._resume.ledger, is_complete)


def _is_final(resolved: Resolved) -> bool:
    return not (resolved.fault or resolved.status == "dropped" or resolved.cut_short)


def _discard_stored(done: Done) -> None:
    if done.stored:
        done.stored.discard()


def _discard(done: Done) -> None:
    _discard_stored(done)
    if done.rows:
        done.rows.discard()
    done.values, done.stored, done.rows = [], None, None
