"""Fetching AlphaFold2's parameters or a sequence database. An interrupted download goes on where it stopped."""

import contextlib
import gzip
import http.client
import json
import os
import re
import shutil
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.files import lock_file
from hybrid.fold.alphafold.parameters import model_name, parameters_id

_UNIPROT = "https://ftp.uniprot.org/pub/databases/uniprot"
_UNIPROT_LICENCE = "UniProt is by the UniProt Consortium, under CC BY 4.0: https://www.uniprot.org/help/license"
_PARAMETERS = {f"params_{model_name(n, multimer)}.npz": multimer for n in range(1, 6) for multimer in (False, True)}
_FORMAT_VERSION = 1
_BLOCK = 1 << 20
_TIMEOUT_SECONDS = 60
_PROGRESS_SECONDS = 5
_AGAIN = "run the same command again to go on"


@dataclass(frozen=True)
class Resource:
    url: str
    licence: str
    flag: str
    """The option of `hybrid run fold` that takes it."""

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


RESOURCES = {
    "alphafold2": Resource(
        "https://storage.googleapis.com/alphafold/alphafold_params_2022-12-06.tar",
        "AlphaFold's parameters are by DeepMind, under CC BY 4.0: https://creativecommons.org/licenses/by/4.0/",
        "--weights",
    ),
    "uniref90": Resource(f"{_UNIPROT}/uniref/uniref90/uniref90.fasta.gz", _UNIPROT_LICENCE, "--db"),
    "swissprot": Resource(
        f"{_UNIPROT}/current_release/knowledgebase/complete/uniprot_sprot.fasta.gz", _UNIPROT_LICENCE, "--db"
    ),
}


class DamagedError(Exception):
    """The downloaded bytes are wrong, so they are deleted and not resumed."""


def download(name: str, folder: Path, url: str | None = None, quiet: bool = False) -> Path:
    """The path to give to `hybrid run fold`. Nothing appears there until it is whole and checked."""
    resource = RESOURCES[name]
    url = checked_url(url or resource.url)
    is_archive = resource.flag == "--weights"
    target, partial = folder / (name if is_archive else resource.file_name), folder / f"{resource.file_name}.part"
    say(resource.licence)
    with writing_to(folder):
        if all((target / parameter).is_file() for parameter in _PARAMETERS) if is_archive else target.is_file():
            say(f"{target} is already there; delete it to download it again", quiet)
            return target
        folder.mkdir(parents=True, exist_ok=True)
        with locked(partial), fetched(url, partial, copies=2 if is_archive else 1, quiet=quiet):
            say(f"{'unpacking' if is_archive else 'checking'} {resource.file_name}", quiet)
            if is_archive:
                _unpack(partial, target)
            else:
                check_database(partial)
                partial.replace(target)
    return target


def checked_url(url: str) -> str:
    if not re.match(r"https?://[^\s/]+\S*$", url):
        raise UsageError(f"--url {url}: give an address that starts with http:// or https://")
    return url


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HybridError(f"cannot write {error.filename or folder}: {error.strerror}; choose another --to") from error


@contextlib.contextmanager
def fetched(url: str, partial: Path, copies: int, quiet: bool) -> Iterator[None]:
    """`partial` is whole within the block. It is deleted when the block ends well, or raises a DamagedError."""
    try:
        with partial.open("a+b") as file:
            try:
                _fetch(url, file, _origin_file(partial), copies, quiet)
            finally:
                if not file.seek(0, os.SEEK_END):
                    _discard(partial)
        yield
    except DamagedError as error:
        _discard(partial)
        raise HybridError(f"{url} gave a damaged or wrong file ({error}), which is deleted; try again") from error
    _discard(partial)


