"""Homolog search with the MMseqs2 program (Steinegger and Söding 2017), which is fast only on many queries at once."""

import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hybrid.errors import HybridError, UsageError
from hybrid.fold.inputs.files import clean_header
from hybrid.fold.search.hits import MAX_E_VALUE, MAX_HITS, Domain, Hit, ShardHits, merge

# Each start of the program builds a table of all k-mers, so it gets this many chunks at a time.
CHUNKS_PER_SEARCH = 32
MEMORY = 2 << 30

_SENSITIVITY = 7.5
_COLUMNS = "query,target,evalue,bits,qstart,qend,tstart,tend,qaln,taln"


def find_program() -> str:
    if not (program := shutil.which("mmseqs")):
        raise UsageError("--search mmseqs2: there is no mmseqs on the PATH; install the package mmseqs2 (apt, brew)")
    return program


def search(queries: Sequence[str], chunks: Iterable[list[tuple[str, str]]], threads: int = 1) -> list[ShardHits]:
    """Each query's hits among the chunks' (header, residues) records."""
    found, remaining = [ShardHits()] * len(queries), iter(chunks)
    while True:
        with tempfile.TemporaryDirectory(prefix="hybrid-mmseqs-") as name:
            folder = Path(name)
            group = itertools.chain.from_iterable(itertools.islice(remaining, CHUNKS_PER_SEARCH))
            if not (headers := _write(folder / "targets.fasta", group)):
                return found
            _write(folder / "queries.fasta", (("", query) for query in queries))
            _run(folder, threads)
            for index, hits in enumerate(_read(folder / "hits.tsv", queries, headers)):
                found[index] = merge([found[index], ShardHits(tuple(hits), len(headers))])


def _write(path: Path, records: Iterable[tuple[str, str]]) -> list[str]:
    """Records are numbered, because MMseqs2 rewrites the names that it recognises. Returns their headers."""
    headers: list[str] = []
    with path.open("w") as file:
        for header, residues in records:
            file.write(f">{len(headers)}\n{residues.upper()}\n")
            headers.append(header)
    return headers


def _run(folder: Path, threads: int) -> None:
    """The steps of `mmseqs search`, which would run them from a shell script that outlives an interrupt."""
    for step in (
        # Left to guess, MMseqs2 takes a protein of A, C, G and T for DNA.
        "createdb queries.fasta queries --dbtype 1 --shuffle 0",
        "createdb targets.fasta targets --dbtype 1 --shuffle 0",
        f"prefilter queries targets candidates -s {_SENSITIVITY} --max-seqs {MAX_HITS} --threads {threads}",
        f"align queries targets candidates hits -a -e {MAX_E_VALUE} --threads {threads}",
        f"convertalis queries targets hits hits.tsv --format-output {_COLUMNS} --threads {threads}",
    ):
        done = subprocess.run([find_program(), *step.split(), "-v", "1"], cwd=folder, capture_output=True, check=False)
        if done.returncode:
            said = " ".join((done.stdout + done.stderr).decode(errors="replace").split())[-300:]
            raise HybridError(f"mmseqs {step.split()[0]} ended with code {done.returncode}: {said}")


def _read(path: Path, queries: Sequence[str], headers: list[str]) -> list[list[Hit]]:
    hits: list[list[Hit]] = [[] for _ in queries]
    for query, target, e_value, bits, first, last, start, end, top, bottom in _rows(path):
        aligned = "".join(b.lower() if a == "-" else b for a, b in zip(top, bottom, strict=True))
        row = "-" * (int(first) - 1) + aligned + "-" * (len(queries[int(query)]) - int(last))
        p_value = float(e_value) / len(headers)
        domain = Domain(int(start), int(end), row, p_value)
        hits[int(query)].append(Hit(-float(bits), clean_header(headers[int(target)]), (domain,), p_value))
    return hits


def _rows(path: Path) -> Iterator[list[str]]:
    with path.open() as file:
        yield from filter(None, (line.replace("\0", "").split() for line in file))
