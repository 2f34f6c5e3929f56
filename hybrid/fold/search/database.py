"""Sequence databases: FASTA files of any size, read a chunk at a time and shared out among workers."""

import itertools
import math
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs.textfiles import file_status, open_text

CHUNK_CHARACTERS = 4_000_000
SHARD_BYTES = 256_000_000
# Every shard reads the whole file and searches its own share, so past this many the reading outweighs the search.
MAX_SHARDS = 8
# HMMER refuses a longer target.
MAX_TARGET_LENGTH = 100_000

_NOT_RESIDUES = str.maketrans("", "", " \t\n\xa0\ufeff\x1a\0-.*")
_COMMENT = re.compile(r"^[#;].*", re.MULTILINE)


@dataclass(frozen=True)
class Shard:
    """Chunks `index`, `index + count`, … of one file. Taking turns works for compressed files, which cannot seek."""

    path: Path
    index: int = 0
    count: int = 1


def plan_shards(paths: Iterable[Path]) -> list[Shard]:
    """Check that each file starts as FASTA, and split the large ones. A file named twice counts once."""
    shards: list[Shard] = []
    for path in paths:
        status = file_status(path)
        if any(shard.path.samefile(path) for shard in shards):
            continue
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is not a regular file; give --db once for each FASTA file")
        if not next(read_chunks(Shard(path), characters=2 * MAX_TARGET_LENGTH), None):
            raise UsageError(f"{path} holds no sequence; --db takes a FASTA file of proteins")
        count = min(MAX_SHARDS, math.ceil(status.st_size / SHARD_BYTES))
        shards += [Shard(path.resolve(), index, count) for index in range(count)]
    return shards


def read_chunks(shard: Shard, characters: int = CHUNK_CHARACTERS) -> Iterator[list[tuple[str, str]]]:
    """The shard's records as (header, residues), about `characters` of text at a time, without gaps and stops."""
    for line, text in itertools.islice(_cut_at_records(shard.path, characters), shard.index, None, shard.count):
        preamble, *records = f"\n{text}".split("\n>")
        if _COMMENT.sub("", preamble).strip():
            raise UsageError(f'{shard.path} is not FASTA: it does not start with a ">name" line')
        line += preamble.count("\n")
        chunk = []
        for record in records:
            header, _, body = record.partition("\n")
            residues = body.translate(_NOT_RESIDUES)
            if not (residues.isascii() and residues.isalpha()):
                residues = _checked(body, shard.path, line + 1)
            if len(residues) > MAX_TARGET_LENGTH:
                raise _too_long(shard.path, line)
            if residues:
                chunk.append((header, residues))
            line += record.count("\n") + 1
        yield chunk


def _cut_at_records(path: Path, characters: int) -> Iterator[tuple[int, str]]:
    """Runs of whole records, each with the number of its first line."""
    line, held = 1, ""
    with open_text(path) as file:
        while more := file.read(characters):
            # Joining files with `cat` leaves their byte order marks in front of headers.
            held += more.replace("\ufeff", "")
            if end := held.rfind("\n>") + 1:
                yield line, held[:end]
                line, held = line + held.count("\n", 0, end), held[end:]
            elif len(held) > 10 * MAX_TARGET_LENGTH:
                raise _too_long(path, line)
    yield line, held


def _checked(body: str, path: Path, first_line: int) -> str:
    lines = [text.translate(_NOT_RESIDUES) for text in _COMMENT.sub("", body).split("\n")]
    for line, text in enumerate(lines, start=first_line):
        if stray := re.search("[^A-Za-z]", text):
            raise UsageError(f"{path}, line {line}: {stray[0]!a} is not an amino acid")
    return "".join(lines)


def _too_long(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: not a FASTA record of at most {MAX_TARGET_LENGTH:,} residues")
