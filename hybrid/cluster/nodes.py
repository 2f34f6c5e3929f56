"""The nodes of the Ray that this process is connected to."""

import errno
import os
import socket

from hybrid.cluster.machine import Machine, Node

_PROBE_SECONDS = 4.0


def cluster_machine() -> Machine:
    """The nodes that are alive now."""
    import ray

    nodes = tuple(
        Node(
            gpus=int(node["Resources"].get("GPU", 0)),
            memory=int(node["Resources"].get("memory", 0)),
            cpus=int(node["Resources"].get("CPU", 0)),
            store=int(node["Resources"].get("object_store_memory", 0)),
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})",
            address=(node["NodeManagerAddress"], node["NodeManagerPort"]),
        )
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])  # type: ignore[no-untyped-call]
        if node["Alive"]
    )
    return Machine(sum(node.cpus for node in nodes), nodes)


def is_gone(node: Node) -> bool:
    """Whether its raylet refuses a connection. Ray itself takes half a minute to be sure. Silence proves nothing."""
    try:
        socket.create_connection(node.address, timeout=_PROBE_SECONDS).close()
    except OSError as error:
        return error.errno in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH)
    return False


def free_address() -> tuple[str, int]:
    """In a Ray worker: where the other nodes could reach a server of its own."""
    import ray

    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


def this_worker() -> tuple[str, str]:
    """In a Ray worker: the id of its node, and the GPUs that it can see."""
    import ray

    devices = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES", "")
    return ray.get_runtime_context().get_node_id(), devices
