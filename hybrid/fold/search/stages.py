"""The stages that every fold run starts with: from a query to its alignment."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hybrid.errors import UsageError
from hybrid.fold.msa import Alignment, Msa, TemplateHit, distinct
from hybrid.fold.search import mmseqs
from hybrid.fold.search.database import Shard, read_chunks
from hybrid.fold.search.hits import ShardHits, align
from hybrid.fold.search.pairing import pair
from hybrid.fold.store import Slot, pack
from hybrid.fold.summary import Summary
from hybrid.jobpaths import as_sent
from hybrid.pipelines import Artifacts, Carried, Context, Failed, Joined, Split

_UNPAIRED = (
    "some complexes have no species in common among their chains' homologs, and get no paired rows; "
    "pairing needs OX= or TaxID= in a database's headers, as UniProt and UniRef have"
)


@dataclass(frozen=True)
class Target:
    """A distinct query, with what is known of its alignment: all of it, or that of some chains."""

    chains: tuple[str, ...]
    slot: Slot
    given: Msa | None
    cached: dict[str, Alignment]
    order: Any = None
    """What the model's own stages need to know."""

    @property
    def unsearched(self) -> list[str]:
        return [] if self.given else [chain for chain in distinct(self.chains) if chain not in self.cached]


@dataclass(frozen=True)
class Lookup:
    """The engine computes equal lookups once, so complexes in flight share the search for a chain."""

    sequence: str
    shard: Shard

    def key(self) -> Shard:
        return self.shard


@dataclass
class Scatter:
    shards: list[Shard]

    def __call__(self, targets: list[Target]) -> list[Split]:
        return [
            Split([Lookup(chain, shard) for chain in target.unsearched for shard in self.shards], target)
            for target in targets
        ]


@dataclass
class Search:
    program: str
    carried: dict[Path, Carried] = field(default_factory=dict)
    """The databases that are sent with the stage, by their paths on the driver."""

    def setup(self, context: Context) -> None:
        self.threads, self.warn = context.threads, context.warn
        self.copies = {path: database.path() for path, database in self.carried.items()}

    def __call__(self, lookups: list[Lookup]) -> list[ShardHits] | list[Failed]:
        """A batch is keyed by shard, so one reading of the file serves all of it."""
        shard = lookups[0].shard
        here = self.copies.get(shard.path, shard.path)

        def as_given(message: str) -> str:
            return message.replace(str(here), str(as_sent(shard.path)))

        queries = [lookup.sequence for lookup in lookups]
        chunks = read_chunks(replace(shard, path=here), lambda message: self.warn(as_given(message)))
        try:
            if self.program == "mmseqs2":
                return mmseqs.search(queries, chunks, self.threads)
            from hybrid.fold.search import hmmer

            return hmmer.search(queries, chunks)
        except UsageError as error:
            return [Failed(as_given(str(error)))] * len(lookups)


@dataclass(frozen=True)
class Aligned:
    slot: Slot
    msa: Msa
    order: Any
    template_hits: dict[str, tuple[TemplateHit, ...]] = field(default_factory=dict)
    """With `--templates`: for each distinct chain, best first."""


@dataclass
class Align:
    """Joins the shards' hits, pairs the chains and stores the alignment."""

    is_last: bool

    def setup(self, context: Context) -> None:
        self.context = context

    def __call__(self, batch: list[Joined[Target, ShardHits]]) -> list[Artifacts]:
        results = []
        for joined in batch:
            target, unsearched = joined.whole, joined.whole.unsearched
            shards = len(joined.parts) // max(len(unsearched), 1)
            found = {
                chain: align(chain, joined.parts[index * shards : (index + 1) * shards])
                for index, chain in enumerate(unsearched)
            }
            msa = target.given or self._assemble(target.chains, target.cached | found)
            # For a single chain, the chain's file and the query's have the same name.
            texts = {target.slot.chains[chain]: alignment.a3m() for chain, alignment in found.items()}
            texts[target.slot.alignment] = msa.a3m()
            files = {name: pack(text.encode()) for name, text in texts.items()}
            result = Summary(msa.homologs, msa.pairs) if self.is_last else Aligned(target.slot, msa, target.order)
            results.append(Artifacts(files, result))
        return results

    def _assemble(self, chains: tuple[str, ...], alignments: dict[str, Alignment]) -> Msa:
        unpaired = tuple(alignments[chain] for chain in distinct(chains))
        msa = Msa(chains, unpaired, pair(unpaired) if len(unpaired) > 1 else ())
        if msa.paired and not msa.pairs and all(alignment.rows for alignment in unpaired):
            self.context.warn(_UNPAIRED)
        return msa
