"""The folder of ColabFold's databases: finding them in it, checking that they are whole, and knowing a copy."""

import hashlib
import itertools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.pipelines import content_id

_UNIREF, _ENVIRONMENTAL, _PDB = r"uniref30_\d+_db", r"colabfold_envdb_\d+_db", r"pdb(?:100|70)_\d+"
# A cluster database has representatives, members, the headers of both, and the members' alignments.
_CLUSTER_PARTS, _PLAIN_PARTS = ("", "_h", "_seq", "_seq_h", "_aln"), ("", "_h")
_FINISH = "copy it again, finish ColabFold's setup_databases.sh, or get a new one with hybrid download colabfold"
_SAMPLE_BYTES = 1 << 16
# Flags in a .dbtype file.
_PADDED, _COMPRESSED = 8 << 16, 1 << 31
# The entry of an index that holds its k-mers.
_KMERS = b"9"


@dataclass(frozen=True)
class Database:
    name: str
    identity: str
    is_padded: bool
    """Laid out for the GPU. MMseqs2 before release 16 cannot read it."""
    is_indexed: bool
    has_kmers: bool
    """Whether its index serves a search on the CPU. One that was made for the GPU does not."""


@dataclass(frozen=True)
class ColabFoldDatabases:
    folder: Path
    uniref: Database
    environmental: Database | None
    pdb: Database | None
    species_identity: str | None
    """That of the table of species, which pairing needs."""

    @classmethod
    def find(cls, folder: Path) -> "ColabFoldDatabases | None":
        """None if this is no folder of ColabFold's databases. Of several releases of one, the newest is taken."""
        try:
            names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
            if not any(re.match(r"(uniref30|colabfold_envdb)_\d+(?!\d|.*\.fa)", name) for name in names):
                return None
            uniref = _newest(folder, names, _UNIREF, _CLUSTER_PARTS)
            if not uniref:
                raise UsageError(f"{folder} has ColabFold's files, but no database such as uniref30_2302_db; {_FINISH}")
            mapping = folder / f"{uniref.name}_mapping"
            return cls(
                folder.absolute(),
                uniref,
                _newest(folder, names, _ENVIRONMENTAL, _CLUSTER_PARTS),
                _newest(folder, names, _PDB, _PLAIN_PARTS),
                _sample(mapping) if mapping.is_file() else None,
            )
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or folder}: {error.strerror}; {_FINISH}") from error

    @property
    def identity(self) -> str:
        """Of what alignments depend on. A copy shares it, and adding an index or the PDB leaves it as it is."""
        environmental = self.environmental and self.environmental.identity
        return content_id([self.uniref.identity, environmental, self.species_identity])

    @property
    def paths(self) -> list[Path]:
        """What a node needs to have."""
        return [self.folder / f"{each.name}.dbtype" for each in (self.uniref, self.environmental) if each]

    @property
    def is_padded(self) -> bool:
        return all(each.is_padded for each in (self.uniref, self.environmental, self.pdb) if each)

    @property
    def mapping(self) -> Path:
        return self.folder / f"{self.uniref.name}_mapping"

    def require(self, environmental: bool = False, pairing: bool = False, templates: bool = False) -> None:
        """Raises a UsageError that names what the folder lacks for these uses."""
        if environmental and not self.environmental:
            raise UsageError(f"{self.folder} has no colabfold_envdb_202108_db; use --no-environmental, {_FINISH}")
        if pairing and not self.species_identity:
            raise UsageError(f"there is no {self.mapping} to pair by; use --pair-mode unpaired, {_FINISH}")
        if templates and not self.pdb:
            raise UsageError(f"--templates: {self.folder} has no pdb100_230517; {_FINISH}")
        if templates and not any((self.folder / "pdb" / "divided").glob("*/*.cif.gz")):
            raise UsageError(f"--templates: {self.folder} has none of the PDB's files; {how_to_get_pdb(self.folder)}")

    def mmcif(self, entry: str) -> bytes | None:
        """A PDB entry, gzipped, if the folder's mirror has it."""
        paths = (self.folder / "pdb" / kind / entry[1:3] / f"{entry}.cif.gz" for kind in ("divided", "obsolete"))
        return next((path.read_bytes() for path in paths if path.is_file()), None)


def how_to_get_pdb(folder: Path) -> str:
    source = "rsync.wwpdb.org::ftp/data/structures/divided/mmCIF/"
    return f"get them with: rsync -rlpt --mkpath --port=33444 {source} {shlex.quote(str(folder / 'pdb/divided'))}"


def _newest(folder: Path, names: list[str], pattern: str, parts: tuple[str, ...]) -> Database | None:
    matches = (re.fullmatch(rf"({pattern})(_h|_seq|_seq_h|_aln)?(\.index|\.dbtype)", name) for name in names)
    if not (name := max((match[1] for match in matches if match), default=None)):
        return None
    identity = content_id([_checked_sample(folder / f"{name}{part}") for part in parts])
    index = folder / f"{name}.idx.index"
    keys = [line.partition(b"\t")[0] for line in index.read_bytes().splitlines()] if index.is_file() else []
    return Database(name, identity, bool(_flags(folder / name) & _PADDED), bool(keys), _KMERS in keys)


def _flags(path: Path) -> int:
    return int.from_bytes(Path(f"{path}.dbtype").read_bytes()[:4], "little")


def _checked_sample(path: Path) -> list[str]:
    """A database's data is one file, or one for each thread that wrote it. Its index has a line for each entry."""
    numbered = itertools.takewhile(Path.is_file, (Path(f"{path}.{number}") for number in itertools.count()))
    files, index = list(numbered) or [path], Path(f"{path}.index")
    is_plain = not _flags(path) & (_PADDED | _COMPRESSED)
    with index.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SAMPLE_BYTES))
        tail = file.read()
    entries = re.findall(rb"\t(\d+)\t(\d+)\n", tail)
    if not entries or not tail.endswith(b"\n"):
        raise UsageError(f"{index} is cut off or damaged; {_FINISH}")
    end = max(int(offset) + (int(length) if is_plain else 1) for offset, length in entries)
    if sum(file.stat().st_size for file in files) < end:
        raise UsageError(f"{path} is shorter than its index says; {_FINISH}")
    return [_sample(file) for file in (index, *files)]


def _sample(path: Path) -> str:
    """A digest of a file's size and of 17 pieces from its start to its end, since reading all would take an hour."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted({max(0, size - _SAMPLE_BYTES) * piece // 16 for piece in range(17)}):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
