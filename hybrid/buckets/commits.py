"""The log of a run folder in a bucket: numbered records, each of which can be created only once.

A bucket can neither append, rename nor lock. So files are first uploaded under names of their own, and one record lists
them, with the lines that the ledger and the events have gained. Once that record exists the commit has happened, and
whoever opens the folder next finishes it. Two drivers cannot both create the next record, so at most one goes on.
"""

import gzip
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.buckets.bucket import Bucket, BucketError, each

FORMAT_VERSION = 1
COMMITS, UPLOADS, HEARTBEAT = ".hybrid/commits", ".hybrid/uploads", ".hybrid/heartbeat"

_READ_AT_ONCE = 32


class Fenced(BucketError):
    """Another run has written to the log."""


@dataclass(frozen=True)
class Upload:
    """A file's content, in `UPLOADS`."""

    name: str
    digest: str


def upload(url: str, data: bytes, digest: str) -> Upload:
    """From any machine, for the driver of the run at `url` to commit."""
    Bucket(url).write(f"{UPLOADS}/{(name := os.urandom(16).hex())}", data)
    return Upload(name, digest)


@dataclass
class Record:
    owner: str
    uploads: dict[str, Upload] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    appended: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Text for the end of a file, and the size that the file had."""
    digests: dict[str, tuple[str, str]] = field(default_factory=dict)
    """A version of an object, and its SHA-256. With these, a resumed run checks its files by listing them."""
    is_base: bool = False
    """It has every digest, and each file is whole in its place. No earlier record is needed."""
    is_closed: bool = False

    def to_bytes(self) -> bytes:
        text = json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, default=vars, separators=(",", ":"))
        return gzip.compress(text.encode(), compresslevel=1, mtime=0)

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> "Record":
        try:
            fields = json.loads(gzip.decompress(data))
            if fields.pop("format_version") > FORMAT_VERSION:
                raise BucketError(f"{place} is from a later release; upgrade hybrid")
            record = cls(**fields | {"uploads": {name: Upload(**one) for name, one in fields["uploads"].items()}})
            for name in (
                *record.uploads,
                *record.removed,
                *record.appended,
                *(u.name for u in record.uploads.values()),
            ):
                if {"", ".", ".."} & {*name.split("/")}:
                    raise ValueError(f"it names {name!r}")
        except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError, AttributeError) as error:
            raise BucketError(f"{place} is damaged ({error}); put back a copy, or choose another folder") from None
        return record


class CommitLog:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._number = 0
        self.modified = 0.0
        """When the last record that was read had been written."""

    def _numbers(self) -> dict[int, float]:
        listing = self._bucket.listing(COMMITS)
        return dict(sorted((int(name), stat.modified) for name, stat in listing.items() if name.isdecimal()))

    def read(self) -> list[Record]:
        """From the last base on."""
        while True:
            numbers = self._numbers()
            self._number = max(numbers, default=0)
            self.modified = numbers.get(self._number, 0.0)
            # A live run may write a base, and delete what came before it, at any moment.
            if (records := self._back_to_base(list(numbers))) is not None:
                return records

    def _back_to_base(self, numbers: list[int]) -> list[Record] | None:
        records: list[Record] = []
        while numbers:
            names = [_name(numbers.pop()) for _ in range(min(len(numbers), _READ_AT_ONCE if records else 1))]
            for name, data in zip(names, each(self._bucket.read, names), strict=True):
                if data is None:
                    return None
                records.append(Record.from_bytes(data, f"{self._bucket.url}/{name}"))
                if records[-1].is_base:
                    return records[::-1]
        return records[::-1]

    def append(self, record: Record) -> None:
        """After the last record that was read or appended. Raises `Fenced` if that is no longer the last."""
        name, data = _name(self._number + 1), record.to_bytes()
        # A request whose answer was lost is sent again, and then finds its own record.
        is_ours = self._bucket.create(name, data) or self._bucket.read(name) == data
        # The number may be free because another run has deleted its old records.
        if not is_ours or max(numbers := self._numbers(), default=0) != self._number + 1:
            raise Fenced(f"{self._bucket.url}: another run has taken over this folder, or it was deleted")
        self._number += 1
        if record.is_base:
            each(self._bucket.delete, map(_name, list(numbers)[:-1]))


def check_exclusive(bucket: Bucket, owner: str) -> None:
    """Some stores, and some versions of their clients, overwrite an object when they are told only to create it."""
    name = f"{UPLOADS}/{owner}"
    bucket.write(name, b"first")
    overwrites = bucket.create(name, b"second")
    bucket.delete(name)
    if overwrites:
        raise BucketError(f"{bucket.url}: this store has no conditional writes, so two runs could spoil one folder")


def is_whole_copy(folder: Path) -> bool:
    """Whether a folder that was downloaded from a bucket has each file whole in its place."""
    last = max((folder / COMMITS).iterdir(), default=None)
    return not last or Record.from_bytes(last.read_bytes(), str(last)).is_closed


def _name(number: int) -> str:
    return f"{COMMITS}/{number:012}"
