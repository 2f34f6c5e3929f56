"""Seeded kills of workers, nodes and the driver on a real cluster of loopback nodes, and what they cost.

    python benchmarks/chaos.py [--kills 200] [--seed 0]

Each round is one run of `tests/pipelines/workload.py`, which ends in a stage with state and a Parquet sink. A blow
kills a node, the driver, or up to five workers at once, at a random moment after the run has made progress again. The
last three of a round spare the driver, so that no restart can make up for what they lose. Half of the kills fall on
runs with a folder, and half on runs on a loopback S3 server. The two have a cluster each, and go on side by side.

An input that is blamed for three deaths is reported as failed, and the next start does it. Those are counted apart.
A round that does harm, or that cannot be finished, leaves its folder behind and names it.
"""

import argparse
import contextlib
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.buckets.server import S3
from tests.cluster.nodes import Nodes
from tests.pipelines.victim import Victim, marked, wait_until

# Each is a kind of victim, and how many are killed together.
ROUND = [("worker", count) for count in (1, 2, 3, 4, *[5] * 17)] + [("node", 1)] * 2 + [("driver", 1)] * 3
ROUND_KILLS = sum(count for _, count in ROUND)
SHAPES = [{"cpus": 2}, {"cpus": 2}, {"cpus": 1, "gpus": 1}]


class Chaos:
    def __init__(self, cluster: Nodes, seed: int, s3: S3 | None) -> None:
        self.cluster, self.random, self.s3 = cluster, random.Random(seed), s3
        self.nodes = [cluster.add(**shape) for shape in SHAPES]
        self.longest_afterlife, self.killed = 0.0, set[psutil.Process]()

    def workers(self) -> list[psutil.Process]:
        return [worker for node in self.nodes for worker in self.cluster.workers(node)]

    def replicas(self) -> list[psutil.Process]:
        """Ray takes a minute to miss a process that dies before it has registered, so those are left alone."""
        found = []
        for worker in self.workers():
            with contextlib.suppress(psutil.Error):
                found += [worker] * (worker not in self.killed and "ray::Replica" in " ".join(worker.cmdline()))
        return found

    def kill_workers(self, most: int) -> int:
        """Only those that are there now. A stage whose worker dies three times as it starts would end the run."""
        replicas, count = wait_until(self.replicas), 0
        for victim in self.random.sample(replicas, min(most, len(replicas))):
            self.killed.add(victim)
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
                count += 1
        return count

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

    def round(self) -> Counter[str]:
        blows, kills = self.random.sample(ROUND, len(ROUND)), Counter[str]()
        while ("driver", 1) in blows[-3:]:
            self.random.shuffle(blows)
        folder = Path(tempfile.mkdtemp(prefix="chaos-"))
        with Victim(folder, self.cluster, "--tally", s3=self.s3) as run:
            try:
                for kind, count in blows:
                    run.wait_for_more(5)
                    time.sleep(self.random.random())
                    done = self.kill_workers(count) if kind == "worker" else getattr(self, kind)(run) or 1
                    kills[kind] += done
                    if done < count:
                        blows.append((kind, count - done))
                items, harm = run.end(resumes=True)
            except Exception:
                # The pool would hold this back until the other cluster is done.
                print(f"{folder} and {run.out}, after {dict(kills)}:", traceback.format_exc(), file=sys.stderr)
                raise
        if any(harm.values()):
            print(f"{folder}:", *run.events("failure"), run.log, sep="\n", file=sys.stderr)
        else:
            shutil.rmtree(folder)
        return Counter({"items": items, **kills, **harm})

    def seconds_to_interrupt(self) -> float:
        with tempfile.TemporaryDirectory() as folder, Victim(Path(folder), self.cluster, "--tally", s3=self.s3) as run:
            run.wait_for_more(20)
            began = time.monotonic()
            run.process.send_signal(signal.SIGINT)
            assert run.process.wait() == 130
            seconds = time.monotonic() - began
            run.start().wait_for_more(5)
            assert not any(run.end()[1].values())
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200, help=f"rounded up to a multiple of {2 * ROUND_KILLS}")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    columns, total = ["worker", "node", "driver", "items", "failed", "lost", "doubled", "wrong", "redone"], Counter()

    def show(name: object, counts: Counter[str]) -> None:
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |", flush=True)

    def torment(place: str, s3: S3 | None) -> Counter[str]:
        counts: Counter[str] = Counter()
        with Nodes() as cluster:
            chaos = Chaos(cluster, 2 * arguments.seed + bool(s3), s3)
            for number in range(math.ceil(arguments.kills / 2 / ROUND_KILLS)):
                show(f"{place} {number + 1}", latest := chaos.round())
                counts.update(latest)
            notes.append(
                f"{place}: the last process of a killed driver's run went within {chaos.longest_afterlife:.1f} s. "
                f"Ctrl-C ended a run in {chaos.seconds_to_interrupt():.1f} s, and it resumed."
            )
        return counts

    notes: list[str] = []
    print(f"| Round | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|", flush=True)
    with S3() as s3, ThreadPoolExecutor(2) as pool:
        os.environ.update(s3.environment)
        places = "Folder", "S3"
        halves = list(pool.map(torment, places, (None, s3)))
    for place, counts in zip(places, halves, strict=True):
        show(f"{place}, all", counts)
        total.update(counts)
    print("", *notes, sep="\n")
    return int(any(total[harm] for harm in columns[5:]))


if __name__ == "__main__":
    sys.exit(main())
