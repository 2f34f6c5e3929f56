"""The files of a run folder that users read, and may edit. None is replaced or removed unless a run wrote it."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

from hybrid.errors import UsageError
from hybrid.runs.content import file_digest
from hybrid.runs.files import JsonLines, as_bytes, write_atomically
from hybrid.runs.progress import say

RECORD, KEPT = "written.jsonl", "kept"


def inside(folder: Path, name: str) -> Path:
    """A folder may be a stranger's, with names and links that lead anywhere."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder / name} leads out of the run folder; remove that link, or choose another --out")
    return folder / name


class Outputs:
    """`inputs` are files that the run reads. One that lies in the folder stays as it is."""

    def __init__(self, folder: Path, inputs: Iterable[Path] = ()) -> None:
        self._folder, self._inputs = folder, {path.resolve() for path in inputs}
        self._record: JsonLines | None = None

    def write(self, name: str, data: bytes | str) -> None:
        """A file that is already right keeps its date, so that `make` and `rsync` see no change after a resume."""
        path, digest = inside(self._folder, name), hashlib.sha256(as_bytes(data)).hexdigest()
        present = file_digest(path) if path.is_file() else None
        if present and path.resolve() in self._inputs:
            return
        if present and present != digest:
            self._keep_if_edited(name, present)
        if not present or (name, digest) not in self._known:
            self._note(name, digest)
        if present != digest:
            write_atomically(path, data)

    def receive(self, name: str, content: IO[bytes]) -> None:
        """A file from another copy of this folder, whose own record comes with it."""
        if (path := inside(self._folder, name)).is_file():
            self._keep_if_edited(name, file_digest(path))
        write_atomically(path, content)

    def remove(self, name: str) -> None:
        if (path := inside(self._folder, name)).is_file() and path.resolve() not in self._inputs:
            self._keep_if_edited(name, file_digest(path))
            path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._record:
            self._record.close()

    def _note(self, name: str, digest: str) -> None:
        """Before the file is written, so that a crash leaves none that looks like an edit."""
        self._record = self._record or JsonLines(self._folder / RECORD)
        self._record.append({"files": {name: digest}})
        self._record.flush()
        if "_known" in vars(self):
            self._known.add((name, digest))

    @cached_property
    def _known(self) -> set[tuple[str, str]]:
        """It is read only once a file is in the way."""
        return {*_recorded(self._folder / RECORD), *_recorded(self._folder / "ledger.jsonl")}

    def _keep_if_edited(self, name: str, digest: str) -> None:
        if (name, digest) in self._known:
            return
        places = (inside(self._folder, f"{KEPT}/{number}/{name}") for number in itertools.count(1))
        place = next(path for path in places if not path.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).open("rb") as file:
            write_atomically(place, file, like=self._folder / name)
        say(f"warning: {self._folder / name} is not as a run left it, so it is kept as {place}")


def _recorded(path: Path) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                yield from json.loads(line)["files"].items()
