"""`hybrid plan` against real runs, and how long it takes.

    python benchmarks/plan.py [timed] [fold] [rl] [--data FOLDER]

FOLDER is the one of `draft.py`. The fold runs need it, and the large simulation replays the first of them.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from timed import Timed

from hybrid.pipelines import Pipeline, plan

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"


def row(case: str, predicted: float, real: float) -> None:
    print(f"| {case} | {predicted:.1f} | {real:.1f} | {predicted / real - 1:+.1%} |", flush=True)


def sleeping(work: Path, data: Path) -> None:
    def run(name: str, items: int, **replicas: object) -> float:
        pipeline = Pipeline("timed")
        for stage, seconds in (("a", 0.2), ("b", 0.3), ("c", 0.05)):
            pipeline.stage(Timed(seconds, spread=0.5), stage, replicas=replicas[stage])
        return pipeline.run(range(items), out=work / name, cpus=8, quiet=True).summary["wall_seconds"]

    run("recorded", 100, a=1, b=2, c=1)
    for items, *counts in ((100, 1, 1, 1), (300, 2, 3, 1), (400, 3, 4, 1), (400, "auto", "auto", 1)):
        replicas = dict(zip("abc", counts, strict=True))
        predicted = plan(work / "recorded", items=items, replicas=replicas).seconds
        row(f"{items} timed items, replicas {counts}", predicted, run(str(counts), items, **replicas))


def fold(work: Path, data: Path) -> None:
    from hybrid.fold import predict
    from hybrid.fold.inputs.queries import read_queries

    domains = [query.chains[0] for query in read_queries([data / "domains.fasta"]).queries]

    def run(name: str, copies: int) -> float:
        rng = random.Random(name)
        mutants = ["".join(rng.choice(RESIDUES) if rng.random() < 0.1 else r for r in one) for one in domains * copies]
        (work / "in.fasta").write_text("".join(f">q{number}\n{one}\n" for number, one in enumerate(mutants)))
        database, cache = data / "databases/pfam_homologs.fasta.gz", work / f"{name}-alignments"
        predict(work / "in.fasta", db=database, alignment_cache=cache, out=work / name, quiet=True)
        return json.loads((work / name / "summary.json").read_text())["wall_seconds"]

    run("compiling", 1)
    run("fold", 1)
    count = 4 * len(domains)
    row(f"fold, {count} proteins from {len(domains)}", plan(work / "fold", items=count).seconds, run("fourfold", 4))
    began = time.perf_counter()
    plan(work / "fold", items=20_000, cpus=1000, gpus=16, gpu_speedup=30)
    print(f"\n20,000 proteins on 1,000 cores and 16 GPUs took {time.perf_counter() - began:.1f} s to simulate.\n")


def rl(work: Path, data: Path) -> None:
    from hybrid.rl import train

    train("HalfCheetah-v5", algo="appo", steps=150_000, out=work / "rl", quiet=True)
    real = train("HalfCheetah-v5", algo="appo", steps=600_000, out=work / "longer", quiet=True)
    row("rl, 600,000 steps from 150,000", plan(work / "rl", items=real.steps).seconds, real.summary["wall_seconds"])


def main() -> None:
    cases = {"timed": sleeping, "rl": rl, "fold": fold}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    arguments = parser.parse_args()
    if set(arguments.cases) - set(cases) or ("fold" in arguments.cases and not arguments.data):
        parser.error(f"the cases are {', '.join(cases)}, and fold needs --data")
    print("| Case | Predicted, s | Real, s | Error |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        work = arguments.keep or Path(folder)
        work.mkdir(exist_ok=True)
        for case in arguments.cases:
            cases[case](work, arguments.data)


if __name__ == "__main__":
    main()
