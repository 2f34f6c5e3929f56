"""The program that a local stage runs in."""

import os
import pickle
import sys
from multiprocessing.connection import Connection

from hybrid.cluster.processes import die_with_parent, leave_sigterm_to_driver
from hybrid.pipelines.worker.runner import StageRunner


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    die_with_parent()
    leave_sigterm_to_driver()
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    runner = StageRunner(own_process=True, copy=False)
    try:
        reply = runner.setup(*pickle.loads(connection.recv_bytes()))
        while True:
            connection.send_bytes(pickle.dumps(reply, protocol=5))
            reply = runner.call(pickle.loads(connection.recv_bytes()))
    except (EOFError, ConnectionError):
        os._exit(0)
