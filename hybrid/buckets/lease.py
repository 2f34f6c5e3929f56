"""Telling a live run in a bucket from one that was killed. A wrong guess costs no data: the log then stops one."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from hybrid.buckets.bucket import Bucket, BucketError
from hybrid.buckets.commits import HEARTBEAT
from hybrid.console import say

BEAT_SECONDS, SILENCE_SECONDS = 2.0, 15.0
# By this machine's clock, which may differ from the store's.
_LONG_DEAD_SECONDS = 600.0


def is_live(bucket: Bucket) -> bool:
    """Listens for up to `SILENCE_SECONDS`."""
    first, began, has_said = bucket.stat(HEARTBEAT), time.monotonic(), False
    if first and time.time() - first.modified > _LONG_DEAD_SECONDS:
        return False
    while (waited := time.monotonic() - began) < SILENCE_SECONDS:
        time.sleep(BEAT_SECONDS / 4)
        if (latest := bucket.stat(HEARTBEAT)) != first:
            return latest is not None
        if waited > 2 * BEAT_SECONDS and not has_said:
            has_said = True
            say(f"the last run in {bucket.url} did not end; waiting to be sure that it has stopped")
    return False


@contextlib.contextmanager
def beating(bucket: Bucket) -> Iterator[None]:
    """In a thread of its own, since one commit may take minutes."""

    def beat() -> None:
        while True:
            with contextlib.suppress(BucketError):  # The next commit will say what is wrong.
                bucket.write(HEARTBEAT, os.urandom(8).hex().encode())
            if ended.wait(BEAT_SECONDS):
                return

    ended = threading.Event()
    thread = threading.Thread(target=beat, name="hybrid-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(SILENCE_SECONDS)
