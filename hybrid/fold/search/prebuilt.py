"""MMseqs2's own databases: knowing one by its files, and building one from a FASTA file."""

import contextlib
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.access import is_file
from hybrid.buckets.urls import url_of
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import PARTIAL_PREFIX, lock_file, sync_files, writing
from hybrid.fold.inputs.files import folder_entries, stem
from hybrid.fold.search import mmseqs
from hybrid.fold.search.colabfold_program import run_mmseqs
from hybrid.fold.search.database import check_fasta, read_chunks, text_bytes
from hybrid.fold.store import database_digest
from hybrid.pipelines import content_id

FORMAT_VERSION = 1

# A `.dbtype` file is one little-endian word: the kind in its low half, and flags in its high half.
_PROTEINS, _KINDS, _PADDED = 0, {1: "DNA or RNA", 2: "profiles"}, 8 << 16
_KMERS_ENTRY = b"9"
_ORIGIN = "origin.json"
# For each byte of FASTA: the sequences with their tables, a copy of them while they are built, and a k-mer index.
_DISK_PER_BYTE, _COPY_PER_BYTE, _INDEX_PER_BYTE = 1.2, 1.2, 6.5
# The index has a table of all 6-mers, or beyond about this much FASTA one of all 7-mers.
_SEVEN_MERS_FROM, _TABLE_BYTES = 4e9, (0.9e9, 11e9)


@dataclass(frozen=True)
class Prebuilt:
    path: Path
    """What MMseqs2 calls the database: the start of its files' names."""

    @classmethod
    def find(cls, path: Path) -> "Prebuilt | None":
        """From its name, its `.idx` or a folder that holds only it. None for any other file."""
        if path.is_dir():
            names = [entry.with_suffix("") for entry in folder_entries(path) if entry.suffix == ".dbtype"]
            found = [name for name in names if Path(f"{name}_h.dbtype").exists()]
            if len(found) != 1:
                some = f"several MMseqs2 databases; name one, such as {found[0]}" if found else "no MMseqs2 database"
                raise UsageError(
                    f"the folder {path} holds {some}" + "; give --db once for each FASTA file" * (not found)
                )
            path = found[0]
        elif path.suffix in (".idx", ".dbtype", ".index") and path.with_suffix(".dbtype").exists():
            path = path.with_suffix("")
        elif url_of(path) and is_file(Path(f"{path}.dbtype")):
            raise UsageError(f"--db {path}: an MMseqs2 database is several files; in a bucket, name its folder")
        if not Path(f"{path}.dbtype").exists():
            return None
        database = cls(path.absolute())
        database._check()
        return database

    def _file(self, ending: str) -> Path:
        return Path(f"{self.path}{ending}")

    def _check(self) -> None:
        try:
            if (kind := self._type & 0xFFFF) != _PROTEINS:
                raise UsageError(
                    f"the MMseqs2 database {self.path} holds {_KINDS.get(kind, 'no sequences')}, not proteins"
                )
            for path in self.files:
                with path.open("rb") as file:
                    if not file.read(1):
                        raise UsageError(f"the MMseqs2 database {self.path} is not whole: {path.name} is empty")
        except OSError as error:
            cause = f"cannot read {Path(error.filename).name}: {error.strerror}"
            raise UsageError(f"the MMseqs2 database {self.path} is not whole: {cause}") from None

    @property
    def _type(self) -> int:
        return int.from_bytes(self._file(".dbtype").read_bytes(), "little")

    @property
    def is_padded(self) -> bool:
        return bool(self._type & _PADDED)

    @property
    def has_index(self) -> bool:
        """MMseqs2 writes this file last."""
        return self._file(".idx.dbtype").exists()

    @property
    def has_kmers(self) -> bool:
        """Whether its index serves a search on the CPU. One that was made for the GPU does not."""
        entries = self._file(".idx.index").read_bytes().splitlines() if self.has_index else []
        return any(entry.partition(b"\t")[0] == _KMERS_ENTRY for entry in entries)

    def _data(self, ending: str) -> list[Path]:
        """Data is in one file, or in numbered ones."""
        parts: list[Path] = []
        while (part := self._file(f"{ending}.{len(parts)}")).exists():
            parts.append(part)
        return parts or [self._file(ending)]

    @property
    def files(self) -> list[Path]:
        kinds = ["", "_h", *[".idx"] * self.has_index]
        return [path for kind in kinds for path in (*self._data(kind), self._file(f"{kind}.index"))]

    def digest(self, quiet: bool) -> str:
        """Of its sequences and headers, and of their list, which is all that a subset has of its own."""
        return content_id(
            [database_digest(path, quiet) for path in (*self._data(""), *self._data("_h"), self._file(".index"))]
        )


