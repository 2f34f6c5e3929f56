"""Finding the files of queries, and what their names say."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.textio import read_blocks

TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".fst", ".pep", ".seq", ".pir", *TABLE_SUFFIXES, ".a3m")
JOB_SUFFIXES = (".json", ".yaml", ".yml")
# In a folder, a file of these kinds is as likely to be something else.
UNSURE_SUFFIXES = (".xlsx", *JOB_SUFFIXES)

_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_CONTROL_OR_SPACE = re.compile(r"[\s\x00-\x1f\x7f-\x9f]")


class NoQueriesError(UsageError):
    """The file can be read, but it is not a file of queries."""


def file_status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise UsageError(f"cannot read {shortened(str(path), 300)}: {error.strerror}") from error


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(file_status(path).st_mode)


def folder_entries(folder: Path) -> list[Path]:
    try:
        # Excel keeps a file called ~$NAME beside each workbook that is open.
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from error


def text_blocks(path: Path) -> Iterator[str]:
    for number, block in enumerate(read_blocks(path)):
        require_text(path, "" if number else block)
        yield block


def require_text(path: Path, start: str) -> None:
    if "\0" in start[:256]:
        raise UsageError(f"{path} is not a text file; save the sequences as plain FASTA or CSV")


def clean_header(header: str) -> str:
    return _CONTROL_OR_SPACE.sub(" ", header).strip()


def suffix(path: Path) -> str:
    """The file's extension in lower case, ignoring a final .gz, .bz2 or .xz."""
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def stem(path: Path) -> str:
    return clean_header(os.fsencode(Path(_COMPRESSED.sub("", path.name)).stem).decode(errors="replace"))
