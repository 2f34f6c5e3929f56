"""What the driver and its scheduler cost as runs grow.

    python benchmarks/scale.py [stream inputs server artifacts keys cluster node_loss]

`keys` and `cluster` run the real scheduler with simulated workers. The rest use real Ray.
"""

import argparse
import asyncio
import gc
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from batch_jobs import measure

sys.path.append(str(Path(__file__).parents[1]))

from hybrid.cluster.machine import Machine, Node
from hybrid.pipelines import Artifacts, Pipeline
from hybrid.pipelines.planning.service import Sample, Service
from hybrid.pipelines.planning.simulator import Crowding, DriverCosts, Simulator, StageModel
from hybrid.pipelines.scheduler.allocation import allocate
from tests.cluster.nodes import Nodes
from tests.pipelines.victim import Victim, read_lines


def last(folder, kind):
    return [event for event in read_lines(Path(folder, "events.jsonl")) if event["event"] == kind][-1]


def stream_alone():
    def frames(count):
        for number in range(count):
            yield np.full((1080, 1920, 3), number % 255, "u1")

    results = Pipeline("video").map(frames).map(lambda frame: frame[::-1].copy()).stream([1610], quiet=True)
    assert [frame[0, 0, 0] for frame in results] == [number % 255 for number in range(1610)]


def stream():
    seconds, megabytes = measure([sys.executable, __file__, "stream_alone"])
    print(f"10 GB of frames from one input, through a stage to a reader: {seconds:.0f} s, {megabytes:,.0f} MB in all")


