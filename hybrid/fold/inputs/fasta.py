"""FASTA and PIR, a bare sequence, and the FASTA in which Boltz and Chai write one complex."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybrid.console import shortened
from hybrid.fold.inputs.files import clean_header, stem
from hybrid.fold.inputs.records import MOST_CHARACTERS, Record, visible

# Programs wrap at one of these. With any other length, each line could be a separate protein.
_WRAP_WIDTHS = (50, 60, 70, 72, 75, 80, 100, 120)
_PIR = re.compile(r"(P1|F1|D[LC]|R[LC]|N[13]|XX);")
_BOLTZ = re.compile(r"[A-Z]{1,2}\d?\|(?P<kind>(?i:protein|dna|rna|smiles|ccd))(\|(?P<msa>.*))?")
_CHAI = re.compile(r"(?P<kind>protein|ligand|dna|rna|glycan)\|(name=)?[^|]+(?P<msa>)")
_MOST_CHAINS = 1000


def fasta_records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    """Each header with the lines below it. Lines above any header are a record too, with no header."""
    record, size = None, 0
    for number, line in enumerate(lines, start=1):
        # Nearly every line is letters alone, and one record may have millions.
        text = line if line[:1].isalpha() else visible(line)
        if text.startswith(">"):
            if record:
                yield record
            header = clean_header(line.partition(">")[2])
            record, size = Record(path, number, header.partition(" ")[0], header), 0
        elif size <= MOST_CHARACTERS and text and not text.startswith((";", "#", "```")):
            record = record or Record(path, 0, stem(path), stem(path))
            record.lines.append((number, line.strip()))
            if (size := size + len(line)) > MOST_CHARACTERS:
                record.fault = f"has over {MOST_CHARACTERS:,} characters; is it a genome?"
    if record:
        yield record


def fasta_queries(path: Path, lines: Iterable[str], single_sequence: bool) -> Iterator[Record]:
    records = fasta_records(path, lines)
    start = list(itertools.islice(records, _MOST_CHAINS))
    if start and not start[0].line:
        above = start[0]
        above.line, unwrapped = above.lines[0][0], _unwrapped(above.lines)
        if start[1:]:
            above.fault = 'has text above its first ">" line; give that a header, or start it with "#"'
        elif unwrapped and not above.fault:
            above.line = unwrapped
            above.fault = 'may be several proteins, or names; put a ">name" line above each protein'
    if start and all(_entity(record) for record in start):
        yield _complex(path, map(_checked, itertools.chain(start, records)), single_sequence)
    else:
        yield from map(_checked, itertools.chain(start, records))


def _unwrapped(lines: list[tuple[int, str]]) -> int | None:
    """In a file with no header, the first line that does not clearly continue the one before."""
    width = len(visible(lines[0][1]))
    for (number, text), (next_number, following) in itertools.pairwise(lines):
        is_full = width in _WRAP_WIDTHS and len(visible(text)) == width >= len(visible(following))
        if not ((is_full and next_number == number + 1) or text.endswith(":") or following.startswith(":")):
            return next_number
    # Proteins of one length, a line each, have no short last line.
    return (
        lines[1][0]
        if len(lines) > 1 and len(visible(lines[-1][1])) == width and ":" not in lines[-1][1] + lines[-2][1]
        else None
    )


def _checked(record: Record) -> Record:
    if _PIR.match(record.header):
        record.name = record.name.partition(";")[2]
        # The line below the header is a title, and may be empty.
        record.lines = [piece for piece in record.lines if piece[0] > record.line + 1]
    if not record.fault and len(record.lines) > 1 and (lost := _lost_header(record.lines)):
        record.line = lost[0]
        record.fault = f'breaks off at "{shortened(lost[1], 30)}"; has a header lost its ">"? If not, join the lines'
    return record


def _lost_header(lines: list[tuple[int, str]]) -> tuple[int, str] | None:
    """A line of words among capitals, or one that is too short for a sequence that goes on after it."""
    texts = [visible(text) for _, text in lines]
    for index, (text, following) in enumerate(itertools.pairwise(texts)):
        before = texts[index - 1]
        # A header does not follow a header, but a tag may have the first line to itself.
        if not index or ":" in text or following.startswith(":") or not following.strip("*"):
            continue
        is_words = (
            text != text.upper() and following.isupper() and before == before.upper() and len(text) != len(before)
        )
        if is_words or 2 * len(text) < len(following) or len(text) < len(before) <= len(following):
            return lines[index]
    return None


def _entity(record: Record) -> re.Match[str] | None:
    return _BOLTZ.fullmatch(record.header) or _CHAI.fullmatch(record.header)


def _complex(path: Path, records: Iterable[Record], single_sequence: bool) -> Record:
    whole = Record(path, 1, stem(path), stem(path))
    for record in records:
        entity = _entity(record)
        kind, msa = (entity["kind"].lower(), entity["msa"]) if entity else ("record of another form", "")
        if fault := not_protein(kind, record.header) or own_alignment(msa or None, single_sequence) or record.fault:
            whole.line, whole.fault = record.line, fault
            break
        whole.add_chains(record.lines)
    return whole


def not_protein(kind: str, name: object) -> str | None:
    kind = "ligand" if kind in ("smiles", "ccd") else kind.upper() if kind in ("dna", "rna") else kind
    return (
        None if kind == "protein" else f"holds the {kind} {shortened(str(name), 40)}, and only proteins can be folded"
    )


def own_alignment(msa: object, single_sequence: bool) -> str | None:
    """What is wrong if a chain names an alignment, or asks for none."""
    if msa is None or single_sequence:
        return None
    if msa in ("", "empty"):
        return "asks for a chain to have no alignment; leave that out, or pass --single-sequence"
    return "gives a chain an alignment of its own; leave that out, or give the A3M file itself as the input"
