"""An input's results on their way to the ledger. Large ones go to a file, as one `codec.dumps` after another."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hybrid.buckets.access import here, release
from hybrid.files import writing
from hybrid.runs import codec
from hybrid.runs.journal import staging_path
from hybrid.runs.outputs import INTERNAL, inside

_INLINE_BYTES = 16 << 10


class StoredValues:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.inline: list[Any] = []
        self.problem: str | None = None
        """Why they cannot be stored."""
        self._size = 0
        self._staged: Path | None = None

    def add(self, values: Sequence[Any], size: int) -> None:
        self._size += size
        try:
            if self._size <= _INLINE_BYTES:
                self.inline += codec.encode(list(values))
            elif not self.problem:
                self._spill(values)
        except (codec.NotPlainError, RecursionError) as error:
            self.problem = str(error)
            self.discard()

    def _spill(self, values: Sequence[Any]) -> None:
        if not self._staged:
            self._staged, self._hash = staging_path(self._folder), hashlib.sha256()
            values, self.inline = [*codec.decode(self.inline), *values], []
        with writing(self._staged), self._staged.open("ab") as file:
            for data in map(codec.dumps, values):
                self._hash.update(data)
                file.write(data)

    def publish(self, input_id: str) -> dict[str, str]:
        """The file, if there is one, with its digest."""
        if not self._staged:
            return {}
        path = inside(self._folder, name := f"{INTERNAL}/results/{input_id}")
        with writing(path):
            release(path)
            path.parent.mkdir(exist_ok=True)
            self._staged.replace(path)
        return {name: self._hash.hexdigest()}

    def discard(self) -> None:
        if self._staged:
            self._staged.unlink(missing_ok=True)
        self.inline, self._staged = [], None


def read_values(path: Path) -> Iterator[Any]:
    with here(path).open("rb") as file:
        while file.peek(1):
            yield codec.load(file)
