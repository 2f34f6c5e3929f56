"""Blocks of text from a file or standard input, whatever its compression, encoding and line ends."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hybrid.errors import UsageError

MAX_BYTES = 2 << 30
"""The limit on unpacked text."""

BLOCK_BYTES = 1 << 20
STANDARD_INPUT = "-"

_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}


def display_name(path: Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def read_blocks(path: Path) -> Iterator[bytes]:
    """The unpacked text, with no byte-order mark and with every line end a line feed."""
    name = display_name(path)
    try:
        with os.fdopen(os.dup(0), "rb") if str(path) == STANDARD_INPUT else path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, name)
            yield from _with_line_feeds(_decoded(_unpacked(file, name)))
    except EOFError:
        raise UsageError(f"{name}: the archive is cut off; copy or download it again") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bz2 report damage as an OSError with no error number.
        cause = getattr(error, "strerror", None) or f"the archive is damaged ({error}); copy or download it again"
        raise UsageError(f"{name}: {cause}") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        head = self._head.read(size)
        return head + self._rest.read(size - len(head) if size >= 0 else -1)


def _unpacked(file: BinaryIO, name: str) -> Iterator[bytes]:
    head = file.read(6)
    if kind := _OTHER_ARCHIVES.get(head[:4]):
        raise UsageError(f"{name}: a {kind} archive; unpack it first (gz, bz2 and xz are read as they are)")
    raw = _Rewound(head, file)
    stream: io.RawIOBase | io.BufferedIOBase = raw
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw, mode="rb")
    elif head.startswith(b"BZh"):
        stream = bz2.BZ2File(raw)
    elif head.startswith((b"\xfd7zXZ", b"\x5d\x00\x00")):
        stream = lzma.LZMAFile(raw)  # type: ignore[arg-type]  # noqa: SIM115
    total = 0
    with stream:
        while block := stream.read(BLOCK_BYTES):
            total += len(block)
            _check_size(total, name)
            yield block


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{name}: more than {MAX_BYTES / 2**30:g} GiB unpacked, which is the limit")


def _decoded(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    # Windows PowerShell's `>` writes UTF-16.
    decoder = codecs.getincrementaldecoder("utf-16")("replace")
    yield decoder.decode(first).encode()
    for block in blocks:
        yield decoder.decode(block).encode()
    yield decoder.decode(b"", final=True).encode()


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for block in blocks:
        text = block.removeprefix(b"\n") if after_return else block
        after_return = block.endswith(b"\r")
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