def inputs(count=1_000_000):
    sizes = {}

    def note(outcome):
        if outcome.index in (count // 10, count - 1):
            gc.collect()
            sizes[outcome.index] = psutil.Process().memory_info().rss

    with tempfile.TemporaryDirectory() as out:
        run = Pipeline("many").stage(lambda batch: batch).run(range(count), out=out, on_result=note, quiet=True)
    each, seconds = (sizes[count - 1] - sizes[count // 10]) / (0.9 * count), run.summary["wall_seconds"]
    print(f"{count:,} inputs with a run folder: the driver grows by {each:.0f} bytes for each, in {seconds:.0f} s")


def server():
    async def answer(reader, writer):
        line = await reader.readline()
        await asyncio.sleep(0.1)
        writer.write(line)
        writer.close()

    loop = asyncio.new_event_loop()
    address = loop.run_until_complete(asyncio.start_server(answer, "127.0.0.1", 0)).sockets[0].getsockname()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def ask(number):
        began, (reader, writer) = time.time(), await asyncio.open_connection(*address)
        writer.write(b"%d\n" % number)
        assert int(await reader.readline()) == number
        writer.close()
        return began, time.time()

    began, ended = zip(*Pipeline("client").map(ask).run(range(200), quiet=True).results, strict=True)
    print(f"200 calls of 100 ms to a local server: {max(ended) - min(began):.2f} s")


def artifacts(count=5000):
    def loop_seconds(stage):
        with tempfile.TemporaryDirectory(dir=".") as out:
            Pipeline("files").map(stage).run(range(count), out=out, quiet=True)
            spent = last(out, "driver")
        return spent["call_seconds"] + spent["input_seconds"], spent["writer_seconds"]

    (loop, writer), (plain, _) = loop_seconds(lambda x: Artifacts({f"{x}.bin": bytes(1000)})), loop_seconds(abs)
    print(
        f"An input with an artifact of 1 kB: {loop / count * 1e3:.2f} ms of the loop ({plain / count * 1e3:.2f} ms "
        f"without one), and {writer / count * 1e3:.2f} ms of the writer"
    )


def measured_costs(count=1500):
    """This machine's driver, with one item in each call."""
    with tempfile.TemporaryDirectory() as out:
        Pipeline("calls").map(abs, batch=1).run(range(count), out=out, quiet=True)
        spent, boot = last(out, "driver"), last(out, "joined")["t"]
    return DriverCosts(boot, 0.01, *(spent[f"{name}_seconds"] / count for name in ("call", "input", "writer")))


def model(seconds, fan_out=1, keys=(None,)):
    samples = [Sample(items, items * seconds, 0, items * fan_out, 1000, key, False) for key in keys for items in (1, 2)]
    return StageModel(Service(samples), startup=5, fan_out=fan_out)


def simulate(pipeline, models, machine, costs, count):
    simulator = Simulator(pipeline.graph, allocate(pipeline.graph, machine), models, costs, Crowding(0, 1))
    began = time.process_time()
    simulator.run(count)
    return simulator, time.process_time() - began


def keys(count=30_000):
    pipeline = Pipeline("keyed").stage(abs, "keyed", key=id, replicas=256)
    for number in (10, 5000):
        models, costs = {"keyed": model(1, keys=range(number))}, DriverCosts(0, 0, 0, 0)
        _, seconds = simulate(pipeline, models, Machine(256, (Node(0, 1 << 40),)), costs, count)
        print(f"{number:,} keys on 256 replicas: {seconds / count * 1e6:.0f} µs an item, with the simulator's own time")


def cluster(count=20_000, cores=12_800, gpus=400, shards=4):
    """fold's shape. The stages' times are assumed, and the driver's are measured."""
    seconds = {"search": 250, "align": 2, "featurize": 2, "predict": 30, "finish": 2}
    pipeline = (
        Pipeline("fold")
        .stage(abs, "scatter", cpus=0)
        .stage(abs, "search", replicas="auto", batch=1)
        .stage(abs, "align", replicas="auto", join="scatter")
        .stage(abs, "featurize", replicas="auto")
        .stage(abs, "predict", gpus=1, replicas="auto", key=id, batch=1)
        .stage(abs, "finish", replicas="auto")
    )
    models = {name: model(each) for name, each in seconds.items()}
    models |= {"scatter": model(1e-4, shards), "predict": model(seconds["predict"], keys=range(8))}
    costs = measured_costs()
    simulator, took = simulate(pipeline, models, Machine(cores, (Node(gpus, 1 << 60),)), costs, count)
    work = count * (sum(seconds.values()) + (shards - 1) * seconds["search"])
    # No GPU can start before one search has ended, and the last search is followed by the rest of its query.
    before, after = sum(seconds.values()) - seconds["predict"], sum(seconds.values()) - seconds["search"]
    ideal = max(before + count * seconds["predict"] / gpus, work / cores + after)
    print(
        f"Simulated: {count:,} proteins on {cores:,} cores and {gpus} GPUs take {simulator.now:,.0f} s, "
        f"{simulator.now / ideal:.2f} times the ideal {ideal:,.0f} s. The driver is busy "
        f"{simulator.driver_seconds / simulator.now:.0%}, at {costs.call * 1e3:.1f} ms a call. This took {took:.0f} s."
    )


def node_loss():
    """The stage on the surviving GPU node takes its items from the node that is killed, and from another."""
    with Nodes() as nodes, tempfile.TemporaryDirectory() as folder:
        doomed, *_ = nodes.add(cpus=2), nodes.add(cpus=2), nodes.add(cpus=1, gpus=1)
        with Victim(Path(folder), nodes) as run:
            run.wait_for(lambda: run.events("ready", stage="make", node=doomed))
            run.wait_for_more(60)
            killed_at = time.time() - run.events("start")[0]["time"]
            nodes.kill(doomed)
            run.wait_for_more(100)
            assert not any(run.end()[1].values())
            times = [event["t"] for event in run.events("call", stage="add") if event["t"] > killed_at - 1]
    print(f"After a node is killed, a stage on another stands still for at most {max(np.diff(times)):.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stream, inputs, server, artifacts, keys, cluster, node_loss)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        (parts | {"stream_alone": stream_alone})[name]()
