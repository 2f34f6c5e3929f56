"""The settings of `hybrid run fold` and `hybrid.fold.predict`."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hybrid.accelerators.selfcheck import Kernels
from hybrid.errors import UsageError
from hybrid.fold.alphafold.settings import MONOMER, MULTIMER, Precision, Rank, Settings
from hybrid.fold.draft.weights import CHECKPOINT, REPOSITORIES
from hybrid.fold.inputs.query import MAX_QUERIES
from hybrid.fold.search.config import SearchConfig
from hybrid.pipelines import Positional

_ALPHAFOLD_ONLY = (
    *("weights", "pairs", "models", "seeds", "recycles", "early_stop", "max_msa", "precision", "unified_memory"),
    *("templates", "template_path", "max_template_date", "use_dropout", "stop_at_score", "rank"),
    *("relax", "keep_models"),
)
_RANGES = {
    "seeds": (1, 1000),
    "recycles": (0, 100),
    "early_stop": (0, 100),
    "stop_at_score": (0, 100),
    "shortlist": (1, MAX_QUERIES),
    "keep_models": (0, 5000),
}
_MOST_ROWS = 16_384


@dataclass(frozen=True, kw_only=True)
class FoldConfig(SearchConfig):
    inputs: Positional[tuple[Path, ...]] = ()
    """FASTA, A3M, tables, Boltz's or AlphaFold 3's job files, or folders of them. SEQ:SEQ is a complex."""
    protein: bool = False
    """Fold a query even if it looks like DNA, RNA or a word."""
    pairs: tuple[Path, ...] = ()
    """Two inputs, BAITS CANDIDATES: fold each bait with each candidate."""
    library: tuple[Path, ...] = ()
    """Proteins that a .txt list in --pairs names, one to a line, as NAME, NAME:COPIES or NAME:10-200."""
    shortlist: int | None = None
    """Fold every pair with one model and seed, and only this many, the best by ipSAE, with the rest of them."""
    model: Literal["draft", "alphafold2"] | None = None
    """The default is draft, which shows topology and is far less accurate; --weights implies alphafold2."""
    esm: str = "150M"
    """Draft: the size of ESM-2 (8M, 35M, 150M or 650M), or a folder that holds its model.safetensors."""
    weights: Path | None = None
    """AlphaFold2: the folder of DeepMind's parameters, from hybrid download alphafold2."""
    models: tuple[Literal[1, 2, 3, 4, 5], ...] = (1, 2, 3, 4, 5)
    """AlphaFold2: which of its five models to run."""
    seeds: int = 1
    """AlphaFold2: how many seeds to run each model with, counting up from --seed."""
    recycles: int | None = None
    """AlphaFold2: the most recycles; by default 3, or 20 for a complex."""
    early_stop: float | None = None
    """AlphaFold2: stop recycling once CA distances change by less, in Å; by default 0, or 0.5 for a complex."""
    max_msa: str | None = None
    """AlphaFold2: CLUSTERS:EXTRA, the alignment rows that it reads; by default 512:5120, or 508:2048 for a complex."""
    template_path: tuple[Path, ...] = ()
    """AlphaFold2: a PDB or mmCIF file, or a folder of them, to search for templates. Repeat it for several."""
    max_template_date: str | None = None
    """AlphaFold2: leave out templates that were released after this day, as in 2021-09-30."""
    use_dropout: bool = False
    """AlphaFold2: keep dropout on, so that seeds differ more."""
    stop_at_score: float | None = None
    """AlphaFold2: run no more recycles, models or seeds once one scores this on --rank's measure, from 0 to 100."""
    rank: Rank = "auto"
    """AlphaFold2: what models are ranked by. auto is plddt, or for a complex multimer: 0.8 ipTM + 0.2 pTM."""
    precision: Precision = "auto"
    """AlphaFold2: auto is bfloat16 on a GPU and float32 on a CPU."""
    kernels: Kernels = "auto"
    """tuned uses fused kernels and batches short proteins. auto picks tuned if it helps and agrees with plain."""
    unified_memory: bool = False
    """AlphaFold2: let a protein that is too long for the GPU spill into the host's memory. It can hang a shared GPU."""
    relax: bool = False
    """AlphaFold2: minimise the best model's energy with OpenMM."""
    plots: bool = True
    """AlphaFold2: draw pLDDT, PAE and the alignment's coverage."""
    keep_models: int | None = None
    """AlphaFold2: write only the best N models' files to models/. The others still count in the scores."""
    exit_zero: bool = False
    """Exit with 0, not 1, if only some queries failed."""
    mmcif: bool = False
    """Write structures/ID.cif too, as ModelCIF."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UsageError(f"{_flag(name)} {value}: must be from {least} to {most}")
        if not self.models:
            raise UsageError("--models: name at least one, from 1 to 5")
        if self.seed + self.seeds > 2**32:
            raise UsageError(f"--seed {self.seed} with --seeds {self.seeds}: every seed must be below 2^32")
        self._check_screen()
        self.settings(multimer=False)
        if not self.search_only:
            self._check_model()

    def _check_screen(self) -> None:
        if len(self.pairs) not in (0, 2):
            raise UsageError("--pairs takes two inputs: BAITS CANDIDATES")
        for name in ("library", "shortlist"):
            if getattr(self, name) and not self.pairs:
                raise UsageError(f"{_flag(name)} is for a screen: give --pairs BAITS CANDIDATES")
        if self.shortlist and self.limit:
            raise UsageError("--shortlist chooses among all the pairs: leave out either it or --limit")
        if self.shortlist and self.first_pass == replace(self, shortlist=None):
            raise UsageError("--shortlist needs more to do for the best pairs: several --models or --seeds, or --relax")

    def _check_model(self) -> None:
        if self.is_alphafold:
            if not self.weights:
                raise UsageError("--model alphafold2 needs --weights DIR; get them with: hybrid download alphafold2")
            return
        for name in _ALPHAFOLD_ONLY:
            if getattr(self, name) != getattr(FoldConfig, name):
                raise UsageError(f"{_flag(name)} is not for the draft model: use --model alphafold2 with --weights DIR")
        if self.esm not in REPOSITORIES and not os.access(Path(self.esm, CHECKPOINT), os.R_OK):
            raise UsageError(f"--esm {self.esm}: give one of {', '.join(REPOSITORIES)}, or a folder with {CHECKPOINT}")

    @property
    def is_alphafold(self) -> bool:
        return self.model == "alphafold2" or (self.model is None and self.weights is not None)

    @property
    def first_pass(self) -> "FoldConfig":
        """What every pair gets under `--shortlist`. The second pass reuses its prediction."""
        return replace(self, models=(min(self.models),), seeds=1, relax=False, shortlist=None)

    def settings(self, multimer: bool) -> Settings:
        settings = replace(MULTIMER if multimer else MONOMER, precision=self.precision)
        if self.max_msa is not None:
            match = re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*", self.max_msa)
            if not match or not all(1 <= int(rows) <= _MOST_ROWS for rows in match.groups()):
                raise UsageError(f"--max-msa {self.max_msa}: give two numbers from 1 to {_MOST_ROWS}, as in 512:5120")
            settings = replace(settings, clusters=int(match[1]), extra=int(match[2]))
        if self.single_sequence:
            settings = replace(settings, clusters=1, extra=1)
        if self.recycles is not None:
            settings = replace(settings, recycles=self.recycles)
        return settings if self.early_stop is None else replace(settings, tolerance=self.early_stop)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
