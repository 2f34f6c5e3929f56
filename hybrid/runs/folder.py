"""The run folder: who may open it, and what may be written in it."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from hybrid.buckets import access
from hybrid.buckets.urls import is_url, url_of, working_path
from hybrid.errors import UsageError
from hybrid.files import PARTIAL_PREFIX, SOFT_SUFFIX, lock_file, write_atomically
from hybrid.jobpaths import persistent_path
from hybrid.runs import journal
from hybrid.runs.codec import untagged
from hybrid.runs.outputs import CACHE, INTERNAL, OWN_NAMES, RECORD, Outputs, inside

if TYPE_CHECKING:
    from hybrid.buckets.commits import Upload
    from hybrid.buckets.mirror import Mirror

FORMAT_VERSION = 1
_MARKER, _LOCK = "run.json", ".lock"
# File managers and notebooks leave these in any folder that they show.
_HARMLESS = {_LOCK, _LOCK + SOFT_SUFFIX, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}
_READ_ON_OPENING = (_MARKER, RECORD, "manifest.json", "ledger.jsonl", "events.jsonl", "summary.json", "state/")


def dated_name(pipeline: str) -> str:
    return "".join(c if c.isalnum() or c in "-_" else "_" for c in pipeline) + time.strftime("-%Y%m%d-%H%M%S")


def default_folder(pipeline: str, create: bool = True) -> Path:
    """Create `runs/PIPELINE-TIMESTAMP`. Runs that start in the same second get a folder each."""
    stem, parent = dated_name(pipeline), persistent_path(Path("runs"))
    path, count = parent / stem, 1
    while True:
        try:
            if create:
                path.mkdir(parents=True)
            elif path.exists():
                continue
            return path
        except FileExistsError:
            count += 1
            path = parent / f"{stem}-{count}"
        except OSError as error:
            raise UsageError(f"cannot create {path}: {error.strerror}; name another folder with --out") from None


def check_artifact_name(name: str) -> None:
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\0" in name:
        raise ValueError(f"the artifact {name!r} must be a relative path inside the run folder")
    if parts[0].casefold() in OWN_NAMES:
        raise ValueError(f"the artifact {name!r} would replace the run folder's own {parts[0]}")
    if any(len(os.fsencode(part)) > 255 for part in parts):
        raise ValueError(f"the artifact {name!r} has a name of more than 255 bytes")


def state_name(stage: str) -> str:
    return f"state/{stage}.bin"


def saved_state(folder: Path, stage: str) -> bytes | None:
    """What a stage last saved in a run folder. The run may be live."""
    path = access.here(folder / state_name(stage))
    return path.read_bytes() if path.is_file() else None


class RunFolder:
    """An open run folder, for a pipeline that writes files of its own. It is locked until `close`.

    For a folder in a bucket, `path` is a working copy. What is written there is uploaded, but an earlier run's files
    are not in it, and one from `write` may be gone a minute later. So replace files whole, and do not append to them.

    >>> from hybrid.pipelines import Pipeline
    >>> with RunFolder.open("runs/lengths", "lengths") as folder:
    ...     pipeline = Pipeline("lengths").stage(lambda batch: [len(word) for word in batch])
    ...     run = pipeline.run(["ab", "c"], out=folder, executor="inline", quiet=True)
    ...     print(folder.write("total.txt", str(sum(run.results))).read_text())
    3
    """

    def __init__(
        self,
        path: Path,
        lock: contextlib.ExitStack,
        inputs: Iterable[Path],
        dry_run: bool,
        mirror: "Mirror | None" = None,
    ) -> None:
        self.path, self.outputs, self.is_dry_run = path, Outputs(path, inputs), dry_run
        self._lock, self.mirror = lock, mirror
        lock.callback(self.outputs.close)
        self.at_close: Callable[[], None] | None = None
        """Called once, while the folder is still locked."""

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        pipeline: str,
        identity: Mapping[str, Any] | None = None,
        inputs: Iterable[Path] = (),
        dry_run: bool = False,
    ) -> Self:
        """Create a folder, or open one of the same pipeline. Any other is refused untouched, with a `UsageError`.

        Args:
            path: The folder, or its URL.
            pipeline: The pipeline's name.
            identity: Settings, as JSON, that a folder must share with this run.
            inputs: Files that are never replaced or removed. A new folder is closed to whoever cannot read them.
            dry_run: Check the folder, but create, lock and write nothing.
        """
        path = working_path(path, "--out") if is_url(path) else Path(path)
        inputs, marker = [file for file in inputs if file.is_file()], _marker(pipeline, identity or {})
        if url := url_of(path):
            return cls._in_bucket(url, marker, inputs, dry_run)
        try:
            if not dry_run:
                path.mkdir(parents=True, exist_ok=True)
            if path.exists():
                _check(path, marker)
            if dry_run:
                return cls(path, contextlib.ExitStack(), inputs, dry_run)
            for name in OWN_NAMES:
                inside(path, name)
            if not (path / _MARKER).exists():
                _restrict(path, inputs)
            folder = cls(path, _lock(path), inputs, dry_run)
        except FileExistsError:
            raise UsageError(f"--out {path}: this is a file; name a folder") from None
        except OSError as error:
            raise UsageError(f"--out {path}: {error.strerror}") from None
        try:
            # A run may have started and ended between the first check and the lock.
            _check(path, marker)
            if not (path / _MARKER).exists():
                folder.write_own(_MARKER, json.dumps(marker, indent=2) + "\n")
        except BaseException:
            folder.close()
            raise
        return folder

    @classmethod
    def _in_bucket(cls, url: str, marker: dict[str, Any], inputs: list[Path], dry_run: bool) -> Self:
        path = working_path(url)
        _check_bucket(url, marker)
        with contextlib.ExitStack() as stack:
            if dry_run:
                view = stack.enter_context(access.viewed(path, _READ_ON_OPENING))
                return cls(view, stack.pop_all(), inputs, dry_run)
            try:
                mirror = stack.enter_context(access.mirrored(url, _READ_ON_OPENING, lambda: journal.roll_forward(path)))
            except TimeoutError:
                raise _in_use(url) from None
            if (path / _MARKER).exists():
                _check(path, marker)
            else:
                write_atomically(path / _MARKER, json.dumps(marker, indent=2) + "\n")
                mirror.commit()
            return cls(path, stack.pop_all(), inputs, dry_run, mirror)

    def write(self, name: str, data: bytes | str, per_input: bool = False) -> Path:
        """Write a file atomically, and return its path. If the user has edited the file, a copy is kept.

        Args:
            name: Its path in the folder.
            data: Its content.
            per_input: It belongs to one input, and is written by every run that has that input. After a run that does
                not write it, it is listed as stale.
        """
        if not self.is_dry_run:
            self.outputs.write(name, data, per_input)
        return self.path / name

    def remove(self, name: str) -> None:
        """Remove a file, if it is there. If the user has edited it, a copy is kept."""
        if not self.is_dry_run:
            self.outputs.remove(name)

    def keep(self, subfolder: str) -> None:
        """Never list the files in this subfolder as stale, since later runs may use them."""
        self.outputs.kept_folders.append(f"{subfolder}/")

    def clear_cache(self) -> None:
        """Forget the results of the stages that have `cache=True`. Call it between runs."""
        if not self.is_dry_run:
            access.remove(self.path / CACHE)

    def adopt(self, name: str, upload: "Upload") -> None:
        """An artifact that a worker has put in the bucket."""
        assert self.mirror
        if place := self.outputs.displaced(name, upload.digest):
            self.mirror.adopt(place, upload)
        elif self.outputs.make_way(name, upload.digest):
            self.mirror.adopt(name, upload)

    def write_own(self, name: str, data: bytes | str) -> Path:
        write_atomically(inside(self.path, name), data)
        return self.path / name

    def set_states_aside(self) -> None:
        for file in sorted(self.path.glob("state/*.bin")):
            self.remove(f"state/{file.name}")

    def close(self) -> None:
        at_close, self.at_close = self.at_close, None
        with self._lock:
            if at_close:
                at_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def pipeline_of(folder: Path) -> str:
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
        version, pipeline = int(marker["format_version"]), str(marker["pipeline"])
    except (FileNotFoundError, NotADirectoryError):
        cause = "it has no run.json" if folder.is_dir() else "no such folder"
        raise UsageError(f"{folder}: {cause}; name the --out folder of a run") from None
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{folder}: its run.json is not a run's; name the --out folder of a run") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{folder}: it has format {version}, from a later release; upgrade hybrid")
    return pipeline


def _marker(pipeline: str, identity: Mapping[str, Any]) -> dict[str, Any]:
    marker = {"format_version": FORMAT_VERSION, "pipeline": pipeline, "identity": dict(identity)}
    return dict(json.loads(json.dumps(marker, default=untagged)))


def stored_identity(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _MARKER).read_bytes())["identity"])
    except (OSError, ValueError, KeyError, TypeError):  # Opening the folder says what is wrong.
        return {}


def check_run_folder(path: Path) -> None:
    """Refuse a path that exists and is not a folder that some pipeline could open now."""
    if not path.is_dir():
        raise UsageError(f"--out {path}: this is a file; name a folder")
    if not (path / _MARKER).exists():
        _check(path, {})
    _lock(path).close()


def _lock(path: Path) -> contextlib.ExitStack:
    try:
        return lock_file(path / _LOCK)
    except TimeoutError:
        raise _in_use(path) from None


def _in_use(path: Path | str) -> UsageError:
    return UsageError(f"--out {path}: another run is using this folder; wait, or choose another")


def _restrict(path: Path, inputs: list[Path]) -> None:
    for reading, everything in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
        if not all(file.stat().st_mode & reading for file in inputs):
            with contextlib.suppress(PermissionError):  # It is somebody else's, who has chosen its mode.
                path.chmod(path.stat().st_mode & ~everything)


def _check_bucket(url: str, wanted: dict[str, Any]) -> None:
    from hybrid.buckets.bucket import Bucket, BucketError

    bucket = Bucket(url)
    try:
        if bucket.stat(""):
            raise UsageError(f"--out {url}: this is a file; name a folder")
        if bucket.stat(journal.RECORD):
            raise UsageError(f"--out {url}: it is a copy of a run that was killed; resume that one, and copy it again")
        marker = bucket.read(_MARKER)
        _check_marker(url, marker, () if marker else {*bucket.children()} - {INTERNAL}, wanted)
    except BucketError as error:
        raise UsageError(f"--out {error}") from None


def _check(path: Path, wanted: dict[str, Any]) -> None:
    marker = (path / _MARKER).read_bytes() if (path / _MARKER).exists() else None
    _check_marker(path, marker, (entry.name for entry in path.iterdir()), wanted)
    if (path / INTERNAL / "commits").is_dir():
        from hybrid.buckets.commits import is_whole_copy

        if not is_whole_copy(path):
            raise UsageError(
                f"--out {path}: it was copied from a bucket while its run was live or had been killed, so its ledger "
                "is behind its files; let the run end there, and copy it again"
            )


def _check_marker(path: Path | str, marker: bytes | None, names: Iterable[str], wanted: dict[str, Any]) -> None:
    def refuse(reason: str) -> UsageError:
        return UsageError(f"--out {path}: {reason}; choose another folder")

    if marker is None:
        if foreign := sorted(name for name in names if name not in _HARMLESS and not name.startswith(PARTIAL_PREFIX)):
            raise refuse(f"it holds files that are not a run's, such as {foreign[0]}")
        return
    try:
        found = json.loads(marker)
        version, pipeline, identity = int(found["format_version"]), found["pipeline"], dict(found["identity"])
    except (ValueError, TypeError, KeyError):
        raise refuse(f"its {_MARKER} is not a run's") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"--out {path}: it has format {version}, from a later release; upgrade hybrid")
    if pipeline != wanted["pipeline"]:
        raise refuse(f"it holds a run of {pipeline}, not {wanted['pipeline']}")
    for name, value in wanted["identity"].items():
        if identity.get(name, value) != value:
            raise refuse(f"it holds a run with {name} {identity[name]}, not {value}")
