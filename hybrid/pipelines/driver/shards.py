"""A sink's files. Each input's ledger entry says which of their rows are its own, so that no row is there twice."""

import contextlib
import dataclasses
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.buckets import access
from hybrid.console import counted, say
from hybrid.errors import HybridError
from hybrid.files import file_digest, writing
from hybrid.pipelines.sink import Sink
from hybrid.runs import journal
from hybrid.runs.columnar import row_count
from hybrid.runs.folder import RunFolder
from hybrid.runs.ledger import Entry, Ledger, read_entries
from hybrid.runs.outputs import inside

SHARD_BYTES = 32 << 20
_SHARD = re.compile(r"part-(\d+)-[0-9a-f]{8}\.\w+")


@dataclass
class Rows:
    """One input's. They are staged until it is committed."""

    values: list[Any] = field(default_factory=list)
    size: int = 0
    problem: str | None = None
    spans: list[list[Any]] = field(default_factory=list)
    """As in `Entry.rows`."""
    files: dict[str, str] = field(default_factory=dict)
    staged: dict[str, Path] = field(default_factory=dict)

    def discard(self) -> None:
        for path in self.staged.values():
            path.unlink(missing_ok=True)
        self.values, self.spans, self.files, self.staged = [], [], {}, {}


class Shards:
    """If the run `starts_again`, the files of earlier ones are set aside at once."""

    def __init__(self, sink: Sink, folder: RunFolder, starts_again: bool) -> None:
        self._sink, self._folder = sink, folder
        place = inside(folder.path, sink.folder)
        found = {f"{sink.folder}/{file.name}": _SHARD.fullmatch(file.name) for file in access.entries(place)}
        self._old = [name for name, match in found.items() if match]
        self._next = max((int(match[1]) + 1 for match in found.values() if match), default=0)
        if starts_again:
            self._set_aside(self._old)
            self._old = []
        self._encoder = sink.format.encoder()
        self._new: list[str] = []
        self._staying: list[str] = []
        """Earlier files that the encoder has yet to hear of."""
        self._tag = uuid.uuid4().hex[:8]
        self._unclaimed: Counter[str] = Counter()
        self._current: set[str] = set()
        self._seen: set[str] = set()

    def claim(self, entry: Entry) -> None:
        """Its rows belong to this run, and those of any other version of its input do not."""
        if self._old:
            self._current.add(entry.id)
            self._seen.update([entry.named] if entry.named else ())
            for name, _, count, total in entry.rows or ():
                if name not in self._unclaimed and name not in self._new:
                    self._staying.append(name)
                self._unclaimed[name] = self._unclaimed.get(name, total) - count

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            advice = "give each column one type, and run again with --force"
            raise HybridError(f"the files of {self._sink.folder}/ do not go together ({error}): {advice}") from None

    def _adopt(self) -> None:
        with self._fitting():
            while self._staying:
                self._encoder.adopt(self._folder.path / self._staying.pop())

    def add(self, rows: Rows, values: Sequence[Any], size: int) -> None:
        if not rows.problem:
            rows.values += values
            rows.size += size
        if rows.size >= SHARD_BYTES:
            self.stage([rows])

    def stage(self, group: list[Rows]) -> None:
        """Write one file for all of these. Any whose values do not fit the format get a `problem`."""
        self._adopt()
        try:
            blocks = [self._encoder.encode([value for rows in group for value in rows.values])]
        except ValueError:
            blocks = [block for rows in group if (block := self._encode_alone(rows)) is not None]
        counts = [sum(1 if (count := row_count(value)) is None else count for value in rows.values) for rows in group]
        if total := sum(counts):
            name = f"{self._sink.folder}/part-{self._next:06}-{self._tag}{self._sink.format.suffix}"
            self._next += 1
            with self._fitting():
                staged, digest = self._write(blocks)
            self._new.append(name)
            self._folder.outputs.claim([name])
            start = 0
            for rows, count in zip(group, counts, strict=True):
                if count:
                    rows.spans.append([name, start, count, total])
                    rows.files[name], rows.staged[name] = digest, staged
                start += count
        for rows in group:
            rows.values, rows.size = [], 0

    def _encode_alone(self, rows: Rows) -> Any:
        try:
            return self._encoder.encode(rows.values)
        except ValueError as error:
            rows.problem = f"its rows cannot be written to {self._sink.folder}/: {error}"
            rows.discard()
            return None

    def _write(self, blocks: list[Any]) -> tuple[Path, str]:
        with writing(path := journal.staging_path(self._folder.path)):
            self._encoder.write(blocks, path)
        return path, file_digest(path)

    def sweep(self, ledger: Ledger, is_complete: bool) -> None:
        """Take out the rows that no input of this run has claimed, and give every file the same columns."""
        root = self._folder.path
        doubtful = {name for name in self._old if self._unclaimed.get(name, 1)}
        entries = self._kept_entries(doubtful, is_complete) if doubtful else []
        staying = {*self._old} - (doubtful - {name for entry in entries for name in entry.files})
        self._staying += sorted(staying)
        self._adopt()
        names = (name for name in (*staying, *self._new) if access.is_file(root / name))
        outdated = {name for name in names if self._encoder.is_outdated(root / name)}
        if not (affected := doubtful | outdated):
            return
        entries = entries if affected == doubtful else self._kept_entries(affected, is_complete)
        by_shard: dict[str, list[tuple[Entry, list[Any]]]] = {}
        for entry in entries:
            for span in entry.rows or ():
                by_shard.setdefault(span[0], []).append((entry, span))
        shrunk = [name for name in affected & by_shard.keys() if _lacks_rows([span for _, span in by_shard[name]])]
        self._set_aside(sorted(affected - by_shard.keys()), copies=sorted(shrunk))
        files = {name: self._rewrite(name, by_shard[name]) for name in {*shrunk, *(outdated & by_shard.keys())}}
        if files:
            changed = [entry for entry in entries if entry.files.keys() & files.keys()]
            journal.commit(root, ledger, files, changed)

    def _kept_entries(self, shards: set[str], is_complete: bool) -> list[Entry]:
        latest: dict[str, Entry] = {}
        for entry in read_entries(self._folder.path):
            latest.pop(entry.id, None)
            if entry.files.keys() & shards:
                latest[entry.id] = entry
        digests = {name: access.digest_of(self._folder.path / name) for name in shards}

        def is_kept(entry: Entry) -> bool:
            is_current = not self._old or entry.id in self._current
            is_intact = all(digests.get(name) == entry.files[name] for name in entry.files.keys() & shards)
            return is_intact and (is_current or not (is_complete or entry.named in self._seen))

        return [dataclasses.replace(entry) for entry in latest.values() if is_kept(entry)]

    def _rewrite(self, name: str, owners: list[tuple[Entry, list[Any]]]) -> Path:
        owners.sort(key=lambda owner: owner[1][1])
        spans = [(span[1], span[2]) for _, span in owners]
        with self._fitting():
            staged, digest = self._write([self._encoder.read(access.here(self._folder.path / name), spans)])
        start, total = 0, sum(count for _, count in spans)
        for entry, span in owners:
            entry.files[name], span[1], span[3] = digest, start, total
            start += span[2]
        return staged

    def _set_aside(self, names: Sequence[str], copies: Sequence[str] = ()) -> None:
        for name in (*names, *copies):
            with writing(place := self._folder.outputs.free_place(name)):
                access.copy(self._folder.path / name, place, keep=name in copies)
        if names or copies:
            files = counted(len(names) + len(copies), "file")
            say(f"{files} in {self._sink.folder}/ had rows that this run does not give; see {self._folder.path}/kept")


def _lacks_rows(spans: list[list[Any]]) -> bool:
    return bool(sum(span[2] for span in spans) < spans[0][3])
