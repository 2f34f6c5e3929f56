"""What decides an AlphaFold2 prediction, besides the alignment, the parameters and the seed."""

from dataclasses import dataclass
from typing import Literal

from hybrid.pipelines import stored_as

MAX_LENGTH = 4000
# A PDB file names a chain with one letter or digit.
MAX_CHAINS = 62
# The other three monomer models were trained without templates.
TEMPLATE_MODELS = (1, 2)

Precision = Literal["auto", "float32", "bfloat16"]
Rank = Literal["auto", "plddt", "ptm", "iptm", "multimer"]


@stored_as("hybrid.fold.alphafold.settings:Settings", added=["templates", "dropout", "stop_at_score", "rank"])
@dataclass(frozen=True)
class Settings:
    multimer: bool
    clusters: int
    """Alignment rows that go through the Evoformer."""
    extra: int
    """Further rows, for the cheaper stack before it."""
    recycles: int
    tolerance: float
    """Recycling ends once the CA distances change by less than this, in Å."""
    precision: Precision = "auto"
    templates: bool = False
    dropout: bool = False
    stop_at_score: float | None = None
    rank: Rank = "auto"
    """The measure that `stop_at_score` is on."""

    def reads_templates(self, model: int) -> bool:
        return self.templates and (self.multimer or model in TEMPLATE_MODELS)

    @property
    def family(self) -> str:
        """The name in ColabFold's file names."""
        return "alphafold2_multimer_v3" if self.multimer else "alphafold2_ptm"


# ColabFold's.
MONOMER = Settings(multimer=False, clusters=512, extra=5120, recycles=3, tolerance=0.0)
MULTIMER = Settings(multimer=True, clusters=508, extra=2048, recycles=20, tolerance=0.5)
