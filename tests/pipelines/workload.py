"""A pipeline to break: items are split, cross nodes in the object store, and are joined on a GPU node.

It reads inputs until the file `enough` gives their number, so that it lasts for as long as its tormentor needs.
"""

import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybrid.data import Parquet
from hybrid.pipelines import Artifacts, Pipeline, RunConfig, Split

WINDOW = 24
# Ray hands anything under 100 kB to the driver, where no lost node could take it.
LENGTH = 40_000


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    needs: tuple[Path, ...] = ()
    tally: bool = False
    """End with a stage that has state, and write Parquet."""


def scatter(batch):
    return [Split([(number, part) for part in range(3)], number) for number in batch]


def make(batch):
    time.sleep(0.01 * len(batch))
    return [np.full(LENGTH, number * 3 + part) for number, part in batch]


def add(batch):
    time.sleep(0.04 * len(batch))
    return [(joined.whole, sum(joined.parts)) for joined in batch]


def finish(batch):
    return [Artifacts({f"sums/{number}.txt": str(total.sum())}, [number, int(total.sum())]) for number, total in batch]


class Tally:
    def setup(self, context):
        self.seen = []

    def __call__(self, pair):
        self.seen.append(pair[0])
        return {"number": pair[0], "total": pair[1]}

    def save(self):
        return json.dumps(self.seen).encode()

    def restore(self, state):
        self.seen = json.loads(state)


def expected(count):
    return [[number, (9 * number + 3) * LENGTH] for number in range(count)]


def build(config: Config):
    def is_wanted(number):
        return not Path("enough").exists() or number < int(Path("enough").read_text())

    pipeline = (
        Pipeline("workload", settings=1, window=WINDOW)
        .stage(scatter, cpus=0)
        .stage(make, replicas="auto", needs=config.needs)
        .stage(add, gpus=1, replicas="auto", join="scatter")
        .stage(finish)
    )
    if config.tally:
        pipeline.map(Tally(), retries=5).write(Parquet())
    return pipeline, itertools.takewhile(is_wanted, itertools.count())
