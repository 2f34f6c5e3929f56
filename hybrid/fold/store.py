"""The run folder's `store/`, where results are filed by content. Users' file names are only views of it.

So a renamed or repeated sequence costs nothing, and a new seed or model keeps the alignments.
"""

import gzip
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hybrid.fold.alignment import Alignment
from hybrid.runs.content import content_id, file_digest

# Raise one when a change to the code changes what is stored, so that a resumed run does not mix old with new.
SEARCH_VERSION = 1
DRAFT_VERSION = 1

LARGEST_HASHED_FILE = 1 << 30


@dataclass(frozen=True)
class Slot:
    """Where one sequence's files lie, relative to the run folder."""

    alignment: str
    structure: str


@dataclass(frozen=True)
class Prediction:
    """What the ledger keeps of a folded sequence."""

    confidence: float
    homologs: int


@dataclass(frozen=True)
class Store:
    folder: Path
    search_settings: str
    model_settings: str

    def slot(self, sequence: str) -> Slot:
        searched = content_id([SEARCH_VERSION, self.search_settings, sequence])
        folded = content_id([DRAFT_VERSION, self.model_settings, searched])
        return Slot(f"store/{searched}.a3m.gz", f"store/{folded}.pdb.gz")

    def text(self, name: str) -> str | None:
        """None if the file is missing, empty, cut off or damaged, which gzip's checksum tells."""
        try:
            return gzip.decompress((self.folder / name).read_bytes()).decode() or None
        except (OSError, EOFError, zlib.error):
            return None

    def alignment(self, sequence: str) -> Alignment | None:
        if not (text := self.text(self.slot(sequence).alignment)):
            return None
        lines = text.removesuffix("\n").split("\n")
        return Alignment(sequence, tuple(header[1:] for header in lines[2::2]), tuple(lines[3::2]))


def pack_text(text: str) -> bytes:
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)


def pack_alignment(alignment: Alignment) -> bytes:
    return pack_text(alignment.a3m("query"))


def files_id(paths: Iterable[Path]) -> str:
    """An id for a set of files, whatever their names. A huge file's size and date stand in for its content."""
    marks = []
    for path in set(paths):
        status = path.stat()
        huge = status.st_size > LARGEST_HASHED_FILE
        marks.append(f"{status.st_size} {status.st_mtime_ns}" if huge else file_digest(path))
    return content_id(sorted(marks))
