"""Time whole `hybrid run sat` processes beside python-sat's Kissat, and check every answer.

    python benchmarks/sat.py FOLDER                   FOLDER and then the generated set
    python benchmarks/sat.py FOLDER --suite ablation  each lane left out in turn

Run it on an idle machine. With --results FILE each timing is appended as it is made, and a rerun makes only the rest.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from sat_peer import read_clauses

LANES = ("cdcl", "gradient", "walk", "guided")
RACE = "kissat404+cadical300"
SUITES = {
    "folder": (60, ["kissat404", RACE, ",".join(LANES)]),
    "generated": (30, ["kissat404", "cdcl,gradient,guided", "cdcl,guided"]),
    "ablation": (15, [",".join(lane for lane in LANES if lane != left_out) for left_out in (None, *LANES)]),
}
"""For each suite, its limit in seconds and its solvers: peers, or lanes of hybrid."""

FAMILIES = [(3, 1000, 4.0), (3, 2000, 4.0), (3, 5000, 3.8), (5, 250, 19), (5, 500, 18), (3, 600, 4.5, True)]


def random_clauses(seed, width, variables, ratio, planted=False):
    """Uniform k-SAT. If planted, a clause with t literals true in a hidden assignment is kept at 0.618^(t-1)."""
    rng = np.random.default_rng(seed)
    hidden = rng.choice([-1, 1], variables)
    clauses = []
    while len(clauses) < round(variables * ratio):
        chosen, signs = rng.choice(variables, width, replace=False), rng.choice([-1, 1], width)
        true = int((signs == hidden[chosen]).sum())
        if not planted or (true and rng.random() < 0.618 ** (true - 1)):
            clauses.append(((chosen + 1) * signs).tolist())
    return clauses


def write_formula(path, variables, clauses):
    lines = [f"p cnf {variables} {len(clauses)}", *(" ".join(map(str, [*clause, 0])) for clause in clauses)]
    path.write_text("\n".join(lines) + "\n")
    return path


def generated_set(folder):
    for width, variables, ratio, *planted in FAMILIES:
        for seed in (1, 2):
            name = f"{'planted' if planted else 'uniform'}-k{width}-v{variables}-r{ratio}-s{seed}.cnf"
            yield write_formula(folder / name, variables, random_clauses(seed, width, variables, ratio, *planted))


def commands(solver, path, limit):
    if solver.startswith("kissat"):
        return [[sys.executable, Path(__file__).with_name("sat_peer.py"), name, path] for name in solver.split("+")]
    hybrid = Path(sys.executable).with_name("hybrid")
    return [[hybrid, "run", "sat", path, "--lanes", solver, "--timeout", str(limit), "--quiet"]]


def measure(solver, path, limit):
    """Start the solver's processes together, and time the first to exit."""
    with ExitStack() as stack:
        start, outputs = time.perf_counter(), {}
        for command in commands(solver, path, limit):
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = stack.enter_context(subprocess.Popen(command, stdout=output))
            stack.callback(process.kill)
            outputs[process] = output
        # hybrid keeps its own limit, and is given the time to stop its Ray.
        patience = limit if solver.startswith("kissat") else limit + 10
        while not (ended := [process for process in outputs if process.poll() is not None]):
            if time.perf_counter() - start > patience:
                return {"status": "UNKNOWN", "seconds": limit, "found_by": ""}
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        outputs[ended[0]].seek(0)
        text = outputs[ended[0]].read()
    status = {10: "SAT", 20: "UNSAT", 0: "UNKNOWN"}.get(ended[0].returncode, "CRASH")
    if status == "SAT":
        model = {int(word) for line in text.splitlines() if line.startswith("v ") for word in line.split()[1:]} - {0}
        if any(-literal in model for literal in model) or any(map(model.isdisjoint, read_clauses(path))):
            status = "WRONG"
    lane = re.search(r"^c found by (\w+)", text, re.MULTILINE)
    return {"status": status, "seconds": round(seconds, 3), "found_by": lane[1] if lane else ""}


def solved(row, limit):
    return row["status"] in ("SAT", "UNSAT") and row["seconds"] <= limit


def run_suite(suite, paths, limit, done, results, expected):
    solvers = SUITES[suite][1]
    print(f"\n{suite}, {limit:g} s limit\n{'':34}" + "".join(f"{solver:>27}" for solver in solvers), flush=True)
    table = {}
    for path in paths:
        for solver in solvers:
            key = {"suite": suite, "file": path.name, "solver": solver, "limit": limit}
            row = next((row for row in done if key.items() <= row.items()), None)
            if row is None:
                row = key | measure(solver, path, limit)
                if results:
                    with results.open("a") as file:
                        print(json.dumps(row), file=file)
            table.setdefault(path.name, {})[solver] = row
        cells = [f"{row['found_by']} {row['status']} {row['seconds']:6.2f}" for row in table[path.name].values()]
        print(f"{path.name[:34]:34}" + "".join(f"{cell:>27}" for cell in cells), flush=True)
    return report(table, solvers, limit, expected)


def report(table, solvers, limit, expected):
    """Print the scores, and return the number of wrong answers and crashes."""
    faults = 0
    for name, rows in table.items():
        statuses = [row["status"] for row in rows.values()]
        faults += sum(status in ("WRONG", "CRASH") for status in statuses)
        faults += {"SAT", "UNSAT"} <= {*statuses, expected.get(name)}
    scores = {
        solver: np.mean(
            [rows[solver]["seconds"] if solved(rows[solver], limit) else 2 * limit for rows in table.values()]
        )
        for solver in solvers
    }
    for solver, score in scores.items():
        count = sum(solved(rows[solver], limit) for rows in table.values())
        print(f"{solver:>27}: solved {count} of {len(table)}, PAR-2 {score:.2f} s, {score / scores[solvers[0]]:.2f}x")
    if RACE in solvers:
        allowed = {name: 1.25 * rows["kissat404"]["seconds"] + 1 for name, rows in table.items()}
        margins = sorted((allowed[name] - rows[solvers[-1]]["seconds"], name) for name, rows in table.items())
        print(f"past 1.25 x Kissat + 1 s: {', '.join(f'{n} by {-m:.2f} s' for m, n in margins if m < 0) or 'none'}")
        print(f"least margin: {margins[0][0]:.2f} s on {margins[0][1]}")
    print(f"wrong answers or crashes: {faults}", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="CNF files, and perhaps expected.tsv with file and status columns")
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--limit", type=float, help="seconds for each run, in place of the suite's")
    parser.add_argument("--only", default="", metavar="REGEX", help="just the files whose names match")
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()
    given = sorted(args.folder.glob("*.cnf*"))
    if not given:
        parser.error(f"no .cnf files in {args.folder}")
    listing = args.folder / "expected.tsv"
    listed = csv.DictReader(listing.read_text().splitlines(), delimiter="\t") if listing.exists() else []
    expected = {row["file"]: row["status"] for row in listed}
    done = [json.loads(line) for line in args.results.open()] if args.results and args.results.exists() else []
    faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        generated = list(generated_set(Path(scratch)))
        # As on a user's second run, numba's cache is warm. JAX compiles each shape that it has not yet seen.
        measure("walk", generated[0], 60)
        for suite in args.suite or ["folder", "generated"]:
            paths = {"folder": given, "generated": generated, "ablation": given + generated}[suite]
            if paths := [path for path in paths if re.search(args.only, path.name)]:
                faults += run_suite(suite, paths, args.limit or SUITES[suite][0], done, args.results, expected)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
