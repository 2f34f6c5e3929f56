"""The run folder: who may open it, and what may be written in it."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from hybrid.cluster.locks import SOFT_SUFFIX, lock_file
from hybrid.errors import UsageError
from hybrid.runs.config import refuse_url
from hybrid.runs.files import PARTIAL_PREFIX, write_atomically
from hybrid.runs.lasting import lasting
from hybrid.runs.outputs import RECORD, Outputs, inside
from hybrid.runs.plain import untagged

FORMAT_VERSION = 1
_MARKER, _LOCK = "run.json", ".lock"
OWN_NAMES = {
    _MARKER,
    _LOCK,
    RECORD,
    "config.yaml",
    "events.jsonl",
    "ledger.jsonl",
    "summary.json",
    "report.html",
    "state",
}
# File managers and notebooks leave these in any folder that they show.
_HARMLESS = {_LOCK, _LOCK + SOFT_SUFFIX, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}


def default_folder(pipeline: str) -> Path:
    """Create `runs/PIPELINE-TIMESTAMP`. Runs that start in the same second get a folder each."""
    stem = "".join(c if c.isalnum() or c in "-_" else "_" for c in pipeline) + time.strftime("-%Y%m%d-%H%M%S")
    parent = lasting(Path("runs"))
    path, count = parent / stem, 1
    while True:
        try:
            path.mkdir(parents=True)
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


def _state_path(folder: Path, stage: str) -> Path:
    return folder / "state" / f"{stage}.bin"


def saved_state(folder: Path, stage: str) -> bytes | None:
    """What a stage last saved in a run folder. The run may be live."""
    path = _state_path(folder, stage)
    return path.read_bytes() if path.is_file() else None


class RunFolder:
    """An open run folder. It is locked until `close`, or until the process ends."""

    def __init__(self, path: Path, lock: contextlib.ExitStack, inputs: Iterable[Path] = ()) -> None:
        self.path, self.outputs = path, Outputs(path, inputs)
        self._lock = lock
        lock.callback(self.outputs.close)
        self.at_close: Callable[[], None] | None = None
        """Called once, while the folder is still locked."""

    @classmethod
    def open(
        cls,
        path: Path,
        pipeline: str,
        config: Any = None,
        identity: Mapping[str, Any] | None = None,
        inputs: Iterable[Path] = (),
    ) -> Self:
        """Create a folder, or reopen one of the same pipeline and `identity`. Any other is refused untouched.

        `inputs` are never replaced or removed, and a new folder is closed to whoever cannot read them.
        """
        path, inputs = Path(path), [file for file in inputs if file.is_file()]
        refuse_url(path, "--out")
        marker = _marker(pipeline, identity or {})
        try:
            path.mkdir(parents=True, exist_ok=True)
            _check(path, marker)
            for name in OWN_NAMES:
                inside(path, name)
            if not (path / _MARKER).exists():
                _restrict(path, inputs)
            folder = cls(path, _lock(path), inputs)
        except FileExistsError:
            raise UsageError(f"--out {path}: this is a file; name a folder") from None
        except OSError as error:
            raise UsageError(f"--out {path}: {error.strerror}") from None
        try:
            _check(path, marker)  # Another run may have come and gone before the lock was ours.
            for partial in path.rglob(f"{PARTIAL_PREFIX}*"):
                partial.unlink()
            folder.write(_MARKER, json.dumps(marker, indent=2) + "\n")
            if config is not None:
                from hybrid.runs.config_file import config_text

                folder.write("config.yaml", config_text(config))
        except BaseException:
            folder.close()
            raise
        return folder

    def write(self, name: str, data: bytes | str) -> Path:
        write_atomically(inside(self.path, name), data)
        return self.path / name

    def state(self, stage: str) -> bytes | None:
        return saved_state(self.path, stage)

    def save_state(self, stage: str, state: bytes) -> None:
        write_atomically(_state_path(self.path, stage), state)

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


def check_identity(path: Path, pipeline: str, identity: Mapping[str, Any]) -> None:
    """Refuse a folder that `RunFolder.open` would refuse for what it holds, and write nothing."""
    if path.is_dir():
        _check(path, _marker(pipeline, identity))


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
        raise UsageError(f"--out {path}: another run is using this folder; wait, or choose another") from None


def _restrict(path: Path, inputs: list[Path]) -> None:
    for reading, everything in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
        if not all(file.stat().st_mode & reading for file in inputs):
            with contextlib.suppress(PermissionError):  # It is somebody else's, who has chosen its mode.
                path.chmod(path.stat().st_mode & ~everything)


def _check(path: Path, wanted: dict[str, Any]) -> None:
    def refuse(reason: str) -> UsageError:
        return UsageError(f"--out {path}: {reason}; choose another folder")

    if not (path / _MARKER).exists():
        names = (one.name for one in path.iterdir())
        if foreign := sorted(name for name in names if name not in _HARMLESS and not name.startswith(PARTIAL_PREFIX)):
            raise refuse(f"it holds files that are not a run's, such as {foreign[0]}")
        return
    try:
        found = json.loads((path / _MARKER).read_bytes())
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
