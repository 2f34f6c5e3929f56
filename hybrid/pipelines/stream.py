"""A run whose results are read as they come."""

import atexit
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hybrid.errors import UsageError
from hybrid.pipelines.driver.outlet import Outlet
from hybrid.pipelines.outcome import Interrupted, Run


class Stream:
    """What `Pipeline.stream` returns. A loop over it starts the run, and leaving that loop stops it.

    Attributes:
        run: The `Run`, with its status and failures, once the loop has ended.
    """

    def __init__(self, start: Callable[[Outlet], Run], ordered: bool) -> None:
        self._start, self._outlet = start, Outlet(ordered)
        # The run has a thread, so that it goes on while the reader works.
        self._thread = threading.Thread(target=self._drive, daemon=True)
        self._error: BaseException | None = None
        self.run: Run | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._thread.ident:
            raise UsageError("a stream can be read once; call stream() again for another pass")
        self._thread.start()
        atexit.register(self._stop)
        try:
            yield from self._outlet
        finally:
            atexit.unregister(self._stop)
            self._stop()
        if self._error:
            raise self._error

    def _stop(self) -> None:
        self._outlet.abandon()
        self._thread.join()

    def _drive(self) -> None:
        try:
            self.run = self._start(self._outlet)
        except Interrupted as interrupt:
            self.run, self._error = interrupt.run, None if self._outlet.is_abandoned else interrupt
        except BaseException as error:  # noqa: BLE001 - The reader raises it.
            self._error = error
        finally:
            self._outlet.close()
