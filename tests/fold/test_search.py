import gzip
import io
import random
import shutil
import tracemalloc

import numpy as np
import pyhmmer
import pytest
from pyhmmer import easel
from scipy.stats import binom

from hybrid.errors import HybridError, UsageError
from hybrid.files import file_digest
from hybrid.fold.draft.coevolution import RESIDUES, SHRINKAGE, coupling_scores
from hybrid.fold.msa import Alignment, columns
from hybrid.fold.search import hits, mmseqs, partitions
from hybrid.fold.search.database import check_fasta, read_chunks
from hybrid.fold.search.hits import ShardHits, align, shard_limit
from hybrid.fold.search.hmmer import search
from hybrid.fold.search.partitions import Fasta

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

    alignment = align(UBIQUITIN, [search([UBIQUITIN], [records])])
    found = {header.split()[0]: row for header, row in zip(alignment.headers, alignment.rows, strict=True)}
    assert found == {lines[0].split()[0]: "".join(lines[1:]) for lines in expected}
    assert 100 < len(found) < 190


@pytest.fixture
def partitioned(monkeypatch, tmp_path):
    """Writes a database that counts as large, and is parsed in some dozens of chunks."""
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 10_000)
    monkeypatch.setattr(partitions, "CHUNK_CHARACTERS", 3000)

    def write(name, text):
        (path := tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
        return Fasta(path, file_digest(path), path.stat().st_size)

    return write


def read_all(database, warn=pytest.fail):
    return sorted(record for shard in database.shards(4) for chunk in database.read(shard, warn) for record in chunk)


def test_files_shards_and_chunks_give_the_alignment_of_the_whole(records, partitioned):
    files = [partitioned("a.fasta", fasta(records[:700])), partitioned("b.gz", fasta(records[700:]))]
    parts = [
        [search(["GYDPETGTWG", UBIQUITIN], file.read(shard, pytest.fail))[1] for shard in file.shards(3)]
        for file in files
    ]
    assert [[len(shards), sum(shard.searched for shard in shards)] for shards in parts] == [[4, 700], [2, 470]]
    unpacked = [[ShardHits.unpack(shard.pack()) for shard in shards] for shards in parts]
    assert align(UBIQUITIN, unpacked) == align(UBIQUITIN, [search([UBIQUITIN], [records])])


def test_each_database_keeps_its_own_best_hits(records, monkeypatch):
    near, far = (search([UBIQUITIN], [chunk]) for chunk in ([("a", UBIQUITIN)] * 30, records))
    best = align(UBIQUITIN, [far]).headers[0]
    monkeypatch.setattr(hits, "MAX_HITS", 20)
    headers = align(UBIQUITIN, [near, far]).headers
    assert best in headers
    assert (headers.count("a/1-76"), len({header.split("/")[0] for header in headers})) == (20, 21)


def test_shards_that_keep_only_their_share_lose_none_of_a_family_that_lies_together(records, partitioned, monkeypatch):
    monkeypatch.setattr(hits, "MAX_HITS", 100)
    family = [(f"f{n}", UBIQUITIN[: n % 70] + RESIDUES[n // 70] + UBIQUITIN[n % 70 + 1 :]) for n in range(1000)]
    database, limit = partitioned("db.fasta", fasta(family + records)), shard_limit(16)
    shards = [search([UBIQUITIN], database.read(shard, pytest.fail), limit)[0] for shard in database.shards(16)]
    assert (len(shards), max(len(shard.hits) for shard in shards)) == (16, limit)
    assert align(UBIQUITIN, [shards]) == align(UBIQUITIN, [search([UBIQUITIN], [family + records])])


@pytest.mark.parametrize("shards", [2**power for power in range(10)])
def test_a_shards_share_of_the_best_hits_is_all_but_sure_to_fit_its_limit(shards):
    assert binom.sf(shard_limit(shards), hits.MAX_HITS, 1 / shards) < 1e-13
    assert shards * shard_limit(shards) < 4 * hits.MAX_HITS


def test_a_database_is_parsed_once_and_its_warnings_are_kept_for_a_copy(records, partitioned):
    text = fasta([*records, ("bad", "MQ?F")])
    original, copy, warnings = partitioned("db.fasta", text), partitioned("copy.fasta", text), []
    assert not copy.is_parsed
    assert read_all(original, warnings.append) == sorted(records)
    copy.path.unlink()
    assert read_all(copy, warnings.append) == sorted(records)
    assert warnings[-1].startswith(f"{copy.path}, line 2341: '?'")


def test_parsing_goes_on_from_its_last_save(records, partitioned, monkeypatch):
    database, parsed = partitioned("db.fasta", fasta(records)), []

    def interrupted(*arguments):
        for chunk in read_chunks(*arguments):
            parsed.append(chunk)
            if len(parsed) == 22:
                raise KeyboardInterrupt
            yield chunk

    monkeypatch.setattr(partitions, "read_chunks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read_all(database)
    with (database.folder / "0").open("a") as file:
        file.write("half a rec")
    assert read_all(database) == sorted(records)
    assert len(parsed) == len(list(read_chunks(database.path, pytest.fail, 3000))) + 2


def test_a_lost_or_damaged_partition_is_made_again(records, partitioned):
    database = partitioned("db.fasta", fasta(records))
    read_all(database)
    (database.folder / "1").unlink()
    assert read_all(database) == sorted(records)
    (database.folder / "2").write_bytes((database.folder / "2").read_bytes().replace(b"A", b"W", 1))
    with pytest.raises(HybridError, match="was damaged"):
        read_all(database)
    assert read_all(database) == sorted(records)


def test_a_database_that_is_cut_off_or_changes_is_not_searched_in_part(records, partitioned):
    whole = partitioned("db.gz", fasta(records))
    whole.path.write_bytes(whole.path.read_bytes()[:-500])
    with pytest.raises(UsageError, match="has changed during the run"):
        read_all(whole)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"db\.gz: it is cut off"):
            read_all(Fasta(whole.path, file_digest(whole.path), whole.size))


def test_a_cache_that_cannot_hold_the_database_is_named(records, partitioned, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(HybridError, match=r"cannot parse .*db\.fasta into .*cache.*set HYBRID_CACHE"):
        read_all(partitioned("db.fasta", fasta(records)))


def test_odd_queries_are_searched_as_protein(records):
    like_dna = "ACGTTGCACCGTAGCTAGGCTTACGATCGGATCCATGCAGT"
    found = search(["M", "X" * 30, like_dna], [[*records, ("self", like_dna)]])
    assert [[hit.header for hit in one.hits] for one in found] == [[], [], ["self"]]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mmseqs"), reason="needs the program mmseqs")
def test_mmseqs_finds_hmmers_close_homologs_across_chunks_and_its_rows_spell_the_targets(records, monkeypatch):
    monkeypatch.setattr(mmseqs, "RESIDUES_PER_SEARCH", 80_000)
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
        count = sum(map(len, read_chunks(tmp_path / "db.fasta", pytest.fail, 20_000)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == copies * len(records)
    assert peaks[1] < 1.3 * peaks[0]


def test_a_database_may_be_wrapped_aligned_commented_and_saved_on_windows(tmp_path):
    (tmp_path / "db").write_text(
        "\ufeff# v2\r\n>a x\r\nMQ-IF\r\n;note\r\nVK*\r\n\r\n>empty\r\n\ufeff>b\r\nGY DP", newline=""
    )
    assert list(sum(read_chunks(tmp_path / "db", pytest.fail), [])) == [("a x", "MQIFVK"), ("b", "GYDP")]  # noqa: RUF017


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
        check_fasta(tmp_path / "db.fasta")


@pytest.mark.parametrize(
    ("residues", "cause"),
    [("MQ?F", "'?' is not an amino acid"), (("M" * 80 + "\n") * 20_000 + "M", "it has over 100,000 residues")],
    ids=["stray", "titin"],
)
def test_a_bad_record_is_left_out_and_named_by_its_line(records, tmp_path, residues, cause):
    before = fasta([*records[:500], ("bad", residues), *records[500:]])
    (tmp_path / "db.fasta").write_text(before + fasta([("last", "M7")]))
    warnings = []
    assert sum(read_chunks(tmp_path / "db.fasta", warnings.append, 3000), []) == records  # noqa: RUF017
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
