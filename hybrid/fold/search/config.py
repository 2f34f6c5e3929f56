"""The settings that say where alignments come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.buckets.urls import Unfetched
from hybrid.errors import UsageError
from hybrid.fold.msa import Pairing, PairMode, PairStrategy
from hybrid.jobpaths import persistent_path
from hybrid.pipelines import RunConfig


@dataclass(frozen=True, kw_only=True)
class SearchConfig(RunConfig):
    db: tuple[Path, ...] = ()
    """Where to search for homologs: FASTA files, MMseqs2 databases, or ColabFold's folder. Repeat it for several."""
    search: Literal["pyhmmer", "mmseqs2"] | None = None
    """The program for FASTA files: pyhmmer by default, or mmseqs2, which needs mmseqs and suits many queries."""
    msa_server: str | None = None
    """The address of a ColabFold MSA server to search in place of --db. Your sequences are sent to it."""
    environmental: bool = True
    """With ColabFold's databases or an MSA server, search the environmental database as well as UniRef."""
    pair_mode: PairMode = "unpaired_paired"
    """The rows that a complex gets: each chain's own, those that are paired by species, or both."""
    pair_strategy: PairStrategy = "greedy"
    """A paired row needs homologs of two of a complex's chains, or with complete of all."""
    gpu_search: bool = False
    """Search padded MMseqs2 databases on a GPU of the search's own. It needs MMseqs2 16 or later."""
    search_only: bool = False
    """Stop at the alignments. A later run picks up from them."""
    alignment_cache: Unfetched[Path | None] = None
    """The folder, on a disk or in a bucket, where runs share alignments; by default under ~/.cache/hybrid."""
    single_sequence: bool = False
    """Fold with no alignment, which costs AlphaFold2 most of its accuracy on natural proteins."""
    templates: bool = False
    """AlphaFold2: use the PDB entries that ColabFold's databases or the MSA server find as templates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alignment_cache is not None:
            object.__setattr__(self, "alignment_cache", persistent_path(self.alignment_cache))
        if self.msa_server is not None:
            from hybrid.fold.search.server import server_address

            object.__setattr__(self, "msa_server", server_address(self.msa_server))
            if self.db:
                raise UsageError("--msa-server searches its own databases: leave out either it or --db")
        if self.single_sequence and (self.searches or self.search_only or self.pairing != Pairing()):
            raise UsageError(
                "--single-sequence uses no alignment: leave out either it, "
                "or --db, --msa-server, --search-only, --pair-mode and --pair-strategy"
            )
        if self.pair_mode == "unpaired" and self.pair_strategy != "greedy":
            raise UsageError("--pair-mode unpaired pairs nothing: leave out either it or --pair-strategy")

    @property
    def searches(self) -> bool:
        return bool(self.db or self.msa_server)

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.pair_mode, self.pair_strategy)