def open_url(url: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    try:
        request = urllib.request.Request(url, headers=headers)
        response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise HybridError(f"cannot download {url}: {cause}") from error
    return response


def require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"{needed / 1e9:,.1f} GB more, and has {free / 1e9:,.1f} GB"
        raise HybridError(f"{folder} needs {sizes}; make room, or choose another --to")


@contextlib.contextmanager
def locked(partial: Path) -> Iterator[None]:
    path = partial.with_name(f"{partial.name}.lock")
    try:
        lock = lock_file(path)
    except TimeoutError:
        raise UsageError(f"another download is writing {partial}; wait for it") from None
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _origin_file(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.json")


def _discard(partial: Path) -> None:
    partial.unlink(missing_ok=True)
    _origin_file(partial).unlink(missing_ok=True)


def _validator(origin: Path, url: str) -> str | None:
    """The ETag or date of the partial download, for If-Range. UniProt replaces its files every few weeks."""
    try:
        saved = json.loads(origin.read_text())
        return str(saved["validator"]) if saved["url"] == url and saved["validator"] else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _fetch(url: str, file: BinaryIO, origin: Path, copies: int, quiet: bool) -> None:
    validator, done = _validator(origin, url), file.seek(0, os.SEEK_END)
    # The last byte is asked for again, so that the range exists even if the file is whole.
    start = done - 1 if validator and done else 0
    headers = {"Range": f"bytes={start}-", "If-Range": validator or ""} if start else {}
    with open_url(url, headers) as response:
        if response.status != 206:
            start = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise DamagedError("not the range that was asked for")
        total = None if response.length is None else start + response.length
        if total:
            require_room(origin.parent, copies * total - done)
        file.truncate(start)
        tag = response.headers.get("ETag", "")
        validator = tag if tag.startswith('"') else response.headers.get("Last-Modified")
        origin.write_text(json.dumps({"format_version": _FORMAT_VERSION, "url": url, "validator": validator}))
        say(f"{'resuming' if start else 'downloading'} {url}", quiet)
        _copy(response, file, start, total, quiet)


def _copy(response: http.client.HTTPResponse, file: BinaryIO, start: int, total: int | None, quiet: bool) -> None:
    done = start
    began = shown = time.monotonic()
    while True:
        try:
            block = response.read1(_BLOCK)
        except (OSError, http.client.HTTPException) as error:
            raise HybridError(f"the download broke off at {_progress(done, total)} ({error}); {_AGAIN}") from error
        if not block:
            break
        done += file.write(block)
        if (now := time.monotonic()) - shown >= _PROGRESS_SECONDS:
            say(f"{_progress(done, total)}, {(done - start) / (now - began) / 1e6:.1f} MB/s", quiet)
            shown = now
    file.flush()
    os.fsync(file.fileno())
    if total and done < total:
        raise HybridError(f"the download broke off at {_progress(done, total)}; {_AGAIN}")
    if not done:
        raise DamagedError("it is empty")
    say(_progress(done, total), quiet)


def _progress(done: int, total: int | None) -> str:
    return f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB ({done / total:.0%})" if total else f"{done / 1e6:,.1f} MB"


def check_database(path: Path) -> None:
    """Reading to the end tests gzip's checksum. The file stays compressed, which the search can read."""
    try:
        with gzip.open(path) as file:
            if file.read(1) != b">":
                raise DamagedError("not FASTA")
            while file.read(_BLOCK):
                pass
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DamagedError(error) from error


def _unpack(path: Path, target: Path) -> None:
    """Only regular files with the expected names are taken, so the archive chooses no path and makes no link."""
    try:
        with tarfile.open(path, "r:") as archive:
            members = {Path(member.name).name: member for member in archive if member.isreg() and not member.issparse()}
            if missing := [name for name in _PARAMETERS if name not in members]:
                raise DamagedError(f"no {missing[0]}")
            target.mkdir(exist_ok=True)
            for name in filter(members.__contains__, ["LICENSE", *_PARAMETERS]):
                source, partial = archive.extractfile(members[name]), target / f"{name}.part"
                assert source
                try:
                    with partial.open("wb") as file:
                        shutil.copyfileobj(source, file, _BLOCK)
                        file.flush()
                        os.fsync(file.fileno())
                    if name in _PARAMETERS:
                        _check_parameters(partial, name)
                    partial.replace(target / name)
                finally:
                    partial.unlink(missing_ok=True)
    except tarfile.TarError as error:
        raise DamagedError(str(error).splitlines()[0]) from error


def _check_parameters(path: Path, name: str) -> None:
    try:
        parameters_id(path, _PARAMETERS[name])
        with zipfile.ZipFile(path) as arrays:
            if arrays.testzip():
                raise DamagedError(f"a wrong checksum in {name}")
    except (UsageError, zlib.error) as error:
        raise DamagedError(f"{name} is not that model's parameters") from error
