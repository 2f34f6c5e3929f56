"""Whole processes beside Ray Data and Daft: `examples/classify.py`, and a million Parquet rows through one stage.

    python benchmarks/batch_jobs.py WORK [--images 1500] [--only hybrid daft]

Every engine runs the example's own decoder and model on the same generated JPEGs, and must give the same labels. Memory
is the peak proportional set size of all of an engine's processes.
"""

import argparse
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).parents[1] / "examples"
CORES = len(os.sched_getaffinity(0))
ROWS, FILES = 1_000_000, 4


def example():
    sys.path.append(str(EXAMPLES))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    import classify

    return classify


def hybrid_images(work, out):
    from hybrid.cli.main import main

    sys.exit(main(["run", str(EXAMPLES / "classify.py"), str(work / "images"), "--out", str(out), "--quiet"]))


@contextlib.contextmanager
def ray_data():
    """On the same private Ray as ours, which starts sooner and takes less memory than a stock one."""
    from hybrid.cluster.local_ray import private_ray

    with private_ray():
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray.data


def ray_images(work, out, batch=None):
    """Tuned, there is a model on each core, with a set batch, and the other steps take no core of their own."""
    classify = example()

    class Classify:
        def __init__(self):
            self.model = classify.ResNet()

        def __call__(self, rows):
            images = [classify.pixels(path) for path in rows["path"]] if batch else list(rows["image"])
            labels, probabilities = self.model(images)
            return {"path": rows["path"], "label": labels, "probability": probabilities}

    with ray_data() as data:
        rows = data.from_items([{"path": str(path)} for path in sorted(work.glob("images/*"))])
        if batch:
            pool = data.ActorPoolStrategy(size=CORES)
            rows = rows.map_batches(Classify, batch_size=batch, compute=pool, num_cpus=0.9)
            rows.write_parquet(str(out / "rows"), ray_remote_args={"num_cpus": 0.1})
        else:
            rows = rows.map(lambda row: row | {"image": classify.pixels(row["path"])})
            rows.map_batches(Classify).write_parquet(str(out / "rows"))


def daft_images(work, out, batch=None):
    """Tuned, the model has a set batch, and one thread for each of its copies."""
    os.environ |= {"DAFT_ANALYTICS_ENABLED": "0", "DO_NOT_TRACK": "1", "SCARF_NO_ANALYTICS": "true"}
    os.environ |= {"DAFT_PROGRESS_BAR": "0"} | ({"OMP_NUM_THREADS": "1"} if batch else {})
    import daft

    classify, kind = example(), daft.DataType

    @daft.func(return_dtype=kind.python())
    def decode(path):
        return classify.pixels(path)

    @daft.cls(**({"max_concurrency": CORES, "cpus": 1} if batch else {}))
    class Classify:
        def __init__(self):
            self.model = classify.ResNet()

        fields = kind.struct({"label": kind.int64(), "probability": kind.float64()})

        @daft.method.batch(return_dtype=fields, batch_size=batch, unnest=True)
        def __call__(self, given):
            images = [classify.pixels(path) for path in given.to_pylist()] if batch else given.to_pylist()
            return [{"label": label, "probability": value} for label, value in zip(*self.model(images), strict=True)]

    rows = daft.from_pydict({"path": [str(path) for path in sorted(work.glob("images/*"))]})
    rows.select("path", Classify()(rows["path"] if batch else decode(rows["path"]))).write_parquet(str(out / "rows"))


def add_length(table):
    import pyarrow.compute

    return table.append_column("label", pyarrow.compute.utf8_length(table["path"]))


def hybrid_rows(work, out):
    from hybrid.data import Parquet, files
    from hybrid.pipelines import Pipeline

    pipeline = Pipeline("rows").read(Parquet(batch=65_536)).map(add_length).write(Parquet())
    pipeline.run(files(work / "table"), out=out, quiet=True)


def ray_rows(work, out):
    with ray_data() as data:
        rows = data.read_parquet(str(work / "table")).map_batches(add_length, batch_format="pyarrow")
        rows.write_parquet(str(out / "rows"))


CASES = {
    "images: hybrid": hybrid_images,
    "images: Ray Data": ray_images,
    "images: Ray Data, tuned": functools.partial(ray_images, batch=4),
    "images: Daft": daft_images,
    "images: Daft, tuned": functools.partial(daft_images, batch=4),
    "rows: hybrid": hybrid_rows,
    "rows: Ray Data": ray_rows,
}


def prepare(work, count):
    import numpy as np
    import pyarrow
    import pyarrow.parquet
    from PIL import Image

    rng = np.random.default_rng(0)
    if len(list(work.glob("images/*"))) != count:
        shutil.rmtree(work / "images", ignore_errors=True)
        (work / "images").mkdir(parents=True)
        for number in range(count):
            small = Image.fromarray(rng.integers(256, size=(*rng.integers(3, 90, 2), 3), dtype="u1"))
            small.resize((640, 480), Image.Resampling.BILINEAR).save(work / f"images/{number:05}.jpg", quality=90)
    (work / "table").mkdir(exist_ok=True)
    for number, ids in enumerate(np.array_split(np.arange(ROWS), FILES)):
        table = pyarrow.table({"path": [f"row {id}" for id in ids], "value": rng.random(len(ids))})
        pyarrow.parquet.write_table(table, work / f"table/{number}.parquet")


def measure(command):
    """A process's seconds, and the peak megabytes of it and its descendants."""
    began, process, peak = time.monotonic(), psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            if process.wait(0.5):
                raise subprocess.CalledProcessError(process.returncode, command)
            return time.monotonic() - began, peak / 1e6
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names end with one of these")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if arguments.alone:
        return CASES[arguments.alone](work, work / "out")
    import pyarrow.parquet

    prepare(work, arguments.images)
    first = {}
    print("| Case | Seconds | Peak memory, MB |\n|---|---|---|")
    for name in [name for name in CASES if name.endswith(tuple(arguments.only))]:
        shutil.rmtree(work / "out", ignore_errors=True)
        seconds, megabytes = measure([sys.executable, __file__, str(work), "--alone", name])
        labels = pyarrow.parquet.read_table(work / "out/rows").sort_by("path")["label"].to_pylist()
        assert len(labels) == (ROWS if name.startswith("rows") else arguments.images)
        assert labels == first.setdefault(name.partition(":")[0], labels)
        print(f"| {name} | {seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
