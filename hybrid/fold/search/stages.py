"""The stages that every fold run starts with: from a query to its alignment."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid.errors import UsageError
from hybrid.fold.msa import Alignment, Msa, Pairing, TemplateHit, distinct
from hybrid.fold.search import mmseqs
from hybrid.fold.search.aligner import Aligner, Homologs
from hybrid.fold.search.hits import ShardHits, align, shard_limit
from hybrid.fold.search.pairing import pair, restrict
from hybrid.fold.search.partitions import Fasta, Shard
from hybrid.fold.search.prebuilt import Prebuilt
from hybrid.fold.search.server import ServerUnavailableError
from hybrid.fold.store import Found, Slot, pack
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
    known: Found
    order: Any = None
    """What the model's own stages need to know."""

    @property
    def unsearched(self) -> list[str]:
        """The chains that lack an alignment or template hits."""
        unaligned = self.slot.chains.keys() - self.known.alignments.keys()
        wanted = unaligned | (self.slot.templates.keys() - self.known.template_hits.keys())
        return [chain for chain in distinct(self.chains) if chain in wanted]

    @property
    def needs_pairs(self) -> bool:
        return bool(self.slot.pairs and not self.known.paired)


@dataclass(frozen=True)
class Lookup:
    """The engine computes equal lookups once, so complexes share the search for a chain."""

    sequence: str
    shard: Shard

    def key(self) -> str:
        return f"{self.shard.database[:16]}/{self.shard.index}"


@dataclass(frozen=True)
class Request:
    """For an `Aligner`: one chain's homologs, or the paired rows of several."""

    chains: tuple[str, ...]

    def kind(self) -> str:
        return "unpaired" if len(self.chains) == 1 else "paired"

    def ticket(self) -> str:
        """A server takes many chains in one ticket, but only one complex."""
        return "unpaired" if len(self.chains) == 1 else ":".join(self.chains)


@dataclass
class Scatter:
    shards: list[Shard] | None
    """None for an `Aligner`."""

    def __call__(self, targets: list[Target]) -> list[Split]:
        return [Split(self._parts(target), target) for target in targets]

    def _parts(self, target: Target) -> Sequence[Lookup | Request]:
        if self.shards is not None:
            return [Lookup(chain, shard) for chain in target.unsearched for shard in self.shards]
        pairs = [Request(tuple(distinct(target.chains)))] * target.needs_pairs
        return [Request((chain,)) for chain in target.unsearched] + pairs


@dataclass
class SearchFasta:
    program: str
    databases: dict[str, Fasta]
    carried: dict[str, Carried]
    """The databases that are sent with the stage. Both are by digest."""

    def setup(self, context: Context) -> None:
        self.threads, self.warn = context.threads, context.warn
        self.copies = {digest: database.path() for digest, database in self.carried.items()}

    def __call__(self, lookups: list[Lookup]) -> list[bytes] | list[Failed]:
        """A batch is keyed by shard, so one reading serves all of it. Gives packed `ShardHits`."""
        shard = lookups[0].shard
        given = self.databases[shard.database]
        here = replace(given, path=self.copies.get(shard.database, given.path))

        def as_given(message: str) -> str:
            return message.replace(str(here.path), str(as_sent(given.path)))

        queries, limit = [lookup.sequence for lookup in lookups], shard_limit(shard.count)
        chunks = here.read(shard, lambda message: self.warn(as_given(message)))
        try:
            if self.program == "mmseqs2":
                return [hits.pack() for hits in mmseqs.search(queries, chunks, limit, self.threads)]
            from hybrid.fold.search import hmmer

            return [hits.pack() for hits in hmmer.search(queries, chunks, limit)]
        except UsageError as error:
            return [Failed(as_given(str(error)))] * len(lookups)


@dataclass
class SearchPrebuilt:
    databases: dict[str, Prebuilt]
    """By digest."""
    gpu: bool

    def setup(self, context: Context) -> None:
        self.threads = context.threads

    def __call__(self, lookups: list[Lookup]) -> list[bytes]:
        database, queries = self.databases[lookups[0].shard.database], [lookup.sequence for lookup in lookups]
        indexed = database.has_index if self.gpu else database.has_kmers
        return [hits.pack() for hits in mmseqs.search_prebuilt(queries, database.path, indexed, self.threads, self.gpu)]


@dataclass
class AskAligner:
    connect: Callable[[Context], Aligner]
    templates: bool

    def setup(self, context: Context) -> None:
        self.aligner = self.connect(context)
        self.outage: Failed | None = None

    def __call__(self, requests: list[Request]) -> Sequence[Homologs | tuple[Alignment, ...] | Failed]:
        """A batch is of one kind. After an outage the server is left alone, and what is cached goes on."""
        if self.outage:
            return [self.outage] * len(requests)
        try:
            if requests[0].kind() == "paired":
                return self.aligner.paired([request.chains for request in requests])
            return self.aligner.unpaired([request.chains[0] for request in requests], self.templates)
        except ServerUnavailableError as error:
            self.outage = Failed(str(error))
            return [self.outage] * len(requests)
        except UsageError as error:
            return [Failed(str(error))] * len(requests)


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

    shards: list[Shard] | None
    pairing: Pairing
    is_last: bool

    def setup(self, context: Context) -> None:
        self.context = context

    def __call__(self, batch: list[Joined[Target, Any]]) -> list[Artifacts]:
        results = []
        for joined in batch:
            target, slot = joined.whole, joined.whole.slot
            new = _answers(target, joined.parts) if self.shards is None else _hits(target, joined.parts, self.shards)
            found = target.known | new
            msa = restrict(target.given or self._assemble(target, found), self.pairing)
            # For a single chain, the chain's file and the query's may have the same name.
            files = new.files(slot)
            if slot.alignment not in files:
                files[slot.alignment] = pack(msa.a3m().encode())
            if self.is_last:
                results.append(Artifacts(files, Summary(msa.homologs, msa.pairs)))
            else:
                results.append(Artifacts(files, Aligned(slot, msa, target.order, found.template_hits)))
        return results

    def _assemble(self, target: Target, found: Found) -> Msa:
        """Under `--pair-mode paired`, an aligner is not asked for the chains' own alignments."""
        unpaired = tuple(found.alignments.get(chain, Alignment(chain)) for chain in distinct(target.chains))
        if found.paired or len(unpaired) == 1 or self.pairing.mode == "unpaired":
            return Msa(target.chains, unpaired, found.paired or ())
        msa = Msa(target.chains, unpaired, pair(unpaired))
        if not msa.pairs and all(alignment.rows for alignment in unpaired):
            self.context.warn(_UNPAIRED)
        return msa


def _hits(target: Target, parts: Sequence[bytes], shards: list[Shard]) -> Found:
    """The parts come chain by chain, and for each chain database by database."""
    counts = {shard.database: shard.count for shard in shards}.values()
    hits = map(ShardHits.unpack, parts)
    return Found(
        {chain: align(chain, [list(itertools.islice(hits, count)) for count in counts]) for chain in target.unsearched}
    )


def _answers(target: Target, parts: Sequence[Any]) -> Found:
    """A chain that was searched only for its templates keeps the alignment that it had."""
    homologs: dict[str, Homologs] = dict(zip(target.unsearched, parts, strict=False))
    return Found(
        {chain: found.alignment for chain, found in homologs.items() if chain not in target.known.alignments},
        {chain: found.template_hits for chain, found in homologs.items() if chain in target.slot.templates},
        parts[-1] if target.needs_pairs else None,
    )
