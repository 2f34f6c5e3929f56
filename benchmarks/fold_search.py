"""What fold's search costs: on a prebuilt database, on FASTA files of two sizes, and in simulation on many cores.

    python benchmarks/fold_search.py WORK [--rows prebuilt fasta simulation]

The databases are generated in WORK: random proteins with UniRef's headers, among which each query has a family.
`prebuilt` needs mmseqs, and 9 GB of disk and of memory. CPU time is that of the whole tree of processes.
"""

import argparse
import dataclasses
import gzip
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from hybrid.cluster.machine import Machine, Node
from hybrid.fold.msa import Pairing
from hybrid.fold.search.hits import shard_limit
from hybrid.fold.search.partitions import Fasta
from hybrid.fold.search.plan import add_stages
from hybrid.fold.search.sources import fasta_source
from hybrid.pipelines import Pipeline
from hybrid.pipelines.planning.service import Sample, Service
from hybrid.pipelines.planning.simulator import Crowding, DriverCosts, Simulator, StageModel
from hybrid.pipelines.scheduler.allocation import allocate

HYBRID = [sys.executable, "-m", "hybrid"]
RESIDUES = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)
# Per thousand residues of Swiss-Prot.
FREQUENCIES = [83, 14, 55, 67, 39, 71, 23, 59, 58, 96, 24, 41, 47, 39, 55, 66, 54, 69, 11, 29]
POOL = np.repeat(RESIDUES, FREQUENCIES)
LENGTH = 350


def residues(rng, count):
    return POOL[rng.integers(0, len(POOL), count, np.uint16)]


def queries(work, count):
    proteins = [residues(np.random.default_rng(number), LENGTH) for number in range(count)]
    (path := work / f"queries-{count}.fasta").write_bytes(
        b"".join(b">q%d\n%b\n" % (number, protein.tobytes()) for number, protein in enumerate(proteins))
    )
    return path, proteins


def database(path, size, proteins, homologs):
    """About `size` bytes of text, with about `homologs` mutants of each protein."""
    if path.exists():
        return path
    rng, written, numbers = np.random.default_rng(1000), 0, itertools.count()
    share = len(proteins) * homologs / (size / (LENGTH + 100))
    header = b">UniRef90_A%09d Uncharacterized protein n=1 Tax=Some species TaxID=%d RepID=A%09d_9BACT\n"
    partial = path.with_suffix(".partial")
    with gzip.open(partial, "wb", 1) if path.suffix == ".gz" else partial.open("wb") as file:
        while written < size:
            lengths = 30 + rng.gamma(2, (LENGTH - 30) / 2, 1000).astype(int)
            for sequence in np.split(residues(rng, lengths.sum()), np.cumsum(lengths)[:-1]):
                if rng.random() < share:
                    kept = rng.random(LENGTH) > rng.uniform(0.1, 0.6)
                    sequence = np.where(kept, proteins[rng.integers(len(proteins))], residues(rng, LENGTH))
                    sequence = np.insert(sequence, rng.integers(LENGTH), residues(rng, 3))
                number = next(numbers)
                written += file.write(header % (number, number % 5000 + 2, number) + sequence.tobytes() + b"\n")
    return partial.rename(path)


def timed(*command, **options):
    """The peak is the first process's own. The kernel's account of a child starts from its parent's size."""
    began, peak = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        time.sleep(0.05)
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1])
    _, status, usage = ended
    if status:
        raise SystemExit(f"failed: {command}")
    seconds = {"wall": time.perf_counter() - began, "cpu": usage.ru_utime + usage.ru_stime, "user": usage.ru_utime}
    return {kind: round(value, 1) for kind, value in seconds.items()} | {"peak_mb": peak >> 10}


