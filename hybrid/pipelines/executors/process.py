"""Replicas in children of the driver. They start in a tenth of a second, and can be killed inside native code."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from hybrid.accelerators.environment import worker_environment
from hybrid.cluster.processes import python_command
from hybrid.pipelines.executors.base import Mailbox, PayloadLostError
from hybrid.pipelines.scheduler.messages import Call, Died, Fault, Lost, ReplicaId
from hybrid.pipelines.worker.outputs import fault_of
from hybrid.pipelines.worker.printed import tail
from hybrid.pipelines.worker.runner import WorkerReply
from hybrid.pipelines.worker.serialization import Serialized, with_payloads
from hybrid.pipelines.worker.spec import WorkerSpec


def _fetch(payload: Any) -> Any:
    return payload if isinstance(payload, Serialized) else payload.fetch()


class _Child:
    """One process, and a thread that talks to it so that the loop never waits for a large message."""

    def __init__(self, replica: ReplicaId, threads: int, nice: int, mailbox: Mailbox) -> None:
        self._replica, self._mailbox = replica, mailbox
        self.requests: SimpleQueue[Any] = SimpleQueue()
        ours, theirs = socket.socketpair()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the child.
        with theirs:
            self._process = subprocess.Popen(
                [*python_command("hybrid.pipelines.worker.child"), *map(str, (theirs.fileno(), os.getpid()))],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                env=os.environ | worker_environment(threads, gpus=0),
                process_group=0,  # Ctrl-C is for the driver alone, and a kill takes the stage's own children too.
            )
        # Set from here, so that the child's imports yield too.
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.getpriority(os.PRIO_PROCESS, 0) + nice)
        threading.Thread(target=self._talk, args=[Connection(ours.detach())], daemon=True).start()

    def _talk(self, connection: Connection) -> None:
        with connection:
            try:
                while (request := self.requests.get()) is not None:
                    if isinstance(request, Call):
                        try:
                            request = with_payloads(request, _fetch)
                        except PayloadLostError:
                            self._mailbox.put(WorkerReply(Lost(self._replica)))
                            continue
                    connection.send_bytes(pickle.dumps(request, protocol=5))
                    self._mailbox.put(pickle.loads(connection.recv_bytes()))
            except (EOFError, ConnectionError):
                self._mailbox.put(self._announce_death)
            except Exception as error:  # noqa: BLE001 - It goes to the scheduler whole.
                self._mailbox.put(WorkerReply(Died(self._replica, fault_of(error))))

    def _announce_death(self) -> None:
        self.kill()
        code = self.wait()
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        self._mailbox.put(WorkerReply(Died(self._replica, Fault(f"its worker died with {cause}"))))

    def kill(self) -> None:
        # Until the child is reaped its id cannot pass to another process.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.requests.put(None)

    def wait(self) -> int:
        return self._process.wait()

    def has_gone(self) -> bool:
        return self._process.poll() is not None


class ProcessExecutor:
    def __init__(self, mailbox: Mailbox, nice: dict[str, int]) -> None:
        self._mailbox, self._nice = mailbox, nice
        self._children: dict[ReplicaId, _Child] = {}
        self._dying: list[_Child] = []

    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        child = _Child(replica, worker_spec.resources.threads, self._nice[replica.stage], self._mailbox)
        self._children[replica] = child
        child.requests.put((worker_spec, replica, state))

    def call(self, call: Call) -> None:
        self._children[call.replica].requests.put(call)

    def kill(self, replica: ReplicaId) -> str:
        child = self._children.pop(replica)
        child.kill()
        self._dying = [child, *(other for other in self._dying if not other.has_gone())]
        with child.output:
            return tail(child.output.fileno())

    def close(self) -> None:
        for replica in list(self._children):
            self.kill(replica)
        for child in self._dying:
            child.wait()
