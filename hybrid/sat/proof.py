"""Where a proof goes: a file, a compressed file, a pipe or standard output."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from hybrid.errors import HybridError, UsageError
from hybrid.sat import drat
from hybrid.sat.config import STANDARD_OUTPUT
from hybrid.sat.formula import Formula

_FORMATS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}
_UNWRITTEN = (".7z", ".lz4", ".lzma", ".zip", ".zst")
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class ProofTarget:
    path: Path
    binary: bool
    spool: Path
    """The folder in which each solver keeps its proof until one of them has won."""
    pipe: int | None
    """The descriptor, unless the proof goes to a file."""

    def write(self, name: str, formula: Formula) -> None:
        """A file is written in place, since its reader may have it open already."""
        sys.stdout.flush()
        try:
            with contextlib.ExitStack() as stack:
                source = stack.enter_context((self.spool / name).open("rb"))
                target: IO[bytes] = stack.enter_context(
                    self.path.open("wb") if self.pipe is None else os.fdopen(self.pipe, "wb", closefd=False)
                )
                if format := _FORMATS.get(self.path.suffix):
                    target = stack.enter_context(xopen(target, "wb", compresslevel=1, threads=0, format=format))
                drat.translate(source, formula, target, self.binary)
        except BaseException as error:
            if self.pipe is None and self.path.exists():
                os.truncate(self.path, 0)
            if isinstance(error, OSError):
                cause = f"its proof could not be written to {self.path} ({error.strerror})"
                raise HybridError(f"the formula is unsatisfiable, but {cause}") from None
            raise


@contextlib.contextmanager
def open_proof(
    path: Path, binary: bool, formula: Path | None, overwrite: bool, deadline: float
) -> Iterator[ProofTarget]:
    """Opened before the search, to catch a bad path, and so that a pipe's reader sees its end whatever the answer."""
    is_output = str(path) in STANDARD_OUTPUT
    is_file = not is_output and (path.is_file() or not path.exists())
    if not is_output and formula and formula.exists() and path.exists() and path.samefile(formula):
        raise UsageError(f"the proof {path} is the formula itself; name another file")
    if path.suffix in _UNWRITTEN:
        raise UsageError(f"the proof {path} cannot be compressed that way; end its name in .gz, .bz2 or .xz")
    if is_file and path.exists() and not (overwrite or _is_proof(path)):
        raise UsageError(f"{path} holds something other than a proof; name another file for the proof, or delete it")
    with contextlib.ExitStack() as stack:
        beside = path.absolute().parent if is_file and not path.is_symlink() else None
        try:
            spool = stack.enter_context(tempfile.TemporaryDirectory(prefix=".hybrid-proof-", dir=beside))
            pipe = 1 if is_output else None if is_file else stack.enter_context(_opened(path, deadline))
        except OSError as error:
            place = f"in {path.parent}" if is_file else "there"
            raise UsageError(f"the proof {path}: cannot write {place} ({error.strerror})") from None
        yield ProofTarget(path, binary, Path(spool), pipe)


@contextlib.contextmanager
def _opened(pipe: Path, deadline: float) -> Iterator[int]:
    """A plain `open` would wait for a reader past any time limit."""
    while True:
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            break
        except OSError as error:
            if error.errno != errno.ENXIO or not pipe.is_fifo():
                raise
        if time.monotonic() > deadline:
            raise UsageError(f"the proof {pipe} is a pipe that nothing opened within the time limit")
        time.sleep(0.01)
    try:
        os.set_blocking(descriptor, True)
        yield descriptor
    finally:
        os.close(descriptor)


def _is_proof(path: Path) -> bool:
    """True of an empty file, binary DRAT, and text DRAT that ends in the empty clause. Other text may be a formula."""
    try:
        with xopen(path, "rb", threads=0) as file:
            start = file.read(_BLOCK_BYTES)
            if not start or b"\0" in start:
                return all(step[:1] in (b"a", b"d") for step in start.split(b"\0")[:-1])
            if start.strip(b"0123456789- d\n"):
                return False
            end = b"\n" + start
            while block := file.read(_BLOCK_BYTES):
                end = end[-2:] + block
            return end.endswith(b"\n0\n")
    except Exception:  # noqa: BLE001 - Each kind of archive has errors of its own, and none of them is a proof.
        return False
