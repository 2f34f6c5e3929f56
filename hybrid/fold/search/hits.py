"""Hits from the shards of a database, and the alignment that they make together."""

from collections.abc import Iterable
from dataclasses import dataclass

from hybrid.fold.msa import Alignment

# AlphaFold's thresholds for UniRef90, and jackhmmer's own for a domain within a hit.
MAX_E_VALUE = 1e-4
MAX_DOMAIN_E_VALUE = 1e-3
MAX_HITS = 10_000


@dataclass(frozen=True, order=True)
class Domain:
    """A stretch of a database sequence (`start` to `end`, from 1) as an A3M row: insertions are in lower case."""

    start: int
    end: int
    row: str
    p_value: float


@dataclass(frozen=True, order=True)
class Hit:
    """Sorts best first. Ties are broken by content, so the order does not depend on how the database was split."""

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


def merge(parts: Iterable[ShardHits]) -> ShardHits:
    """The best hits that are still significant in all the parts taken together."""
    parts = list(parts)
    searched = sum(part.searched for part in parts)
    hits = sorted(hit for part in parts for hit in part.hits if hit.p_value * searched <= MAX_E_VALUE)
    return ShardHits(tuple(hits[:MAX_HITS]), searched)


def align(query: str, parts: Iterable[ShardHits]) -> Alignment:
    """What one round of jackhmmer includes when it searches all the parts as one database."""
    hits = merge(parts).hits
    headers, rows = [], []
    for hit in hits:
        name, _, description = hit.header.partition(" ")
        for domain in hit.domains:
            if domain.p_value * len(hits) <= MAX_DOMAIN_E_VALUE:
                headers.append(f"{name}/{domain.start}-{domain.end} {description}".rstrip())
                rows.append(domain.row)
    return Alignment(query, tuple(headers), tuple(rows))
