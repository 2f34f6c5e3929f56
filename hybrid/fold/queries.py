"""Reading queries from FASTA files and folders. A bad record becomes a query that says what is wrong with it."""

import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.textfiles import clean_header, file_status, open_text

FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".fst", ".pep", ".seq")
MAX_ID_LENGTH = 60

_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_OTHER_FORMATS = (".csv", ".tsv", ".a3m", ".sto", ".pdb", ".cif", ".json")
_NEAREST_RESIDUE = {"U": "C", "O": "K", "B": "D", "Z": "E", "J": "L", "X": "X"}
_INVISIBLE = re.compile(r"[\s\ufeff\u200b\x1a]+")
_SHORTEST_DNA = 20
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Query:
    """One FASTA record. `id` is safe as a file name and unique in the run, whatever the file system's case rules."""

    id: str
    header: str
    sequence: str
    error: str | None = None


@dataclass
class Inputs:
    queries: list[Query] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Record:
    path: Path
    line: int
    header: str | None
    lines: list[tuple[int, str]] = field(default_factory=list)
    is_last: bool = False


def read_queries(paths: Iterable[Path], max_length: int) -> Inputs:
    """Every record of the given files, and of the FASTA files directly inside the given folders, in order."""
    inputs = Inputs()
    files = {file.resolve(): file for path in paths for file in _files(path, inputs.warnings)}
    if not files:
        raise UsageError("no input: name at least one FASTA file, or a folder of them")
    empty = []
    for file in files.values():
        queries = [_query(record, max_length, inputs.warnings) for record in _records(file)]
        if not queries:
            empty.append(file)
            queries = [Query(_safe_id(_stem(file)), _stem(file), "", f"{file} holds no sequence")]
        inputs.queries += queries
    if len(empty) == len(files):
        raise UsageError(f'{empty[0]} holds no sequence; FASTA is a ">name" line and then the residues')
    inputs.queries = _with_distinct_ids(inputs.queries)
    return inputs


def _files(path: Path, warnings: list[str]) -> list[Path]:
    if not _is_folder(path):
        if _suffix(path) in _OTHER_FORMATS:
            raise UsageError(f"{path}: queries are read from FASTA only, not from {_suffix(path)} files")
        return [path]
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    files = [entry for entry in entries if _suffix(entry) in FASTA_SUFFIXES and not _is_folder(entry)]
    if not files:
        raise UsageError(f"{path} holds no FASTA file; names must end in {', '.join(FASTA_SUFFIXES)}")
    if skipped := sorted(set(entries) - set(files)):
        others = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warnings.append(f"{path}: skipped {skipped[0].name}{others}, not named as FASTA")
    return files


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(file_status(path).st_mode)


def _suffix(path: Path) -> str:
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def _stem(path: Path) -> str:
    return clean_header(Path(_COMPRESSED.sub("", path.name)).stem)


def _records(path: Path) -> Iterator[_Record]:
    record = None
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            text = _INVISIBLE.sub("", line)
            if text.startswith(">"):
                if record:
                    yield record
                record = _Record(path, number, clean_header(line.partition(">")[2]))
            elif text and not text.startswith((";", "#")):
                record = record or _Record(path, number, None)
                record.lines.append((number, text))
    if record:
        yield replace(record, is_last=True)


def _query(record: _Record, max_length: int, warnings: list[str]) -> Query:
    header = _stem(record.path) if record.header is None else record.header
    name = _safe_id(header if record.header is None else header.partition(" ")[0])
    text = "".join(text for _, text in record.lines).rstrip("*")
    if fault := _fault(record, text, max_length):
        line, cause = fault
        letters = re.sub("[^A-Za-z]", "", text).upper()
        return Query(name, header, letters, f'{record.path}, line {line}: "{name}" {cause}')
    sequence = text.upper()
    place = f'{record.path}, line {record.line}: "{name}"'
    if unusual := sorted(set(sequence) & set(_NEAREST_RESIDUE)):
        readings = (f"{letter} as {'unknown' if letter == 'X' else _NEAREST_RESIDUE[letter]}" for letter in unusual)
        warnings.append(f"{place}: reading {', '.join(readings)}")
    if len(sequence) >= _SHORTEST_DNA and set(sequence) <= set("ACGTUN") and len(set(sequence)) > 2:
        warnings.append(f"{place} looks like DNA or RNA; it is folded as a protein, so translate it first if it is")
    return Query(name, header, sequence.translate(str.maketrans(_NEAREST_RESIDUE)))


def _fault(record: _Record, text: str, max_length: int) -> tuple[int, str] | None:
    """The line and the cause, if the record cannot be folded."""
    if record.header is None and not record.is_last:
        return record.line, 'has text above its first ">" line; give that a header, or start it with "#"'
    if not text:
        return record.line, "has no sequence"
    if re.fullmatch(r"[A-Za-z]+(\*?:[A-Za-z]+)+", text):
        return record.line, f"is a complex of {text.count(':') + 1} chains, and the draft model folds single chains"
    if stray := re.search("[^A-Za-z]", text):
        end = 0
        for line, part in record.lines:
            end += len(part)
            if end > stray.start():
                shown = stray[0] if stray[0].isprintable() else ascii(stray[0]).strip("'")
                meaning = "a stop inside the sequence" if shown == "*" else "not an amino acid"
                return line, f'has "{shown}" at position {stray.end()}, which is {meaning}'
    if len(text) > max_length:
        return record.line, f"has {len(text):,} residues and the limit is {max_length:,}; fold its domains one by one"
    return None


def _safe_id(name: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    safe = re.sub(r"([^A-Za-z0-9_.-]|\.\.)+", "_", unaccented).strip("_.-")[:MAX_ID_LENGTH].rstrip("_.-")
    return f"query_{safe}".rstrip("_") if not safe or _WINDOWS_DEVICE.match(safe) else safe


def _with_distinct_ids(queries: list[Query]) -> list[Query]:
    """Number the repeats of an id, passing over any number that another header already spells out."""
    taken = {query.id.lower() for query in queries}
    numbers: Counter[str] = Counter()
    distinct = []
    for query in queries:
        key = query.id.lower()
        numbers[key] += 1
        if numbers[key] > 1:
            while f"{key}_{numbers[key]}" in taken:
                numbers[key] += 1
            taken.add(f"{key}_{numbers[key]}")
            query = replace(query, id=f"{query.id}_{numbers[key]}")
        distinct.append(query)
    return distinct
