"""Fetching ColabFold's databases and setting them up with MMseqs2.

Each archive is downloaded, unpacked and converted in turn, and what a step used is deleted once the step is done. A
step fills a folder that it renames at the end, so an interrupted set-up repeats only that step.
"""

import contextlib
import gzip
import json
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import sync_files, write_atomically
from hybrid.fold.download import (
    DamagedError,
    check_database,
    checked_url,
    fetched,
    locked,
    open_url,
    require_room,
    writing_to,
)
from hybrid.fold.search.colabfold_folder import ColabFoldDatabases, how_to_get_pdb
from hybrid.fold.search.colabfold_program import has_gpu_search, run_mmseqs
from hybrid.fold.search.colabfold_species import is_binary_mapping

URL = "https://opendata.mmseqs.org/colabfold"

_LICENCE = "ColabFold's databases are by Mirdita et al. 2022; their sources and terms: https://colabfold.mmseqs.com"
_UNIREF, _ENVIRONMENTAL, _PDB = "uniref30_2302", "colabfold_envdb_202108", "pdb100_230517"
_TABLES = (".tsv", "_h.tsv", "_seq.tsv", "_aln.tsv")
_MAPPING, _TAXONOMY = f"{_UNIREF}_db_mapping", f"{_UNIREF}_db_taxonomy"
# An estimate of the disk in use while the last archive's tables are converted, as a multiple of all the archives.
_PEAK_RATIO = 4
_FORMAT_VERSION = 1
_BLOCK = 1 << 20


@dataclass(frozen=True)
class _Source:
    name: str
    suffix: str
    members: tuple[str, ...]
    usual_bytes: float
    """Assumed if the server does not tell."""


# Smallest first, so that a fault shows early.
_SOURCES = (
    _Source(_PDB, ".fasta.gz", (), 1e8),
    _Source(f"{_UNIREF}_newtaxonomy", ".tar.gz", (_MAPPING, _TAXONOMY), 2e9),
    _Source(_UNIREF, ".tar.gz", tuple(_UNIREF + table for table in _TABLES), 103e9),
    _Source(_ENVIRONMENTAL, ".tar.gz", tuple(_ENVIRONMENTAL + table for table in _TABLES), 120e9),
)


def download_colabfold(folder: Path, url: str | None = None, gpu: bool = False, quiet: bool = False) -> Path:
    """The folder to give to `--db`. It appears only when it is whole. `gpu` pads the databases."""
    url, target, work = checked_url(url or URL).rstrip("/"), folder / "colabfold", folder / "colabfold.part"
    say(_LICENCE)
    with writing_to(folder):
        if target.exists() and any(target.iterdir()):
            if not (found := ColabFoldDatabases.find(target)) or (gpu and not found.is_padded):
                wanted = "padded databases" if found else "databases"
                raise UsageError(f"{target} is there, without ColabFold's {wanted}; move it, or choose another --to")
            say(f"{target} is already there; delete it to download it again", quiet)
            return target
        # This also tells of a missing mmseqs before anything is downloaded.
        if not has_gpu_search() and gpu:
            raise UsageError("--gpu needs MMseqs2 release 16 or later, and the mmseqs on the PATH is older")
        folder.mkdir(parents=True, exist_ok=True)
        with locked(work):
            _require_room(url, work)
            _begin(work, gpu)
            for source in _SOURCES:
                _set_up(source, url, work, gpu, quiet)
            _publish(work, target)
    say(f"--templates also needs the PDB's files; {how_to_get_pdb(target)}", quiet)
    return target


def _require_room(url: str, work: Path) -> None:
    total = 0
    for source in _SOURCES:
        with open_url(f"{url}/{source.name}{source.suffix}", {}) as response:
            total += response.length or int(source.usual_bytes)
    peak = _PEAK_RATIO * total
    say(f"they are {total / 1e9:,.1f} GB to download, and need about {peak / 1e9:,.1f} GB of disk to set up")
    require_room(work.parent, peak - sum(path.lstat().st_size for path in work.rglob("*")))


def _begin(work: Path, gpu: bool) -> None:
    record, settings = work / "settings.json", json.dumps({"format_version": _FORMAT_VERSION, "gpu": gpu})
    if record.exists() and record.read_text() != settings:
        raise UsageError(f"{work} was begun {'without' if gpu else 'with'} --gpu; go on in that way, or delete it")
    write_atomically(record, settings)


def _set_up(source: _Source, url: str, work: Path, gpu: bool, quiet: bool) -> None:
    unpacked, converted = work / f"{source.name}.unpacked", work / f"{source.name}.converted"
    name = source.name + source.suffix
    if not unpacked.exists() and not converted.exists():
        partial = work / f"{name}.part"
        with fetched(f"{url}/{name}", partial, copies=1, quiet=quiet), _step(unpacked) as scratch:
            say(f"unpacking {name}", quiet)
            if source.members:
                _unpack(partial, source.members, scratch)
            else:
                check_database(partial)
                shutil.copyfile(partial, scratch / name)
    if not converted.exists():
        say(f"converting {source.name} with mmseqs", quiet)
        with _step(converted) as scratch:
            _convert(source, unpacked, scratch, gpu)
    shutil.rmtree(unpacked, ignore_errors=True)


@contextlib.contextmanager
def _step(result: Path) -> Iterator[Path]:
    scratch = result.with_name("scratch")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    yield scratch
    sync_files(scratch.iterdir())
    scratch.rename(result)


def _unpack(path: Path, names: tuple[str, ...], folder: Path) -> None:
    """Only regular files with the expected names are taken, so the archive chooses no path and makes no link."""
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if (name := Path(member.name).name) in names and member.isreg():
                    source = archive.extractfile(member)
                    assert source
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(source, file, _BLOCK)
            # Reading to the end tests gzip's checksum.
            while stream.read(_BLOCK):
                pass
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError) as error:
        raise DamagedError(error) from error
    if missing := [name for name in names if not (folder / name).exists()]:
        raise DamagedError(f"no {missing[0]}")


def _convert(source: _Source, unpacked: Path, folder: Path, gpu: bool) -> None:
    inputs = f"../{unpacked.name}"
    if source.name == _PDB:
        steps = [f"createdb {inputs}/{_PDB}{source.suffix} {'unpadded' if gpu else _PDB} --dbtype 1"]
        steps += [f"makepaddedseqdb unpadded {_PDB}", "rmdb unpadded", "rmdb unpadded_h"] if gpu else []
    elif _MAPPING in source.members:
        # Only ColabFold's own search reads the taxonomy.
        shutil.copyfile(unpacked / _TAXONOMY, folder / _TAXONOMY)
        if is_binary_mapping(unpacked / _MAPPING):
            shutil.copyfile(unpacked / _MAPPING, folder / _MAPPING)
            return
        steps = [f"createbintaxmapping {inputs}/{_MAPPING} {_MAPPING}"]
    else:
        steps = [f"tsv2exprofiledb {inputs}/{source.name} {source.name}_db{' --gpu 1' if gpu else ''}"]
    for step in steps:
        run_mmseqs(folder, step, {"MMSEQS_FORCE_MERGE": "1"})


def _publish(work: Path, target: Path) -> None:
    (whole := work / "whole").mkdir(exist_ok=True)
    for path in list(work.glob("*.converted/*")):
        path.rename(whole / path.name)
    ColabFoldDatabases.find(whole)
    whole.rename(target)
    shutil.rmtree(work)
