"""Hits from the shards of a database, and the alignment that they make together."""

import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hybrid.fold.msa import Alignment

# AlphaFold's thresholds for UniRef90, and jackhmmer's own for a domain within a hit.
MAX_E_VALUE = 1e-4
MAX_DOMAIN_E_VALUE = 1e-3
MAX_HITS = 10_000
"""From each database."""


@dataclass(frozen=True, order=True)
class Domain:
    """A stretch of a database sequence (`start` to `end`, from 1) as an A3M row: insertions are in lower case."""

    start: int
    end: int
    row: str
    p_value: float


@dataclass(frozen=True)
class Hit:
    negative_score: float
    header: str
    domains: tuple[Domain, ...]
    p_value: float


@dataclass(frozen=True)
class ShardHits:
    """One query's hits among `searched` sequences.

    An E-value is a P-value times the size of the whole database, which no shard knows. So hits keep their P-values
    until they are merged, and no pass is spent on counting sequences beforehand.
    """

    hits: tuple[Hit, ...] = ()
    searched: int = 0

    def pack(self) -> bytes:
        """A third of the size, for the queues and for a run's saved progress."""
        rows = [
            (hit.negative_score, hit.header, [(d.start, d.end, d.row, d.p_value) for d in hit.domains], hit.p_value)
            for hit in self.hits
        ]
        return zlib.compress(json.dumps([rows, self.searched]).encode(), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "ShardHits":
        rows, searched = json.loads(zlib.decompress(data))
        hits = (Hit(score, header, tuple(Domain(*d) for d in domains), p) for score, header, domains, p in rows)
        return cls(tuple(hits), searched)


def shard_limit(shards: int) -> int:
    """The hits that one shard has to keep, so that the database's best are all among them.

    Records are dealt to shards at random, so a shard's share of the best is binomial. By Bernstein's inequality it
    exceeds this limit with a probability under 1e-13.
    """
    mean = MAX_HITS / shards
    return min(MAX_HITS, math.ceil(mean + 8 * math.sqrt(mean) + 20))


def merge(parts: Iterable[ShardHits], limit: int, searched: int | None = None) -> ShardHits:
    """The best hits that are still significant among `searched` sequences, by default those of the parts."""
    parts = list(parts)
    searched = sum(part.searched for part in parts) if searched is None else searched
    hits = [hit for part in parts for hit in part.hits if hit.p_value * searched <= MAX_E_VALUE]
    return ShardHits(tuple(sorted(hits, key=_rank)[:limit]), searched)


def _rank(hit: Hit) -> tuple[float, str, tuple[Domain, ...], float]:
    """Ties are broken by content, so the order does not depend on how the database was split."""
    return hit.negative_score, hit.header, hit.domains, hit.p_value


def align(query: str, databases: Sequence[Sequence[ShardHits]]) -> Alignment:
    """What one round of jackhmmer includes when it searches the databases as one, up to `MAX_HITS` from each."""
    searched = sum(shard.searched for shards in databases for shard in shards)
    hits = sorted((hit for shards in databases for hit in merge(shards, MAX_HITS, searched).hits), key=_rank)
    headers, rows = [], []
    for hit in hits:
        name, _, description = hit.header.partition(" ")
        for domain in hit.domains:
            if domain.p_value * len(hits) <= MAX_DOMAIN_E_VALUE:
                headers.append(f"{name}/{domain.start}-{domain.end} {description}".rstrip())
                rows.append(domain.row)
    return Alignment(query, tuple(headers), tuple(rows))
