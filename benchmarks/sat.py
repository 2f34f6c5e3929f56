"""Time whole `hybrid run sat` processes beside python-sat's Kissat, and check every answer.

    python benchmarks/sat.py FOLDER...                 the folders, and then generated structured formulas
    python benchmarks/sat.py FOLDER --suite gradient   the gradient lane beside random guidance, on generated formulas
    python benchmarks/sat.py FOLDER --suite ablation   each lane left out in turn

Run it on an idle machine. With --results FILE each timing is appended as it is made, and a rerun makes only the rest.
"""

import argparse
import compileall
import csv
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cnfgen
import numpy as np
from sat_peer import read_clauses

import hybrid

LANES = ("cdcl", "parallel", "walk")
SUITES = {
    "folder": (60, ["kissat404", "default"]),
    "structured": (30, ["kissat404", "default"]),
    "gradient": (30, ["kissat404", "cdcl,gradient,guided", "cdcl,guided"]),
    "ablation": (15, [",".join(lane for lane in LANES if lane != left_out) for left_out in (None, *LANES)]),
}
"""For each suite, its limit in seconds and its solvers: peers, or lanes of hybrid."""

UNSTRUCTURED = re.compile("random|uf|colouring|flat")
"""Of the families in expected.tsv. A file that is not listed there counts as structured."""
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


def factoring(number, bits):
    """An array multiplier whose output is `number`, and whose inputs are above 1."""
    fresh, clauses = itertools.count(1), []

    def gate(function, *inputs):
        output = next(fresh)
        for values in itertools.product((0, 1), repeat=len(inputs)):
            unless = [-wire if value else wire for wire, value in zip(inputs, values, strict=True)]
            clauses.append([*unless, output if function(sum(values)) else -output])
        return output

    left, right = ([next(fresh) for _ in range(bits)] for _ in range(2))
    columns = [[] for _ in range(2 * bits + 1)]
    for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
        columns[i + j].append(gate(lambda ones: ones == 2, a, b))
    for place, column in enumerate(columns[:-1]):
        while len(column) > 1:
            added, column[:3] = column[:3], []
            column.append(gate(lambda ones: ones % 2, *added))
            columns[place + 1].append(gate(lambda ones: ones > 1, *added))
        clauses.append([column[0] if number >> place & 1 else -column[0]])
    return [*clauses, left[1:], right[1:]]


def structured_set(folder):
    """Nothing was tuned on these."""
    formulas = {
        f"factor-{number}": factoring(number, number.bit_length() // 2 + 2)
        for number in (1048573 * 786433, 999983 * 524287, 2097143 * 1299709, 3145739 * 1572869, 2**35 - 31, 2**36 - 5)
    }
    families = {
        "waerden-3-11-113": cnfgen.VanDerWaerden(113, 3, 11),
        "waerden-3-11-114": cnfgen.VanDerWaerden(114, 3, 11),
        "waerden-5-5-177": cnfgen.VanDerWaerden(177, 5, 5),
        "pigeons-11-10": cnfgen.PigeonholePrinciple(11, 10),
        "clique-colouring-10-6-5": cnfgen.CliqueColoring(10, 6, 5),
        "counting-15-2": cnfgen.CountingPrinciple(15, 2),
    }
    for name, clauses in (formulas | {name: list(formula.clauses()) for name, formula in families.items()}).items():
        yield write_formula(folder / f"{name}.cnf", max(map(abs, itertools.chain(*clauses))), clauses)


def command(solver, path, limit):
    if solver.startswith("kissat"):
        return [sys.executable, Path(__file__).with_name("sat_peer.py"), solver, path]
    program, lanes = Path(sys.executable).with_name("hybrid"), [] if solver == "default" else ["--lanes", solver]
    return [program, "run", "sat", path, *lanes, "--timeout", str(limit), "--quiet"]


def measure(solver, path, limit):
    start = time.perf_counter()
    try:
        # hybrid keeps its own limit, and is given the time to stop its Ray.
        patience = limit if solver.startswith("kissat") else limit + 10
        done = subprocess.run(command(solver, path, limit), stdout=subprocess.PIPE, text=True, timeout=patience)
    except subprocess.TimeoutExpired:
        return {"status": "UNKNOWN", "seconds": limit, "found_by": ""}
    seconds, text = time.perf_counter() - start, done.stdout
    status = {10: "SAT", 20: "UNSAT", 0: "UNKNOWN"}.get(done.returncode, "CRASH")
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
        faults += {"SAT", "UNSAT"} <= {*statuses, expected.get(name, {}).get("status")}
    structured = [name for name in table if not UNSTRUCTURED.search(expected.get(name, {}).get("family", ""))]
    groups = {"all": list(table), "listed in expected.tsv": [name for name in table if name in expected]}
    if "default" in solvers:
        groups["structured"] = structured
        for status in ("SAT", "UNSAT"):
            groups[f"structured, {status}"] = [n for n in structured if table[n]["default"]["status"] == status]
        groups["structured, solved by Kissat"] = [name for name in structured if solved(table[name][solvers[0]], limit)]
        allowed = {name: 1.15 * rows["kissat404"]["seconds"] + 0.3 for name, rows in table.items()}
        late = {name: table[name]["default"]["seconds"] - most for name, most in allowed.items()}
        print("past 1.15 x Kissat + 0.3 s:", *(f"{name} by {by:.2f} s;" for name, by in late.items() if by > 0))
    for group, names in groups.items():
        scores = {}
        for solver in solvers if names else ():
            times = [row["seconds"] if solved(row := table[name][solver], limit) else 2 * limit for name in names]
            scores[solver], count = np.mean(times), sum(seconds <= limit for seconds in times)
            ratio = scores[solver] / scores[solvers[0]]
            print(f"{group:>29} {solver:>21}: {count} of {len(names)}, PAR-2 {scores[solver]:.2f} s, {ratio:.2f}x")
    print(f"wrong answers or crashes: {faults}", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="CNF files, and any expected.tsv: file, family, status")
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--limit", type=float, help="seconds for each run, in place of the suite's")
    parser.add_argument("--only", default="", metavar="REGEX", help="just the files whose names match")
    parser.add_argument("--results", type=Path, metavar="FILE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the generated formulas")
    args = parser.parse_args()
    given = [path for folder in args.folders for path in sorted(folder.glob("*.cnf*"))]
    if not given:
        parser.error("no .cnf files in those folders")
    listings = [path.read_text() for folder in args.folders for path in folder.glob("expected.tsv")]
    expected = {row["file"]: row for text in listings for row in csv.DictReader(text.splitlines(), delimiter="\t")}
    done = [json.loads(line) for line in args.results.open()] if args.results and args.results.exists() else []
    faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        generated = list(generated_set(folder))
        compileall.compile_dir(Path(hybrid.__file__).parent, quiet=1)
        # As on a user's second run, Python's and numba's caches are warm. JAX compiles each new shape.
        measure("walk", generated[0], 60)
        for suite in args.suite or ["folder", "structured"]:
            paths = {"folder": given, "gradient": generated, "ablation": given + generated}.get(suite)
            paths = paths or structured_set(folder)
            if paths := [path for path in paths if re.search(args.only, path.name)]:
                faults += run_suite(suite, paths, args.limit or SUITES[suite][0], done, args.results, expected)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
