"""`hybrid clean`"""

import contextlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.access import is_file, viewed
from hybrid.buckets.urls import Unfetched, named
from hybrid.cache import KINDS, cache_folder
from hybrid.cli.flags import parse
from hybrid.console import counted, say, visible
from hybrid.errors import UsageError
from hybrid.runs.config import Positional
from hybrid.runs.folder import RunFolder, pipeline_of

_DESCRIPTION = "List the files of inputs that a run no longer has, and cached files that have not been used lately."


@dataclass(frozen=True, kw_only=True)
class CleanConfig:
    runs: Positional[Unfetched[tuple[Path, ...]]] = ()
    """Run folders."""
    days: float = 30.0
    """A cached file is old once it has not been used for this long."""
    yes: bool = False
    """Remove what is listed."""

    def __post_init__(self) -> None:
        if not self.days >= 0:
            raise UsageError(f"--days {self.days:g}: cannot be negative")


def main(argv: list[str]) -> int:
    config = parse(CleanConfig, argv, prog="hybrid clean", description=_DESCRIPTION)
    pipelines = {path: _pipeline(path) for path in config.runs}
    count = sum(_clean_run(path, pipeline, config.yes) for path, pipeline in pipelines.items())
    count += sum(_clean_cache(cache_folder(kind), config) for kind in KINDS)
    if count:
        say(f"removed {counted(count, 'file')}" if config.yes else f"{counted(count, 'file')}; --yes removes them")
    else:
        say("nothing to clean")
    return 0


def _pipeline(path: Path) -> str:
    with viewed(path, ["run.json"]) as folder:
        return pipeline_of(folder)


def _clean_run(path: Path, pipeline: str, remove: bool) -> int:
    with RunFolder.open(path, pipeline, dry_run=not remove) as folder:
        try:
            stale = json.loads((folder.path / "summary.json").read_bytes()).get("stale", [])
        except FileNotFoundError:  # Its latest run is live or was killed, so nobody knows which inputs it has.
            return 0
        present = [name for name in stale if is_file(folder.path / name)]
        for name in present:
            print(visible(f"stale  {named(path / name)}"))
            folder.remove(name)
        return len(present)


def _clean_cache(folder: Path, config: CleanConfig) -> int:
    cutoff, sizes = time.time() - 86_400 * config.days, []
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            status = file.lstat()
            if file.is_file() and max(status.st_atime, status.st_mtime) < cutoff:
                sizes.append(status.st_size)
                if config.yes:
                    file.unlink()
    if sizes:
        print(visible(f"old    {folder}: {counted(len(sizes), 'file')}, {sum(sizes) / 1e6:,.1f} MB"))
    return len(sizes)