def fresh(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


def search(work, fasta, db, cached=False):
    """On one core, in one process."""
    cache = work / "alignments" if cached else fresh(work / "alignments")
    flags = ["--search-only", "--executor", "inline", "--cpus", 1, "--quiet", "--alignment-cache", cache]
    return timed(*HYBRID, "run", "fold", fasta, "--db", db, "--out", fresh(work / "run"), *flags)


def homologs(work):
    return sum(path.read_text().count(">") - 1 for path in (work / "run/alignments").iterdir())


def show(name, **figures):
    print(name, json.dumps(figures), flush=True)


def prebuilt(args):
    work, index = args.work, args.work / f"prebuilt-{args.prebuilt_mb}.mmseqs"
    fasta, proteins = queries(work, 16)
    source = database(index.with_suffix(".fasta"), args.prebuilt_mb * 1e6, proteins, 2000)
    if not index.exists():
        built = timed(*HYBRID, "index", source, "--threads", 1)
        show("hybrid index", **built, gb=sum(path.stat().st_size for path in index.iterdir()) / 1e9)
    columns = "query,evalue,bits,qstart,qend,tstart,tend,qaln,taln,theader"
    for _ in range(args.repeats):
        fresh(work / "hand").mkdir()
        steps = (
            ["createdb", fasta, "q"],
            [
                "search",
                "q",
                index / "db",
                "r",
                "tmp",
                "-s",
                7.5,
                "--max-seqs",
                10_000,
                "-e",
                1e-4,
                "-a",
                "--threads",
                1,
            ],
            ["convertalis", "q", index / "db", "r", "r.tsv", "--format-output", columns, "--threads", 1],
        )
        times = [timed("mmseqs", *step, cwd=work / "hand") for step in steps]
        hand = {kind: round(sum(step[kind] for step in times), 1) for kind in ("wall", "cpu", "user")}
        show("mmseqs by hand", **hand, homologs=len((work / "hand/r.tsv").read_text().splitlines()))
        ours = search(work, fasta, index)
        show("hybrid", **ours, homologs=homologs(work))
        show("hybrid, with nothing left to search", **search(work, fasta, index, cached=True))
        show("ratio, with start-up", **{kind: round(ours[kind] / hand[kind], 2) for kind in hand})


def fasta(args):
    path, proteins = queries(args.work, 4)
    (orphan := args.work / "orphan.fasta").write_bytes(
        b">orphan\n" + residues(np.random.default_rng(99), LENGTH).tobytes()
    )
    for size in (args.fasta_mb, 10 * args.fasta_mb):
        db = database(args.work / f"plain-{size}.fasta.gz", size * 1e6, proteins, 20 * size)
        fresh(args.work / "cache")
        show(f"{size} MB, first run", **search(args.work, path, db), homologs=homologs(args.work))
        show(f"{size} MB, parsed before", **search(args.work, path, db))
        # The families grow with the database, and so does the memory for their hits.
        fresh(args.work / "cache")
        show(f"{size} MB, first run, no homologs", **search(args.work, orphan, db))
    show("start-up", **search(args.work, orphan, db, cached=True))


def simulation(args):
    """The real wiring and scheduler, on UniRef90 as a gzip file of 45 GB, once it is parsed."""
    (path := args.work / "uniref90.fasta.gz").touch()
    for cores, count in ((256, 1000), (256, 1), (32, 200)):
        uniref = Fasta(path, "0" * 64, 45 * 10**9)
        source = fasta_source("pyhmmer", {uniref.digest: uniref}, cores, on_cluster=False, dated="")
        graph, shards = add_stages(Pipeline("fold"), source, Pairing(), is_last=True).graph, len(source.shards)
        # Simulated items have no content, so a cache would take them all for one.
        graph = dataclasses.replace(graph, stages=tuple(dataclasses.replace(one, cache=False) for one in graph.stages))
        # A query takes 18 core-minutes on average. Every shard gives all the hits that it may, at 500 bytes each.
        rng, size = random.Random(0), 500 * shard_limit(shards)
        seconds = [18 * 60 / shards * rng.gammavariate(4, 1 / 4) for _ in range(count)]
        samples = {
            "scatter": [Sample(1, 1e-4 * shards, 0.002, shards, 500 * shards, None, False)],
            "search": [Sample(1, each, 0.002, 1, size, key, False) for key in range(shards) for each in seconds],
            "align": [Sample(1, 1.0, 0.002, 1, 100, None, False)],
        }
        models = {name: StageModel(Service(calls), 5.0, calls[0].outputs) for name, calls in samples.items()}
        models["search"].keys = itertools.cycle(range(shards))
        # Loading a shard costs about as much as a query, and does not count as busy.
        models["search"].service.overhead = 0.9 * 18 * 60 / shards
        nodes = tuple(Node(0, 128 << 30, 32, 38 << 30, str(number)) for number in range(cores // 32))
        placed = dataclasses.replace(allocate(graph, Machine(cores, nodes)), node_cores={})
        simulator = Simulator(graph, placed, models, DriverCosts(5, 0.01, 0.002, 0.001), Crowding(1, cores))
        simulator.run(count)
        stage = simulator.scheduler.stages["search"].summary(simulator.now)
        show(
            f"{count} queries on {cores} cores",
            shards=shards,
            minutes=round(simulator.now / 60, 1),
            busy=round(models["search"].work / cores / simulator.now, 3),
            mean_batch=round(stage["items"] / stage["calls"], 1),
        )


def main():
    rows = {row.__name__: row for row in (prebuilt, fasta, simulation)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=lambda name: Path(name).absolute())
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--prebuilt-mb", type=int, default=1000)
    parser.add_argument("--fasta-mb", type=int, default=40, help="the smaller file's text")
    parser.add_argument("--repeats", type=int, default=5, help="for prebuilt")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["HYBRID_CACHE"] = str(args.work / "cache")
    for row in args.rows:
        rows[row](args)


if __name__ == "__main__":
    main()
