"""The user's cache, `~/.cache/hybrid`."""

import contextlib
import os
import tempfile
from pathlib import Path

from hybrid.console import say
from hybrid.errors import UsageError

KINDS = ("alignments", "buckets", "carried", "compiles", "databases", "jax", "jobs", "kernels", "numba")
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
    """One for compiled code, which is run as it is found, and so must belong to this user."""
    if _is_own(usual := private_cache_folder(name)):
        return usual
    spare = Path(tempfile.gettempdir(), f"hybrid-{name}-{os.getuid()}")
    spare.mkdir(0o700, exist_ok=True)
    if not _is_own(spare):
        raise UsageError(f"{usual} and {spare} are another user's: set HYBRID_CACHE to a folder of yours")
    say(f"warning: {usual} is another user's, so compiled code is kept in {spare}; HYBRID_CACHE names another place")
    return spare


def _is_own(folder: Path) -> bool:
    return not folder.exists() or folder.lstat().st_uid == folder.stat().st_uid == os.getuid()
