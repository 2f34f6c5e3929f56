import bz2
import gzip
import lzma
import re

import pytest

from hybrid.errors import UsageError
from hybrid.fold.inputs.checks import Limits
from hybrid.fold.inputs.queries import read_queries

LIMITS = Limits(50, complexes=False)
CLEAN = ">a first\nMQIFVKTLTGK\n>b\nGYDPETGTWG\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="queries.fasta", limits=LIMITS):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_queries([tmp_path / name], limits)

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
    "fenced": f"```\n{CLEAN}```\n",
    "a comment like a table's header": "# name, sequence\n" + CLEAN,
    "stops": CLEAN.replace("K\n", "K*\n") + "*\n",
    "comments": "# export\n" + CLEAN.replace(">b", "; note\n>b"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    inputs = read(SAVED_AS[form])
    assert [(q.id, q.header, *q.chains, q.error) for q in inputs.queries] == [
        ("a", "a first", "MQIFVKTLTGK", None),
        ("b", "b", "GYDPETGTWG", None),
    ]
    assert inputs.warnings == []


@pytest.mark.parametrize("before", ["", "\n# note\n"])
@pytest.mark.parametrize("end", ["VKTL", "SEQ"])
def test_a_bare_sequence_is_named_after_its_file(read, before, end):
    content = gzip.compress(f"{before}{'MQIF' * 15}\n{end}\n".encode())
    (query,) = read(content, name="my kinase.txt.gz", limits=Limits()).queries
    assert (query.id, *query.chains, query.error) == ("my_kinase", "MQIF" * 15 + end, None)


def test_a_windows_header_loses_only_its_accents(read):
    (query,) = read(">protéine 5\nMQIF\n".encode("cp1252")).queries
    assert (query.header, *query.chains) == ("prot\ufffdine 5", "MQIF")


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
        ("TNF-α", "TNF-alpha"),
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
    assert inputs.queries[0].chains == ("MCKDELX",)
    assert "B as D, J as L, O as K, U as C, X as unknown, Z as E" in inputs.warnings[0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", 'line 3: "bad" has no sequence'),
        ("MQIF\nVK7L", 'line 5: "bad" has "7" at position 7, which is not an amino acid'),
        ("MQ*IF", 'line 4: "bad" has "*" at position 3, which is a stop inside the sequence'),
        ("MQßF", 'line 4: "bad" has "ß" at position 3'),
        ("MQIF::VKTL", 'line 3: "bad" has an empty chain'),
        ("XXXX", 'line 3: "bad" has a chain of unknown residues alone'),
        ("M" * 51, 'line 3: "bad" has 51 residues and the limit is 50'),
        (
            "MQIF:VKTL",
            'line 3: "bad" is a complex of 2 chains, which the draft model cannot fold; use --model alphafold2',
        ),
        ("MQIF* :\nVKTL : MQ*", 'line 3: "bad" is a complex of 3 chains'),
    ],
)
def test_a_bad_record_fails_alone_with_its_line_and_cause(read, body, cause):
    first, bad, last = read(f">first\nMQIF\n>bad\n{body}\n>last\nVKTL\n").queries
    assert f"queries.fasta, {cause}" in bad.error
    assert (first.error, last.error, *last.chains) == (None, None, "VKTL")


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
    inputs = read_queries([tmp_path, tmp_path / "1.fasta"], LIMITS)
    assert [(query.id, bool(query.error)) for query in inputs.queries] == [("a", False), ("b", False), ("3", True)]
    assert inputs.warnings == [f"{tmp_path}: skipped notes.txt, not named as FASTA, CSV, TSV or A3M"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.fasta", b"\n", "holds no sequence"),
        ("q.fasta", b"PK\x03\x04\x00\x00", "is not a text file"),
        ("q.fasta.gz", gzip.compress(CLEAN.encode())[:-12], "is cut off or damaged"),
        ("q.xlsx", b"PK", "as a workbook"),
        ("q.csv", b"a,MQIF\n", 'no column is named "sequence"'),
        ("q.csv", b"id,sequence,Sequence\na,MQIF,VKTL\n", "line 1: two columns hold sequences"),
        ("q.csv", b"id,sequence\n", "holds no sequence"),
        ("q.csv", b'id,sequence,note\na,MQIF,"5 kDa\nb,VKTL,\n', "line 2: a quotation mark is never closed"),
        ("q.a3m", b"", "holds no sequence"),
    ],
)
def test_a_file_that_holds_no_queries_is_refused_by_name(read, name, content, cause):
    with pytest.raises(UsageError, match=f"{re.escape(name)}.*{cause}"):
        read(content, name)


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.fasta: No such file"):
        read_queries([tmp_path / "gone.fasta"], LIMITS)
    with pytest.raises(UsageError, match=r"cannot read .*MQIF"):
        read_queries([tmp_path / ("MQIF" * 100)], LIMITS)
    with pytest.raises(UsageError, match="holds no file of queries"):
        read_queries([tmp_path], LIMITS)


