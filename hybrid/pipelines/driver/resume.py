"""Deciding which inputs an earlier run has finished, and saying why the others have to be done."""

import dataclasses
import itertools
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from hybrid.buckets.access import is_remote, prefetch
from hybrid.buckets.urls import unnamed
from hybrid.console import listed, say, shortened
from hybrid.errors import UsageError
from hybrid.pipelines.graph import Graph
from hybrid.pipelines.outcome import Input, Outcome
from hybrid.runs import codec, source
from hybrid.runs.config import RunConfig
from hybrid.runs.dependencies import Dependencies, Reached
from hybrid.runs.fingerprint import value_id
from hybrid.runs.folder import RunFolder, saved_state, stored_identity
from hybrid.runs.ledger import Entry, Ledger
from hybrid.runs.manifest import Manifest, Version, imported_digest
from hybrid.runs.values import read_values
from hybrid.runs.watched import Watcher
from hybrid.runs.writes import take_writes, watch_writes

NEW = "not done before"
_MOST_NAMED = 5


@dataclass(slots=True)
class Lookup:
    id: str
    named: str | None
    reached: Reached | None
    """None for an input that was given its id."""
    earlier: int = 0
    """How many equal inputs came before it."""
    outcome: Outcome | None = None
    """An earlier run's, if it still holds."""
    entry: Entry | None = None
    values: Iterable[Any] = ()
    """That outcome's, where they are read lazily and it has none."""
    reason: str = NEW


