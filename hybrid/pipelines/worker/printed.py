"""What a worker's own process prints. Its standard output and error both go to one file, open for reading too."""

import contextlib
import faulthandler
import fcntl
import io
import os
import re
import sys
from typing import Any

_MOST_PRINTED, _MOST_LOGGED = 1 << 16, 1 << 20
_RAYS_MARK = re.compile(r"^:(task_name|actor_name|job_id):.*\n", re.MULTILINE)


def tail(descriptor: int) -> str:
    """The end of such a file. A worker empties it with each reply, so after a crash it holds the last words."""
    size = os.fstat(descriptor).st_size
    data = os.pread(descriptor, _MOST_LOGGED, max(0, size - _MOST_LOGGED)) if size else b""
    return _RAYS_MARK.sub("", data.decode(errors="replace"))


def last_words(path: str) -> str | None:
    """None if the file is on another machine."""
    with contextlib.suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
        return tail(file.fileno())
    return None


class _Tee:
    """Keeps what a stage prints for the driver to show, and is the real stream in every other way."""

    def __init__(self, stream: Any, text: io.StringIO) -> None:
        self._stream, self._text = stream, text

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):  # A full disk must not fail the stage.
            os.write(2, text.encode(errors="replace"))
        return self._text.write(text) if self._text.tell() < _MOST_PRINTED else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Printed:
    def __init__(self) -> None:
        self._text = io.StringIO()
        sys.stdout, sys.stderr = _Tee(sys.stdout, self._text), _Tee(sys.stderr, self._text)
        fcntl.fcntl(2, fcntl.F_SETFL, os.O_APPEND)
        # Ray's own handler would otherwise come first.
        faulthandler.disable()
        faulthandler.enable(2)

    def take(self) -> tuple[str, str]:
        """Since the last time: what Python code has printed, and that with the output of native code and programs."""
        printed, everything = self._text.getvalue(), tail(2)
        self._text.seek(0)
        self._text.truncate()
        if everything:
            os.ftruncate(2, 0)
        return printed, everything
