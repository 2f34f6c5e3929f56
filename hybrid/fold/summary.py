"""What the ledger keeps of a query."""

from dataclasses import dataclass

from hybrid.pipelines import stored_as


@stored_as("hybrid.fold.store:Summary")
@dataclass(frozen=True)
class Summary:
    """What the ledger keeps of a query, for its row of the table."""

    homologs: int
    paired: int = 0
    confidence: float | None = None
    ptm: float | None = None
    iptm: float | None = None
    model: str | None = None


@stored_as("hybrid.fold.store:Relaxation")
@dataclass(frozen=True)
class Relaxation:
    error: str | None = None
