import gzip
import io
import random
import shutil
import tracemalloc

import numpy as np
import pyhmmer
import pytest
from pyhmmer import easel

from hybrid.errors import UsageError
from hybrid.fold.draft.coevolution import RESIDUES, SHRINKAGE, coupling_scores
from hybrid.fold.msa import Alignment, columns
from hybrid.fold.search import database, mmseqs
from hybrid.fold.search.database import Shard, plan_shards, read_chunks
from hybrid.fold.search.hits import align
from hybrid.fold.search.hmmer import search

UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"


def fasta(records):
    return "".join(f">{header}\n{residues}\n" for header, residues in records)


@pytest.fixture(scope="module")
def records():
    """Ubiquitin from nearly intact to unrecognisable, with insertions, deletions and tandem repeats, among noise."""
    rng = random.Random(0)

    def mutant(rate):
        return "".join(
            "".join(rng.choices(RESIDUES, k=rng.choice([0, *[1] * 14, 3]))) if rng.random() < rate else letter
            for letter in UBIQUITIN
        )

    sequences = [mutant(rate) for rate in np.linspace(0.05, 0.9, 150)]
    sequences += [mutant(0.3) + mutant(rate) for rate in np.linspace(0.3, 0.9, 20)]
    sequences += ["".join(rng.choices(RESIDUES, k=100)) for _ in range(1000)]
    rng.shuffle(sequences)
    return [(f"s{number} some protein", sequence) for number, sequence in enumerate(sequences)]


def test_the_alignment_is_jackhmmers(records):
    amino = easel.Alphabet.amino()
    query, *targets = (
        easel.TextSequence(name=header.split()[0], sequence=residues).digitize(amino)
        for header, residues in [("query", UBIQUITIN), *records]
    )
    thresholds = {"F1": 5e-4, "F2": 5e-5, "F3": 5e-7, "E": 1e-4, "incE": 1e-4}
    (result,) = pyhmmer.jackhmmer([query], targets, max_iterations=1, cpus=1, **thresholds)
    written = io.BytesIO()
    result.msa.write(written, "a2m")
    expected = [record.split("\n") for record in written.getvalue().decode().split(">")[2:]]

    alignment = align(UBIQUITIN, search([UBIQUITIN], [records]))
    found = {header.split()[0]: row for header, row in zip(alignment.headers, alignment.rows, strict=True)}
    assert found == {lines[0].split()[0]: "".join(lines[1:]) for lines in expected}
    assert 100 < len(found) < 190


def test_files_shards_and_chunks_give_the_alignment_of_the_whole(records, tmp_path, monkeypatch):
    (tmp_path / "a.fasta").write_text(fasta(records[:900]))
    (tmp_path / "b.gz").write_bytes(gzip.compress(fasta(records[900:]).encode()))
    monkeypatch.setattr(database, "SHARD_BYTES", 40_000)
    shards = plan_shards([tmp_path / "a.fasta", tmp_path / "b.gz", tmp_path / "a.fasta"])
    assert len(shards) == 4
    parts = [search(["GYDPETGTWG", UBIQUITIN], read_chunks(shard, pytest.fail, 3000))[1] for shard in shards]
    assert sum(part.searched for part in parts) == len(records)
    assert align(UBIQUITIN, parts) == align(UBIQUITIN, search([UBIQUITIN], [records]))


def test_odd_queries_are_searched_as_protein(records):
    like_dna = "ACGTTGCACCGTAGCTAGGCTTACGATCGGATCCATGCAGT"
    found = search(["M", "X" * 30, like_dna], [[*records, ("self", like_dna)]])
    assert [[hit.header for hit in one.hits] for one in found] == [[], [], ["self"]]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mmseqs"), reason="needs the program mmseqs")
def test_mmseqs_finds_hmmers_close_homologs_across_chunks_and_its_rows_spell_the_targets(records, monkeypatch):
    monkeypatch.setattr(mmseqs, "CHUNKS_PER_SEARCH", 2)
    like_dna = "ACGTTGCACCGTAGCTAGGCTTACGATCGGATCCATGCAGT"
    chunks = [records[:400], records[400:800], [*records[800:], ("sp|P1|SELF_HUMAN x", like_dna)]]
    peptide, ubiquitin, dna = mmseqs.search(["MK", UBIQUITIN, like_dna], chunks)
    assert (peptide.hits, ubiquitin.searched) == ((), len(records) + 1)
    assert [hit.header for hit in dna.hits] == ["sp|P1|SELF_HUMAN x"]
    by_hmmer = [hit.header for hit in search([UBIQUITIN], [records])[0].hits]
    assert set(by_hmmer[:60]) <= {hit.header for hit in ubiquitin.hits} <= set(by_hmmer)
    for hit in ubiquitin.hits:
        (domain,) = hit.domains
        assert len(columns(domain.row)) == len(UBIQUITIN)
        assert domain.row.replace("-", "").upper() == dict(records)[hit.header][domain.start - 1 : domain.end]


