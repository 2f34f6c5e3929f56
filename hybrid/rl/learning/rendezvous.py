"""How the learners of a gang find each other. Nothing listens on an interface that the rendezvous does not use."""

import ipaddress
import os
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from hybrid.errors import HybridError, UsageError
from hybrid.rl.learning.team import Team

# One member may be compiling, saving or still waiting for its node while the others wait for it.
_PATIENCE = timedelta(minutes=30)


def join_team(rank: int, size: int, rendezvous: tuple[str, int] | None, device: str) -> Team:
    """Blocks until every member has called it. Tensors on the CPU travel by gloo, and those on a GPU by its library."""
    if rendezvous is None:
        return Team()
    libraries = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
    if device not in libraries:
        raise UsageError(f"--learners {size}: torch cannot share gradients on {device}; use one, or --device cpu")
    host, port = rendezvous
    # Left to themselves these libraries look up the machine's name, and listen on whatever that gives.
    interface = _interface_towards(host, port)
    is_local = ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    for variable, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
        if is_local or variable not in os.environ:
            os.environ[variable] = value
    store = _file_store(rank, size, host, port) if is_local else _tcp_store(rank, size, host, port)
    dist.init_process_group(libraries[device], store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    return Team(rank, size)


def _interface_towards(host: str, port: int) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # Chooses a route, and sends nothing.
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            return name
    raise HybridError(f"no network interface has the address {own}, by which this node reaches {host}")


def _tcp_store(rank: int, size: int, host: str, port: int) -> Store:
    # A store that opens its own socket listens on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    return TCPStore(host, port, size, is_master=rank == 0, timeout=_PATIENCE, master_listen_fd=listener)


def _file_store(rank: int, size: int, host: str, port: int) -> Store:
    """For members on one machine. A `TCPStore` would ask the DNS server for the name of 127.0.0.1."""
    if rank:
        with _connect(host, port) as connection, connection.makefile("rb") as answer:
            return FileStore(os.fsdecode(answer.read()))
    descriptor, path = tempfile.mkstemp(prefix="hybrid-learners-")
    # Workers are killed and cannot clean up. So where /proc can reach the open file, it is unlinked at once.
    if Path(nameless := f"/proc/{os.getpid()}/fd/{descriptor}").exists():
        Path(path).unlink()
        path = nameless
    with socket.create_server((host, port)) as server:
        server.settimeout(_PATIENCE.total_seconds())
        for _ in range(size - 1):
            with server.accept()[0] as connection:
                connection.sendall(os.fsencode(path))
    return FileStore(path)


def _connect(host: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((host, port))
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise HybridError(f"the first learner did not start listening at {host}:{port}")
