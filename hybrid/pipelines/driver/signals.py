"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Signals:
    """The first signal calls `stop`. A second one, or one inside `abandonable`, raises KeyboardInterrupt too."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        self._raises = self.received = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                # None stands for a handler that native code installed, which Python cannot put back.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """For work in this process that may take long, and that nobody needs once the run is stopped."""
        try:
            self._raises = True
            yield
        except KeyboardInterrupt:
            self.received = True
            self._stop()
        finally:
            self._raises = False

    def _handle(self, number: int, frame: object) -> None:
        must_raise = self._raises or self.received
        self._raises, self.received = False, True
        self._stop()
        if must_raise:
            raise KeyboardInterrupt