def test_uniprot_reads_as_easel_reads_it(data):
    from pyhmmer.easel import SequenceFile

    path = data / "fold/inputs/uniprot_queries.fasta.gz"
    with SequenceFile(path) as file:
        expected = [record.sequence.translate(str.maketrans("UOBZJ", "CKDEL")) for record in file]
    assert [query.chains[0] for query in read_queries([path], Limits(100_000)).queries] == expected


@pytest.mark.parametrize("body", ["MQIF:VKTL:MQIF", "mqif : vktl :\nMQIF", "MQIF*:VKTL*:MQIF*"])
def test_colons_make_a_complex(read, body):
    (query,) = read(f">c\n{body}\n", limits=Limits()).queries
    assert (query.chains, query.error) == (("MQIF", "VKTL", "MQIF"), None)


def test_a_complex_may_have_no_more_chains_than_a_pdb_file(read):
    most, more = read(f">a\n{'GS:' * 61}GS\n>b\n{'GS:' * 62}GS", limits=Limits()).queries
    assert most.error is None
    assert "has 63 chains and the limit is 62" in more.error


TABLE = "id,sequence\na b,MQIF\nc,VKTL:GYDP\n"
TABLES = {
    "clean.csv": TABLE,
    "tabs.tsv": TABLE.replace(",", "\t"),
    "excel.txt": TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": ("sep=;\n" + TABLE.replace(",", ";")).encode("utf-8-sig"),
    "reordered.csv": 'Note, SEQUENCE ,ID\n"x, y", mqif* , a b\n,"VKTL :\nGYDP",c\n',
    "titled.csv": "Sequences,\nexported today,\n,\n" + TABLE.replace("\nc", "\n,\n\n# note\nc") + ",,,\n",
    "fenced.csv": f"```csv\n{TABLE}```\n",
    "joined.csv": TABLE.replace("\nc", "\nid,sequence\nc"),
    "uniprot.tsv.gz": gzip.compress(b"Entry\tEntry Name\tSequence\na b\tX\tMQIF\nc\tY\tVKTL:GYDP"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_spreadsheets_save_it_reads_as_the_clean_one(read, name):
    assert [(q.id, q.header, q.chains, q.error) for q in read(TABLES[name], name, Limits()).queries] == [
        ("a_b", "a b", ("MQIF",), None),
        ("c", "c", ("VKTL", "GYDP"), None),
    ]


def test_a_bad_row_fails_alone_with_its_line(read):
    queries = read('title\nid,sequence\na,"MQ\nIF"\nb,MQ7F\nc\nkinase, human,MQIF\n,VKTL\n', "q.csv").queries
    assert [(query.id, query.error) for query in queries[::4]] == [("a", None), ("q_8", None)]
    for query, cause in zip(
        queries[1:4], ['5: "b" has "7"', '6: "c" has no', '7: "kinase" has more cells'], strict=True
    ):
        assert f"q.csv, line {cause}" in query.error


def test_pairs_are_each_bait_with_each_candidate_and_a_bad_record_fails_once(tmp_path):
    baits, candidates = tmp_path / "baits.fasta", tmp_path / "candidates.csv"
    baits.write_text(">a first\nMQIF\n>a\nVKTL:VKTL\n>bad\nM7\n")
    candidates.write_text("id,sequence\nx,GYD\ny,GYDPE\n")
    bad, *pairs = read_queries([], Limits(12), pairs=(baits, candidates)).queries
    assert "line 6" in bad.error
    assert [(query.id, ":".join(query.chains), query.error is None) for query in pairs] == [
        ("a_and_x", "MQIF:GYD", True),
        ("a_and_y", "MQIF:GYDPE", True),
        ("a_2_and_x", "VKTL:VKTL:GYD", True),
        ("a_2_and_y", "VKTL:VKTL:GYDPE", False),
    ]
    assert pairs[0].header == "a first and x"


def test_a_screen_of_over_a_million_pairs_is_refused(tmp_path):
    (tmp_path / "many.fasta").write_text(">a\nMQIF\n" * 1001)
    with pytest.raises(UsageError, match="1,001 × 1,001 is over the limit"):
        read_queries([], pairs=(tmp_path / "many.fasta",) * 2)
