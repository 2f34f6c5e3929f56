"""`hybrid run sat` as a process."""

import lzma
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.long

COMMAND = [str(Path(sys.executable).with_name("hybrid")), "run", "sat"]
SATISFIABLE = "p cnf 3 2\n1 2 0\n-1 0\n"


@pytest.fixture
def run(tmp_path):
    def run(*arguments, stdin=b""):
        done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, cwd=tmp_path)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


def test_packed_standard_input_gives_competition_output_and_no_folder(run, oracle, tmp_path):
    code, output, _ = run("-", stdin=lzma.compress(SATISFIABLE.encode()))
    assert (code, oracle.read_output(output)) == (10, ("SATISFIABLE", [-1, 2, -3]))
    assert not list(tmp_path.iterdir())


def test_unsat_exits_20_or_zero_on_request(run, oracle):
    code, output, errors = run("-", stdin=b"1 0\n-1 0\n")
    assert (code, oracle.read_output(output)) == (20, ("UNSATISFIABLE", []))
    assert 'warning: standard input: no "p cnf" header' in errors
    assert run("-", "--exit-zero", stdin=b"1 0\n-1 0\n")[0] == 0


def test_bad_file_exits_2_with_one_line_and_no_answer(run):
    code, output, errors = run("-", stdin=b"p wcnf 1 1\n1 1 0\n")
    assert (code, output) == (2, "")
    assert errors == "error: standard input, line 1: this is WCNF (MaxSAT); only plain CNF can be solved\n"


def test_bad_file_among_many_exits_1_and_its_name_stays_text(run, tmp_path):
    (tmp_path / "good.cnf").write_text(SATISFIABLE)
    (tmp_path / "=bad.cnf").write_text("?")
    code, output, _ = run("good.cnf", "=bad.cnf", "--out", "run")
    assert (code, sorted(line.split()[0] for line in output.splitlines())) == (1, ["ERROR", "SAT"])
    table = (tmp_path / "run/results.csv").read_text().splitlines()
    assert table[0].startswith("file,status,seconds,found_by")
    assert table[2].startswith("'=bad.cnf,ERROR,")


def test_kissat_answers_although_ray_cannot_start(oracle, tmp_path):
    """Python loads `sitecustomize` in every process. Here it ends the one that boots Ray, and holds Kissat's back."""
    broken = """
import os, sys, time
if 'hybrid.cluster.supervisor' in ' '.join(sys.orig_argv):
    os._exit(1)
while 'hybrid.pipelines.worker.child' in ' '.join(sys.orig_argv):
    if 'Ray did not start' in open(ERRORS).read():
        break
    time.sleep(0.05)
""".replace("ERRORS", repr(str(errors := tmp_path / "errors")))
    (tmp_path / "sitecustomize.py").write_text(broken)
    (tmp_path / "f.cnf").write_text(oracle.dimacs(oracle.random(230, 1000, 0, planted=False)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [*COMMAND, "f.cnf", "--lanes", "cdcl,guided", "--out", "run", "--timeout", "60"]
    with errors.open("w") as stderr:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, text=True, cwd=tmp_path, env=environment)
    assert (done.returncode, oracle.read_output(done.stdout)) == (20, ("UNSATISFIABLE", []))
    assert ("Ray did not start" in errors.read_text(), "Traceback" in errors.read_text()) == (True, False)


def test_numba_caches_under_hybrid_cache(oracle, tmp_path):
    environment = os.environ | {"HYBRID_CACHE": str(tmp_path)}
    done = subprocess.run([*COMMAND, "-", "--lanes", "walk"], input=SATISFIABLE.encode(), env=environment)
    assert (done.returncode, bool(list(tmp_path.glob("numba/*/*.nbi")))) == (10, True)


def test_timeout_holds_on_a_silent_pipe():
    with subprocess.Popen(
        [*COMMAND, "-", "--timeout", "0.2"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert (process.wait(60), process.stdout.read()) == (0, b"s UNKNOWN\n")


def test_timeout_cuts_kissat_short(run, oracle):
    assert run("-", "--quiet", "--timeout", 1, stdin=oracle.dimacs(oracle.pigeons(14)).encode())[:2] == (
        0,
        "s UNKNOWN\n",
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGXCPU])
def test_interrupt_prints_unknown_and_leaves_no_process(oracle, tmp_path, stop):
    (tmp_path / "hard.cnf").write_text(oracle.dimacs(oracle.pigeons(14)))
    with subprocess.Popen(
        [*COMMAND, tmp_path / "hard.cnf", "--quiet", "--proof", tmp_path / "p"], stdout=subprocess.PIPE
    ) as process:
        children = []
        while not any(child.cpu_times().user > 0.3 for child in children):
            assert process.poll() is None
            time.sleep(0.05)
            children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        assert (process.wait(60), process.stdout.read()) == (130, b"s UNKNOWN\n")
    assert not psutil.wait_procs(children, timeout=5)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["hard.cnf"]


def test_public_instances_are_answered_by_gradient_and_guided_on_ray(run, data, oracle):
    path = data / "sat/uf250-02.cnf.xz"
    code, output, _ = run(path, "--lanes", "gradient,guided")
    lines = lzma.decompress(path.read_bytes()).decode().partition("%")[0].splitlines()
    clauses = [[int(word) for word in line.split()[:-1]] for line in lines if line and line[0] not in "cp"]
    assert (code, len(clauses), oracle.unsatisfied(clauses, oracle.read_output(output)[1])) == (10, 1065, 0)
    assert run(data / "sat/uuf250-01.cnf.xz")[0] == 20
