"""Alignments of one chain, and of a whole query."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Literal

PairMode = Literal["unpaired_paired", "paired", "unpaired"]
PairStrategy = Literal["greedy", "complete"]
"""A paired row needs homologs of two of the complex's chains, or of all."""

ORDER_TAG = "chains="

_NO_INSERTIONS = str.maketrans("", "", ascii_lowercase)


@dataclass(frozen=True)
class Alignment:
    """A chain and its homologs, best first. Rows are as in A3M: insertions are in lower case."""

    query: str
    headers: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()

    def records(self, name: str) -> Iterator[tuple[str, str]]:
        return zip((name, *self.headers), (self.query, *self.rows), strict=True)

    def cut(self, start: int, stop: int) -> "Alignment":
        """Columns `start` to `stop`, counted from 0. A homolog with no residue in them is left out."""
        if stop - start == len(self.query):
            return self
        span = re.compile(rf"(?:[a-z]*+.){{{start}}}[a-z]*+((?:[a-z]*+.){{{stop - start}}})")
        rows = ((header, span.match(row)) for header, row in zip(self.headers, self.rows, strict=True))
        kept = [(header, match[1]) for header, match in rows if match and columns(match[1]).strip("-")]
        return Alignment(self.query[start:stop], tuple(header for header, _ in kept), tuple(row for _, row in kept))

    def a3m(self, name: str = "query") -> str:
        return _text(self.records(name))


@dataclass(frozen=True)
class TemplateHit:
    """A chain of a PDB entry that a search found to resemble a query's chain."""

    entry: str
    """As in 1abc."""
    chain: str
    """The author's name for it."""
    mmcif: bytes
    """The whole entry, gzipped."""


@dataclass(frozen=True)
class Pairing:
    """Which rows a complex of distinct chains gets."""

    mode: PairMode = "unpaired_paired"
    strategy: PairStrategy = "greedy"


@dataclass(frozen=True)
class Msa:
    """A query's chains, with an alignment for each distinct one, in order of first appearance.

    `paired` is empty unless the chains differ. Its alignments have equally many rows, and rows at one index come from
    one species. A chain that the species lacks has a row of gaps.
    """

    chains: tuple[str, ...]
    unpaired: tuple[Alignment, ...]
    paired: tuple[Alignment, ...] = ()

    @property
    def homologs(self) -> int:
        return sum(len(alignment.rows) for alignment in self.unpaired)

    @property
    def pairs(self) -> int:
        return len(self.paired[0].rows) if self.paired else 0

    def records(self) -> Iterator[tuple[str, str]]:
        """Rows that span the distinct chains: first the paired rows, then each chain's own, padded with gaps."""
        names = [str(101 + index) for index in range(len(self.unpaired))]
        for parts in zip(
            *(alignment.records(name) for alignment, name in zip(self.paired, names, strict=False)), strict=True
        ):
            yield "\t".join(header for header, _ in parts), "".join(row for _, row in parts)
        before, after = 0, sum(len(alignment.query) for alignment in self.unpaired)
        for alignment, name in zip(self.unpaired, names, strict=True):
            after -= len(alignment.query)
            yield from ((header, "-" * before + row + "-" * after) for header, row in alignment.records(name))
            before += len(alignment.query)

    def a3m(self) -> str:
        """Plain A3M for one chain. A complex takes ColabFold's form, whose first line gives lengths and copies."""
        if len(self.chains) == 1:
            return self.unpaired[0].a3m()
        lengths = ",".join(str(len(alignment.query)) for alignment in self.unpaired)
        copies = ",".join(str(self.chains.count(alignment.query)) for alignment in self.unpaired)
        return f"#{lengths}\t{copies}\n{_text(self.records())}"


def distinct(chains: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(chains))


def with_order(a3m: bytes, chains: tuple[str, ...]) -> bytes:
    """A complex's A3M, with the order of its chains in the first header if ColabFold's form would lose it."""
    order = [distinct(chains).index(chain) + 1 for chain in chains]
    if order == sorted(order):
        return a3m
    sizes, header, rest = a3m.split(b"\n", 2)
    return b"\n".join([sizes, header + f" {ORDER_TAG}{','.join(map(str, order))}".encode(), rest])


def columns(row: str) -> str:
    """An A3M row without its insertions, so with one letter or gap for each residue of the query."""
    return row.translate(_NO_INSERTIONS)


def _text(records: Iterable[tuple[str, str]]) -> str:
    return "".join(f">{header}\n{row}\n" for header, row in records)
