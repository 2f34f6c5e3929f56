"""Generators, per-item functions, and results as a stream."""

import asyncio
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from hybrid.pipelines import Failed, HybridError, Many, Pipeline, UsageError, plan
from tests.pipelines.test_exactly_once import INLINE, executor, here  # noqa: F401


def test_a_generator_is_read_only_as_there_is_room_and_its_results_keep_their_order(executor):  # noqa: F811
    folder = Path.cwd()

    def frames(video):
        frame = np.zeros(4 << 20, "u1")
        for number in range(60):
            frame[0] = number
            (folder / "made").write_text(str(number))
            yield frame

    def score(frame):
        time.sleep(0.01 * (frame[0] % 3))
        return int(frame[0]), int((folder / "made").read_text() or 0)

    pipeline = Pipeline("p").stage(lambda videos: [Many(frames(video)) for video in videos])
    results = pipeline.map(score, replicas=2 if executor == "ray" else 1).run([0], executor=executor).results
    assert [number for number, _ in results] == list(range(60))
    assert max(made - number for number, made in results) < 20


@pytest.mark.long
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("trouble", ["raise", "die"])
def test_a_stream_that_breaks_off_gives_each_value_once(trouble):
    marker = Path("broke").absolute()

    def count(start):
        for number in range(start, start + 2000):
            if number == 1500 and not marker.exists():
                marker.touch()
                os._exit(1) if trouble == "die" else 1 / 0
            yield number

    pipeline = Pipeline("p").map(count).map(lambda number: number)
    assert list(pipeline.stream([0, 2000], ordered=True)) == list(range(4000))
    marker.unlink()
    assert (pipeline.run([0, 2000]).results, marker.exists()) == (list(range(4000)), True)


def test_a_generator_that_always_raises_fails_its_input_and_no_other():
    def count(last):
        yield from range(1000)
        yield 1 / last

    run = Pipeline("p").map(count, retries=1).run([0, 1], executor="inline")
    assert ([outcome.status for outcome in run.outcomes], len(run.results)) == (["failed", "done"], 1001)
    assert "ZeroDivisionError" in run.failures[0].error


@pytest.mark.long
def test_a_stream_waits_for_its_reader_and_stops_at_a_break(executor):  # noqa: F811
    read = []

    def items():
        for number in itertools.count():
            read.append(number)
            yield number

    def slow_at_first(number):
        time.sleep(0.3 * (number == 0))
        return number

    pipeline = Pipeline("p").map(slow_at_first, replicas=2 if executor == "ray" else 1)
    stream, seen = pipeline.stream(items(), ordered=True, executor=executor), []
    for number in stream:
        seen.append(number)
        time.sleep(1.5 * (number == 5))
        assert len(read) - number < 8000
        if number == 3000:
            break
    assert (seen, stream.run.status) == (list(range(3001)), "interrupted")


def test_a_stream_resumes_and_reports_its_failures():
    def rows(number):
        return Failed("no") if number == 1 else Many(np.full(5000, number + part) for part in range(3))

    for resumed in (0, 2):
        stream = Pipeline("p").map(rows).stream([0, 1, 20], ordered=True, **INLINE)
        assert [int(row[0]) for row in stream] == [0, 1, 2, 20, 21, 22]
        assert (stream.run.summary["outcomes"]["resumed"], len(stream.run.failures)) == (resumed, 1)


def test_the_error_that_ends_a_run_reaches_the_reader():
    with pytest.raises(HybridError, match="all failed with ZeroDivisionError"):
        list(Pipeline("p").map(lambda x: x / 0, retries=0).stream(range(100), executor="inline"))


@pytest.mark.usefixtures("ray_cluster")
def test_a_run_inside_another_works_on_a_ray_that_outlasts_both():
    inner = Pipeline("inner").map(lambda x: -x)
    assert [inner.run([x]).results for x in Pipeline("outer").map(abs).stream([1, 2], ordered=True)] == [[-1], [-2]]


class Client:
    async def setup(self, context):
        self.loop, self.open, self.most, self.tries = asyncio.get_running_loop(), 0, 0, {}

    async def __call__(self, number):
        assert asyncio.get_running_loop() is self.loop
        self.tries[number] = self.tries.get(number, 0) + 1
        self.open += 1
        self.most = max(self.most, self.open)
        await asyncio.sleep(0.01)
        self.open -= 1
        if number == 7 and self.tries[7] < 3:
            raise ConnectionError("reset")
        return self.tries[number], self.most


def test_an_async_function_keeps_to_its_limit_and_only_the_item_that_raised_is_repeated(executor):  # noqa: F811
    results = Pipeline("p").map(Client(), batch=10).run(range(40), executor=executor).results
    assert [tries for tries, _ in results] == [3 if number == 7 else 1 for number in range(40)]
    assert max(most for _, most in results) == 10


def test_an_async_generator_works_where_a_loop_is_already_running():
    async def pages(count):
        for page in range(count):
            yield await asyncio.sleep(0, page)

    async def notebook():
        return Pipeline("p").map(pages).map(lambda x: x + 1).map(lambda x: 2 * x).run([3], executor="inline").results

    assert asyncio.run(notebook()) == [2, 4, 6]


class Keep:
    def __call__(self, batch):
        time.sleep(0.0002 * len(batch))
        return [None] * len(batch)

    def save(self):
        time.sleep(0.02)
        return b""

    def restore(self, state): ...


def test_plan_replays_streams_and_checkpoints():
    def count(number):
        for row in range(1000):
            time.sleep(0.0002)
            yield row

    Pipeline("p").map(count).stage(Keep()).run(range(4), **INLINE)
    calls = [
        event
        for event in map(json.loads, Path("out/events.jsonl").read_text().splitlines())
        if event["event"] == "call"
    ]
    assert any(call.get("streams") for call in calls) and any(call.get("checkpoint") for call in calls)
    prediction = plan("out", cpus=8, items=40)
    for name, use in prediction.stages.items():
        recorded = sum(call["seconds"] for call in calls if call["stage"] == name)
        assert use.cores * prediction.seconds == pytest.approx(10 * recorded, rel=0.3)
    assert "one driver can keep about" in repr(prediction)


class Closing:
    def __call__(self, number):
        return asyncio.sleep(0.001, number)

    async def close(self):
        Path("closed").touch()


def test_a_stream_does_not_wait_for_a_stage_to_close():
    stream = Pipeline("p").map(Closing()).stream(itertools.count(), ordered=True, executor="inline")
    assert (list(itertools.islice(stream, 100)), Path("closed").exists()) == (list(range(100)), True)


def test_a_resumed_stream_keeps_no_file_open_for_a_result_that_waits():
    for _ in range(2):
        results = iter(Pipeline("p").map(lambda x: bytes(20_000)).stream(range(300), **INLINE))
        next(results)
        time.sleep(0.3)
        assert not [file for file in psutil.Process().open_files() if "/results/" in file.path][1:]
        assert len(list(results)) == 299


def test_a_stream_is_read_once():
    stream = Pipeline("p").map(abs).stream([1], executor="inline")
    assert list(stream) == [1]
    with pytest.raises(UsageError, match="read once"):
        list(stream)
