"""How the race shares out cores and memory."""

import math
from dataclasses import dataclass

from hybrid.pipelines import Machine

BYTES_PER_LITERAL = 120
"""About what one replica of any lane needs for its copy of the formula."""
_BYTES_PER_WORKER = 256 << 20
"""For the clauses that it learns."""
# The rest of the memory is Kissat's.
_MEMORY_SHARES = {"parallel": 1 / 2, "walk": 1 / 8, "gradient": 1 / 16, "guided": 1 / 16}
_MOST_WALKS = 8


def formulas_at_once(local: Machine, lanes: frozenset[str], count: int, literals: int) -> int:
    """Kissat gets a core for each. A quarter of the cores are left for the other lanes, if there are any."""
    if "cdcl" not in lanes:
        return 1
    cores = local.cpus - math.ceil(local.cpus / 4) * (len(lanes) > 1)
    return max(1, min(count, cores, local.memory // (4 * max(BYTES_PER_LITERAL * literals, _BYTES_PER_WORKER // 4))))


@dataclass(frozen=True)
class Budget:
    """Lanes have more replicas than there are cores, and their weights decide which of them run."""

    lanes: frozenset[str]
    local: Machine
    """The resources of the local lanes, which run in child processes of the driver."""
    whole: Machine
    at_once: int = 1

    def replicas(self, lane: str) -> int:
        machine = self.local if lane == "walk" else self.whole
        cores = machine.cpus - len(self.lanes & {"cdcl", "gradient"})
        if lane == "parallel":
            return max(1, min(cores, int(_MEMORY_SHARES[lane] * machine.memory / _BYTES_PER_WORKER)))
        # Independent tries gain less from each further core than workers that share clauses do.
        share = cores // 4 if "parallel" in self.lanes else cores // len(self.lanes & {"walk", "guided"})
        return max(1, min(share, _MOST_WALKS if lane == "walk" else share))

    def literals(self, lane: str) -> float:
        """What the replicas of a lane may hold between them. Those past it sit a formula out."""
        if "cdcl" not in self.lanes:
            return math.inf
        # The walk holds every open formula.
        memory = self.local.memory / self.at_once if lane == "walk" else self.whole.memory
        return _MEMORY_SHARES[lane] * memory / BYTES_PER_LITERAL

    @property
    def boot_after(self) -> float:
        """Booting Ray takes a core for seconds, in which the local lanes answer most easy formulas."""
        if self.whole.cpus > self.local.cpus:
            return 0.0
        return 2.0 if "walk" in self.lanes else 0.1 if "cdcl" in self.lanes else 0.0
