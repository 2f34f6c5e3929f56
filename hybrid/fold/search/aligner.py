"""What a search with a protocol of its own offers: ColabFold's databases, or an MSA server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from hybrid.fold.msa import Alignment, TemplateHit


@dataclass(frozen=True)
class Homologs:
    alignment: Alignment
    template_hits: tuple[TemplateHit, ...] = ()


class Aligner(Protocol):
    def unpaired(self, chains: Sequence[str], templates: bool) -> list[Homologs]:
        """One result for each chain. They are distinct."""

    def paired(self, complexes: Sequence[tuple[str, ...]]) -> list[tuple[Alignment, ...]]:
        """For each complex of distinct chains, its `Msa.paired`."""