def test_a_missing_mmseqs_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="install the package mmseqs2"):
        mmseqs.find_program()


def test_memory_does_not_follow_the_size_of_the_database(records, tmp_path):
    peaks = []
    for copies in (20, 100):
        (tmp_path / "db.fasta").write_text(fasta(records) * copies)
        tracemalloc.start()
        count = sum(map(len, read_chunks(Shard(tmp_path / "db.fasta"), pytest.fail, 20_000)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == copies * len(records)
    assert peaks[1] < 1.3 * peaks[0]


def test_a_database_may_be_wrapped_aligned_commented_and_saved_on_windows(tmp_path):
    (tmp_path / "db").write_text(
        "\ufeff# v2\r\n>a x\r\nMQ-IF\r\n;note\r\nVK*\r\n\r\n>empty\r\n\ufeff>b\r\nGY DP", newline=""
    )
    assert list(sum(read_chunks(Shard(tmp_path / "db"), pytest.fail), [])) == [("a x", "MQIFVK"), ("b", "GYDP")]  # noqa: RUF017


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no sequence"),
        ("id,sequence\n", "is not FASTA"),
        (">a\n" + "M" * 100_001, "line 1: it has over 100,000 residues"),
        (">a\nATGGCCAAGCTTGGATCCNNRY\n>b\nauggccaagcuuggaucc\n", "holds DNA or RNA"),
    ],
    ids=["empty", "table", "genome", "genes"],
)
def test_a_bad_database_is_refused_before_the_run(tmp_path, text, cause):
    (tmp_path / "db.fasta").write_text(text)
    with pytest.raises(UsageError, match=rf"db\.fasta.* {cause}"):
        plan_shards([tmp_path / "db.fasta"])


@pytest.mark.parametrize(
    ("residues", "cause"),
    [("MQ?F", "'?' is not an amino acid"), (("M" * 80 + "\n") * 20_000 + "M", "it has over 100,000 residues")],
    ids=["stray", "titin"],
)
def test_a_bad_record_is_left_out_and_named_by_its_line(records, tmp_path, residues, cause):
    before = fasta([*records[:500], ("bad", residues), *records[500:]])
    (tmp_path / "db.fasta").write_text(before + fasta([("last", "M7")]))
    warnings = []
    assert sum(read_chunks(Shard(tmp_path / "db.fasta"), warnings.append, 3000), []) == records  # noqa: RUF017
    assert f"line 1001: {cause}" in warnings[0]
    assert f"line {before.count(chr(10)) + 1}: '7'" in warnings[1]


def test_couplings_equal_the_direct_inverse_and_find_a_planted_pair():
    codes = np.random.default_rng(0).integers(0, 20, (300, 70))
    codes[:, 66] = (codes[:, 3] + 7) % 20
    query, *rows = ("".join(RESIDUES[code] for code in row) for row in codes)
    scores = coupling_scores(Alignment(query, rows=tuple(row[:5] + "ins" + row[5:] for row in rows)))
    assert np.unravel_index(np.triu(scores).argmax(), scores.shape) == (3, 66)

    covariance = np.cov(np.eye(21)[codes].reshape(300, -1).T, bias=True)
    precision = np.linalg.inv(covariance + SHRINKAGE / 300**0.5 * np.eye(70 * 21)).reshape(70, 21, 70, 21)
    norms = np.linalg.norm(precision[:, :20, :, :20], axis=(1, 3)) * (1 - np.eye(70))
    corrected = (norms - np.outer(norms.sum(0), norms.sum(0)) / norms.sum()) * (1 - np.eye(70))
    np.testing.assert_allclose(scores, (corrected - corrected.mean()) / corrected.std(), atol=1e-2)


def test_many_copies_of_a_few_sequences_give_no_couplings():
    rows = tuple(UBIQUITIN[:place] + "W" + UBIQUITIN[place + 1 :] for place in range(70))
    assert not coupling_scores(Alignment(UBIQUITIN, rows=rows)).any()
