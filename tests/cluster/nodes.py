"""A cluster of real Ray nodes on loopback, for tests and benchmarks.

    with Nodes() as cluster:
        worker = cluster.add(cpus=2)
        subprocess.run([..., "--address", cluster.address], env=cluster.environment)
        cluster.kill(worker)

The nodes belong to a process of their own, and drivers are subprocesses too, so the caller may have another Ray.
"""

import contextlib
import ctypes
import functools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from hybrid.cache import cache_folder
from hybrid.cluster.processes import adopt_orphans, kill_descendants, reap_children
from hybrid.cluster.ray_internals import leave_out_dashboard

_ROOT = Path(__file__).parents[2]
_NEW_MOUNTS = 0x20000
_UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]


@functools.cache
def can_hide_files():
    return bool(shutil.which("unshare")) and not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode


def free_port():
    with socket.socket() as one:
        one.bind(("127.0.0.1", 0))
        return one.getsockname()[1]


def offline_environment(home):
    """Variables under which stock Ray binds to loopback, contacts nobody and leaves the real home folder alone."""
    home.mkdir(parents=True, exist_ok=True)
    # Without this file, Ray's API server asks cloud metadata addresses which cloud it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(_ROOT),
        "HYBRID_CACHE": str(cache_folder("")),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class Nodes:
    """Starts the head, which has `cpus` cores, a job server at `url` if `jobs`, and the variables in `env`.

    `disk` holds every home folder. With `separate_disks`, each node has a disk of its own mounted there, which the
    caller finds at `disk_of(node)`; that takes `can_hide_files()`. Nodes go by their Ray ids. All run on `python`.
    """

    def __init__(self, cpus=0, jobs=False, separate_disks=False, env=None, python=sys.executable):
        # Ray's socket paths leave no room for a longer name.
        self.folder = Path(tempfile.mkdtemp(prefix="hy-", dir="/tmp"))
        self.disk = self.folder / "disk"
        self.environment = offline_environment(self.disk / "home") | {
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        """For a driver or a client."""
        self._disks, self._separate = {}, separate_disks
        with (self.folder / "nodes.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*(_UNSHARE if separate_disks else []), python, "-m", "tests.cluster.nodes", self.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd="/",
                env=self.environment,
                process_group=0,
            )
        try:
            port = free_port() if jobs else None
            self.head, self.address = self._add(cpus, 0, env, None, port)
            self.url = port and f"http://127.0.0.1:{port}"
        except BaseException:
            self.close()
            raise

    def add(self, cpus=1, gpus=0, env=None, store=None):
        """A node with logical GPUs, the variables in `env`, and an object store of `store` bytes."""
        return self._add(cpus, gpus, env, store, None)[0]

    def _add(self, cpus, gpus, env, store, port):
        disk = Path(tempfile.mkdtemp(dir=self.folder)) if self._separate else self.disk
        offline_environment(disk / "home")
        node, address = self._ask("add", cpus, gpus, env or {}, store, port, self._separate and str(disk))
        self._disks[node] = disk
        return node, address

    def disk_of(self, node):
        return self._disks[node]

    def kill(self, node):
        """SIGKILL for the node and its workers, as if its power had failed."""
        self._ask("kill", node)

    def workers(self, node):
        """The processes of the node's actors and tasks."""
        children = psutil.Process(self._ask("raylet", node)).children()
        found = []
        for child in children:
            with contextlib.suppress(psutil.Error):
                if (title := " ".join(child.cmdline())).startswith("ray::") and "Agent" not in title:
                    found.append(child)
        return found

    def _ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError((self.folder / "nodes.log").read_text()[-3000:])
        return json.loads(answer)

    def close(self):
        self.process.terminate()
        with contextlib.suppress(BrokenPipeError):
            self.process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class _Server:
    def __init__(self, folder):
        from ray.cluster_utils import Cluster

        self._folder, self._cluster, self._nodes = folder, Cluster(shutdown_at_exit=False), {}
        self._has_dashboard, self._environment = True, dict(os.environ)

    def add(self, cpus, gpus, env, store, port, disk):
        if self._has_dashboard and not port:
            self._has_dashboard = False
            leave_out_dashboard()
        if disk:
            # The processes that start after this get a copy of the mounts, and earlier ones keep theirs.
            assert ctypes.CDLL(None).unshare(_NEW_MOUNTS) == 0
            subprocess.run(["mount", "--bind", disk, self._folder / "disk"], check=True)
        os.environ.clear()
        # The workers of a stage have variables of their own, so any that Ray started in advance would be wasted.
        idle = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        # At Ray's usual low priority, workers starve on a busy machine.
        os.environ.update(self._environment | idle | {"RAY_worker_niceness": "0"} | env)
        options = {"include_dashboard": True, "dashboard_port": port} if port else {"include_dashboard": False}
        node = self._cluster.add_node(
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=store or 200 << 20,
            include_log_monitor=False,
            no_monitor=True,
            dashboard_agent_listen_port=0,
            **options,
        )
        self._nodes[node.node_id] = node
        return node.node_id, node.gcs_address

    def raylet(self, node):
        return self._nodes[node].all_processes["raylet"][0].process.pid

    def kill(self, node):
        raylet = psutil.Process(self.raylet(node))
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(self._nodes.pop(node), allow_graceful=False)


def _serve(folder):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    nodes = _Server(folder)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(nodes, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _serve(Path(sys.argv[1]))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants(os.getpid())
        reap_children()
