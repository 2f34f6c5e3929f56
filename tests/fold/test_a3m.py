import gzip

import pytest

from hybrid.errors import UsageError
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.queries import read_queries
from hybrid.fold.msa import Alignment, Msa

CLEAN = ">101\nMQIFV\n>a x\nMQ-ggFV\n>b\n-KIFI\n"
MONOMER = Msa(("MQIFV",), (Alignment("MQIFV", ("a x", "b"), ("MQ-ggFV", "-KIFI")),))
COMPLEX = "#3,4\t2,1\n>101\t102\nMQIGYDP\n>p\tq\nMaK-sGYEP\n>101\nMQI----\n>a\nLQI----\n>102\n---GYDP\n>b\n---GFtDP\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "my protein.a3m").write_bytes(content.encode() if isinstance(content, str) else content)
        (query,) = read_queries([tmp_path]).queries
        assert query.id == "my_protein"
        if query.error:
            raise UsageError(query.error)
        return read_msa(query.a3m, query.chains)

    return read


SAVED_AS = {
    "clean": CLEAN,
    "NUL bytes": "\0" + CLEAN.replace(">b", "\0>b") + "\0",
    "a comment": "#A3M#\n" + CLEAN,
    "ColabFold's line": "#5\t1\n" + CLEAN,
    "wrapped, on Windows": CLEAN.replace("FV", "\nFV").replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "HH-suite's annotations": ">ss_pred\nCCHHC\n>ss_conf\n99889\n" + CLEAN,
    "dots": CLEAN.replace("-KIFI", "-KI..FI"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_an_a3m_as_programs_write_it_reads_as_the_clean_one(read, form):
    assert read(SAVED_AS[form]) == MONOMER


def test_colabfolds_complex_is_read_and_written_back(read):
    msa = read(COMPLEX)
    assert msa == Msa(
        ("MQI", "MQI", "GYDP"),
        unpaired=(Alignment("MQI", ("a",), ("LQI",)), Alignment("GYDP", ("b",), ("GFtDP",))),
        paired=(Alignment("MQI", ("p",), ("MaK-",)), Alignment("GYDP", ("q",), ("sGYEP",))),
    )
    assert msa.a3m() == COMPLEX


def test_a_complex_may_lack_paired_rows_or_be_a_homomer(read):
    msa = read("#3,4\t2,1\n" + COMPLEX[COMPLEX.index(">101\n") :])
    assert (msa.chains, msa.homologs, msa.pairs) == (("MQI", "MQI", "GYDP"), 2, 0)
    assert read("#5\t3\n" + CLEAN) == Msa(("MQIFV",) * 3, MONOMER.unpaired)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN[:-3], 'line 5: the row "b" has 3 columns, not 5'),
        (CLEAN.replace("KIF", "K7F"), "line 5: the row \"b\" has '7'"),
        (CLEAN.replace("MQIFV", "MQ-FV"), "line 1: .* must start with the query"),
        ("#3,4\t1\n" + CLEAN, "line 1: give each chain a length"),
        ("#5\t999999999999\n" + CLEAN, "line 1: give each chain a length"),
        ("#3,4\t1,1\n" + CLEAN, 'line 2: the row "101" has 5 columns, not 7'),
    ],
)
def test_a_bad_a3m_names_its_line(read, content, cause):
    with pytest.raises(UsageError, match=f"protein.a3m.*{cause}"):
        read(content)


def test_a_servers_alignment_reads_as_alphafold_parses_it(data):
    from alphafold.data.parsers import parse_a3m

    path = data / "fold/alignments/tautomerase_59aa.a3m"
    (query,) = read_queries([path]).queries
    ours, theirs = parse_a3m(read_msa(path, query.chains).a3m()), parse_a3m(path.read_text().replace("\0", ""))
    assert len(theirs.sequences) > 5000
    assert (ours.sequences, ours.deletion_matrix) == (theirs.sequences, theirs.deletion_matrix)
