"""`checkpoints/`: the best policy so far, and the latest few. `hybrid eval` and `--init` take each like a run."""

import contextlib
from collections.abc import Iterable, Mapping

from hybrid.buckets.access import entries
from hybrid.pipelines import RunFolder
from hybrid.rl.checkpoint import STAGE, Checkpoint

_FILES = ("policy.onnx", "policy.json", f"state/{STAGE}.bin")


def snapshots(
    names: Iterable[str], policy: Mapping[str, bytes | str], checkpoint: Checkpoint
) -> dict[str, bytes | str]:
    files = {**policy, _FILES[-1]: checkpoint.networks().to_bytes()}
    return {f"checkpoints/{name}/{file}": files[file] for name in names for file in _FILES}


def prune(folder: RunFolder, kept: int) -> None:
    """A file that the user has put in one, or has edited, is not lost."""
    numbered = (path for path in entries(folder.path / "checkpoints") if path.name.isdecimal())
    for path in sorted(numbered, key=lambda path: -int(path.name))[kept:]:
        for file in _FILES:
            folder.remove(f"checkpoints/{path.name}/{file}")
        with contextlib.suppress(OSError):
            (path / "state").rmdir()
            path.rmdir()