def is_fasta(path: Path) -> bool:
    """Of a database that a run has accepted."""
    return path.is_file() and not Prebuilt.find(path)


def build(
    fasta: Path, to: Path | None, threads: int, kmers: bool = True, gpu: bool = False, quiet: bool = False
) -> Path:
    """Make the folder `to`, by default beside the file, unless it is there. It appears only when it is whole."""
    check_fasta(fasta)
    mmseqs.find_program()
    if gpu:
        mmseqs.require_padding("--gpu")
    folder = (to or fasta.with_name(f"{stem(fasta)}.mmseqs")).absolute()
    origin = {"format_version": FORMAT_VERSION, "fasta": database_digest(fasta, quiet), "kmers": kmers, "gpu": gpu}
    partial = folder.with_name(f"{PARTIAL_PREFIX}{folder.name}")
    if _is_built(folder, origin):
        say(f"{folder} is already built", quiet)
        return folder
    with writing(folder):
        partial.mkdir(parents=True, exist_ok=True)
        try:
            lock = lock_file(partial / "lock")
        except TimeoutError:
            raise UsageError(f"another hybrid index is building {folder}") from None
        with lock:
            shutil.rmtree(work := partial / "database", ignore_errors=True)
            try:
                _check_disk(fasta, folder, kmers and not gpu, quiet)
                work.mkdir()
                _run_steps(fasta, work, threads, kmers and not gpu, gpu, quiet)
                (work / _ORIGIN).write_text(json.dumps(origin))
                sync_files([*work.iterdir(), work])
                work.replace(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _is_built(folder: Path, origin: object) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if json.loads((folder / _ORIGIN).read_bytes()) == origin:
            return bool(Prebuilt.find(folder))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is there, and is not this file's index with these flags: delete it, or give --to")
    return False


def _check_disk(fasta: Path, folder: Path, kmers: bool, quiet: bool) -> None:
    size, free = text_bytes(fasta), shutil.disk_usage(folder.parent).free
    plain = (_DISK_PER_BYTE + _COPY_PER_BYTE) * size
    needed = (_DISK_PER_BYTE + _INDEX_PER_BYTE) * size + _TABLE_BYTES[size > _SEVEN_MERS_FROM] if kmers else plain
    figures = f"{folder} needs about {max(needed / 1e9, 0.1):,.1f} GB of disk, and {free / 1e9:,.1f} GB are free"
    if needed > free:
        less = f", or --no-kmers for {plain / 1e9:,.1f} GB and a slower search" * kmers
        raise UsageError(f"{figures}: give --to a folder on a larger disk{less}")
    say(figures, quiet)


def _run_steps(fasta: Path, work: Path, threads: int, kmers: bool, gpu: bool, quiet: bool) -> None:
    say(f"reading {fasta}", quiet)
    with (work / "clean.fasta").open("w", encoding="utf-8") as file:
        for chunk in read_chunks(fasta, lambda warning: say(f"warning: {warning}")):
            file.writelines(itertools.starmap(mmseqs.as_fasta, chunk))
    run_mmseqs(work, f"createdb clean.fasta {'plain' if gpu else 'db'} {mmseqs.AS_PROTEINS}")
    (work / "clean.fasta").unlink()
    if gpu:
        say("padding it for the GPU", quiet)
        run_mmseqs(work, f"makepaddedseqdb plain db --threads {threads}")
        for path in work.glob("plain*"):
            path.unlink()
    if kmers:
        say("indexing its k-mers", quiet)
        run_mmseqs(work, f"indexdb db db -s {mmseqs.SENSITIVITY} --threads {threads}")
