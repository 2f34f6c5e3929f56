"""FASTA's records, and the form that every reader gives a record in."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.fold.inputs.textfiles import clean_header, stem

_INVISIBLE = re.compile(r"[\s\ufeff\u200b\x1a\0]+")


@dataclass
class Record:
    """A sequence as it was written. `name` is what its id is made from."""

    path: Path
    line: int
    name: str
    header: str
    lines: list[tuple[int, str]] = field(default_factory=list)
    """The sequence's pieces, each with its line number."""
    fault: str | None = None
    is_alignment: bool = False

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.lines)


def visible(text: str) -> str:
    return _INVISIBLE.sub("", text)


def fasta_records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    """A file with no header at all is one record, named after the file."""
    record, is_bare = None, False
    for number, line in enumerate(lines, start=1):
        text = visible(line)
        if text.startswith(">"):
            if record and is_bare:
                record.fault = 'has text above its first ">" line; give that a header, or start it with "#"'
            if record:
                yield record
            header = clean_header(line.partition(">")[2])
            record, is_bare = Record(path, number, header.partition(" ")[0], header), False
        elif text and not text.startswith((";", "#", "```")):
            if not record:
                record, is_bare = Record(path, number, stem(path), stem(path)), True
            record.lines.append((number, text))
    if record:
        yield record
