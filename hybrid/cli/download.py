"""`hybrid download`"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.buckets.urls import Local
from hybrid.cli.flags import parse
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.fold.download import RESOURCES, download
from hybrid.fold.download_colabfold import download_colabfold
from hybrid.runs.config import Positional


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    name: Positional[Literal["alphafold2", "colabfold", "uniref90", "swissprot"]]
    """alphafold2 (DeepMind's parameters, 5.3 GB), or a database: colabfold (about 900 GB while it is set up), uniref90
    (tens of GB) or swissprot (small)."""
    to: Local[Path] = Path("downloads")
    """The folder to put it in."""
    url: str | None = None
    """A mirror's address for the same file; for colabfold, that of the folder that holds its files."""
    gpu: bool = False
    """colabfold: lay the databases out for a search on GPUs. It needs MMseqs2 release 16 or later."""
    quiet: bool = False
    """Print no progress."""


def main(argv: list[str]) -> int:
    description = "Fetch AlphaFold2's parameters or a database, and print its path. The same command resumes."
    config = parse(DownloadConfig, argv, prog="hybrid download", description=description)
    if config.name == "colabfold":
        flag, path = "--db", download_colabfold(config.to, config.url, config.gpu, config.quiet)
    elif config.gpu:
        raise UsageError(f"--gpu is for colabfold alone; leave it out for {config.name}")
    else:
        flag, path = RESOURCES[config.name].flag, download(config.name, config.to, config.url, config.quiet)
    say(f"use it with: hybrid run fold INPUT {flag} {shlex.quote(str(path))}", config.quiet)
    print(path)
    return 0
