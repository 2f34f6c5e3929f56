"""Running MMseqs2's workflows, which are shell scripts that would outlive an interrupt by hours."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hybrid.errors import HybridError, UsageError

# The program runs in a process group of its own. That is ended when our end of the pipe closes, however we end.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & "$@" </dev/null'


def _program() -> str:
    if not (program := shutil.which("mmseqs")):
        raise UsageError("ColabFold's databases need mmseqs on the PATH; install the package mmseqs2 (apt, brew)")
    return os.path.abspath(program)  # noqa: PTH100


def has_gpu_search() -> bool:
    """True from release 16, which is also the first to read padded databases."""
    return b"--gpu " in subprocess.run([_program(), "search", "-h"], capture_output=True, check=False).stdout


def run_mmseqs(folder: Path, command: str, environment: Mapping[str, str] | None = None) -> None:
    """`command` is split at spaces, so its paths are ours, and relative to `folder`."""
    words = command.split()
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            ["sh", "-c", _TETHER, "sh", _program(), *words, "-v", "1"],
            cwd=folder,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process:
            code = process.wait()
        if code:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            said = " ".join(log.read().decode(errors="replace").split())[-300:]
            raise HybridError(f"mmseqs {words[0]} ended with code {code}: {said}")
