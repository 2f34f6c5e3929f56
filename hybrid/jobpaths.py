"""Running as a Ray job, whose working folder is deleted some time after it ends."""

import os
from pathlib import Path

SENT = "HYBRID_SENT_FILES"
"""In a job from `hybrid submit`, this variable names the folder that stands for the root of the sender's disk."""
SETTINGS = "settings.yaml"
"""The head node writes the run's settings beside that folder. Other nodes have the folder, but not this file."""

_TEMPORARY = "working_dir_files"
_SHELL = ["/bin/sh", "-c"]


def runs_home() -> Path:
    """Where the head node keeps the outputs of jobs. `HYBRID_RUNS` moves it."""
    return Path(os.environ.get("HYBRID_RUNS") or "~/hybrid-runs").expanduser().absolute()


def _is_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def persistent_path(path: Path) -> Path:
    """An output's path as it is, or its counterpart in `runs_home` if it would go with a job's working folder."""
    # `hybrid submit` sees to its own outputs.
    if not _is_job() or SENT in os.environ or _TEMPORARY not in (parts := Path(os.path.realpath(path)).parts):
        return path
    inside = parts[parts.index(_TEMPORARY) + 1 :]
    return runs_home().joinpath(*(inside[1:] or inside))


def as_sent(path: Path) -> Path:
    """What a file is called on the machine that sent it with the job. Any other path stays as it is."""
    plain = Path(os.path.normpath(path))
    if SENT in os.environ and plain.is_relative_to(os.environ[SENT]):
        return "/" / plain.relative_to(os.environ[SENT])
    return path


def is_lost_with_job(sent: str) -> bool:
    """Whether this machine's copy of the sent files is not the head's, which alone is looked at as the job ends."""
    return not Path(sent).with_name(SETTINGS).exists()


def decides_job_status() -> bool:
    """Whether Ray takes this process's exit code for the job's, and so any code but 0 for a failure."""
    if not _is_job():
        return False
    import psutil

    # Ray runs a job's command with `sh -c`, in a session of its own.
    leader = os.getsid(0)
    return leader == os.getpid() or (leader == os.getppid() and psutil.Process(leader).cmdline()[:2] == _SHELL)
