"""Replicas in the driver's own process, one call at a time."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable

from hybrid.pipelines.executors.base import Mailbox
from hybrid.pipelines.scheduler.messages import Call, ReplicaId
from hybrid.pipelines.worker.runner import StageRunner, WorkerReply
from hybrid.pipelines.worker.spec import WorkerSpec


class InlineExecutor:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._runners: dict[ReplicaId, StageRunner] = {}
        self._tasks: deque[tuple[ReplicaId, Callable[[], WorkerReply]]] = deque()

    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        runner = self._runners[replica] = StageRunner(own_process=False, copy=True)
        self._tasks.append((replica, lambda: runner.setup(worker_spec, replica, state)))

    def call(self, call: Call) -> None:
        self._tasks.append((call.replica, lambda: self._runners[call.replica].call(call)))

    def kill(self, replica: ReplicaId) -> str:
        self._runners.pop(replica).loop.stop()
        self._tasks = deque(task for task in self._tasks if task[0] != replica)
        return ""

    def close(self) -> None:
        for replica in list(self._runners):
            self.kill(replica)

    @property
    def next_stage(self) -> str | None:
        return self._tasks[0][0].stage if self._tasks else None

    def step(self) -> None:
        """Do the oldest piece of work. The loop calls this when it has nothing else to do."""
        # Standard output is for results, as it is when the stage has a process of its own.
        # In a stream's thread that would redirect the reader too.
        is_alone = threading.current_thread() is threading.main_thread()
        with contextlib.redirect_stdout(sys.stderr) if is_alone else contextlib.nullcontext():
            self._mailbox.put(self._tasks.popleft()[1]())
