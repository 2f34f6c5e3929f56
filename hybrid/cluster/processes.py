"""Tying helper processes to the process that started them, so that none outlives a run."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def python_command(module: str) -> list[str]:
    """Runs `module.main()` from this very copy of the package, whatever the working folder holds."""
    root = str(Path(__file__).parents[2])
    return [sys.executable, "-P", "-c", f"import sys; sys.path.append({root!r}); from {module} import main; main()"]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. That works inside native code too."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def leave_sigterm_to_driver() -> None:
    """Slurm sends SIGTERM to every process of a job, and a worker has to live until the driver has saved its state."""
    # Unlike ignoring or blocking it, a handler is not passed on to the programs that a stage runs.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def adopt_orphans() -> None:
    """Keep descendants below this process when their own parents end, so that they can still be found."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int) -> None:
    """Kill everything below a process, again and again until nothing is left that could start more."""
    import psutil

    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        alive = False
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.status() != psutil.STATUS_ZOMBIE:
                        alive = True
                        process.kill()
        if not alive:
            return
        time.sleep(0.005)


def reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
