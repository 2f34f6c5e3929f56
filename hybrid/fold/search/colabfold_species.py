"""MMseqs2's binary table of each sequence's taxon. It has hundreds of millions of rows, so it is searched in place."""

import bisect
import contextlib
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid.errors import HybridError

# The table starts with this and a byte of version. Then come a key and a taxon for each sequence, sorted by key.
_MARK = bytes([19, 0, 23, 12])
_LAYOUTS = {b"\0": struct.Struct("<Ii"), b"\2": struct.Struct("<Qi")}


def is_binary_mapping(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


@contextlib.contextmanager
def open_mapping(path: Path) -> Iterator[Callable[[int], int]]:
    """A function from a key to its taxon. As in MMseqs2, that is 0 for a key that the table lacks."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as table:
        start = len(_MARK) + 1
        layout = _LAYOUTS.get(table[start - 1 : start])
        if not layout or (len(table) - start) % layout.size:
            raise HybridError(f"{path} is cut off, or in a format of a newer MMseqs2")
        offsets = range(start, len(table), layout.size)

        def taxon_of(key: int) -> int:
            place = bisect.bisect_left(offsets, key, key=lambda offset: layout.unpack_from(table, offset)[0])
            found, taxon = layout.unpack_from(table, offsets[place]) if place < len(offsets) else (None, 0)
            return taxon if found == key else 0

        yield taxon_of
