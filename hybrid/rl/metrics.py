"""The learning curve: one row per update, in `metrics.csv` and as TensorBoard events."""

import math
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from hybrid.pipelines import RunFolder
from hybrid.tables import csv_text

Row = dict[str, float]

COLUMNS = (
    *("steps", "seconds", "episode_return", "episode_length", "survival", "steps_per_second", "updates", "diverged"),
    *("policy_lag", "kl", "policy_loss", "value_loss", "grad_norm", "learning_rate", "action_std", "skipped_steps"),
    *("gradient_steps", "q", "entropy", "temperature", "reward_scale"),
)
"""The columns of all the algorithms together. A task's own measures are added to these."""

_COUNTS = ("steps", "updates", "diverged", "skipped_steps", "gradient_steps")
_WRITE_EVERY = 2.0


def is_of_a_term(column: str) -> bool:
    """Whether it is one reward's mean per second, or the share of episodes that one termination ended."""
    return column.startswith(("reward_", "ended_by_")) and column not in COLUMNS


class MetricsLog:
    """Runs in the driver. `history` is the checkpoint's rows; any logged after that checkpoint are dropped."""

    def __init__(self, folder: RunFolder, history: Sequence[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.rows = list(history)
        self._folder = folder
        self._lines: list[str] = []
        self._written = -math.inf
        events = folder.write(f"tensorboard/events.out.tfevents.{time.time():.6f}.hybrid", b"")
        self._events = RecordWriter(events.open("ab"))
        self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._restart_events()

    def add(self, row: Row) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if self.rows and row["steps"] <= self.rows[-1]["steps"]:
            # The learner was replaced, and has gone back to its last checkpoint.
            self.rows, self._lines = [old for old in self.rows if old["steps"] < row["steps"]], []
            self._restart_events()
        self.rows.append(row)
        event = Event(wall_time=time.time(), step=int(row["steps"]))
        for name, value in row.items():
            if name != "steps" and math.isfinite(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write(event.SerializeToString())
        if time.monotonic() - self._written > _WRITE_EVERY:
            self._write()

    def _restart_events(self) -> None:
        """Tell TensorBoard to forget whatever it has read beyond the last row."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        step = int(self.rows[-1]["steps"]) + 1 if self.rows else 0
        start = Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))
        self._events.write(start.SerializeToString())

    def _write(self) -> None:
        self._events.flush()
        if self.rows:
            columns = list(self.rows[-1])
            fresh = [
                [_cell(name, row.get(name, math.nan)) for name in columns] for row in self.rows[len(self._lines) :]
            ]
            header = csv_text(columns, [])
            self._lines += csv_text(columns, fresh).removeprefix(header).splitlines(keepends=True)
            self._folder.write("metrics.csv", header + "".join(self._lines))
        self._written = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._write()
        finally:
            self._events.close()


def _cell(name: str, value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if name in _COUNTS else round(value, 3) if name == "seconds" else float(f"{value:.6g}")
