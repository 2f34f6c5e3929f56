"""One python-sat solver as a competition-style program, with as little start-up as Python allows.

python benchmarks/sat_peer.py kissat404 FILE
"""

import bz2
import gzip
import lzma
import sys

from pysat.solvers import Solver


def read_clauses(path):
    """A plain reader that shares nothing with hybrid's, so that it can check hybrid's models too."""
    opener = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}.get(str(path).rpartition(".")[2], open)
    clause = []
    with opener(path, "rb") as lines:
        for line in lines:
            first = line.lstrip()[:1]
            if first == b"%":
                break
            if first not in (b"c", b"p"):
                for literal in map(int, line.split()):
                    if literal:
                        clause.append(literal)
                    else:
                        yield clause
                        clause = []
    if clause:
        yield clause


if __name__ == "__main__":
    solver = Solver(name=sys.argv[1], bootstrap_with=read_clauses(sys.argv[2]))
    satisfiable = solver.solve()
    print("s SATISFIABLE" if satisfiable else "s UNSATISFIABLE")
    if satisfiable:
        print("v", *solver.get_model(), 0)
    sys.exit(10 if satisfiable else 20)
