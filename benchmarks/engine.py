"""The engine's overhead beside Ray Data's: two sleeping replicas feed one that sleeps twice as long per item.

    python benchmarks/engine.py [--repeats 3] [--only speed|memory]

Both engines run the same stages on the same Ray. Actors wait for each other in their set-up, so they are warm. The
makespan runs from the start of the first call until the driver holds the last result. The ideal is the slow stage's
total sleep plus one item of the fast one.
"""

import argparse
import contextlib
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import psutil

from hybrid.cluster.local_ray import private_ray
from hybrid.pipelines import Context, Pipeline

PRODUCERS = 2
# Sleeping needs no core, so Ray is given enough logical ones for every actor and for Ray Data's read tasks.
LOGICAL_CPUS = 6
# Seconds per item in the slow stage, the number of items, and the batch sizes that Ray Data may choose from.
CASES = [(0.1, 50, [1, 2]), (0.01, 500, [1, 4, 8, 16, 32]), (0.001, 5000, [1, 32, 64, 128, 256])]
# Unbatched Ray Data would take minutes over the last case. Its rate is steady, so it gets fewer items.
MOST_BLOCKS = 500


class Sleeper:
    """Passes on the time at which the first stage began each item's call."""

    def __init__(self, seconds: float, meeting: str, first: bool, size: int = 0) -> None:
        self.seconds, self.meeting, self.first, self.size = seconds, Path(meeting), first, size

    def setup(self, context: Context | None = None) -> None:
        (self.meeting / uuid.uuid4().hex).touch()
        while len(list(self.meeting.iterdir())) <= PRODUCERS:
            time.sleep(0.002)

    def stamps(self, given: list[float]) -> list[float]:
        began = time.time()
        time.sleep(self.seconds * len(given))
        return [began] * len(given) if self.first else given

    def __call__(self, batch: list) -> list:
        if self.first:
            return [(stamp, np.ones(self.size, np.uint8) if self.size else None) for stamp in self.stamps(batch)]
        assert all(load is None or load[::4096].all() for _, load in batch)
        return self.stamps([stamp for stamp, _ in batch])


class DataSleeper(Sleeper):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.setup()

    def __call__(self, batch: dict) -> dict:
        return {"id": np.array(self.stamps(list(batch["id"])))}


def run_hybrid(seconds: float, items: int, size: int = 0) -> float:
    with tempfile.TemporaryDirectory() as meeting, tempfile.TemporaryDirectory() as out:
        pipeline = Pipeline("sleep").stage(Sleeper(seconds / 2, meeting, True, size), "fast", replicas=PRODUCERS)
        pipeline.stage(Sleeper(seconds, meeting, False), "slow")
        arrivals = []
        pipeline.run(
            range(items),
            out=out,
            cpus=LOGICAL_CPUS,
            quiet=True,
            on_result=lambda outcome: arrivals.append((outcome.values[0], time.time())),
        )
    assert len(arrivals) == items
    return arrivals[-1][1] - min(arrivals)[0]


def run_ray_data(seconds: float, items: int, batch: int | None) -> float:
    """Blocks have one batch each. With no `batch`, Ray Data chooses both."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as meeting:
        data = ray.data.range(items, override_num_blocks=-(-items // batch) if batch else None)
        for cost, first, replicas in ((seconds / 2, True, PRODUCERS), (seconds, False, 1)):
            data = data.map_batches(
                DataSleeper,
                fn_constructor_args=(cost, meeting, first),
                compute=ray.data.ActorPoolStrategy(size=replicas),
                num_cpus=1,
                **({"batch_size": batch} if batch else {}),
            )
        stamps = []
        for block in data.iter_batches(batch_size=None):
            stamps += list(block["id"])
            ended = time.time()
    assert len(stamps) == items
    return ended - min(stamps)


def speed(repeats: int) -> None:
    print("| Per item | Makespan / ideal | Items per second | Ray Data: unbatched | Its defaults | Its best batch |")
    print("|---|---|---|---|---|---|", flush=True)
    with private_ray(cpus=LOGICAL_CPUS):
        for seconds, items, batches in CASES:
            makespan = statistics.median(run_hybrid(seconds, items) for _ in range(repeats))
            rates = {}
            for batch in (None, *batches):
                count = min(items, MOST_BLOCKS * (batch or items))
                rates[batch] = count / run_ray_data(seconds, count, batch)
            ours, best = items / makespan, max(batches, key=rates.get)
            peers = " | ".join(f"{rates[one]:.1f} (ours {ours / rates[one]:.2f}×)" for one in (1, None, best))
            ideal = seconds / 2 + items * seconds
            print(f"| {seconds * 1e3:g} ms | {makespan / ideal:.3f} | {ours:.1f} | {peers}, of {best} |", flush=True)


def peak_megabytes(seconds: float, items: int, size: int) -> float:
    """The most that a whole run holds: its driver, Ray, the workers and the object store, as proportional set size."""
    process = psutil.Popen([sys.executable, __file__, "--alone", str(seconds), str(items), str(size)])
    peak = 0
    while process.poll() is None:
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += one.memory_full_info().pss
        peak = max(peak, total)
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "a memory case")
    return peak / 1e6


def memory() -> None:
    print("\n| Case | Peak memory, MB | Baseline, MB | Rise |\n|---|---|---|---|")
    for name, baseline, case in (
        ("20,000 items against 2,000, at 1 ms", (0.001, 2000, 0), (0.001, 20_000, 0)),
        ("300 items of 10 MB against empty ones, at 30 ms", (0.03, 300, 0), (0.03, 300, 10_000_000)),
    ):
        before, after = peak_megabytes(*baseline), peak_megabytes(*case)
        print(f"| {name} | {after:.0f} | {before:.0f} | {after / before - 1:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="runs of ours, of which the median counts")
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--alone", nargs=3, type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        seconds, items, size = arguments.alone
        run_hybrid(seconds, int(items), int(size))
        return
    if arguments.only != "memory":
        speed(arguments.repeats)
    if arguments.only != "speed":
        memory()


if __name__ == "__main__":
    main()
