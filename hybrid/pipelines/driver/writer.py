"""The thread that writes the run folder, so that the scheduler never waits for a disk."""

import threading
import time
from collections import deque
from collections.abc import Callable

_IDLE_SECONDS = 0.5
# A group's results are delivered only when it ends.
_LARGEST_GROUP = 4096


class Writer:
    """Runs jobs in order, and `end_group` after all that were waiting. Without a thread, `kick` does that.

    A job that raises stops no other, since a state may still have to be saved. `errors` keeps the first.
    """

    def __init__(self, end_group: Callable[[], None], is_threaded: bool) -> None:
        self._end_group = end_group
        self.when_done: Callable[[], None] = lambda: None
        self.errors: deque[Exception] = deque(maxlen=1)
        self.seconds = 0.0
        """Spent on jobs in its own thread."""
        self._jobs: deque[tuple[Callable[[], None], int, int]] = deque()
        # Each count has one thread that changes it.
        self._bytes_in = self._bytes_out = self._inputs_in = self._inputs_out = 0
        self._wake, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, daemon=True) if is_threaded else None
        if self._thread:
            self._thread.start()

    def submit(self, job: Callable[[], None], size: int = 0, inputs: int = 0) -> None:
        self._bytes_in += size
        self._inputs_in += inputs
        self._jobs.append((job, size, inputs))

    @property
    def waiting_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    @property
    def waiting_inputs(self) -> int:
        return self._inputs_in - self._inputs_out

    def kick(self) -> None:
        if not self._thread:
            self._work()
        elif self._jobs:
            self._wake.set()

    def close(self) -> None:
        """Wait for every job."""
        self._is_closing = True
        self._wake.set()
        if self._thread:
            self._thread.join()
        self._thread = None
        self._work()

    def _serve(self) -> None:
        while not self._is_closing:
            self._wake.wait(_IDLE_SECONDS)
            self._wake.clear()
            began = time.perf_counter()
            self._work()
            self.seconds += time.perf_counter() - began

    def _work(self) -> None:
        while True:
            size = inputs = 0
            for _ in range(count := min(len(self._jobs), _LARGEST_GROUP)):
                job, job_size, job_inputs = self._jobs.popleft()
                self._run(job)
                size, inputs = size + job_size, inputs + job_inputs
            self._run(self._end_group)
            self._bytes_out += size
            self._inputs_out += inputs
            if count and self._thread:
                self.when_done()
            if not self._jobs:
                return

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # noqa: BLE001 - The loop raises it.
            if not self.errors:
                self.errors.append(error)
