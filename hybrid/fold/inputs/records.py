"""The form in which every parser gives a query: as it was written, and not yet checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.fold.alphafold.settings import MAX_CHAINS

MOST_CHARACTERS = 1_000_000
"""The limit on one record or line. The rest is dropped, so that a chromosome cannot fill the memory."""

_INVISIBLE = re.compile(r"[\s\u200b\x1a\0]+")


@dataclass(slots=True)
class Record:
    """`name` is what its id is made from."""

    path: Path
    line: int
    name: str
    header: str
    lines: list[tuple[int, str]] = field(default_factory=list)
    """The sequence's pieces, each with its line number. Colons separate chains."""
    fault: str | None = None
    is_cell: bool = False
    """It is from a table, where a word may stand in for a sequence."""
    part: int | None = None
    """If it comes with an alignment: which of its A3M file's queries it is, from 1, or 0 for the only one."""

    @property
    def text(self) -> str:
        return visible("".join(text for _, text in self.lines))

    def add_chains(self, pieces: Sequence[tuple[int, str]]) -> None:
        """`pieces` start a chain of their own."""
        self.lines += [(self.line, ":")] * bool(self.lines) + list(pieces or [(self.line, "")])


def copy_count(text: str) -> int | None:
    """A number of copies, as a spreadsheet or a program writes it. None if it is not one that a complex can have."""
    try:
        count = float(re.sub(r",0$|,00$", "", text))
    except ValueError:
        return None
    return int(count) if count in range(1, MAX_CHAINS + 1) else None


def visible(text: str) -> str:
    return _INVISIBLE.sub("", text)