class Resume:
    """Writes nothing until `begin`, so it serves a dry run too."""

    def __init__(self, graph: Graph, settings: Any, config: RunConfig, shared: Any, path: Path, is_lazy: bool) -> None:
        self._is_lazy = is_lazy
        self._tracks_names = bool(graph.sink) or any(spec.stateful for spec in graph.stages)
        self._graph, self._path, self._force = graph, path, config.force
        self._settings, self._has_settings = settings, settings is not None
        self._dependencies, self._watcher = Dependencies(spec.stage for spec in graph.stages), Watcher(path)
        self._seen: set[int] = set()
        self._repeats: Counter[int] = Counter()
        self._folder: RunFolder | None = None
        self._manifest = manifest = Manifest.read(path)
        new = self._describe(settings, config.seed, shared)
        manifest.recover(path, new.files)
        latest = manifest.versions[-1] if manifest.versions else None
        if not latest and (path / "events.jsonl").exists():
            latest = self._adopt(new, settings, config.seed, shared)
        same = (old for old in reversed(manifest.versions) if not (self._force or manifest.changes(old, new)))
        self._version = next(same, new)
        self.changes = manifest.changes(latest, new) if latest and latest is not self._version else []
        self.starts_again = bool(self.changes or (latest and self._force))
        self._is_new = self._version is new
        self._files = new.files
        self._by_place = {os.path.abspath(unnamed(name)): name for name in new.files}  # noqa: PTH100
        self.watched = tuple(self._by_place)
        self._version.files = new.files | self._version.files
        needed = [need for spec in graph.stages for need in spec.needs if isinstance(need, Path)]
        named = {os.path.expanduser(name) for name in self._names if os.path.isfile(name)}  # noqa: PTH111, PTH113
        self._may_be_inputs = {
            place: name
            for place, name in self._by_place.items()
            if unnamed(name) not in named and not any(map(Path(unnamed(name)).is_relative_to, needed))
        }
        self._version.inputs = sorted({*self._version.inputs} - ({*new.files} - {*self._may_be_inputs.values()}))
        self._input_folders = {Path(name).parent for name in self._version.inputs}
        ignored = self._version.ignored
        self.ignored = [name for name, digest in new.ignored.items() if ignored.get(name, digest) != digest]
        if latest and not self._force:
            self._check_state(latest)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self._path)

    def _describe(self, settings: Any, seed: int, shared: Any) -> Version:
        graph = self._graph
        values: dict[str, Any] = {"the settings": settings}
        if settings is None:
            values = {f'stage "{spec.name}"': spec.stage for spec in graph.stages} | {"shared": shared}
        reached = {name: self._dependencies.of(value) for name, value in values.items()}
        parts = {name: found.digest for name, found in reached.items()}
        for name in sorted({name for found in reached.values() for name in found.code}):
            parts[name] = value_id([found.code[name] for found in reached.values() if name in found.code])
        self._names = set().union(*(found.names for found in reached.values()))
        self._imports_by_name = any(found.imports_by_name for found in reached.values())
        if graph.sink:
            parts["the output format"] = self._dependencies.of(tuple(graph.sink)).digest
        ignored = {}
        if settings is None:
            wiring = [(spec.name, spec.after, spec.join) for spec in graph.stages]
            parts |= {"the wiring": value_id(wiring), "the seed": str(seed)}
            self._names |= {need for spec in graph.stages for need in spec.needs if isinstance(need, Path)}
        else:
            ignored = {"seed": str(seed), "shared value": self._dependencies.of(shared).digest}
        return Version(uuid.uuid4().hex, parts, self._watcher.snapshot(self._names), ignored=ignored)

    def _adopt(self, new: Version, settings: Any, seed: int, shared: Any) -> Version:
        """The first release kept no manifest. Its token is worked out once, and from then on stands for `new`."""
        from hybrid.runs.migration import first_release_id

        stages = [(spec.name, spec.after, spec.join, spec.stage) for spec in self._graph.stages]
        token = first_release_id([stages, seed, shared] if settings is None else settings) or new.token
        adopted = dataclasses.replace(new, token=token, from_first_release=True)
        self._manifest.versions.append(adopted)
        owner = stored_identity(self._path).get("stages and settings", token)
        return adopted if owner == token else Version(owner, new.parts | {"a stage or a setting": ""}, new.files)

    def _check_state(self, latest: Version) -> None:
        """A saved state cannot be redone in part, so it is tied to the version that made it."""
        for spec in self._graph.stages:
            if spec.stateful and latest is not self._version and saved_state(self._path, spec.name) is not None:
                raise UsageError(
                    f'--out {self._path}: stage "{spec.name}" has a saved state, and {self.what_changed} since; '
                    "choose another folder, or pass --force to start again"
                )

    @property
    def what_changed(self) -> str:
        # A stage's digest covers its functions, and their names say more.
        names = [name for name in self.changes if not name.startswith('stage "')] or self.changes
        shown = [shortened(name, 80) for name in names[:_MOST_NAMED]]
        more = [f"{len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
        return f"{listed(shown + more)} {'has' if len(names) == 1 else 'have'} changed"

    @property
    def explanation(self) -> str:
        """Why the run `starts_again`."""
        if self._force:
            return "--force was given, so every input is done again"
        then = "every input is done again" if self._is_new else "the results of an earlier run like this one are used"
        return f"{self.what_changed}, so {then}"

    def begin(self, folder: RunFolder) -> None:
        self._folder, manifest = folder, self._manifest
        if self._force:
            folder.set_states_aside()
        manifest.versions = [*(old for old in manifest.versions if old is not self._version), self._version]
        manifest.running_since = time.time()
        manifest.write(self._path)
        self.ledger.open_for_adding()
        folder.outputs.protect(map(unnamed, self._files))
        take_writes()
        watch_writes(self.watched)
        if self._imports_by_name:
            # A stage that runs in this process may be given a module that is loaded already.
            self.imported(source.users_modules(list(sys.modules)))

    def cache_versions(self, shared: Any, seed: int) -> dict[str, str]:
        """For each stage with a cache, a digest of all that its results depend on besides its item."""
        versions = {}
        for spec in [spec for spec in self._graph.stages if spec.cache is True]:
            needs = [need for need in spec.needs if isinstance(need, Path)]
            reached = self._dependencies.of([spec.stage, spec.per_item, needs, shared, seed, self._settings])
            files = self._watcher.snapshot(reached.names)
            # Which modules it imports is known only for the pipeline as a whole.
            token = self._version.token if reached.imports_by_name else None
            versions[spec.name] = value_id([reached.digest, reached.code, sorted(files.items()), token])
        return versions

    def imported(self, modules: Iterable[str]) -> None:
        """Workers say what they have imported, which catches an import by a computed name."""
        new = set(modules) - self._version.modules.keys() - self._dependencies.own_modules
        if new and not self._has_settings:
            self._version.modules |= {name: imported_digest(name) for name in sorted(new)}
            self._manifest.write(self._path)

    def wrote(self, places: Iterable[str]) -> None:
        """Workers say which watched files they have written, so that the change is not taken for an edit."""
        if new := {self._by_place[place] for place in places if place in self._by_place} - {*self._manifest.written}:
            self._manifest.written += sorted(new)
            self._manifest.write(self._path)

    def look_up(self, index: int, name: str, given: Input) -> Lookup:
        token = self._version.token
        if given.id is not None:
            named = value_id([token, name])[:16] if given.name and self._tracks_names else None
            lookup = Lookup(value_id([token, given.id, None]), named, None)
        else:
            reached = self._dependencies.of([token, None, given.value], with_contents=True)
            reached.names.discard(token)
            if self._folder:
                self._folder.outputs.protect(filter(os.path.isfile, reached.names))
                self._note_inputs(reached.names)
            earlier = self._count(reached.digest)
            named = value_id([token, name])[:16] if isinstance(given.value, PurePath) else None
            lookup = Lookup(value_id([reached.digest, earlier]) if earlier else reached.digest, named, reached, earlier)
        entry = self.ledger.find(lookup.id)
        if self._version.from_first_release and lookup.reached:
            entry = self._migrated(entry, lookup, given)
        if entry:
            lookup.reason = self._objection(entry, lookup) or self._recall(entry, lookup, index, name)
            lookup.entry = entry if lookup.outcome else None
        elif self._force or self.changes:
            lookup.reason = "--force was given" if self._force else self.what_changed
        elif lookup.named in self.ledger.names:
            lookup.reason = "it has changed"
        if not lookup.outcome and (entry.is_counted if entry else lookup.named in self.ledger.counted_names):
            error = f"{lookup.reason}, but a saved state already includes it; --force starts again"
            lookup.outcome = Outcome(index=index, name=name, status="failed", error=error, resumed=True)
            lookup.entry = entry
        return lookup

    def _note_inputs(self, names: Iterable[str | Path]) -> None:
        """A stage may hold the folder that its inputs come from. A large one is watched as one entry."""
        for path in (Path(name).absolute() for name in names if self._may_be_inputs):
            for name in filter(None, (self._may_be_inputs.pop(str(place), None) for place in (path, *path.parents))):
                self._version.inputs.append(name)
                if Path(name).parent not in self._input_folders:
                    self._input_folders.add(Path(name).parent)
                    self._manifest.write(self._path)

    def _count(self, digest: str) -> int:
        """Equal inputs to a random stage have results of their own."""
        key = int(digest[:15], 16)
        if key not in self._seen:
            self._seen.add(key)
            return 0
        self._repeats[key] += 1
        return self._repeats[key]

    def _migrated(self, entry: Entry | None, lookup: Lookup, given: Input) -> Entry | None:
        """The first release's entry for an input, entered again with the id and the digest that it has now."""
        from hybrid.runs.migration import first_release_id

        assert lookup.reached
        if not entry and (lookup.earlier or not lookup.reached.is_plain):
            # It entered equal inputs under one id.
            entry = self.ledger.find(first_release_id([self._version.token, None, given.value]) or "", lookup.earlier)
        if entry and entry.depends is None:
            renewed = dataclasses.replace(entry, id=lookup.id, depends=self._depends(lookup))
            if renewed != entry and self._folder:
                self.ledger.add(renewed)
            return renewed
        return entry

    def _depends(self, lookup: Lookup) -> str | None:
        if not lookup.reached:
            return None
        # The id covers the file of a `Path`.
        names = (name for name in lookup.reached.names if not (isinstance(name, Path) and name.is_file()))
        files = self._watcher.snapshot(names)
        return value_id([lookup.reached.code, sorted(files.items())]) if files or lookup.reached.code else None

    def _objection(self, entry: Entry, lookup: Lookup) -> str | None:
        limit = self._graph.scope_limit
        if entry.status == "partial":
            return f"some of its {self._graph.row_unit}s failed"
        if entry.error:
            return f"it failed with {entry.error}"
        if entry.status != "done" and not entry.is_counted and (limit is None or limit > (entry.time_limit or 0)):
            return "it has a longer time limit"
        if entry.depends != self._depends(lookup):
            return "it has changed"
        if name := self.ledger.changed_artifact(entry):
            return f"its file {name} is missing or edited"
        return None

    def _recall(self, entry: Entry, lookup: Lookup, index: int, name: str) -> str:
        try:
            stored = self._path / entry.results if entry.results else None
            if stored and is_remote(stored):
                prefetch(self._path / later.results for later in self.ledger.following(entry) if later.results)
            found = read_values(stored) if stored else iter(codec.decode(entry.values))
            # One value shows whether their classes are still there.
            values = tuple(itertools.islice(found, 1) if self._is_lazy and stored else found)
        except codec.NotPlainError as error:
            return str(error)
        if self._is_lazy:
            lookup.values, values = read_values(stored) if stored else values, ()
        status: Any = entry.status
        recorded: dict[str, Any] = {"values": values, "stage": entry.stage, "seconds": entry.seconds}
        lookup.outcome = Outcome(index=index, name=name, status=status, resumed=True, **recorded)
        if self._folder:
            self._folder.outputs.claim(entry.files)
        return ""

    def entry(self, lookup: Lookup, **facts: Any) -> Entry:
        """The files that the input names are looked at only now, since a stage may have written one of them."""
        limit = self._graph.scope_limit
        return Entry(lookup.id, time_limit=limit, depends=self._depends(lookup), named=lookup.named, **facts)

    def close(self) -> None:
        self.ledger.close()
        if self._folder:
            self._note_own_writes()
            self._manifest.running_since = None
            self._manifest.write(self._path)

    def _note_own_writes(self) -> None:
        """A stage may hold the name of its own output, which must not make the next run start again."""
        self._watcher.forget()
        self.wrote(take_writes())
        after = self._watcher.snapshot(self._names)
        changed = self._manifest.changed_files(self._files, after)
        for name in sorted({*changed} - {*self._version.inputs}):
            if name in after and self._manifest.may_have_written(name):
                self._manifest.accept_write(name, after[name])
            else:
                say(f"warning: {name} changed during the run, so the next run will do every input again")
