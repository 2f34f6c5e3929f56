"""The checkpoint: a safetensors file of arrays and one JSON record. Loading it runs no code."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.buckets.access import here
from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.settings import Preset

FORMAT_VERSION = 1
STAGE = "learn"
"""The engine keeps the checkpoint under the name of the stage that saves it."""
ACTOR, AVERAGE = "modules/actor.", "average/"
"""How the names of the actor's arrays begin, and of their averages, which an off-policy learner exports."""


@dataclass(frozen=True)
class Checkpoint:
    preset: Preset
    learner: dict[str, Array]
    columns: tuple[str, ...]
    history: Array
    """`metrics.csv` up to this point, [updates, columns]."""
    recent: dict[str, list[float]]
    """The statistics of the latest episodes."""
    origin: dict[str, Any] = field(default_factory=dict)
    """What the run started from."""
    best_return: float | None = None
    """The highest of any checkpoint so far."""

    def rows(self) -> list[dict[str, float]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.history.tolist()]

    def networks(self) -> "Checkpoint":
        """All that --init needs: no optimisers, no replay buffer, and the actor as it was exported."""
        arrays = {name: array for name, array in self.learner.items() if name.startswith("modules/")}
        for name, array in self.learner.items():
            if name.startswith(AVERAGE):
                arrays[ACTOR + name.removeprefix(AVERAGE)] = array
        return replace(self, learner=arrays, history=self.history[:0])

    def to_bytes(self) -> bytes:
        import safetensors.numpy

        record = {
            "format_version": FORMAT_VERSION,
            "preset": self.preset,
            "columns": self.columns,
            "recent": self.recent,
            "origin": self.origin,
            "best_return": self.best_return,
        }
        arrays = {f"learner/{name}": array for name, array in self.learner.items()}
        arrays |= {"history": self.history, "record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        import safetensors.numpy

        with _reading(place := "the checkpoint"):
            return _from_arrays(safetensors.numpy.load(data), place)


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """All but the replay buffer, which may be gigabytes, and which only the learner needs."""
    import safetensors

    if not (path := here(folder / "state" / f"{STAGE}.bin")).is_file():
        return None
    with _reading(place := f"the checkpoint in {folder}"), safetensors.safe_open(path, "numpy") as file:
        names = (name for name in file.offset_keys() if not name.startswith("learner/replay/"))
        return _from_arrays({name: file.get_tensor(name) for name in names}, place)


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    import safetensors

    try:
        yield
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UsageError(f"{place} is damaged ({error}); put back a copy, or choose another --out") from error


def _from_arrays(arrays: dict[str, Array], place: str) -> Checkpoint:
    record: dict[str, Any] = json.loads(arrays.pop("record").tobytes())
    if record["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{place} has format {record['format_version']}, from a later release; upgrade hybrid")
    history = arrays.pop("history")
    learner = {name.removeprefix("learner/"): array for name, array in arrays.items()}
    later = record.get("origin", {}), record.get("best_return")
    return Checkpoint(record["preset"], learner, tuple(record["columns"]), history, record["recent"], *later)
