"""Files that may be in a bucket. For any other path, each of these is the plain operation."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from hybrid.buckets.urls import input_path, is_url, path_under, url_of, working_path, working_root
from hybrid.cache import private_cache_folder
from hybrid.files import file_digest, lock_file, write_atomically

if TYPE_CHECKING:
    from hybrid.buckets.mirror import Mirror
    from hybrid.buckets.view import View

_open: "dict[str, View]" = {}
"""By their local folders."""


def _find(path: Path) -> "tuple[View, str] | None":
    for folder, view in tuple(_open.items()):
        if f"{path}/".startswith(folder):
            return view, str(path)[len(folder) :]
    return None


def here(path: Any) -> Path:
    """A local path to read a file from, or one that does not exist if the file does not. `path` may be a URL."""
    if found := _find(path):
        found[0].fetch(found[1])
    elif url := (url_of(input_path(path)) if is_url(path) else url_of(path)):
        from hybrid.buckets.inputs import fetch

        fetch(url, path := input_path(url), may_be_folder=False)
    return Path(path)


def is_remote(path: Path) -> bool:
    """Whether reading this file of an open run folder takes a download."""
    return bool(_find(path)) and not path.exists()


def prefetch(paths: Iterable[Path]) -> None:
    from hybrid.buckets.bucket import each

    each(here, paths)


def release(path: Path) -> None:
    """A file that nobody holds open, which the working copy may drop once it is in the bucket."""
    if found := _find(path):
        found[0].touch(found[1])


def is_file(path: Path) -> bool:
    return found[0].has(found[1]) if (found := _find(path)) else os.path.isfile(here(path))  # noqa: PTH113


def digest_of(path: Path) -> str | None:
    """Its SHA-256, if it is a file."""
    if found := _find(path):
        return found[0].digest(found[1])
    return file_digest(path) if path.is_file() else None


def entries(folder: Path) -> list[Path]:
    names = set(os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208
    if found := _find(folder):
        names |= found[0].entries(found[1])
    return [folder / name for name in sorted(names)]


def opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """For reading a small part of it."""
    return found[0].opened(found[1]) if (found := _find(path)) else path.open("rb")


def put(path: Path, data: bytes) -> None:
    """Write a whole file at once, and not through a run's commit."""
    if url := url_of(path):
        from hybrid.buckets.bucket import Bucket

        Bucket(url).write("", data)
    else:
        write_atomically(path, data)


def remove(path: Path) -> None:
    if found := _find(path):
        found[0].remove(found[1])
    else:
        path.unlink(missing_ok=True)


def copy(path: Path, to: Path, keep: bool = True) -> None:
    """Within a run folder. Without `keep`, it is moved."""
    if (found := _find(path)) and not path.exists():
        mirror: Any = found[0]
        mirror.copy(found[1], str(to.relative_to(mirror.path)))
    elif keep:
        shutil.copy2(path, to)
    else:
        path.replace(to)
    if not keep:
        remove(path)


@contextlib.contextmanager
def _registered(view: "View", names: Iterable[str]) -> Iterator[None]:
    """A name that ends in a slash stands for the files in that folder."""
    from hybrid.buckets.bucket import each

    wanted = [name + child for name in names for child in (view.entries(name[:-1]) if name.endswith("/") else [""])]
    each(view.fetch, wanted)
    _open[f"{view.path}/"] = view
    try:
        yield
    finally:
        del _open[f"{view.path}/"]


@contextlib.contextmanager
def viewed(folder: Path, names: Iterable[str] = ("run.json", "events.jsonl")) -> Iterator[Path]:
    """A run folder, which may be live, for reading. `names` are there at once, and other files through `here`."""
    if not (url := url_of(folder)):
        yield folder
        return
    from hybrid.buckets.bucket import Bucket, refusing
    from hybrid.buckets.commits import CommitLog
    from hybrid.buckets.view import View

    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(dir=private_cache_folder("buckets").resolve()))
        path, log = path_under(Path(root), url), CommitLog(bucket := Bucket(url))
        with refusing():
            # Anything else may be too large to list.
            if (records := log.read()) or bucket.stat("run.json"):
                path.mkdir(parents=True)
                stack.enter_context(_registered(View(bucket, path, records, log.modified), names))
        yield path


@contextlib.contextmanager
def mirrored(url: str, names: Iterable[str], before_closing: Callable[[], None]) -> "Iterator[Mirror]":
    """A run folder for this run alone, which is committed at the end. Raises TimeoutError if another run has it."""
    from hybrid.buckets import lease
    from hybrid.buckets.bucket import Bucket, refusing
    from hybrid.buckets.commits import HEARTBEAT, CommitLog, Fenced, Record, check_exclusive
    from hybrid.buckets.mirror import Mirror

    root, path, owner, log = working_root(url), working_path(url), uuid.uuid4().hex, CommitLog(bucket := Bucket(url))
    root.mkdir(exist_ok=True)
    with lock_file(root / "lock"), contextlib.ExitStack() as stack:
        with refusing():
            records, note = log.read(), root / "owner"
            # A run that held this machine's lock is known to be over.
            if records and not records[-1].is_closed and not (note.exists() and note.read_text() == records[-1].owner):
                suspect = records[-1].owner
                if lease.is_live(bucket) or ((records := log.read()) and records[-1].owner != suspect):
                    raise TimeoutError
            check_exclusive(bucket, owner)
            note.write_text(owner)
            # Until the last commit is published, the last record has to list it.
            last = records[-1] if records else Record(owner)
            try:
                log.append(Record(owner, last.uploads, last.removed))
            except Fenced:
                raise TimeoutError from None
            stack.enter_context(lease.beating(bucket))
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            mirror = Mirror(bucket, path, log, records, owner)
            mirror.roll_forward(last)
            stack.enter_context(_registered(mirror, names))
        try:
            yield mirror
        finally:
            if not mirror.error:
                before_closing()
                mirror.commit(is_last=True)
                stack.close()
                bucket.delete(HEARTBEAT)
                shutil.rmtree(path)
