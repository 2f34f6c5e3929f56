"""Opening sequence files however they were saved: compressed or not, with any byte order mark and line ending."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from hybrid.errors import UsageError

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_CONTROL_OR_SPACE = re.compile(r"[\s\x00-\x1f\x7f-\x9f]")


def file_status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def open_text(path: Path, allow_nul: bool = False) -> Iterator[TextIO]:
    """The file as text, told apart by its first bytes and not by its name. A failed read raises `UsageError`."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            for magic, decompress in _DECOMPRESSORS.items():
                if stream.peek(len(magic)).startswith(magic):
                    stream = stack.enter_context(decompress(stream))
                    break
            start = stream.peek(256)[:256]
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if b"\0" in start and not wide and not allow_nul:
                raise UsageError(f"{path} is not a text file; save the sequences as plain FASTA or CSV")
            yield io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="surrogateescape")
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is cut off or damaged ({error}); copy or download it again") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error


def clean_header(header: str) -> str:
    """A header from `open_text` as valid text. Bytes that are not UTF-8 are taken for Windows-1252."""
    try:
        header.encode()
    except UnicodeEncodeError:
        header = header.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return _CONTROL_OR_SPACE.sub(" ", header).strip()


def suffix(path: Path) -> str:
    """The file's extension in lower case, under that of any compression."""
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def stem(path: Path) -> str:
    return clean_header(Path(_COMPRESSED.sub("", path.name)).stem)
