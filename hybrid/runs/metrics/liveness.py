"""Telling a run that is still going from one that was killed."""

import socket
import time
from pathlib import Path

from hybrid.runs.metrics.history import Event, History

# A live run logs every second, unless an inline stage or the reading of an input holds it up.
_SILENCE_SECONDS = 60


def state_of(history: History, log: Path) -> str:
    """As in `summary.json`, or "running" or "killed"."""
    return history.status or ("running" if _is_live(history.start, log) else "killed")


def _is_live(start: Event, log: Path) -> bool:
    """It does not test the folder's lock, since holding that would block a run that starts at the same moment."""
    if start.get("host") != socket.gethostname():
        return log.exists() and time.time() - log.stat().st_mtime < _SILENCE_SECONDS
    import psutil

    try:
        process = psutil.Process(start["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= start["time"] + 2
    except psutil.Error:
        return False
