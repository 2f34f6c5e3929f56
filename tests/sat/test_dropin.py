"""`hybrid-sat` in Kissat's place, and the forms of a proof."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cnfgen
import dratify
import pytest

pytestmark = pytest.mark.long

PROGRAM = str(Path(sys.executable).with_name("hybrid-sat"))


@pytest.fixture
def run(tmp_path):
    def run(*arguments, stdin=""):
        done = subprocess.run([PROGRAM, *arguments], input=stdin, capture_output=True, cwd=tmp_path, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def verifies(oracle, tmp_path):
    """Of f.cnf, which has gaps in its numbering, and on which Kissat introduces variables of its own."""
    text = oracle.dimacs([[37 * literal for literal in clause] for clause in oracle.pigeons(6)])
    (tmp_path / "f.cnf").write_text(text)
    return lambda proof: dratify.check_proof(dratify.parse_dimacs(text), proof).ok


def as_text(binary):
    """By the format's definition."""
    assert binary[:1] in (b"a", b"d")
    lines = []
    for step in binary.split(b"\0")[:-1]:
        words, code, shift = ["d"] * (step[:1] == b"d"), 0, 0
        for byte in step[1:]:
            code, shift = code | (byte & 127) << shift, shift + 7
            if byte < 128:
                words.append(str(-(code >> 1) if code & 1 else code >> 1))
                code = shift = 0
        lines.append(" ".join([*words, "0\n"]))
    return "".join(lines)


def test_cnfgen_uses_it_as_it_would_kissat(oracle):
    assert cnfgen.PigeonholePrinciple(6, 5).solve(cmd=f"{PROGRAM} -q", sameas="kissat") == (False, None)
    formula = cnfgen.PigeonholePrinciple(6, 6)
    satisfiable, model = formula.solve(cmd=PROGRAM, sameas="kissat")
    assert (satisfiable, oracle.unsatisfied(list(formula.clauses()), model)) == (True, 0)


def test_kissats_usual_options(run, oracle):
    easy, hard = "p cnf 2 2\n1 2 0\n-1 0\n", oracle.dimacs(oracle.pigeons(14))
    assert run("-q", "--sat", "--seed=3", stdin=easy) == (10, "s SATISFIABLE\nv -1 2\nv 0\n", "")
    assert run("-n", "-q", "--unsat", "--threads=1", "-", stdin=easy)[:2] == (10, "s SATISFIABLE\n")
    assert run("--conflicts=500", "-q", stdin=hard)[:2] == (0, "s UNKNOWN\n")
    assert run("--relaxed", stdin="p cnf 1 2\n1 0\n")[0] == 10
    code, output, _ = run("--time=2", "-v", stdin=hard)
    assert (code, oracle.read_output(output), output.startswith("c ")) == (0, ("UNKNOWN", []), True)
    assert run("--version")[1][0].isdigit()


def test_a_seed_and_a_bias_reach_kissat(run, oracle, tmp_path):
    (tmp_path / "f.cnf").write_text(oracle.dimacs(oracle.random(190, 850, 3, planted=False)))
    proofs = []
    for flags in ([], [], ["--seed=1"], ["--unsat"], ["--sat"]):
        assert run("--threads=1", *flags, "f.cnf", "p")[0] == 20
        proofs.append((tmp_path / "p").read_bytes())
    assert (proofs[0] == proofs[1], len(set(proofs))) == (True, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--walkinitially"], "unrecognized arguments: --walkinitially"),
        (["--sat", "--unsat"], "not allowed with"),
        (["--time=0"], "--time=0: must be above 0"),
        (["--conflicts=-1"], "not a whole number"),
        (["missing.cnf"], "missing.cnf"),
        (["f.cnf", "f.cnf", "-f"], "the formula itself"),
        (["f.cnf", "p.7z"], "end its name in .gz"),
        (["f.cnf", "."], "cannot write there"),
        (["f.cnf", "/dev/full"], "its proof could not be written to /dev/full"),
        ([], "is cut off"),
    ],
)
def test_an_error_exits_1_with_one_line(run, verifies, arguments, message):
    code, output, errors = run(*arguments, stdin="p cnf 1 2\n1 0\n")
    assert (code, output, errors.count("\n"), message in errors) == (1, "", 1, True), errors


@pytest.mark.parametrize(("suffix", "module"), [("", None), (".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_a_proof_is_binary_or_text_and_packed_by_its_suffix(run, verifies, tmp_path, suffix, module):
    for flags, decode in (([], as_text), (["--no-binary"], bytes.decode), ([], as_text)):
        assert run(*flags, "f.cnf", f"p{suffix}")[0] == 20
        content = (tmp_path / f"p{suffix}").read_bytes()
        assert verifies(decode(module.decompress(content) if module else content))
    assert not verifies("0\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.cnf", f"p{suffix}"]


def test_a_proof_goes_to_standard_output_or_a_pipe_whose_reader_is_never_left_waiting(run, verifies, tmp_path):
    code, output, _ = run("-q", "f.cnf", "-")
    assert (code, verifies(output.removesuffix("s UNSATISFIABLE\n"))) == (20, True)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as reader:
        read = reader.submit(pipe.read_bytes)
        assert (run("f.cnf", "pipe")[0], verifies(as_text(read.result(60)))) == (20, True)
        read = reader.submit(pipe.read_bytes)
        assert (run("-", "pipe", stdin="p cnf 1 1\n1 0\n")[0], read.result(60)) == (10, b"")


@pytest.mark.parametrize("content", [b"a note\n", gzip.compress(b"1 2 0\n-1 0\n"), b"\x1f\x8b broken"])
def test_only_f_lets_a_proof_replace_another_file(run, verifies, tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    assert (run("f.cnf", "mine")[0], (tmp_path / "mine").read_bytes()) == (1, content)
    assert (run("f.cnf", "mine", "-f")[0], verifies(as_text((tmp_path / "mine").read_bytes()))) == (20, True)


def test_a_proof_reaches_a_file_that_its_reader_has_open(run, verifies, tmp_path):
    with (tmp_path / "p").open("w+") as named, (tmp_path / "log").open("a+") as log:
        assert (run("--no-binary", "f.cnf", "p")[0], verifies(named.read())) == (20, True)
        print("c earlier", file=log, flush=True)
        subprocess.run([PROGRAM, "-q", "f.cnf", "/dev/stdout"], stdout=log, cwd=tmp_path)
    first, *proof, last = (tmp_path / "log").read_text().splitlines(keepends=True)
    assert (first, verifies("".join(proof)), last) == ("c earlier\n", True, "s UNSATISFIABLE\n")


def test_a_pipe_that_nobody_opens_does_not_outlast_the_time_limit(run, verifies, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    code, _, errors = run("--time=0.5", "f.cnf", "pipe")
    assert (code, "nothing opened" in errors) == (1, True)


@pytest.mark.parametrize(
    ("lanes", "cause"), [("cdcl", "proof write-buffer failed"), ("parallel", "is that disk full?")]
)
def test_a_full_disk_gives_an_error_and_never_a_cut_proof(verifies, tmp_path, lanes, cause):
    """A limit on the size of files stands in for the disk."""
    command = f'ulimit -f 1; exec "{Path(PROGRAM).with_name("hybrid")}" run sat f.cnf --proof - --quiet --lanes {lanes}'
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True), done.stderr
