"""The one file lock."""

import contextlib
import errno
from pathlib import Path

SOFT_SUFFIX = ".held"


def lock_file(path: Path, wait: bool = False) -> contextlib.ExitStack:
    """Held until it is closed or its process ends. Raises TimeoutError if another holds it, unless told to `wait`."""
    import filelock

    held = contextlib.ExitStack()
    try:
        held.enter_context(filelock.FileLock(path, thread_local=False, blocking=wait))
    except OSError as error:
        # filelock makes do with a marker file where there is no `flock`, but NFS and Lustre have other words for that.
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        held.enter_context(filelock.SoftFileLock(f"{path}{SOFT_SUFFIX}", thread_local=False, blocking=wait))
    return held
