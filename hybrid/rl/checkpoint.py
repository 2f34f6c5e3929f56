"""The checkpoint: a safetensors file of arrays and one JSON record. Loading it runs no code."""

import json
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
        """All that --init needs, which leaves out the optimisers and the replay buffer."""
        arrays = {name: array for name, array in self.learner.items() if name.startswith("modules/")}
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
    def from_bytes(cls, data: bytes, place: str = "the checkpoint") -> "Checkpoint":
        import safetensors.numpy

        try:
            arrays = safetensors.numpy.load(data)
            record: dict[str, Any] = json.loads(arrays.pop("record").tobytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{place} has format {record['format_version']}, from a later release; upgrade hybrid")
            history = arrays.pop("history")
            learner = {name.removeprefix("learner/"): array for name, array in arrays.items()}
            later = record.get("origin", {}), record.get("best_return")
            return cls(record["preset"], learner, tuple(record["columns"]), history, record["recent"], *later)
        except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise UsageError(f"{place} is damaged ({error}); put back a copy, or choose another --out") from error


def read_checkpoint(folder: Path) -> Checkpoint | None:
    path = here(folder / "state" / f"{STAGE}.bin")
    return Checkpoint.from_bytes(path.read_bytes(), f"the checkpoint in {folder}") if path.is_file() else None
