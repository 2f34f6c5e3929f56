"""Replicas in the driver's own process, one call at a time."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable

from hybrid.pipelines.drivers.blueprint import Blueprint
from hybrid.pipelines.drivers.host import Host, Report
from hybrid.pipelines.drivers.workers import Mailbox
from hybrid.pipelines.scheduler.messages import Call, ReplicaId


class InlineWorkers:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._hosts: dict[ReplicaId, Host] = {}
        self._tasks: deque[tuple[ReplicaId, Callable[[], Report]]] = deque()

    def launch(self, replica: ReplicaId, blueprint: Blueprint, state: bytes | None) -> None:
        host = self._hosts[replica] = Host(own_process=False, copy=True)
        self._tasks.append((replica, lambda: host.setup(blueprint, replica, state)))

    def call(self, call: Call) -> None:
        self._tasks.append((call.replica, lambda: self._hosts[call.replica].call(call)))

    def kill(self, replica: ReplicaId) -> None:
        del self._hosts[replica]
        self._tasks = deque(task for task in self._tasks if task[0] != replica)

    def close(self) -> None:
        self._hosts.clear()

    @property
    def next_stage(self) -> str | None:
        return self._tasks[0][0].stage if self._tasks else None

    def step(self) -> None:
        """Do the oldest piece of work. The loop calls this when it has nothing else to do."""
        # Standard output is for results, as it is when the stage has a process of its own.
        with contextlib.redirect_stdout(sys.stderr):
            self._mailbox.put(self._tasks.popleft()[1]())
