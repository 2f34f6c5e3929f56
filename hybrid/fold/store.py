"""The run folder's `store/`, where results are named by a hash of their inputs. Users' files are copied from it.

So a renamed or repeated query costs nothing, and a changed setting redoes only the steps after it. Searched chains
are also copied to a cache that all runs share.
"""

import functools
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hybrid.console import say
from hybrid.errors import HybridError
from hybrid.files import file_digest, write_atomically
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import Alignment
from hybrid.pipelines import content_id

# Raise this, or a model's own VERSION, when a change to the code changes what is stored.
SEARCH_VERSION = 2

LARGEST_HASHED_FILE = 1 << 30


@dataclass(frozen=True)
class Slot:
    """Where one query's files lie, relative to the run folder."""

    chains: dict[str, str]
    """Each distinct chain's own alignment."""
    alignment: str
    outputs: str
    """A `bundle` of the files that the user gets."""

    @property
    def relaxed(self) -> str:
        return self.outputs.replace(".zip", ".relaxed.zip")


class Store:
    """`search` is all that a searched alignment depends on, besides its sequence. With no `cache`, none is shared."""

    def __init__(self, folder: Path, search: object, cache: Path | None, force: bool = False) -> None:
        self.folder, self._search, self._cache = folder, content_id([SEARCH_VERSION, search]), cache
        self._can_share, self._force = True, force
        self._digest = functools.cache(file_digest)

    def slot(self, query: Query, model: object) -> Slot:
        """`model` is all that the outputs depend on, besides the alignment."""
        names = {chain: store_name([self._search, (chain,)], "a3m.gz") for chain in query.unaligned}
        source: object = self._search
        if query.a3m:
            source = [SEARCH_VERSION, file_digest(query.a3m), *[query.part] * bool(query.part)]
        elif query.chain_a3ms:
            own = [[self._digest(a3m.path), a3m.part, a3m.span] for a3m in query.chain_a3ms]
            source = [self._search if names else SEARCH_VERSION, own]
        alignment = store_name([source, query.chains], "a3m.gz")
        return Slot(names, alignment, store_name([alignment, model], "zip"))

    def read(self, name: str) -> bytes | None:
        return _unpack(self.folder / name)

    def reusable(self, name: str) -> bytes | None:
        return None if self._force else self.read(name)

    def alignments(self, slot: Slot) -> dict[str, Alignment]:
        """The alignments of the query's chains that this run or another has already searched."""
        found = {}
        for chain, name in () if self._force else slot.chains.items():
            if data := self.read(name) or (self._cache and _unpack(self._shared(name))):
                lines = data.decode().removesuffix("\n").split("\n")
                found[chain] = Alignment(chain, tuple(header[1:] for header in lines[2::2]), tuple(lines[3::2]))
        return found

    def share(self, slot: Slot) -> None:
        for name in slot.chains.values() if self._cache and self._can_share else ():
            if (self._force or _unpack(self._shared(name)) is None) and self.read(name):
                try:
                    write_atomically(self._shared(name), (self.folder / name).read_bytes())
                except HybridError as error:
                    say(f"warning: other runs will not get this run's alignments: {str(error).partition(';')[0]}")
                    self._can_share = False
                    return

    def _shared(self, name: str) -> Path:
        assert self._cache
        return self._cache / Path(name).name[:2] / Path(name).name


def store_name(content: object, extension: str) -> str:
    return f"store/{content_id(content)}.{extension}"


def pack(data: bytes) -> bytes:
    return gzip.compress(data, compresslevel=3, mtime=0)


def _unpack(path: Path) -> bytes | None:
    """None if the file is missing, empty, cut off or damaged, which gzip's checksum tells."""
    try:
        return gzip.decompress(path.read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None


def bundle(files: Mapping[str, bytes | str]) -> bytes:
    """A zip of files named by their paths in the run folder, where `{id}` is a placeholder for the query's id."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=3)
    return packed.getvalue()


def files_id(paths: Iterable[Path]) -> str:
    """An id for a set of files, whatever their names. A huge file's size and date stand in for its content."""
    marks = []
    for path in set(paths):
        status = path.stat()
        huge = status.st_size > LARGEST_HASHED_FILE
        marks.append(f"{status.st_size} {status.st_mtime_ns}" if huge else file_digest(path))
    return content_id(sorted(marks))
