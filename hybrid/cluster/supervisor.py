"""The process that owns a private Ray.

Ray boots in a child of this process, so the driver can abandon a boot at any moment. When the driver writes to the
supervisor's standard input, or is killed, the supervisor kills every process below it and removes Ray's files.
"""

import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from hybrid.cluster.processes import adopt_orphans, die_with_parent, kill_descendants, reap_children
from hybrid.cluster.ray_internals import start_head

RAY_FOLDER = "r"
"""Ray opens its folder to everybody, so that lies inside one that is the user's alone."""


def main() -> None:
    request = json.loads(sys.argv[1])
    os.nice(request["nice"])
    adopt_orphans()
    if os.fork() == 0:
        try:
            _boot(request)
        finally:
            traceback.print_exc()
            os._exit(1)
    # The driver takes the end of this pipe as a failed boot, so only the booting process may hold it.
    os.close(request["pipe"])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.buffer.read(1)
    kill_descendants(os.getpid())
    reap_children()
    shutil.rmtree(request["folder"], ignore_errors=True)
    os._exit(0)


def _boot(request: dict[str, Any]) -> None:
    die_with_parent()
    os.set_inheritable(request["pipe"], False)
    # Slurm sends SIGTERM to every process of a job, and Ray has to outlive the checkpoint. Children inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    address = start_head(request["cpus"], request["gpus"], request["store"], Path(request["folder"], RAY_FOLDER))
    os.write(request["pipe"], f"{address}\n".encode())
    while True:
        signal.pause()
