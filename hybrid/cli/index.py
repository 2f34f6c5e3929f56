"""`hybrid index`"""

import shlex
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.urls import Local
from hybrid.cli.flags import parse
from hybrid.cluster.machine import local_machine
from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.fold.search.prebuilt import build
from hybrid.runs.config import Positional


@dataclass(frozen=True, kw_only=True)
class IndexConfig:
    fasta: Positional[Local[Path]]
    """A FASTA file of proteins, plain or compressed."""
    to: Local[Path | None] = None
    """The folder to make; by default NAME.mmseqs, beside the file."""
    kmers: bool = True
    """Store the k-mer index. Without it the folder is a sixth of the size, and each batch of queries builds one."""
    gpu: bool = False
    """Pad the database for --gpu-search, in place of a k-mer index. It needs MMseqs2 16 or later."""
    threads: int | None = None
    """By default one for each core."""
    quiet: bool = False
    """Print no progress."""

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"--threads {self.threads}: must be at least 1")


def main(argv: list[str]) -> int:
    description = "Build an MMseqs2 database once, for fold's --db, and print its path."
    config = parse(IndexConfig, argv, prog="hybrid index", description=description)
    threads = local_machine(config.threads, gpus=0).cpus
    path = build(config.fasta, config.to, threads, config.kmers, config.gpu, config.quiet)
    say(f"use it with: hybrid run fold INPUT --db {shlex.quote(str(path))}", config.quiet)
    print(path)
    return 0
