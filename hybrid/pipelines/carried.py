"""Small files that travel with a stage, to nodes that do not share the driver's disk."""

import hashlib
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from hybrid.cache import private_cache_folder
from hybrid.errors import UsageError
from hybrid.files import write_atomically


class Carried:
    """A small file that travels with a stage. Make it in the driver, and call `path` in `setup`.

    Args:
        path: The file.
        companions: Files that it refers to by relative paths. All together may have 64 MiB.

    >>> _ = Path("codons.txt").write_text("AUG M")
    >>> Carried("codons.txt").path().read_text()
    'AUG M'
    """

    MOST_BYTES = 64 << 20

    def __init__(self, path: str | os.PathLike[str], companions: Iterable[str | os.PathLike[str]] = ()) -> None:
        files = list(dict.fromkeys(Path(os.path.abspath(name)) for name in (path, *companions)))  # noqa: PTH100
        try:
            if sum(file.stat().st_size for file in files) > self.MOST_BYTES:
                raise UsageError(
                    f"{path} is over {self.MOST_BYTES >> 20} MiB: put it on each node, and list it in needs"
                )
            contents = {file: file.read_bytes() for file in files}
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        self._folder = Path(os.path.commonpath([file.parent for file in files]))
        self._files = {str(file.relative_to(self._folder)): zlib.compress(data, 1) for file, data in contents.items()}

    def path(self) -> Path:
        """The file itself if this node has it as the driver does, or else a copy in the node's cache."""
        contents = {name: zlib.decompress(data) for name, data in self._files.items()}
        return on_this_node(self._folder, contents) / next(iter(contents))


def on_this_node(folder: Path, files: dict[str, bytes]) -> Path:
    """`folder` if it holds these files, by relative path, or else a folder in the cache that does."""
    if all(_holds(folder / name, data) for name, data in files.items()):
        return folder
    digests = sorted((name, hashlib.sha256(data).hexdigest()) for name, data in files.items())
    copy = private_cache_folder("carried") / hashlib.sha256(ascii(digests).encode()).hexdigest()[:32]
    for name, data in files.items():
        if not _holds(copy / name, data):
            write_atomically(copy / name, data)
    return copy


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.stat().st_size == len(data) and path.read_bytes() == data
    except OSError:
        return False
