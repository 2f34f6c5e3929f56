"""Inputs that could be taken for another protein, and the formats of other programs."""

import json
import tracemalloc

import openpyxl
import pytest

from hybrid.errors import UsageError
from hybrid.fold.inputs import queries
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.checks import Limits
from hybrid.fold.inputs.queries import read_queries

A, B = "MQIFVKTLTGKTITLEVEPS", "GYDPETGTWGKLHNR"
HOMOLOG = "MQIFVRTLTGRTITLDVESS"
DNA = "ATGGCCAAGCTTGGATCCGAATTC"


@pytest.fixture
def read(tmp_path):
    def read(name, text, **limits):
        (tmp_path / name).write_text(text)
        return read_queries([tmp_path / name], Limits(**limits)).queries

    return read


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def boltz(*entities):
    return "version: 1\nsequences:\n" + "".join(f"  - {entity}\n" for entity in entities)


def alphafold3(*entities, **more):
    return json.dumps({"name": "job", "modelSeeds": [1], "dialect": "alphafold3", "sequences": entities, **more})


SERVER = [{"proteinChain": {"sequence": A, "count": 2.0}}, {"proteinChain": {"sequence": B, "count": 1}}]
READ = {
    "a query that is a consensus": ("q.a3m", lines(">HA_consensus", A, ">homolog", HOMOLOG), {"q": A}),
    "HH-suite's consensus": ("q.a3m", lines(">HA_consensus", HOMOLOG, ">HA", A), {"q": A}),
    "lengths with a space": ("q.a3m", lines("#20, 15", ">101\t102", A + B), {"q": f"{A}:{B}"}),
    "lengths alone": ("q.a3m", lines("#20,15", ">101\t102", A + B), {"q": f"{A}:{B}"}),
    "a server's two": ("q.a3m", lines(">101", A, ">h", HOMOLOG, "\0>102", B, "\0"), {"q_101": A, "q_102": B}),
    "PIR": ("q.pir", lines(">P1;ubi", "Small protein", f"{A}*", ">P1;pep", "", f"{B}*"), {"ubi": A, "pep": B}),
    "three letters": ("q.fasta", lines(">q", "Met Lys Thr"), {"q": "MKT"}),
    "three letters, hyphens": ("q.fasta", lines(">q", "MET-LYS-THR"), {"q": "MKT"}),
    "three letters, joined": ("q.fasta", lines(">q", "MetLysThr"), {"q": "MKT"}),
    "polyalanine and silk": ("q.fasta", lines(">a", "A" * 30, ">s", "GAGAGS" * 5), {"a": "A" * 30, "s": "GAGAGS" * 5}),
    "blocks of ten": ("q.fasta", lines(">q", f"{A[:10]} {A[10:]}".lower()), {"q": A}),
    "a gene beside its protein": ("q.csv", lines("id,Sequence,Protein sequence", f"p,{DNA},{A}"), {"p": A}),
    "Boltz's FASTA": ("q.fasta", lines(">A|protein", A, ">B|protein|", B), {"q": f"{A}:{B}"}),
    "Chai's FASTA": ("q.fasta", lines(">protein|name=a", A, ">protein|b", B), {"q": f"{A}:{B}"}),
    "genes' names": ("q.csv", lines("Gene,Sequence", f"TNF-α,{A}", f"TNF-β,{B}"), {"TNF-alpha": A, "TNF-beta": B}),
    "copies": ("q.csv", lines("id,sequence,copies", f"p,{A},2", f"q,{B},"), {"p": f"{A}:{A}", "q": B}),
    "a second sequence": ("q.csv", lines("id,sequence,sequence2", f"p,{A},{B}"), {"p": f"{A}:{B}"}),
    "columns that only look like ours": (
        "q.csv",
        lines("id,sequence,chains,seq_n,copy_number", f"p,{A},1,4,3"),
        {"p": A},
    ),
    "a tag on its own line": ("q.fasta", lines(">p", "MHHHHHH", A), {"p": f"MHHHHHH{A}"}),
    "a line in lower case": ("q.fasta", lines(">p", A, A.lower(), A), {"p": A * 3}),
    "an empty a3mpath": ("q.csv", lines("id,sequence,a3mpath", f"p,{A},"), {"p": A}),
    **{
        f"the column {title}": ("q.csv", lines(f"id,{title}", f"p,{A}"), {"p": A})
        for title in ("Sequence (AA)", "Protein", "aa_seq", "peptide")
    },
    "Boltz's YAML": (
        "q.yaml",
        boltz(f"protein: {{id: [A, N], sequence: {A}}}", f"protein: {{id: C, sequence: {B}}}"),
        {"q": f"{A}:{A}:{B}"},
    ),
    "AlphaFold 3": ("q.json", alphafold3({"protein": {"id": ["A", "B"], "sequence": A}}), {"job": f"{A}:{A}"}),
    "AlphaFold Server": ("q.json", json.dumps([{"name": "x y", "sequences": SERVER}]), {"x_y": f"{A}:{A}:{B}"}),
}


@pytest.mark.parametrize("case", READ)
def test_what_was_meant_is_read(read, case):
    name, text, expected = READ[case]
    assert {query.id: query.error or ":".join(query.chains) for query in read(name, text)} == expected


