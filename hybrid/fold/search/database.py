"""Reading a FASTA database of any size, a chunk at a time."""

import itertools
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.inputs.checks import is_nucleic
from hybrid.fold.inputs.files import file_status, text_blocks

CHUNK_CHARACTERS = 4_000_000
# HMMER refuses a longer target.
MAX_TARGET_LENGTH = 100_000

Chunk = list[tuple[str, str]]
"""Records, as (header, residues)."""

_KEPT_OF_A_RECORD = 5 * MAX_TARGET_LENGTH
# UniRef90 and UniProt shrink by about this much.
_USUAL_COMPRESSION = 2.2
_MOST_NAMED = 3
_NOT_RESIDUES = str.maketrans("", "", " \t\n\xa0\x1a\0-.*")
_COMMENT = re.compile(r"^[#;].*", re.MULTILINE)


def check_fasta(path: Path) -> None:
    """Refuse a file that does not start as a FASTA file of proteins."""
    if not stat.S_ISREG(file_status(path).st_mode):
        raise UsageError(f"{path} is not a regular file; name a FASTA file")
    skipped: list[str] = []
    sample = [residues for _, residues in next(read_chunks(path, skipped.append, 2 * MAX_TARGET_LENGTH))]
    if not sample:
        cause = f" ({skipped[0]})" if skipped else ""
        raise UsageError(f"{path} holds no sequence{cause}; a database is a FASTA file of proteins")
    if 2 * sum(is_nucleic(residues.upper()) for residues in sample) > len(sample):
        raise UsageError(f"{path} holds DNA or RNA; a database is a FASTA file of proteins")


def text_bytes(path: Path) -> int:
    """The file's size, or for a compressed one an estimate of its text's."""
    with path.open("rb") as file:
        is_plain = file.read(4096).replace(b"\xef\xbb\xbf", b"").lstrip().startswith((b">", b"#", b";"))
    return int(path.stat().st_size * (1 if is_plain else _USUAL_COMPRESSION))


def read_chunks(
    path: Path, warn: Callable[[str], None], characters: int = CHUNK_CHARACTERS, skip: int = 0
) -> Iterator[Chunk]:
    """About `characters` of text at a time, without gaps and stops. The first `skip` chunks are not parsed.

    A record that is no protein is left out, and `warn` is called for the first few.
    """
    skipped = 0
    for line, text in itertools.islice(_cut_at_records(path, characters), skip, None):
        preamble, *records = f"\n{text}".split("\n>")
        if _COMMENT.sub("", preamble).strip():
            raise UsageError(f'{path} is not FASTA: it does not start with a ">name" line')
        line += preamble.count("\n")
        chunk = []
        for record in records:
            header, _, body = record.partition("\n")
            residues = body.translate(_NOT_RESIDUES)
            if not (residues.isascii() and residues.isalpha()):
                residues = _COMMENT.sub("", body).translate(_NOT_RESIDUES)
            is_clean = residues.isascii() and residues.isalpha() and len(residues) <= MAX_TARGET_LENGTH
            if is_clean:
                chunk.append((header, residues))
            elif residues and (skipped := skipped + 1) <= _MOST_NAMED:
                warn(f"{path}, line {line}: {_fault(residues)}, so this record is left out of the search")
            elif residues and skipped == _MOST_NAMED + 1:
                warn(f"{path}: more records are left out of the search")
            line += record.count("\n") + 1
        yield chunk


def _cut_at_records(path: Path, characters: int) -> Iterator[tuple[int, str]]:
    """Runs of whole records, each with the number of its first line. Of a huge record only the start is kept."""
    line, held, dropped_lines = 1, "", 0
    for block in text_blocks(path):
        for start in range(0, len(block), characters):
            held += block[start : start + characters]
            if len(held) < characters:
                continue
            if end := (held.find("\n>") if dropped_lines else held.rfind("\n>")) + 1:
                yield line, held[:end]
                line, held, dropped_lines = line + held.count("\n", 0, end) + dropped_lines, held[end:], 0
            elif len(held) > 2 * _KEPT_OF_A_RECORD:
                dropped_lines += held.count("\n", _KEPT_OF_A_RECORD, -1)
                held = held[:_KEPT_OF_A_RECORD] + held[-1]
    yield line, held


def _fault(residues: str) -> str:
    stray = re.search("[^A-Za-z]", residues)
    return f"{stray[0]!a} is not an amino acid" if stray else f"it has over {MAX_TARGET_LENGTH:,} residues"
