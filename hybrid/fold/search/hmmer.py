"""Homolog search with HMMER: one round of jackhmmer, with AlphaFold's filters."""

from collections.abc import Iterable, Sequence

from pyhmmer import easel, plan7

from hybrid.fold.inputs.files import clean_header
from hybrid.fold.search.database import Chunk
from hybrid.fold.search.hits import MAX_E_VALUE, MAX_HITS, Domain, Hit, ShardHits, merge


def search(queries: Sequence[str], chunks: Iterable[Chunk], limit: int = MAX_HITS) -> list[ShardHits]:
    """Each query's best hits. One chunk is in memory at a time."""
    # Left to guess, HMMER takes a protein of A, C, G and T for DNA.
    amino = easel.Alphabet.amino()
    builder, background = plan7.Builder(amino), plan7.Background(amino)
    profiles = [builder.build(_digital("query", query, amino), background)[0] for query in queries]
    found = [ShardHits()] * len(queries)
    for chunk in chunks:
        targets = easel.DigitalSequenceBlock(
            amino, (_digital(str(index), residues, amino) for index, (_, residues) in enumerate(chunk))
        )
        pipeline = plan7.Pipeline(amino, F1=5e-4, F2=5e-5, F3=5e-7, E=MAX_E_VALUE)
        for index, profile in enumerate(profiles):
            hits = [_hit(hit, chunk[int(hit.name)][0]) for hit in pipeline.search_hmm(profile, targets)]
            found[index] = merge([found[index], ShardHits(tuple(hits), len(chunk))], limit)
            pipeline.clear()
    return found


def _digital(name: str, residues: str, alphabet: easel.AA) -> "easel.DigitalSequence[easel.AA]":
    return easel.TextSequence(name=name, sequence=residues).digitize(alphabet)


def _hit(hit: plan7.Hit, header: str) -> Hit:
    domains = []
    for domain in hit.domains:
        aligned = domain.alignment
        row = "-" * (aligned.hmm_from - 1) + aligned.target_sequence + "-" * (aligned.hmm_length - aligned.hmm_to)
        domains.append(Domain(aligned.target_from, aligned.target_to, row, domain.pvalue))
    return Hit(-hit.score, clean_header(header), tuple(domains), hit.pvalue)
