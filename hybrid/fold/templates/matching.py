"""Aligning known chains to a query's chain with HMMER, as AlphaFold-Multimer does (Evans et al. 2021, §7.7)."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pyhmmer import easel, plan7

from hybrid.fold.msa import Alignment
from hybrid.fold.templates.template import KnownChain, Template

MAX_E_VALUE = 1e-3

_PROFILE_ROWS = 1000
# AlphaFold drops a template with fewer.
_LEAST_ATOMS = 5
_UNUSUAL = re.compile("[BJOUZ]", re.IGNORECASE)


@dataclass(frozen=True)
class _Match:
    bits: float
    pairs: dict[int, int]
    """From the query's residues to the known chain's."""


class Matcher:
    """It has two profiles. The family's finds remote homologs, and the query's own aligns close ones better."""

    def __init__(self, alignment: Alignment) -> None:
        self._query, self._amino = alignment.query, easel.Alphabet.amino()
        background = plan7.Background(self._amino)
        self._profiles = [plan7.Builder(self._amino).build(self._digital("query", self._query), background)[0]]
        if alignment.rows:
            rows = (self._query, *alignment.rows[:: math.ceil(len(alignment.rows) / _PROFILE_ROWS)])
            text = "".join(f">{number}\n{_as_unknown(row)}\n" for number, row in enumerate(rows))
            with easel.MSAFile(io.BytesIO(text.encode()), "a2m", digital=True, alphabet=self._amino) as file:
                (family,) = file
            family.name = "family"
            self._profiles.append(plan7.Builder(self._amino, architecture="hand").build_msa(family, background)[0])

    def templates(self, chains: Sequence[KnownChain], keep_unresolved: bool) -> Iterator[Template]:
        """Best first. With `keep_unresolved`, a residue that has no atoms still gives its type."""
        matches = self._match(list(dict.fromkeys(chain.sequence for chain in chains)))
        found = [chain for chain in chains if chain.sequence in matches]
        for chain in sorted(found, key=lambda chain: -matches[chain.sequence].bits):
            known, residues = chain.positions(), ["-"] * len(self._query)
            positions = np.full((len(residues), 37, 3), np.nan, np.float32)
            for ours, theirs in matches[chain.sequence].pairs.items():
                if keep_unresolved or np.isfinite(known[theirs]).any():
                    residues[ours], positions[ours] = chain.sequence[theirs], known[theirs]
            if np.isfinite(positions[..., 0]).sum() >= _LEAST_ATOMS:
                yield Template(chain.name, "".join(residues), positions)

    def _match(self, sequences: list[str]) -> dict[str, _Match]:
        best: dict[str, _Match] = {}
        targets = easel.DigitalSequenceBlock(self._amino, (self._digital(str(n), s) for n, s in enumerate(sequences)))
        for profile in self._profiles if sequences else ():
            # AlphaFold's filters. The bias filter would lose coiled coils and designed repeats.
            pipeline = plan7.Pipeline(self._amino, F1=0.1, F2=0.1, F3=0.1, bias_filter=False, E=MAX_E_VALUE)
            for hit in pipeline.search_hmm(profile, targets).reported:
                sequence, match = sequences[int(hit.name)], _joined(hit.domains.included)
                best[sequence] = max(best.get(sequence, match), match, key=lambda each: each.bits)
        for sequence in sequences:
            # A peptide is too short for any match to be significant, and a local alignment can stop short of the ends.
            if (start := sequence.find(self._query)) >= 0:
                best[sequence] = _Match(math.inf, dict(enumerate(range(start, start + len(self._query)))))
        return best

    def _digital(self, name: str, residues: str) -> "easel.DigitalSequence[easel.AA]":
        return easel.TextSequence(name=name, sequence=residues).digitize(self._amino)


def _as_unknown(row: str) -> str:
    return _UNUSUAL.sub(lambda match: "X" if match[0].isupper() else "x", row)


def _pairs(aligned: plan7.Alignment) -> dict[int, int]:
    pairs, ours, theirs = {}, aligned.hmm_from - 1, aligned.target_from - 1
    for column, residue in zip(aligned.hmm_sequence, aligned.target_sequence, strict=True):
        if column != "." and residue != "-":
            pairs[ours] = theirs
        ours, theirs = ours + (column != "."), theirs + (residue != "-")
    return pairs


def _joined(domains: Iterable[plan7.Domain]) -> _Match:
    """HMMER splits a match at a long gap. Its parts become one template, which keeps how they lie to each other."""
    bits, joined = 0.0, dict[int, int]()
    for domain in sorted(domains, key=lambda domain: -domain.score):
        pairs = _pairs(domain.alignment)
        # A repeat in the known chain matches residues that have a better match already.
        if 2 * len(pairs.keys() - joined.keys()) > len(pairs):
            bits, joined = bits + domain.score, pairs | joined
    return _Match(bits, joined)
