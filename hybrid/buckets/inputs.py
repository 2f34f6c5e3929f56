"""Copies of the inputs that are in a bucket. An object is downloaded again only if it has changed."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from hybrid.buckets.bucket import Bucket, Stat, each, refusing
from hybrid.buckets.urls import named
from hybrid.cache import cache_folder, private_cache_folder
from hybrid.console import counted, say
from hybrid.errors import UsageError
from hybrid.files import PARTIAL_PREFIX, lock_file, write_atomically, writing

_WORTH_A_NOTICE = 64 << 20
_MOST_FILES = 1_000_000

_fetched: set[Path] = set()


def fetch(url: str, path: Path, may_be_folder: bool = True, quiet: bool = False, version: str | None = None) -> bool:
    """Make `path` what the object or the folder at `url` is now. False if there is neither.

    With `version`, which is another copy's, anything else is refused.
    """
    bucket = Bucket(url)
    with refusing():
        stat = bucket.stat("")
        listing = {"": stat} if stat else bucket.listing() if may_be_folder else {}
        wanted = {name: stat for name, stat in listing.items() if ".hybrid" not in name.split("/")}
        if len(wanted) > _MOST_FILES:
            raise UsageError(f"{url} holds over {_MOST_FILES:,} files; name a folder inside it")
        if version and version != _joined({name: stat.version for name, stat in wanted.items()}):
            raise UsageError("it has changed since the run began")
        if not wanted and not path.is_file():
            return False
        with _locked(path):
            _remove_others(path, {path / name for name in wanted})
            _download(bucket, path, {n: s for n, s in wanted.items() if not _is_current(path / n, s)}, quiet)
    _fetched.add(path)
    return bool(wanted)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with writing(path), lock_file(_note(path).with_suffix(".lock"), wait=True):
        yield


def unchecked_copies() -> set[Path]:
    """Those that this process has fetched since it last checked them."""
    # A copy's notes are in its own cache, and `HYBRID_CACHE` may have changed since.
    cache = cache_folder("buckets").resolve()
    return {path for path in tuple(_fetched) if path.is_relative_to(cache)}


def check_unwritten(copies: set[Path]) -> None:
    """Refuse to call a run done if it has written to a copy. Modes alone stop neither root nor a new file."""
    _fetched.difference_update(copies)
    for path in copies:
        with _locked(path):
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                if _is_added(file) or _is_edited(file):
                    raise _written_to(file)


def _is_added(file: Path) -> bool:
    is_scratch = file.name.startswith(PARTIAL_PREFIX) or file.parent.name == "__pycache__"
    return bool(file.stat().st_mode & 0o200) and not is_scratch and not _note(file).exists()


def _is_edited(file: Path) -> bool:
    if not (note := _note(file)).exists():
        return False
    noted = note.read_text()
    return noted != _mark(file, version=noted.partition(" ")[0])


def _written_to(file: Path) -> UsageError:
    return UsageError(
        f"{named(file)} was written only to a copy, in {private_cache_folder('buckets')}, since a setting's URL is an "
        "input: move it away, return such files as Artifacts, and give --out the URL"
    )


def version_of(path: Path) -> str:
    """Of a copy, by the objects that it was made from."""
    files = {"": path} if path.is_file() else {str(file.relative_to(path)): file for file in path.rglob("*")}
    notes = {name: _note(file) for name, file in files.items() if file.is_file() and not _is_edited(file)}
    return _joined({name: note.read_text().split()[0] for name, note in notes.items() if note.exists()})


def _joined(versions: dict[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(versions.items())).encode()).hexdigest()


def _note(path: Path) -> Path:
    """Where the version of a copy is written down."""
    (folder := private_cache_folder("buckets") / "versions").mkdir(exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def _mark(path: Path, version: str) -> str:
    status = path.stat()
    return f"{version} {status.st_size} {status.st_mtime_ns}"


def _is_current(path: Path, stat: Stat) -> bool:
    with contextlib.suppress(OSError):
        return _note(path).read_text() == _mark(path, stat.version)
    return False


def _remove_others(path: Path, wanted: set[Path]) -> None:
    if path in wanted and path.is_dir():
        shutil.rmtree(path)
    for file in [*path.parents, path, *path.rglob("*")]:
        if file not in wanted and file.is_file() and not file.name.startswith(PARTIAL_PREFIX):
            if _is_added(file):
                raise _written_to(file)
            file.unlink(missing_ok=True)


def _download(bucket: Bucket, path: Path, wanted: dict[str, Stat], quiet: bool) -> None:
    def download(name: str) -> None:
        if not (partial := bucket.download(name, path / name)):
            raise UsageError(f"{path / name} was deleted while it was being read")
        # A large file is known by its date, which must be the same on each machine.
        os.utime(partial, (partial.stat().st_mtime, wanted[name].modified))
        # What is written to it would never reach the bucket.
        partial.chmod(0o444)
        partial.replace(path / name)
        write_atomically(_note(path / name), _mark(path / name, wanted[name].version), sync=False)

    path.parent.mkdir(parents=True, exist_ok=True)
    size, free = sum(stat.size for stat in wanted.values()), shutil.disk_usage(path.parent).free
    if size > free:
        raise UsageError(
            f"{bucket.url} needs {size / 1e9:,.1f} GB, and the cache's disk has {free / 1e9:,.1f} GB free: "
            "set HYBRID_CACHE to a folder on a larger one"
        )
    if size > _WORTH_A_NOTICE:
        say(f"downloading {bucket.url}: {counted(len(wanted), 'file')}, {size / 1e9:,.1f} GB", quiet)
    each(download, wanted)
