"""What every reader's records become, once they are checked."""

from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

from hybrid.fold.inputs.a3m import ChainA3m

MAX_QUERIES = 1_000_000
CHAIN_NAMES = ascii_uppercase + ascii_lowercase + digits


@dataclass(frozen=True, slots=True)
class Pair:
    """A query's place in a screen. The bait's chains come first."""

    bait: str
    candidate: str
    bait_chains: int


@dataclass(frozen=True, slots=True)
class Query:
    """One protein or complex. `id` is safe as a file name and unique in the run."""

    id: str
    header: str
    chains: tuple[str, ...]
    error: str | None = None
    a3m: Path | None = None
    """The file that holds its alignment, if it came as one."""
    part: int = 0
    """Which of that file's queries it is, from 1, if there are several."""
    chain_a3ms: tuple[ChainA3m, ...] = ()
    """A pair's distinct chains that came with alignments. The others are searched."""
    starts: tuple[int, ...] = ()
    """The number of each chain's first residue, if any chain is cut from a longer protein."""
    pair: Pair | None = None

    @property
    def unaligned(self) -> list[str]:
        """The distinct chains that came with no alignment."""
        own = {a3m.chain for a3m in self.chain_a3ms}
        return [] if self.a3m else [chain for chain in dict.fromkeys(self.chains) if chain not in own]

    @property
    def length(self) -> int:
        return sum(map(len, self.chains))
