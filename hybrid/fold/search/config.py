"""The settings that say where alignments come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.errors import UsageError
from hybrid.jobpaths import persistent_path
from hybrid.pipelines import RunConfig


@dataclass(frozen=True, kw_only=True)
class SearchConfig(RunConfig):
    db: tuple[Path, ...] = ()
    """A FASTA file of proteins to search for homologs. Repeat it for several."""
    search: Literal["pyhmmer", "mmseqs2"] = "pyhmmer"
    """mmseqs2 needs the program mmseqs, and suits many queries."""
    search_only: bool = False
    """Stop at the alignments. A later run picks up from them."""
    alignment_cache: Path | None = None
    """The folder where runs share searched alignments; by default under ~/.cache/hybrid."""
    single_sequence: bool = False
    """Fold with no alignment, which costs AlphaFold2 most of its accuracy on natural proteins."""
    templates: bool = False
    """AlphaFold2: use the PDB entries that ColabFold's databases or the MSA server find as templates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alignment_cache is not None:
            object.__setattr__(self, "alignment_cache", persistent_path(self.alignment_cache))
        if self.single_sequence and (self.db or self.search_only):
            raise UsageError("--single-sequence uses no alignment: leave out either it, or --db and --search-only")

    @property
    def searches(self) -> bool:
        return bool(self.db)
