import bz2
import gzip
import itertools
import lzma
import tracemalloc

import pytest

from hybrid import textio
from hybrid.errors import UsageError
from hybrid.sat import dimacs
from hybrid.sat.dimacs import read_dimacs

CLAUSES = [[1, -2], [2, 3, -1], [-3]]
CLEAN = b"p cnf 3 3\n1 -2 0\n2 3 -1 0\n-3 0\n"


@pytest.fixture(params=[1 << 20, 8], ids=["whole", "in-blocks"])
def read(request, tmp_path, monkeypatch):
    """Every case is also read eight bytes at a time, so that blocks end inside tokens, comments and line ends."""
    monkeypatch.setattr(textio, "BLOCK_BYTES", request.param)

    def read(content, **options):
        path = tmp_path / "f.cnf"
        path.write_bytes(content)
        return read_dimacs(path, **options)

    return read


def clauses_of(formula):
    return [[int(formula.names[abs(x) - 1]) * (1 if x > 0 else -1) for x in clause] for clause in formula.clauses()]


SAME = {
    "satlib ending": CLEAN + b"%\n0\n\n",
    "dos ending": CLEAN + b"\x1a",
    "split and joined clauses": b"p cnf 3 3\n1\n-2\n0\n2 3\n-1 0 -3 0",
    "tabs and spaces": b"  p  cnf\t3\t3 \n\n\t1\t-2\t0 \n2 3 -1 0\n\n -3 0\n \n",
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "utf-16": CLEAN.decode().encode("utf-16"),
    "comments": b"c p cnf 9 9\nc\np cnf 3 3 c ok\n1 -2 0 c 4 0\n2 3\ncaf\xe9 5 0\n-1 0\n  c %\n-3 0\nc end",
    "gz": gzip.compress(CLEAN),
    "two gz members": gzip.compress(CLEAN[:13]) + gzip.compress(CLEAN[13:]),
    "bz2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "lzma": lzma.compress(CLEAN, lzma.FORMAT_ALONE),
}


@pytest.mark.parametrize("form", SAME)
def test_file_as_people_save_it_gives_the_same_clauses(read, form):
    parsed = read(SAME[form], strict=True)
    assert (clauses_of(parsed.formula), parsed.formula.declared, parsed.warnings) == (CLAUSES, 3, ())


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CLEAN.replace(b"3 3", b"3 2"), "declares 2 clauses, but the file has 3"),
        (CLEAN.replace(b"3 3", b"2 3"), "declares 2 variables, but variable 3 is used"),
        (CLEAN[10:], 'no "p cnf" header'),
    ],
)
def test_sloppy_file_is_read_whole_with_a_warning_unless_strict(read, content, warning):
    parsed = read(content)
    assert (clauses_of(parsed.formula), parsed.formula.declared) == (CLAUSES, 3)
    assert [warning in one for one in parsed.warnings] == [True]
    with pytest.raises(UsageError, match=warning):
        read(content, strict=True)


def test_a_file_that_is_cut_anywhere_is_refused_or_still_whole(read):
    text = b"p cnf 12 3\n1 -2 0\n2 3 -1 0\n-3 10 12 0\n"
    for end, added in itertools.product(range(len(b"p cnf 12 3"), len(text) - 1), (b"", b"\n")):
        with pytest.raises(UsageError, match=r"f\.cnf.* (is cut off|is not a literal)"):
            read(text[:end] + added)
    assert clauses_of(read(text[:-1]).formula) == [[1, -2], [2, 3, -1], [-3, 10, 12]]


def test_relaxed_reads_what_is_there(read):
    parsed = read(CLEAN.replace(b"3 3", b"3 7")[:-3], relaxed=True)
    assert clauses_of(parsed.formula) == CLAUSES
    assert "declares 7 clauses, but the file has 3" in " ".join(parsed.warnings)


