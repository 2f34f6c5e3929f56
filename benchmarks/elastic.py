"""`replicas="auto"` against the best fixed split, on three sleeping stages whose costs shift tenfold midway.

    python benchmarks/elastic.py [--items 1000]

Each half is also run alone with the fixed split that is best for it, which is found by trying all of them on paper. A
half lasts from its first result to its last, so a fixed split pays nothing for starting its replicas, and `auto` does.
"""

import argparse
import itertools
import time

from timed import Timed

from hybrid.cluster.local_ray import private_ray
from hybrid.pipelines import Pipeline

CORES = 13
# Seconds per item in the first half and in the second.
COSTS = {"a": (0.5, 0.05), "b": (0.1, 0.1), "c": (0.05, 0.5)}


def arrivals(items: range, shift_at: int, replicas: list) -> list[float]:
    pipeline, times = Pipeline("shift"), []
    for (name, costs), count in zip(COSTS.items(), replicas, strict=True):
        pipeline.stage(Timed(*costs, shift_at), name, replicas=count)
    pipeline.run(items, quiet=True, on_result=lambda _: times.append(time.monotonic()))
    assert len(times) == len(items)
    return times


def best_split(half: int) -> tuple[int, ...]:
    splits = (one for one in itertools.product(range(1, CORES), repeat=len(COSTS)) if sum(one) == CORES)
    return min(splits, key=lambda one: max(c[half] / count for c, count in zip(COSTS.values(), one, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1000, help="in each half")
    count = parser.parse_args().items
    print("| Half | Best fixed split | Its seconds | auto | Ratio |\n|---|---|---|---|---|", flush=True)
    with private_ray(cpus=CORES):
        auto = arrivals(range(2 * count), count, ["auto"] * len(COSTS))
        for half in (0, 1):
            items = range(half * count, (half + 1) * count)
            fixed = arrivals(items, count, list(best_split(half)))
            best, ours = fixed[-1] - fixed[0], auto[items[-1]] - auto[max(items[0] - 1, 0)]
            print(f"| {half + 1} | {best_split(half)} | {best:.1f} | {ours:.1f} | {ours / best:.3f} |", flush=True)


if __name__ == "__main__":
    main()
