"""A large FASTA database, decompressed and parsed once into partitions in the cache. A shard is some of them.

The first worker on a node that needs them writes them, and the others wait. Records are dealt to partitions at random,
so shards cost the same and hold equal shares of any family, however the file is sorted.
"""

import contextlib
import json
import os
import random
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.cache import cache_folder, private_cache_folder
from hybrid.errors import HybridError, UsageError
from hybrid.files import lock_file, write_atomically
from hybrid.fold.search.database import CHUNK_CHARACTERS, Chunk, read_chunks, text_bytes
from hybrid.fold.store import database_digest

FORMAT_VERSION = 1
PARTITION_BYTES = 2_000_000
MAX_PARTITIONS = 512

_CHUNKS_PER_SAVE = 4
_STATE = "state.json"


@dataclass(frozen=True)
class Shard:
    """Partitions `index`, `index + count`, … of the database with this digest."""

    database: str
    index: int = 0
    count: int = 1


@dataclass
class _State:
    """How far the parsing has come. Each partition has a header's line and a line of residues for each record."""

    sizes: list[int]
    checksums: list[int]
    chunks: int = 0
    is_complete: bool = False
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    """What is wrong with the file. Here and in `warnings`, a NUL stands for its path, since copies share this."""


@dataclass(frozen=True)
class Fasta:
    path: Path
    digest: str
    size: int
    """Of the file."""

    @property
    def partitions(self) -> int:
        """A power of two. With one, the file is small enough to be read as it is."""
        return min(MAX_PARTITIONS, 1 << (max(1, self.size // PARTITION_BYTES).bit_length() - 1))

    @property
    def folder(self) -> Path:
        return cache_folder("databases") / f"{self.digest[:32]}-{self.partitions}-v{FORMAT_VERSION}"

    @property
    def is_parsed(self) -> bool:
        return self.partitions == 1 or self._saved().is_complete

    def shards(self, least: float) -> list[Shard]:
        """At least this many, if there are enough partitions. A power of two makes them equal."""
        count = 1
        while count < min(least, self.partitions):
            count *= 2
        return [Shard(self.digest, index, count) for index in range(count)]

    def read(self, shard: Shard, warn: Callable[[str], None]) -> Iterator[Chunk]:
        """Raises UsageError for a fault of the file's, and HybridError for one of the cache's."""
        if self.partitions == 1:
            yield from read_chunks(self.path, warn)
            return
        numbers = range(shard.index, self.partitions, shard.count)
        state = self._prepare(numbers)
        if state.error:
            raise UsageError(state.error.replace("\0", str(self.path)))
        for warning in state.warnings:
            warn(warning.replace("\0", str(self.path)))
        for number in numbers:
            yield from _read_partition(self.folder / str(number), state.checksums[number])

    def _saved(self) -> _State:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return _State(**json.loads((self.folder / _STATE).read_bytes()))
        return self._unstarted()

    def _unstarted(self) -> _State:
        return _State([0] * self.partitions, [0] * self.partitions)

    def _holds(self, state: _State, numbers: range) -> bool:
        """`hybrid clean` may have removed some files, or a crash of the machine cut them short."""
        with contextlib.suppress(OSError):
            return all((self.folder / str(number)).stat().st_size >= state.sizes[number] for number in numbers)
        return False

    def _prepare(self, numbers: range) -> _State:
        if (state := self._saved()).is_complete and self._holds(state, numbers):
            return state
        try:
            private_cache_folder("databases")
            self.folder.mkdir(exist_ok=True)
            with lock_file(self.folder / "lock", wait=True):
                state = self._saved()
                if not (state.error or self._holds(state, range(self.partitions))):
                    state = self._unstarted()
                    self._save(state)
                if not (state.is_complete or state.error):
                    self._parse(state)
                return state
        except OSError as error:
            raise HybridError(self._no_room(str(error.strerror))) from None

    def _no_room(self, cause: str) -> str:
        return (
            f"cannot parse {self.path} into {self.folder.parent}: {cause}; it takes about "
            f"{text_bytes(self.path) / 1e9:,.2f} GB, so make room or set HYBRID_CACHE to a folder on a larger disk"
        )

    def _parse(self, state: _State) -> None:
        """Go on from the last save."""
        for number, size in enumerate(state.sizes):
            (self.folder / str(number)).touch()
            os.truncate(self.folder / str(number), size)
        if (free := shutil.disk_usage(self.folder).free) < self.size / 2 - sum(state.sizes):
            raise HybridError(self._no_room(f"only {free / 1e9:,.2f} GB are free"))

        def note(warning: str) -> None:
            state.warnings.append(warning.replace(str(self.path), "\0"))

        lines: list[list[str]] = [[] for _ in state.sizes]
        try:
            for chunk in read_chunks(self.path, note, CHUNK_CHARACTERS, state.chunks):
                for partition, record in zip(
                    random.Random(state.chunks).choices(lines, k=len(chunk)), chunk, strict=True
                ):
                    partition += record
                state.chunks += 1
                if state.chunks % _CHUNKS_PER_SAVE == 0:
                    self._append(state, lines)
        except UsageError as error:
            state.error = str(error).replace(str(self.path), "\0")
        # Reading it again also tells a damaged file from a disk that failed for a while.
        if database_digest(self.path) != self.digest:
            (self.folder / _STATE).unlink()
            raise UsageError(f"{self.path} has changed during the run; run the same command again")
        state.is_complete = not state.error
        self._append(state, lines)

    def _append(self, state: _State, lines: list[list[str]]) -> None:
        for number, partition in enumerate(lines):
            data = "\n".join([*partition, ""]).encode()
            with (self.folder / str(number)).open("ab") as file:
                file.write(data)
            state.sizes[number] += len(data)
            state.checksums[number] = zlib.crc32(data, state.checksums[number])
            partition.clear()
        self._save(state)

    def _save(self, state: _State) -> None:
        write_atomically(self.folder / _STATE, json.dumps(vars(state)))


def _read_partition(path: Path, checksum: int) -> Iterator[Chunk]:
    """A damaged one is removed, so that the next try parses the database again."""
    with path.open("rb") as file:
        # A stray byte could stop the search before the end of the file, so the check comes first.
        seen = 0
        while data := file.read(CHUNK_CHARACTERS):
            seen = zlib.crc32(data, seen)
        if seen != checksum:
            path.unlink(missing_ok=True)
            raise HybridError(f"{path} was damaged, and has been removed; run the same command again")
        file.seek(0)
        while data := file.read(CHUNK_CHARACTERS):
            data += file.readline()
            lines = (data + file.readline() if data.count(b"\n") % 2 else data).decode().split("\n")
            yield list(zip(lines[:-1:2], lines[1::2], strict=True))
