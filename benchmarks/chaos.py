"""Seeded kills of workers, nodes and the driver on a real cluster of loopback nodes, and what they cost.

    python benchmarks/chaos.py [--kills 50] [--seed 0]

Each round is one run of `tests/pipelines/workload.py`, which ends in a stage with state and a Parquet sink. A kill
falls at a random moment after the run has made progress again. The last three kills of a round spare the driver, so
that no restart can make up for what they lose.
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.cluster.nodes import Nodes
from tests.pipelines.victim import Victim, marked, wait_until

ROUND = ["worker"] * 6 + ["node"] * 2 + ["driver"] * 2
SHAPES = [{"cpus": 2}, {"cpus": 2}, {"cpus": 1, "gpus": 1}]


class Chaos:
    def __init__(self, cluster: Nodes, seed: int) -> None:
        self.cluster, self.random = cluster, random.Random(seed)
        self.nodes = [cluster.add(**shape) for shape in SHAPES]
        self.longest_afterlife = 0.0

    def workers(self) -> list[psutil.Process]:
        return [worker for node in self.nodes for worker in self.cluster.workers(node)]

    def worker(self, run: Victim) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.random.choice(wait_until(self.workers)).kill()

    def node(self, run: Victim) -> None:
        chosen = self.random.randrange(len(SHAPES))
        self.cluster.kill(self.nodes[chosen])
        self.nodes[chosen] = self.cluster.add(**SHAPES[chosen])

    def driver(self, run: Victim) -> None:
        workers, began = set(self.workers()), time.monotonic()
        run.process.kill()
        run.process.wait()
        wait_until(lambda: not marked(run.marker) and not workers & set(self.workers()))
        self.longest_afterlife = max(self.longest_afterlife, time.monotonic() - began)
        run.start()

    def round(self, count: int) -> Counter[str]:
        kinds = self.random.sample(ROUND, len(ROUND))[:count]
        while "driver" in kinds[-3:]:
            kinds = self.random.sample(ROUND, len(ROUND))[:count]
        with tempfile.TemporaryDirectory() as folder, Victim(Path(folder), self.cluster, "--tally") as run:
            for kind in kinds:
                run.wait_for_more(5)
                time.sleep(self.random.random())
                getattr(self, kind)(run)
            items, harm = run.end()
            if any(harm.values()):
                print(run.log, file=sys.stderr)
        return Counter({"items": items, **Counter(kinds), **harm})

    def seconds_to_interrupt(self) -> float:
        with tempfile.TemporaryDirectory() as folder, Victim(Path(folder), self.cluster, "--tally") as run:
            run.wait_for_more(20)
            began = time.monotonic()
            run.process.send_signal(signal.SIGINT)
            assert run.process.wait() == 130
            seconds = time.monotonic() - began
            assert not any(run.start().end()[1].values())
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    columns, total = ["worker", "node", "driver", "items", "lost", "doubled", "wrong", "redone"], Counter()

    def show(name: object, counts: Counter[str]) -> None:
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |", flush=True)

    print(f"| Round | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|", flush=True)
    with Nodes() as cluster:
        chaos = Chaos(cluster, arguments.seed)
        for number, done in enumerate(range(0, arguments.kills, len(ROUND)), 1):
            counts = chaos.round(min(len(ROUND), arguments.kills - done))
            total.update(counts)
            show(number, counts)
        show("All", total)
        print(f"\nThe last process of a killed driver's run went within {chaos.longest_afterlife:.1f} s.")
        print(f"Ctrl-C ended a run in {chaos.seconds_to_interrupt():.1f} s, and it resumed.")
    return int(any(total[harm] for harm in columns[4:]))


if __name__ == "__main__":
    sys.exit(main())
