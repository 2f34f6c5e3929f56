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

RAY_FOLDER = "r"
"""Ray opens its folder to everybody, so that lies inside one that is the user's alone."""

_IDLE = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]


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


def leave_out_dashboard() -> None:
    """Have the nodes that this process starts from now on go without Ray's API server and dashboard agent.

    The server asks cloud metadata addresses as it starts, even with the dashboard off. With `ray[default]` installed,
    the agent opens three ports, and the node waits for it to import every dashboard module.
    """
    from ray import _raylet
    from ray._private import node, ray_constants, services, utils

    start_raylet, python = node.Node.start_raylet, services._build_python_executable_command_memory_profileable

    def start_without_agent(self: Any, *args: Any, **kwargs: Any) -> None:
        # The raylet waits for the agent to write these. -1 says that a service is not in use.
        for name in ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
            vars(_raylet)["persist_port"](self.get_session_dir_path(), self.node_id, vars(_raylet)[name], -1)
        start_raylet(self, *args, **kwargs)

    def command(component: str, *args: Any, **kwargs: Any) -> Any:
        # The raylet insists on a process in the agent's place, and ends when that does.
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return _IDLE if is_agent else python(component, *args, **kwargs)

    for owner, name, replacement in (
        (node.Node, "start_api_server", lambda *args, **kwargs: None),
        (node.Node, "start_raylet", start_without_agent),
        (services, "_build_python_executable_command_memory_profileable", command),
        (utils, "get_dashboard_dependency_error", ImportError),
    ):
        setattr(owner, name, replacement)


def _boot(request: dict[str, Any]) -> None:
    die_with_parent()
    os.set_inheritable(request["pipe"], False)
    # Slurm sends SIGTERM to every process of a job, and Ray has to outlive the checkpoint. Children inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    leave_out_dashboard()
    parameters = RayParams(
        num_cpus=request["cpus"],
        num_gpus=request["gpus"],
        temp_dir=str(Path(request["folder"], RAY_FOLDER)),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        setup_worker_path=str(Path(__file__).with_name("launcher.py")),
        resource_isolation_config=ResourceIsolationConfig(),
    )
    node = Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True)
    os.write(request["pipe"], f"{node.gcs_address}\n".encode())
    while True:
        signal.pause()
