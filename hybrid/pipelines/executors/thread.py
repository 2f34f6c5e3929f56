"""Replicas in threads of the driver, for `local="thread"` and for the stages that read a cache."""

from concurrent.futures import ThreadPoolExecutor

from hybrid.pipelines.executors.base import Mailbox
from hybrid.pipelines.scheduler.messages import Call, ReplicaId
from hybrid.pipelines.worker.runner import StageRunner
from hybrid.pipelines.worker.spec import WorkerSpec


class ThreadExecutor:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._runners: dict[ReplicaId, StageRunner] = {}
        self._thread = ThreadPoolExecutor(1)

    def launch(self, replica: ReplicaId, worker_spec: WorkerSpec, state: bytes | None) -> None:
        runner = self._runners[replica] = StageRunner(own_process=False, copy=True)
        self._thread.submit(lambda: self._mailbox.put(runner.setup(worker_spec, replica, state)))

    def call(self, call: Call) -> None:
        runner = self._runners[call.replica]
        self._thread.submit(lambda: self._mailbox.put(runner.call(call)))

    def kill(self, replica: ReplicaId) -> str:
        del self._runners[replica]
        return ""

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
