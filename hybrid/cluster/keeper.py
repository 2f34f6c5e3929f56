"""The process that owns a private Ray.

Ray boots in a child of this process, so the driver can abandon a boot at any moment. When the driver writes to the
keeper's standard input, or is killed, the keeper kills every process below it and removes Ray's files.
"""

import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from hybrid.cluster.lifetime import adopt_orphans, die_with_parent, kill_descendants, reap_children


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
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class QuietNode(Node):
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            """Ray's API server asks cloud metadata addresses as it starts, even with the dashboard off."""

    parameters = RayParams(
        num_cpus=request["cpus"],
        num_gpus=request["gpus"],
        temp_dir=request["folder"],
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        setup_worker_path=str(Path(__file__).with_name("launcher.py")),
        resource_isolation_config=ResourceIsolationConfig(),
    )
    node = QuietNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True)
    os.write(request["pipe"], f"{node.gcs_address}\n".encode())
    while True:
        signal.pause()
