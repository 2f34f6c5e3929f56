"""`hybrid download`"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.cli.flags import parse
from hybrid.console import say
from hybrid.fold.download import RESOURCES, download
from hybrid.runs.config import Positional


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    name: Positional[Literal["alphafold2", "uniref90", "swissprot"]]
    """alphafold2 (DeepMind's parameters, 5.3 GB), uniref90 (a database of tens of GB) or swissprot (a small one)."""
    to: Path = Path("downloads")
    """The folder to put it in."""
    url: str | None = None
    """A mirror's address for the same file."""
    quiet: bool = False
    """Print no progress."""


def main(argv: list[str]) -> int:
    description = "Fetch AlphaFold2's parameters or a database, and print its path. The same command resumes."
    config = parse(DownloadConfig, argv, prog="hybrid download", description=description)
    path = download(config.name, config.to, config.url, config.quiet)
    say(f"use it with: hybrid run fold INPUT {RESOURCES[config.name].flag} {shlex.quote(str(path))}", config.quiet)
    print(path)
    return 0
