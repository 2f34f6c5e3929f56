"""Homolog search with the MMseqs2 program (Steinegger and Söding 2017), which is fast only on many queries at once."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hybrid.errors import HybridError, UsageError
from hybrid.fold.inputs.files import clean_header
from hybrid.fold.search.colabfold_program import has_gpu_search, run_mmseqs
from hybrid.fold.search.database import CHUNK_CHARACTERS, Chunk
from hybrid.fold.search.hits import MAX_E_VALUE, MAX_HITS, Domain, Hit, ShardHits, merge

# Each start of the program builds a table of all k-mers, so it gets this much of a FASTA file at a time.
RESIDUES_PER_SEARCH = 32 * CHUNK_CHARACTERS
MEMORY = 2 << 30
SENSITIVITY = 7.5
# Left to guess, MMseqs2 takes a protein of A, C, G and T for DNA.
AS_PROTEINS = "--dbtype 1"

# A header may hold tabs, so it comes last.
_COLUMNS = "query,evalue,bits,qstart,qend,tstart,tend,qaln,taln,theader"
_GAPS = re.compile("-+")
_NOT_RESIDUE = re.compile("[^A-Z-]")


def find_program() -> str:
    if not (program := shutil.which("mmseqs")):
        raise UsageError("there is no mmseqs on the PATH; install the package mmseqs2 (apt, brew)")
    return program


def require_padding(what: str) -> None:
    """Padded databases came with the GPU search, in release 16. An older one would misread them."""
    program = find_program()
    if not has_gpu_search():
        raise UsageError(f"{what} needs release 16 of MMseqs2 or a later one, and {program} is older")


def search(queries: Sequence[str], chunks: Iterable[Chunk], limit: int = MAX_HITS, threads: int = 1) -> list[ShardHits]:
    """Each query's best hits."""
    found, records = [ShardHits()] * len(queries), itertools.chain.from_iterable(chunks)
    while True:
        with tempfile.TemporaryDirectory(prefix="hybrid-mmseqs-") as name:
            folder = Path(name)
            if not (count := _write_targets(folder / "targets.fasta", records)):
                return found
            run_mmseqs(folder, f"createdb targets.fasta targets {AS_PROTEINS} --shuffle 0")
            for index, hits in enumerate(_search(folder, queries, "targets", threads, 1 / count)):
                found[index] = merge([found[index], ShardHits(tuple(hits), count)], limit)


def search_prebuilt(queries: Sequence[str], database: Path, indexed: bool, threads: int, gpu: bool) -> list[ShardHits]:
    """MMseqs2 sees all of the database, so its E-values are final, and no P-values are kept."""
    with tempfile.TemporaryDirectory(prefix="hybrid-mmseqs-") as name:
        # The user's names stay out of the commands.
        for path in database.parent.iterdir():
            if path.name.startswith(database.name):
                Path(name, f"targets{path.name.removeprefix(database.name)}").symlink_to(path)
        try:
            found = _search(Path(name), queries, "targets.idx" if indexed else "targets", threads, 0.0, gpu)
        except HybridError as error:
            raise HybridError(f"cannot search {database}: {error}") from None
    return [ShardHits(tuple(hits)) for hits in found]


def _write_targets(path: Path, records: Iterator[tuple[str, str]]) -> int:
    count = size = 0
    with path.open("w", encoding="utf-8") as file:
        for header, residues in records:
            file.write(as_fasta(header, residues))
            count += 1
            if (size := size + len(residues)) >= RESIDUES_PER_SEARCH:
                break
    return count


def as_fasta(header: str, residues: str) -> str:
    return f">{clean_header(header) or 'unnamed'}\n{residues.upper()}\n"


def _search(
    folder: Path, queries: Sequence[str], targets: str, threads: int, p_per_e: float, gpu: bool = False
) -> list[list[Hit]]:
    (folder / "queries.fasta").write_text("".join(f">{index}\n{query}\n" for index, query in enumerate(queries)))
    run_mmseqs(folder, f"createdb queries.fasta queries {AS_PROTEINS} --shuffle 0")
    prefilter, how = ("ungappedprefilter", "--gpu 1") if gpu else ("prefilter", f"-s {SENSITIVITY}")
    for step in (
        f"{prefilter} queries {targets} candidates {how} --max-seqs {MAX_HITS}",
        # These steps need only the candidates' sequences, so they map the database and do not read it.
        f"align queries {targets} candidates hits -a -e {MAX_E_VALUE} --db-load-mode 2",
        f"convertalis queries {targets} hits hits.tsv --format-output {_COLUMNS} --db-load-mode 2",
    ):
        run_mmseqs(folder, f"{step} --threads {threads}")
    hits: list[list[Hit]] = [[] for _ in queries]
    with (folder / "hits.tsv").open(encoding="utf-8", errors="replace", newline="\n") as file:
        for line in filter(str.strip, (line.replace("\0", "") for line in file)):
            query, e_value, bits, first, last, start, end, top, bottom, header = line.split("\t", 9)
            row = "-" * (int(first) - 1) + _row(top, bottom) + "-" * (len(queries[int(query)]) - int(last))
            domain = Domain(int(start), int(end), row, float(e_value) * p_per_e)
            hits[int(query)].append(Hit(-float(bits), clean_header(header), (domain,), domain.p_value))
    return hits


def _row(query: str, target: str) -> str:
    """The target's side of an alignment, in lower case where the query has gaps."""
    target, parts, done = _NOT_RESIDUE.sub("X", target.upper()), list[str](), 0
    for gap in _GAPS.finditer(query):
        parts += target[done : gap.start()], target[gap.start() : gap.end()].lower()
        done = gap.end()
    return "".join([*parts, target[done:]])
