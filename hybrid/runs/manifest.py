"""`manifest.json`: what the results in a run folder were made from.

Each input's id starts with a token that stands for the stages. The manifest keeps each token beside the digests that it
stood for. A run whose digests equal a version's takes that token, and so finds its results. Any other gets a new token,
and the digests that differ tell the user why.
"""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.buckets.urls import unnamed
from hybrid.errors import UsageError
from hybrid.files import write_atomically
from hybrid.runs import source
from hybrid.runs.dependencies import module_label
from hybrid.runs.watched import EMPTY_FILE, Snapshot

MANIFEST = "manifest.json"
FORMAT_VERSION = 1

_MOST_VERSIONS = 16
# A killed run's log may be this far behind its workers.
_LOG_DELAY_SECONDS = 2


@dataclass
class Version:
    token: str
    parts: dict[str, str]
    """A digest for each stage, definition and setting, by the words that a message uses for it."""
    files: Snapshot
    modules: dict[str, str] = field(default_factory=dict)
    """A digest for each module of the user's that a worker has imported."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Digests of what `settings=` leaves out, as its first run had them."""
    from_first_release: bool = False
    inputs: list[str] = field(default_factory=list)
    """Those of `files` that are inputs, and that the stages name only by their folder."""

    def owned_by_inputs(self, names: Iterable[str]) -> set[str]:
        """A change to one of these does not concern the stages. A new file beside an input is taken to be one too."""
        inputs, folders = set(self.inputs), {Path(name).parent for name in self.inputs}
        return {name for name in names if name in inputs or (name not in self.files and Path(name).parent in folders)}


@dataclass
class Manifest:
    versions: list[Version] = field(default_factory=list)
    """The latest run's comes last."""
    written: list[str] = field(default_factory=list)
    """Files that the stages name, and write themselves."""
    running_since: float | None = None
    """By the clock of the folder's file system. It stays set if the run is killed."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            record = json.loads((folder / MANIFEST).read_bytes())
            if record.pop("format_version") > FORMAT_VERSION:
                raise UsageError(f"{folder / MANIFEST} is from a later release; upgrade hybrid")
            return cls(**record | {"versions": [Version(**version) for version in record["versions"]]})
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{folder / MANIFEST} is damaged ({error}); put back a copy, or delete it") from None

    def write(self, folder: Path) -> None:
        del self.versions[:-_MOST_VERSIONS]
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps(record, indent=1) + "\n")

    def changes(self, old: Version, new: Version) -> list[str]:
        """What has changed since `old`, in words."""
        parts = [name for name in new.parts | old.parts if old.parts.get(name) != new.parts.get(name)]
        modules = [module_label(name) for name, digest in old.modules.items() if imported_digest(name) != digest]
        of_inputs = old.owned_by_inputs(files := self.changed_files(old.files, new.files))
        return list(dict.fromkeys([*parts, *modules, *(name for name in files if name not in of_inputs)]))

    def changed_files(self, old: Snapshot, new: Snapshot) -> list[str]:
        """A file that the stages write is no loss: if they need it, they make it again."""
        lost = {name for name in self.written if new.get(name, EMPTY_FILE) == EMPTY_FILE}
        return sorted(name for name in (old.keys() | new.keys()) - lost if old.get(name) != new.get(name))

    def accept_write(self, name: str, mark: str) -> None:
        """The latest run's stages have left a file so. Every version that agreed with that run on it still does."""
        before = self.versions[-1].files.get(name)
        for version in self.versions:
            if version.files.get(name) == before:
                version.files[name] = mark
        self.written += [name] * (name not in self.written)

    def recover(self, folder: Path, files: Snapshot) -> None:
        """A run that was killed could not note what its stages wrote, so the files' dates have to tell."""
        if self.running_since is not None and self.versions and (folder / "events.jsonl").exists():
            start, end = self.running_since, (folder / "events.jsonl").stat().st_mtime + _LOG_DELAY_SECONDS
            for name in filter(self.may_have_written, files):
                if start <= os.stat(unnamed(name)).st_ctime <= end:  # noqa: PTH116
                    self.accept_write(name, files[name])

    def may_have_written(self, name: str) -> bool:
        """Whether a change to this file during the latest run is the stages' own."""
        return name in self.written or self.versions[-1].files.get(name, EMPTY_FILE) == EMPTY_FILE


def imported_digest(module: str) -> str:
    """Of the file that an import would find now."""
    file = source.find_module(module).get(module)
    return source.module_digest(file) if file else "missing"
