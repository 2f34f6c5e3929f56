"""The parallel search with more workers than this machine has cores, SIMULATED in CPU time.

    python benchmarks/sat_parallel.py FILE... [--workers 4,16] [--modes both,sharing,cubes]

The real workers and the real exchange take turns on one core, and each keeps a clock of its own CPU time. A worker sees
only what the exchange had heard by its clock. That leaves out contention for memory, start-up and the driver. Of N
workers one is Kissat, as in `hybrid run sat`, so no run lasts longer than Kissat's. The further Kissats that many cores
get are counted as workers, and as never answering.

The modes `guided` and `random` are for satisfiable formulas. There every worker but Kissat is of the guided lane, and
follows the gradient lane's candidates or random ones. The gradient's time is not counted, as if it had a GPU.
"""

import argparse
import dataclasses
import heapq
import itertools
import math
import statistics
import time
from pathlib import Path

import numpy as np

from hybrid.sat.candidate import Candidate
from hybrid.sat.cdcl import KissatSearch, Tuning
from hybrid.sat.dimacs import read_dimacs
from hybrid.sat.exchange import Exchange
from hybrid.sat.guided import GuidedSearch
from hybrid.sat.simplify import simplify
from hybrid.sat.worker import Plan, Report, Worker

PLANS = {"both": {}, "sharing": {"cubes_after": math.inf}, "cubes": {"shares": False}}


def timed(function, *arguments):
    began = time.thread_time()
    return function(*arguments), time.thread_time() - began


def parallel_seconds(formula, plan, limit):
    exchange, now = timed(Exchange, formula, plan)
    workers, events = [], []
    for number in range(plan.workers):
        worker, loading = timed(Worker, exchange.formula, number, plan)
        workers.append(worker)
        heapq.heappush(events, (now + loading, number, None))
    while not exchange.refuted and now < limit:
        now, number, report = heapq.heappop(events)
        if report is not None and not isinstance(report, Report):
            break
        # As in a real run, the next slice is sent before the exchange has heard of this one.
        board = exchange.board
        if report:
            exchange.hear(report)
        if not exchange.refuted:
            report, seconds = timed(workers[number].advance, board)
            heapq.heappush(events, (now + seconds, number, report))
    return min(now, limit)


def guided_seconds(formula, workers, is_random, limit):
    from hybrid.sat.gradient import GradientSearch

    (simplified, _), start = timed(simplify, formula)
    rng, variables = np.random.default_rng(0), formula.variable_count
    gradient = GradientSearch(simplified.simplified(), rng)

    def candidate():
        if is_random:
            return Candidate.without_confidence(rng.random(variables) < 0.5, 1)
        return gradient.advance(200)[0]

    searches = [GuidedSearch(simplified, rng) for _ in range(workers)]
    clocks = [(start, number) for number in range(workers)]
    while (earliest := heapq.heappop(clocks))[0] < limit:
        now, search = earliest[0], searches[earliest[1]]
        if not search.assuming:
            search.follow(candidate())
        now += timed(search.advance)[1]
        limit = min(now, limit) if search.model is not None or search.refuted else limit
        heapq.heappush(clocks, (now, earliest[1]))
    return limit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--workers", default="4,16")
    parser.add_argument("--modes", default=",".join(PLANS))
    args = parser.parse_args()
    cases = list(itertools.product(map(int, args.workers.split(",")), args.modes.split(",")))
    speed_ups = {case: [] for case in cases}
    print(f"{'SIMULATED seconds':30}{'Kissat':>8}" + "".join(f"{f'{mode} {count}':>12}" for count, mode in cases))
    for path in args.files:
        formula = read_dimacs(path).formula
        kissat = timed(KissatSearch(formula, Tuning()).run)[1]
        print(f"{path.name[:30]:30}{kissat:8.2f}", end="", flush=True)
        for count, mode in cases:
            if mode in PLANS:
                seconds = parallel_seconds(
                    formula, dataclasses.replace(Plan.for_cores(count - 1), **PLANS[mode]), kissat
                )
            else:
                seconds = guided_seconds(formula, count - 1, {"guided": False, "random": True}[mode], kissat)
            speed_ups[count, mode].append(kissat / seconds)
            print(f"{seconds:12.2f}", end="", flush=True)
        print()
    print(f"{'median speed-up':38}" + "".join(f"{statistics.median(speed_ups[case]):12.2f}" for case in cases))


if __name__ == "__main__":
    main()
