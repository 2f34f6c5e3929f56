"""The files of a run folder that users read, and may edit. None is replaced or removed unless a run wrote it."""

import contextlib
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from hybrid.buckets.access import digest_of, here, is_file, remove
from hybrid.buckets.urls import url_of
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.files import JsonLines, as_bytes, file_digest, sync_files, write_atomically

RECORD, KEPT, INTERNAL = "written.jsonl", "kept", ".hybrid"
CACHE = f"{INTERNAL}/cache-1.sqlite"
OWN_NAMES = {
    *("run.json", ".lock", RECORD, "manifest.json", "config.yaml", "events.jsonl", "ledger.jsonl", "summary.json"),
    *("report.html", "state", INTERNAL),
}


def inside(folder: Path, name: str) -> Path:
    """A folder may be a stranger's, with names and links that lead anywhere."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder / name} leads out of the run folder; remove that link, or choose another --out")
    return folder / name


class Outputs:
    """`inputs` are files that the run reads. One that lies in the folder stays as it is."""

    def __init__(self, folder: Path, inputs: Iterable[Path] = ()) -> None:
        self._folder, self._prefix, self._url = folder, f"{folder.resolve()}{os.sep}", url_of(folder)
        self._inputs = {Path(self._place(path)) for path in inputs}
        self._record: JsonLines | None = None
        # The writer's thread and the caller's both write.
        self._lock = threading.RLock()
        self._unsynced: list[Path] | None = None
        self.kept_folders = [f"{KEPT}/"]
        # In a new folder nothing can be stale, so no names are held.
        self._claimed: set[str] | None = set() if (folder / "events.jsonl").exists() else None

    @contextlib.contextmanager
    def syncing_in_groups(self) -> Iterator[None]:
        """Inside this, `write` waits for no disk. Whoever calls `take_unsynced` makes its files durable."""
        self._unsynced = []
        try:
            yield
        finally:
            paths, self._unsynced = self.take_unsynced(), None
            sync_files(paths)

    def take_unsynced(self) -> list[Path]:
        paths = self._unsynced or []
        return [paths.pop() for _ in range(len(paths))]

    def protect(self, files: Iterable[str | Path]) -> None:
        """More inputs, which only the run comes to know of."""
        self._inputs.update(Path(path) for path in map(self._place, files) if path.startswith(self._prefix))

    def _place(self, file: str | Path) -> str:
        """An input that lies in this folder's part of a bucket is read from a copy elsewhere."""
        if self._url and (url := url_of(file) or "").startswith(f"{self._url}/"):
            return self._prefix + url.removeprefix(f"{self._url}/")
        return os.path.realpath(file)

    def claim(self, names: Iterable[str]) -> None:
        """These files belong to the present run."""
        if self._claimed is not None:
            self._claimed.update(names)

    def stale(self) -> list[str]:
        """The files of earlier runs' inputs that this run has neither written nor claimed."""
        if self._claimed is None:
            return []
        earlier = (*_recorded(self._folder / RECORD, "per_input"), *_recorded(self._folder / "ledger.jsonl"))
        names = {name for name, _ in earlier if not name.startswith(tuple(self.kept_folders))} - self._claimed
        files = ((name, self._folder / name) for name in sorted(names))
        return [name for name, file in files if is_file(file) and file.resolve() not in self._inputs]

    def write(self, name: str, data: bytes | str, per_input: bool = False) -> None:
        """A file that is already right keeps its date, so that `make` and `rsync` see no change after a resume."""
        if self.make_way(name, hashlib.sha256(as_bytes(data)).hexdigest(), per_input):
            write_atomically(path := self._folder / name, data, sync=(unsynced := self._unsynced) is None)
            if unsynced is not None:
                unsynced.append(path)

    def make_way(self, name: str, digest: str, per_input: bool = False) -> bool:
        """All that comes before a file is written. False if it is not to be."""
        if self._url and "?versionId=" in name:
            raise UsageError(f'{self._url}/{name}: S3\'s client would cut this name at "?versionId="; give another')
        present = digest_of(path := inside(self._folder, name))
        self.claim([name])
        if present and path.resolve() in self._inputs:
            return False
        with self._lock:
            if present and present != digest:
                self._keep_if_edited(name, present)
            if not present or (name, digest) not in self._known:
                self._note(name, digest, per_input)
        return present != digest

    def write_artifact(self, name: str, data: bytes) -> None:
        if self._inputs and (place := self.displaced(name, hashlib.sha256(data).hexdigest())):
            write_atomically(self._folder / place, data)
        self.write(name, data)

    def displaced(self, name: str, digest: str) -> str | None:
        """A stage's result is never dropped. If an input is in its place, this is where it goes, in `kept/`."""
        if (path := self._folder / name).resolve() not in self._inputs or digest_of(path) in (None, digest):
            return None
        place = self.free_place(name)
        say(f"warning: {path} is an input of this run, so the new file of that name is {place}")
        return str(place.relative_to(self._folder))

    def receive(self, name: str, content: IO[bytes]) -> None:
        """A file from another copy of this folder, whose own record comes with it."""
        if (path := inside(self._folder, name)).is_file():
            self._keep_if_edited(name, file_digest(path))
        write_atomically(path, content)

    def is_a_runs(self, name: str) -> bool:
        """Whether a run has written a file of this name, and not only the user."""
        return name.partition("/")[0] in OWN_NAMES or name in self._names

    def withdraw(self, name: str) -> bool:
        """A file that another copy of this folder has lost, if a run wrote it. True if it has gone to `kept/`.

        It goes there unless a run removed it or has kept it, since somebody may have deleted the other copy by hand.
        """
        if not (self.is_a_runs(name) and (path := inside(self._folder, name)).is_file()):
            return False
        copies = (folder / name for folder in self._folder.glob(f"{KEPT}/*"))
        if (name, digest := file_digest(path)) in self._removed or any(digest_of(copy) == digest for copy in copies):
            path.unlink()
            return False
        path.rename(self.free_place(name))
        return True

    def remove(self, name: str) -> None:
        if (present := digest_of(path := inside(self._folder, name))) and path.resolve() not in self._inputs:
            with self._lock:
                self._keep_if_edited(name, present)
                self._append({"removed": {name: present}})
            remove(path)

    def close(self) -> None:
        if self._record:
            self._record.close()

    def _note(self, name: str, digest: str, per_input: bool) -> None:
        """Before the file is written, so that a crash leaves none that looks like an edit."""
        self._append({"files": {name: digest}} | ({"per_input": True} if per_input else {}))
        if "_known" in vars(self):
            self._known.add((name, digest))

    def _append(self, line: dict[str, Any]) -> None:
        self._record = self._record or JsonLines(self._folder / RECORD)
        self._record.append(line)
        self._record.flush()

    @cached_property
    def _removed(self) -> set[tuple[str, str]]:
        return set(_recorded(self._folder / RECORD, "removed", key="removed"))

    @cached_property
    def _known(self) -> set[tuple[str, str]]:
        """It is read only once a file is in the way."""
        return {*_recorded(self._folder / RECORD), *_recorded(self._folder / "ledger.jsonl")}

    @cached_property
    def _names(self) -> set[str]:
        return {name for name, _ in self._known}

    def _keep_if_edited(self, name: str, digest: str) -> None:
        if (name, digest) in self._known:
            return
        place = self.free_place(name)
        with here(self._folder / name).open("rb") as file:
            write_atomically(place, file, like=self._folder / name)
        say(f"warning: {self._folder / name} may have been edited, so it is kept as {place}")

    def free_place(self, name: str) -> Path:
        places = (inside(self._folder, f"{KEPT}/{number}/{name}") for number in itertools.count(1))
        place = next(path for path in places if not (path.exists() or is_file(path)))
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def _recorded(path: Path, having: str = "files", key: str = "files") -> Iterator[tuple[str, str]]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                record = json.loads(line)
                yield from record[key].items() if having in record else ()
