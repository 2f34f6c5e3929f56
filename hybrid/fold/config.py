"""The settings of `hybrid run fold` and `hybrid.fold.predict`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.errors import UsageError
from hybrid.fold.weights import CHECKPOINT, REPOSITORIES
from hybrid.runs.config import Positional, RunConfig


@dataclass(frozen=True, kw_only=True)
class FoldConfig(RunConfig):
    inputs: Positional[tuple[Path, ...]]
    """FASTA files, plain or compressed, or folders of them."""
    db: tuple[Path, ...] = ()
    """A FASTA file of proteins to search for homologs. Repeat it for several."""
    model: Literal["draft"] = "draft"
    """The draft model folds ESM-2's contacts. It shows topology, and is far less accurate than AlphaFold."""
    esm: str = "150M"
    """The size of ESM-2 (8M, 35M, 150M or 650M), or a folder that holds its model.safetensors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.esm not in REPOSITORIES and not os.access(Path(self.esm, CHECKPOINT), os.R_OK):
            raise UsageError(f"--esm {self.esm}: give one of {', '.join(REPOSITORIES)}, or a folder with {CHECKPOINT}")
