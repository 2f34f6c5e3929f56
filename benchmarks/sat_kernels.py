"""The speed of the SAT parser and of the gradient and walk kernels, in CPU time, and the two objectives side by side.

PJRT_NPROC=1 python benchmarks/sat_kernels.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sat import random_clauses

from hybrid.sat import flips
from hybrid.sat.formula import Formula
from hybrid.sat.gradient import GradientSearch

_PARSE = """
import pathlib, re, sys, time
from hybrid.sat.dimacs import read_dimacs
start = time.process_time()
clauses = read_dimacs(pathlib.Path(sys.argv[1])).formula.clause_count
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
print(f"parse {clauses:>10,} clauses: {time.process_time() - start:.2f} s, process peak {peak:.0f} MiB")
"""


def parser_speed():
    rng = np.random.default_rng(0)
    million = rng.integers(1, 10**6, (10**6, 3)) * rng.choice([-1, 1], (10**6, 3))
    text = "".join(f"{a} {b} {c} 0\n" for a, b, c in million.tolist())
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "f.cnf")
            path.write_text(text * copies)
            subprocess.run([sys.executable, "-c", _PARSE, path], check=True)


def gradient_speed(formula, objective, steps=2000):
    search = GradientSearch(formula, np.random.default_rng(0), objective)
    search.advance(1)
    start = time.process_time()
    calls = round(steps / search.trips)
    fewest, steps = search.advance(calls * search.trips)[0].unsatisfied, calls * search.trips
    rate = formula.clause_count * search.size * steps / (time.process_time() - start)
    return f"{objective}: {rate / 1e6:.0f} M clause evaluations/s, {fewest} unsatisfied after {steps} steps"


def walk_speed(formula, kernel, setting):
    clauses, state = flips.index_clauses(formula), flips.blank_state(formula, np.random.default_rng(0))
    flips.prepare(clauses, state, kernel is flips.paws)
    kernel(clauses, state, setting, 1)
    start = time.process_time()
    kernel(clauses, state, setting, 3_000_000)
    return f"{kernel.__name__}: {state.counters[flips.FLIPS] / (time.process_time() - start) / 1e6:.1f} M flips/s"


if __name__ == "__main__":
    parser_speed()
    # Near the threshold, so that no search ends early.
    for width, variables, ratio, base in [(3, 2000, 4.25, 2.5), (5, 500, 21, 3.7)]:
        formula = Formula.from_clauses(random_clauses(1, width, variables, ratio)).simplified()
        print(f"{width}-SAT, {variables} variables, {formula.clause_count} clauses")
        for objective in ("product", "softmin"):
            print(" ", gradient_speed(formula, objective))
        print(" ", walk_speed(formula, flips.probsat, base ** -np.arange(64.0)))
        print(" ", walk_speed(formula, flips.paws, 4))
