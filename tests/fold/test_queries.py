import bz2
import gzip
import lzma
import re

import pytest

from hybrid.errors import UsageError
from hybrid.fold.queries import read_queries

CLEAN = ">a first\nMQIFVKTLTGK\n>b\nGYDPETGTWG\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="queries.fasta"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_queries([tmp_path / name], max_length=50)

    return read


SAVED_AS = {
    "lower case": CLEAN.lower(),
    "wrapped, spaced, blank lines": "\n > a first \nMQIF VKT\n\n\tLTG\xa0K\n\n>b\nGYDPETGTWG",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "two boms": "\ufeff" + CLEAN.replace(">b", "\ufeff>b"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "stops": CLEAN.replace("K\n", "K*\n") + "*\n",
    "comments": "# export\n" + CLEAN.replace(">b", "; note\n>b"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    inputs = read(SAVED_AS[form])
    assert [(q.id, q.header, q.sequence, q.error) for q in inputs.queries] == [
        ("a", "a first", "MQIFVKTLTGK", None),
        ("b", "b", "GYDPETGTWG", None),
    ]
    assert inputs.warnings == []


@pytest.mark.parametrize("before", ["", "\n# note\n"])
def test_a_bare_sequence_is_named_after_its_file(read, before):
    (query,) = read(gzip.compress(f"{before}MQIF\nVKTL\n".encode()), name="my kinase.txt.gz").queries
    assert (query.id, query.sequence, query.error) == ("my_kinase", "MQIFVKTL", None)


def test_a_windows_header_keeps_its_letters(read):
    assert read(">protéine µ\nMQIF\n".encode("cp1252")).queries[0].header == "protéine µ"


def test_duplicate_headers_get_distinct_ids_even_where_case_is_ignored(read):
    queries = read("".join(f">{name}\nMQIF\n" for name in ["a", "A", "a", "a_2", "a|2"])).queries
    assert [query.id for query in queries] == ["a", "A_3", "a_4", "a_2", "a_2_2"]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("sp|P0CG48|UBC_HUMAN Polyubiquitin-C", "sp_P0CG48_UBC_HUMAN"),
        ("../../up/file", "up_file"),
        ("..", "query"),
        ("", "query"),
        ("-v", "v"),
        ("NP_001.2", "NP_001.2"),
        ("protéine", "proteine"),
        ("蛋白质", "query"),
        ("a 👩\u200d🔧", "a"),
        ("nul", "query_nul"),
        ("x" * 500, "x" * 60),
    ],
)
def test_ids_are_safe_and_short_and_the_header_is_kept(read, header, expected):
    (query,) = read(f">{header}\nMQIF\n").queries
    assert (query.id, query.header) == (expected, header)


def test_unusual_residues_become_their_nearest_with_a_warning(read):
    inputs = read(">a\nMuOBZJX\n")
    assert inputs.queries[0].sequence == "MCKDELX"
    assert "B as D, J as L, O as K, U as C, X as unknown, Z as E" in inputs.warnings[0]


def test_dna_is_warned_of_and_polyalanine_is_not(read):
    (warning,) = read(f">gene\n{'ATGGCC' * 6}\n>polyA\n{'A' * 30}\n").warnings
    assert '"gene" looks like DNA' in warning


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", 'line 3: "bad" has no sequence'),
        ("MQIF\nVK7L", 'line 5: "bad" has "7" at position 7, which is not an amino acid'),
        ("MQ*IF", 'line 4: "bad" has "*" at position 3, which is a stop inside the sequence'),
        ("MQßF", 'line 4: "bad" has "ß" at position 3'),
        ("M" * 51, 'line 3: "bad" has 51 residues and the limit is 50'),
        ("MQIF:VKTL", 'line 3: "bad" is a complex of 2 chains'),
        ("MQIF* :\nVKTL : MQ*", 'line 3: "bad" is a complex of 3 chains'),
    ],
)
def test_a_bad_record_fails_alone_with_its_line_and_cause(read, body, cause):
    first, bad, last = read(f">first\nMQIF\n>bad\n{body}\n>last\nVKTL\n").queries
    assert f"queries.fasta, {cause}" in bad.error
    assert (first.error, last.error, last.sequence) == (None, None, "VKTL")


def test_a_title_above_the_first_header_is_not_folded_as_a_peptide(read):
    title, *rest = read("My sequences\n" + CLEAN).queries
    assert "line 1" in title.error
    assert [query.error for query in rest] == [None, None]


def test_a_folder_gives_its_fasta_files_in_order_and_each_file_counts_once(tmp_path):
    for name, text in {
        "2.FA": ">b\nVKTL",
        "1.fasta": ">a\nMQIF",
        "3.faa": "",
        "notes.txt": "hi",
        "._1.fasta": "x",
    }.items():
        (tmp_path / name).write_text(text)
    inputs = read_queries([tmp_path, tmp_path / "1.fasta"], max_length=50)
    assert [(query.id, bool(query.error)) for query in inputs.queries] == [("a", False), ("b", False), ("3", True)]
    assert inputs.warnings == [f"{tmp_path}: skipped notes.txt, not named as FASTA"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.fasta", b"\n", "holds no sequence"),
        ("q.fasta", b"PK\x03\x04\x00\x00", "is not a text file"),
        ("q.fasta.gz", gzip.compress(CLEAN.encode())[:-12], "is cut off or damaged"),
        ("q.csv", b"id,sequence\na,MQIF\n", "FASTA only"),
    ],
)
def test_a_file_that_is_not_fasta_is_refused_by_name(read, name, content, cause):
    with pytest.raises(UsageError, match=f"{re.escape(name)}.*{cause}"):
        read(content, name)


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.fasta: No such file"):
        read_queries([tmp_path / "gone.fasta"], max_length=50)
    with pytest.raises(UsageError, match=r"cannot read .*MQIF"):
        read_queries([tmp_path / ("MQIF" * 100)], max_length=50)
    with pytest.raises(UsageError, match="holds no FASTA file"):
        read_queries([tmp_path], max_length=50)


def test_uniprot_reads_as_easel_reads_it(data):
    from pyhmmer.easel import SequenceFile

    path = data / "fold/inputs/uniprot_queries.fasta.gz"
    with SequenceFile(path) as file:
        expected = [record.sequence.translate(str.maketrans("UOBZJ", "CKDEL")) for record in file]
    assert [query.sequence for query in read_queries([path], max_length=100_000).queries] == expected
