"""Every use of Ray's private API. A new version of Ray has to be checked against this module alone.

One patch matters for safety: it stops Ray from contacting other hosts, and without it no Ray is started. The others
save time or noise, and are made only on the versions that they have been tested with.
"""

import contextlib
import ctypes
import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid.errors import HybridError, UsageError

TESTED_VERSIONS = ("2.58", "2.59", "2.60", "2.61")

_IDLE = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
_DRIVER_FLAGS = {
    # Under `uv run`, Ray would upload the working folder and build a new environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    # SIGTERM is an orderly stop, for which Ray would print a native stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
}
_NATIVE_LOG_LEVEL, _FATAL = "_ZN3ray6RayLog19severity_threshold_E", 3


@functools.cache
def is_tested() -> bool:
    import ray

    return ".".join(ray.__version__.split(".")[:2]) in TESTED_VERSIONS


def start_head(cpus: int, gpus: int, store: int | None, folder: Path) -> str:
    """Start a head node that contacts nobody, and return its address. It lasts as long as this process."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    leave_out_dashboard()
    parameters = RayParams(
        num_cpus=cpus,
        num_gpus=gpus,
        object_store_memory=store,
        temp_dir=str(folder),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        setup_worker_path=str(Path(__file__).with_name("launcher.py")) if is_tested() else None,
        resource_isolation_config=ResourceIsolationConfig(),
    )
    _nodes.append(Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True))
    return str(_nodes[-1].gcs_address)


_nodes: list[Any] = []


def leave_out_dashboard() -> None:
    """Have the nodes that this process starts go without Ray's API server, and if possible without its agent.

    The server asks cloud metadata addresses as it starts, even with the dashboard off.
    """
    import ray
    from ray._private.node import Node

    caller = getattr(Node, "start_head_processes", None)
    if not (hasattr(Node, "start_api_server") and caller and "start_api_server" in caller.__code__.co_names):
        raise HybridError(
            f"Ray {ray.__version__} cannot be kept from contacting other hosts, so it is not started; "
            f'run pip install "ray=={TESTED_VERSIONS[-1]}.*"'
        )
    _patch(Node, "start_api_server", lambda *args, **kwargs: None)
    if is_tested():
        _leave_out_agent()


def _leave_out_agent() -> None:
    """With `ray[default]` installed, the agent opens three ports, and the node waits for it to import its modules."""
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

    _patch(node.Node, "start_raylet", start_without_agent)
    _patch(services, "_build_python_executable_command_memory_profileable", command)
    _patch(utils, "get_dashboard_dependency_error", ImportError)


def _patch(owner: Any, name: str, replacement: Any) -> Any:
    """Returns what was there. Unlike `setattr`, it fails if Ray has renamed that."""
    before = getattr(owner, name)
    setattr(owner, name, replacement)
    return before


@contextlib.contextmanager
def driver_flags(loopback_only: bool = False) -> Iterator[None]:
    """Ray's own settings in this process, changed for as long as a run is connected."""
    from ray._private import ray_constants, worker

    patches: list[tuple[Any, str, Any]] = [(ray_constants, "ENABLE_RAY_CLUSTER", False)] * loopback_only
    patches += [(ray_constants, name, value) for name, value in _DRIVER_FLAGS.items() if hasattr(ray_constants, name)]
    if is_tested():
        # Ray would announce each dead worker on standard output, among the results.
        patches.append((worker, "print_to_stdstream", lambda *args, **kwargs: None))
    with contextlib.ExitStack() as undo:
        for owner, name, value in patches:
            undo.callback(setattr, owner, name, _patch(owner, name, value))
        # The engine deals with lost workers and objects, and says so in its own words.
        if "RAY_IGNORE_UNHANDLED_ERRORS" not in os.environ:
            os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
            undo.callback(os.environ.pop, "RAY_IGNORE_UNHANDLED_ERRORS", None)
        yield


def hush_native_log() -> None:
    """Native code reports each lost object on the terminal. Ray's variable for that prints a line of its own."""
    from ray import _raylet

    if is_tested() and "RAY_BACKEND_LOG_LEVEL" not in os.environ:
        with contextlib.suppress(ValueError):
            ctypes.c_int.in_dll(ctypes.CDLL(_raylet.__file__), _NATIVE_LOG_LEVEL).value = _FATAL


def reread_environment() -> None:
    """Native code reads its settings and its token once in each process."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def call_with_two_results(method: Any, arguments: list[Any]) -> tuple[Any, Any]:
    """`options` builds a class at each call."""
    if is_tested():
        return method._remote(args=arguments, num_returns=2)  # type: ignore[no-any-return]
    return method.options(num_returns=2).remote(*arguments)  # type: ignore[no-any-return]


def prefer_node(node: str) -> Any:
    """A scheduling strategy that takes another node if this one is gone or full."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def log_folder() -> str | None:
    """In a worker: a folder on its node that goes when Ray's own logs do."""
    from ray._private import worker

    node = worker.global_worker.node if is_tested() else None
    return str(node.get_logs_dir_path()) if node else None


def draining_nodes() -> set[str]:
    """Those that have been given notice, as a spot node or a pod is."""
    from ray._private import state

    return set(state.state.get_draining_nodes()) if is_tested() else set()


def waiting_work() -> list[tuple[dict[str, float], int]]:
    """The resources that each kind of task or actor is waiting for, in any job, and how many are waiting."""
    from ray._private import worker
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    if not is_tested():
        return []
    client = worker.global_worker.gcs_client  # type: ignore[attr-defined]
    waiting = get_cluster_resource_state(client).pending_resource_requests
    anywhere = (kind for kind in waiting if not any(each.label_constraints for each in kind.request.label_selectors))
    return [(dict(kind.request.resources_bundle), kind.count) for kind in anywhere]


def live_jobs() -> int:
    """Ray's own agents are drivers too, and do not count."""
    from ray._private import worker

    jobs = worker.global_worker.gcs_client.get_all_job_info(  # type: ignore[attr-defined]
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )
    return sum(not (job.is_dead or job.config.ray_namespace.startswith("_ray_internal_")) for job in jobs.values())


def token_header() -> dict[str, str]:
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
    from ray.exceptions import AuthenticationError

    try:
        return get_auth_headers_if_auth_enabled({})
    except AuthenticationError:
        return {}  # The cluster may want none.


def visible_gpus() -> list[str]:
    """What a node on this machine would offer."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager = get_accelerator_manager_for_resource("GPU")
    assert manager
    count, visible = manager.get_current_node_num_accelerators(), manager.get_current_process_visible_accelerator_ids()
    count = count if visible is None else min(count, len(visible))
    return [manager.get_current_node_accelerator_type() or "GPU"] * count if count else []


def survey(address: str, timeout: float) -> tuple[str, list[Any], int]:
    """Without joining: the head's HOST:PORT, its live nodes, and how many of those are on this machine."""
    from ray._private import services, utils
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    found = services.canonicalize_bootstrap_address(address)
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    client = GcsClient(address=found)
    nodes = [node for node in client.get_all_node_info(timeout=timeout).values() if node.state == node.ALIVE]
    local = {node.node_id.hex() for node in nodes} & services.find_node_ids()  # type: ignore[no-untyped-call]
    try:
        utils.check_version_info(json.loads(client.internal_kv_get(b"CLUSTER_METADATA", b"cluster")), "this process")
    except RuntimeError as error:
        raise UsageError(" ".join(str(error).split())) from None
    return str(found), nodes, len(local)
