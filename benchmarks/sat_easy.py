"""Many easy calls and many easy files, beside python-sat and beside its Kissat in a shell loop."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pysat.solvers import Solver as Peer
from sat import random_clauses, write_formula

from hybrid.sat import Solver


def calls(make, variables):
    """A formula gains a clause between 1,000 calls, each with five assumptions and with its model or core."""
    rng, clauses = np.random.default_rng(0), random_clauses(0, 3, variables, 2.5)
    assumptions = (rng.integers(1, variables + 1, (1000, 5)) * rng.choice([-1, 1], (1000, 5))).tolist()
    began, answers = time.perf_counter(), []
    with make(bootstrap_with=clauses[:-1000]) as solver:
        for clause, assumed in zip(clauses[-1000:], assumptions, strict=True):
            solver.add_clause(clause)
            answers.append(solver.solve(assumptions=assumed))
            solver.get_model() if answers[-1] else solver.get_core()
    return time.perf_counter() - began, answers


def seconds(command, **options):
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return time.perf_counter() - began, done.stdout


def main():
    for variables in (2000, 10_000):
        ours, answers = calls(Solver, variables)
        theirs, expected = calls(lambda **clauses: Peer("cadical300", **clauses), variables)
        assert answers == expected
        print(f"1,000 calls on {variables:,} variables: {ours:.2f} s, and python-sat's CaDiCaL {theirs:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "in").mkdir()
        for seed in range(200):
            write_formula(Path(folder) / f"in/{seed:03}.cnf", 120, random_clauses(seed, 3, 120, 4.26))
        ours, rows = seconds([Path(sys.executable).with_name("hybrid"), "run", "sat", "in", "--out", "out"], cwd=folder)
        peer = f'"{sys.executable}" "{Path(__file__).resolve().with_name("sat_peer.py")}" kissat404'
        theirs, lines = seconds(f'for f in in/*; do {peer} "$f"; done', shell=True, cwd=folder)
        assert (rows.count("\n"), rows.count("UNSAT")) == (200, lines.count("UNSAT"))
        print(f"200 easy files: {ours:.1f} s, and Kissat in a shell loop {theirs:.1f} s")


if __name__ == "__main__":
    main()
