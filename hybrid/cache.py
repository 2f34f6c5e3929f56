"""The user's cache, `~/.cache/hybrid`."""

import contextlib
import os
from pathlib import Path

from hybrid.errors import UsageError

KINDS = ("alignments", "carried", "compiles", "databases", "jax", "jobs", "kernels", "numba")
"""Its folders. `HYBRID_CACHE` may name a folder that holds other things too."""


def cache_folder(name: str) -> Path:
    """A folder for things that are slow to make and safe to delete. `HYBRID_CACHE` moves it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid"
    return Path(os.environ.get("HYBRID_CACHE") or default) / name


def private_cache_folder(name: str) -> Path:
    """One for copies of the user's own data, which nobody else may enter."""
    with contextlib.suppress(OSError):  # Whoever writes there will say why it cannot.
        cache_folder(name).mkdir(0o700, parents=True, exist_ok=True)
        if cache_folder(name).stat().st_uid == os.getuid():
            cache_folder(name).chmod(0o700)
    return cache_folder(name)


def code_cache_folder(name: str) -> Path:
    """One for compiled code, which is run as it is found. Users who share `HYBRID_CACHE` each get their own."""
    for folder in map(private_cache_folder, (name, f"{name}-{os.getuid()}")):
        if not os.path.lexists(folder) or folder.lstat().st_uid == folder.stat().st_uid == os.getuid():
            return folder
    raise UsageError(
        f"{folder} is another user's, and the code in it would be run: set HYBRID_CACHE to a folder of yours"
    )