REFUSED = {
    "chains with no lengths": ("q.a3m", lines(">101\t102", A + B), "line 1: .* lacks the first line"),
    "two bare proteins": ("q.txt", lines(A, B), "line 2: .* may be several proteins"),
    "a list of genes": ("q.txt", lines("EGFR", "KRAS", "MYC", "PTEN"), "line 2: .* or names"),
    "proteins of a wrapping width": ("q.txt", lines(A * 3, A * 3), "line 2: .* may be several proteins"),
    "a lost >": ("q.fasta", lines(">a", A, "lysin", B), 'line 3: .* lost its ">"'),
    "a lost > in capitals": ("q.fasta", lines(">a", A, "EGFR", B), 'line 3: .* lost its ">"'),
    "labelled chains": ("q.fasta", lines(">mab", f"Heavy: {A}", f"Light: {B}"), "reads as text"),
    "labelled chains in capitals": ("q.fasta", lines(">mab", f"HEAVY: {A}", f"LIGHT: {B}"), "reads as text"),
    "joined codes": ("q.fasta", lines(">q", "METLYSTHRALA"), "three-letter codes"),
    "DNA": ("q.fasta", lines(">q", DNA), "looks like DNA.*--protein"),
    "DNA with IUPAC codes": ("q.fasta", lines(">q", f"{DNA}NRYK".lower()), "looks like DNA"),
    "RNA in a complex": ("q.fasta", lines(">q", f"{A}:{DNA.replace('T', 'U')}"), "looks like DNA or RNA"),
    "SMILES": ("q.fasta", lines(">A|protein", A, ">C|smiles", "CCO"), r"line 3: .* the ligand C\|smiles"),
    "CCD": ("q.fasta", lines(">A|protein", A, ">D|ccd", "ATP"), r"the ligand D\|ccd"),
    "Chai's RNA": ("q.fasta", lines(">protein|a", A, ">rna|name=guide", "GGAC"), r"the RNA rna\|name=guide"),
    "Boltz's ligand": ("q.yml", boltz(f"protein: {{id: A, sequence: {A}}}", "ligand: {id: L, ccd: ATP}"), "ligand L"),
    "a modified residue": (
        "q.json",
        alphafold3({"protein": {"id": "A", "sequence": A, "modifications": [{"ptmType": "SEP"}]}}),
        'sets "modifications"',
    ),
    "a job's own alignment": ("q.yaml", boltz(f"protein: {{id: A, sequence: {A}, msa: a.a3m}}"), "of its own"),
    **{
        f"the cell {cell}": ("q.csv", lines("id,sequence", f"p,{cell}"), "line 2: .* reads as text")
        for cell in ("NA", "None", "Total", "see above", "TBD")
    },
    **{
        f"the column {title}": ("q.csv", lines(f"id,sequence,{title}", f"p,{A},x"), f'fills the column "{title}"')
        for title in ("a3mpath", "templatepath")
    },
    "half a copy": ("q.csv", lines("id,sequence,copies", f"p,{A},1.5"), "copies"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_may_be_something_else_fails_with_its_place(read, case):
    name, text, cause = REFUSED[case]
    (query,) = read(name, text)
    with pytest.raises(UsageError, match=cause):
        raise UsageError(query.error)


def test_the_user_may_insist_on_a_peptide(read):
    found = read("q.csv", lines("id,sequence", f"a,{DNA}", "b,NA"), is_protein=True)
    assert [query.error or query.chains for query in found] == [(DNA,), ("NA",)]


def test_each_query_of_a_servers_a3m_keeps_its_own_homologs(read):
    found = read("q.a3m", lines(">101", A, ">h", HOMOLOG, "\0>102", B, ">k", B.replace("G", "S"), "\0"))
    assert [read_msa(query.a3m, query.chains, query.part).unpaired[0].headers for query in found] == [("h",), ("k",)]


def test_a_workbook_is_read_from_every_sheet_with_a_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the order"])
    for rows in ([["Batch 1"], [], ["Name", "Sequence (AA)"], [7, A], [None, None]], [["Sequence", "ID"], [B, "b"]]):
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "order.xlsx")
    assert [(query.id, *query.chains) for query in read_queries([tmp_path]).queries] == [("7", A), ("b", B)]


@pytest.mark.parametrize("title", ["id", "sequence"])
def test_an_nf_core_sheet_gives_each_files_records_as_one_query(read, tmp_path, title):
    (tmp_path / "pair.fa").write_text(lines(">a", A, ">b", B))
    pair, gone = read("samples.csv", lines(f"{title},fasta", "T1,pair.fa", "T2,gone.fa"))
    assert (pair.id, pair.chains) == ("T1", (A, B))
    assert 'line 3: "T2" names "gone.fa"' in gone.error


def test_too_many_queries_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr(queries, "check", lambda *_: pytest.fail("a record was parsed"))
    for name, text in (("q.fasta", f">a\n{B}\n" * 1_000_001), ("q.csv", "id,sequence\n" + f"a,{B}\n" * 1_001_000)):
        with pytest.raises(UsageError, match="at most 1,000,000 queries"):
            read(name, text)


@pytest.mark.parametrize("end", ["", "\n"], ids=["one line", "wrapped"])
def test_a_chromosome_is_refused_in_little_memory_and_few_words(tmp_path, end):
    (tmp_path / "chr.fa").write_text(">chr1\n" + (DNA * 40 + end) * 50_000)
    tracemalloc.start()
    (query,) = read_queries([tmp_path]).queries
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "is it a genome" in query.error
    assert (len(query.error) < 300, peak < 20 << 20) == (True, True)