def test_empty_clauses_repeats_and_unused_variables_are_kept(read):
    formula = read(b"p cnf 9 3\n0\n4 4 0\n7 -7 0\n").formula
    assert (clauses_of(formula), formula.declared) == ([[], [4, 4], [7, -7]], 9)
    assert read(b"p cnf 0 0\n").formula.clause_count == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header and no clauses"),
        (b"c only a comment\n", "no header and no clauses"),
        (b"c\np wcnf 2 1 9\n9 1 2 0\n", "line 2: this is WCNF"),
        (b"3 1 0\nh 1 2 0\n", "line 2: this is WCNF"),
        (b"p cnf 2 1\na 1 0\ne 2 0\n1 2 0\n", "line 2: this is QDIMACS"),
        (CLEAN + b"x1 2 0\n", "line 5: this is an XOR"),
        (b"p cnf+ 2 1\n1 2 <= 1\n", "line 1: the header is"),
        (b"p cnf 2\n1 2 0\n", "line 1: the header is"),
        (b"p cnf -2 1\n1 2 0\n", "line 1: the header is"),
        (CLEAN + CLEAN, "line 5: a header may come only once"),
        (CLEAN + b"%\n0\n1 0\n", 'line 7: a clause after the "%"'),
        (CLEAN.replace(b"\n", b"\r\n") + b"c\r\n1 2.5 0\r\n", 'line 6: "2.5" is not a literal'),
        (CLEAN + b"1 cat 0\n", 'line 5: "cat" is not a literal'),
        (CLEAN + b"1 2c 0\n", 'line 5: "2c" is not a literal'),
        (CLEAN + b"1 - 2 0\n", 'line 5: "-" is not a literal'),
        (CLEAN + b"1-2 0\n", 'line 5: "1-2" is not a literal'),
        (CLEAN + b"--2 0\n", 'line 5: "--2" is not a literal'),
        (CLEAN + b"2 -0\n", 'line 5: "-0" is not a literal'),
        (CLEAN + b"1,2,0\n", 'line 5: "1,2,0" is not a literal'),
        (CLEAN + b"\0\0\x1b", r'line 5: "\\x00\\x00\\x1b" is not a literal'),
        (CLEAN + b"-50000001 0\n", 'line 5: variable "50000001" is past the limit'),
        (CLEAN + b"18446744073709551617 0\n", "line 5: variable .* is past the limit"),
        (b"p cnf 2000000000 1\n1 0\n", "line 1: 2000000000 variables is past the limit"),
        (b"p cnf 1 2000000000\n1 0\n", "line 1: 2000000000 clauses is past the limit"),
        (gzip.compress(CLEAN)[:-5], "cut off"),
        (bz2.compress(CLEAN)[:-5], "cut off"),
        (lzma.compress(CLEAN)[:-5], "cut off"),
        (gzip.compress(CLEAN)[:-8] + bytes(8), "damaged"),
        (b"PK\x03\x04rest", "a zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_cnf_is_refused_with_its_place(read, content, message):
    with pytest.raises(UsageError, match=rf"f\.cnf.*{message}"):
        read(content)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.cnf: No such file"):
        read_dimacs(tmp_path / "nowhere.cnf")


def test_unpacked_size_and_clause_count_are_limited(read, monkeypatch):
    monkeypatch.setattr(dimacs, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="unpacked, which is the limit"):
        read(gzip.compress(CLEAN + b" " * 1000))
    monkeypatch.setattr(dimacs, "MAX_CLAUSES", 2)
    with pytest.raises(UsageError, match="past the limit of 2 clauses"):
        read(CLEAN[10:])


def test_lines_longer_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr(textio, "BLOCK_BYTES", 30_001)
    clauses = [[index, -index - 1] for index in range(1, 30_000)]
    body = " ".join(f"{a} {b} 0" for a, b in clauses)
    path = tmp_path / "f.cnf"
    path.write_text(f"c {body}\np cnf 30000 29999\n{body} c {body}\n")
    assert clauses_of(read_dimacs(path, strict=True).formula) == clauses


def test_memory_follows_the_formula_not_its_variable_numbers(read):
    tracemalloc.start()
    formula = read(b"p cnf 50000000 2\n50000000 -7 0\n-49999999 0\n").formula
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (clauses_of(formula), formula.variable_count) == ([[50_000_000, -7], [-49_999_999]], 3)
    assert peak < 5 << 20


def test_reading_stops_at_its_deadline(read):
    with pytest.raises(TimeoutError):
        read(CLEAN, deadline=0)


def test_public_instances_have_their_listed_sizes(data):
    rows = [line.split("\t") for line in (data / "sat/expected.tsv").read_text().splitlines()[1:]]
    formulas = (read_dimacs(data / "sat" / row[0]).formula for row in rows)
    assert [(f.declared, f.clause_count) for f in formulas] == [(int(row[2]), int(row[3])) for row in rows]
