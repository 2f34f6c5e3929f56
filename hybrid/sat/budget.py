"""How the race shares out cores, memory and its first seconds."""

import math
from dataclasses import dataclass

from hybrid.pipelines import Machine

_MOST_REPLICAS = 8
_BYTES_PER_LITERAL = 120
"""About what one replica of any lane needs."""


@dataclass(frozen=True)
class Budget:
    lanes: frozenset[str]
    local: Machine
    """The resources of the local lanes, which run in child processes of the driver."""

    def replicas(self, machine: Machine) -> int:
        """The CPU lanes split the cores evenly. Each replica holds a copy of the formula, hence the cap."""
        gradient = "gradient" in self.lanes
        return max(1, min(_MOST_REPLICAS, (machine.cpus - gradient) // max(1, len(self.lanes) - gradient)))

    @property
    def local_replicas(self) -> int:
        return self.replicas(self.local)

    @property
    def protects_cdcl(self) -> bool:
        """If Kissat runs, another lane's failure or memory use must not stop it from answering."""
        return "cdcl" in self.lanes

    @property
    def most_literals(self) -> float:
        """Kissat runs alone on a larger formula."""
        copies = self.local_replicas * len(self.lanes)
        return self.local.memory / (_BYTES_PER_LITERAL * copies) if self.protects_cdcl else math.inf

    @property
    def boot_after(self) -> float:
        """Booting Ray takes a core for seconds, in which the local lanes answer most easy formulas."""
        return 2.0 if "walk" in self.lanes else 0.1 if "cdcl" in self.lanes else 0.0
