"""`cache=True`: each stage's results, by a digest of all that they depend on, in one SQLite file of the run folder."""

import contextlib
import io
import sqlite3
from collections.abc import Container, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from hybrid.buckets.access import here
from hybrid.errors import HybridError
from hybrid.files import writing
from hybrid.pipelines.worker.outputs import Miss
from hybrid.runs import codec
from hybrid.runs.outputs import CACHE, inside


class CacheReader:
    """The stage that gives an item's stored result for its digest."""

    def __init__(self, path: Path, version: str) -> None:
        self._path, self._version = path, version

    @cached_property
    def _database(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=60, check_same_thread=False)

    def __call__(self, digest: str) -> Any:
        query = "SELECT result FROM results WHERE stage = ? AND item = ?"
        with contextlib.suppress(sqlite3.Error, TypeError, ValueError):
            ((data,),) = self._database.execute(query, (self._version, digest)).fetchall()
            return codec.load(io.BytesIO(data))
        return Miss()


class Cache:
    """`versions` has a digest of each stage that has a cache. With `force`, nothing counts as held."""

    def __init__(self, folder: Path, versions: Mapping[str, str], force: bool) -> None:
        self._path, self._versions = here(inside(folder, CACHE)).absolute(), versions
        with writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
        self.held: dict[str, set[str]] = {name: set() for name in versions}
        try:
            self._database = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS results (stage, item, result, PRIMARY KEY (stage, item))"
            )
            for name, version in () if force else versions.items():
                rows = self._database.execute("SELECT item FROM results WHERE stage = ?", (version,))
                self.held[name].update(item for (item,) in rows)
        except sqlite3.Error as error:
            raise HybridError(f"cannot read the cache {self._path}: {error}; it is safe to delete") from None

    def readers(self, repeated: Container[str]) -> dict[str, CacheReader]:
        """For the stages that have results, and for those whose items may be `repeated` within the run."""
        wanted = (name for name, held in self.held.items() if held or name in repeated)
        return {name: CacheReader(self._path, self._versions[name]) for name in wanted}

    def add(self, results: list[tuple[str, str, bytes]]) -> None:
        """Each is a stage's name, an item's digest and the result."""
        rows = ((self._versions[stage], item, result) for stage, item, result in results)
        try:
            with self._database:
                self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise HybridError(f"cannot write {self._path}: {error}; mend that and run the same command again") from None
        for stage, item, _ in results:
            self.held[stage].add(item)

    def close(self) -> None:
        self._database.close()
