"""Ordinary stages lose nothing and double nothing."""

import datetime
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import types
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hybrid.pipelines import Artifacts, Failed, HybridError, Many, Pipeline, Split, UsageError
from hybrid.pipelines.scheduler import joins
from hybrid.runs import journal

INLINE = {"executor": "inline", "out": "out"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["inline", "ray"])
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


def test_two_inputs_with_one_artifact_name_are_both_named_and_the_first_file_stays():
    pipeline = Pipeline("p").map(lambda name: Artifacts({"001.txt": name, "same.txt": "equal"}))
    for _ in range(3):
        (failure,) = pipeline.run(["cat", "dog"], **INLINE).failures
        assert 'cat and dog both return the artifact "001.txt"' in failure.error
        assert Path("out/001.txt").read_text() == "cat"


class Buffered:
    def __init__(self, path, stop_at=None):
        self.path, self.stop_at, self.rows = Path(path).absolute(), stop_at, []

    def __call__(self, row):
        self.rows.append(row)
        if len(self.rows) == 300:
            self.close()
        if row == self.stop_at:
            os.kill(os.getpid(), signal.SIGINT)

    def close(self):
        with self.path.open("a") as file:
            file.writelines(f"{row}\n" for row in self.rows)
        self.rows = []


def test_a_stage_that_buffers_is_closed_before_its_inputs_count_as_done(executor):
    def written():
        return sorted(map(int, Path("rows").read_text().split()))

    def check(outcome):
        assert outcome.resumed or seen or written() == list(range(1000))
        seen.append(outcome.index)

    for _ in range(2):
        seen = []
        pipeline = Pipeline("p").map(Buffered("rows"), replicas=2 if executor == "ray" else 1)
        pipeline.run(range(1000), out="out", executor=executor, on_result=check)
        assert (written(), len(seen)) == (list(range(1000)), 1000)


def test_a_stage_that_buffers_is_closed_at_an_interrupt_and_goes_on_from_there():
    with pytest.raises(KeyboardInterrupt):
        Pipeline("p", settings=1).map(Buffered("rows", stop_at=450), batch=10).run(range(1000), **INLINE)
    assert 450 < len(Path("rows").read_text().split()) < 1000
    Pipeline("p", settings=1).map(Buffered("rows")).run(range(1000), **INLINE)
    assert sorted(map(int, Path("rows").read_text().split())) == list(range(1000))


COUNT = """
import json, os, sys, time
from hybrid.pipelines import Many, Pipeline

class Count:
    def setup(self, context):
        self.seen = []
    def __call__(self, rows):
        time.sleep(0.0003 * len(rows))
        self.seen += rows
        if 2250 in rows and len(sys.argv) > 1:
            os.kill(os.getpid(), int(sys.argv[1]))
        return [None] * len(rows)
    def save(self):
        return json.dumps(self.seen).encode()
    def restore(self, state):
        self.seen = json.loads(state)

pipeline = Pipeline("p", settings=1).map(lambda file: Many(range(500 * file, 500 * file + 500)))
pipeline.stage(Count(), batch=60)
print(pipeline.run(range(8), out="out", executor="inline").summary["outcomes"]["resumed"])
"""


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_state_counts_each_row_once_across_a_stop_in_the_middle_of_an_input(number):
    Path("count.py").write_text(COUNT)
    assert subprocess.run([sys.executable, "count.py", str(int(number))], capture_output=True).returncode
    assert 0 < int(subprocess.check_output([sys.executable, "count.py"])) < 8
    assert sorted(json.loads(Path("out/state/count.bin").read_text())) == list(range(4000))


class Sum:
    total = saves = 0

    def __call__(self, numbers):
        for number in numbers:
            self.total += 1 / (number != 13) and number
        return numbers

    def save(self):
        self.saves += 1
        return f"{self.total} {self.saves}".encode()

    def restore(self, state):
        self.total, self.saves = map(int, state.split())


@pytest.mark.long
def test_a_batch_that_raises_half_way_leaves_no_trace_in_the_state(executor):
    run = Pipeline("p").stage(Sum(), batch=8, retries=1).run(range(20), out="out", executor=executor)
    assert [failure.index for failure in run.failures] == [13]
    assert int(Path("out/state/sum.bin").read_text().split()[0]) == sum(range(20)) - 13


def test_an_input_that_fails_after_a_state_has_counted_it_is_not_counted_again():
    pipeline = Pipeline("p").stage(Sum()).map(lambda number: Failed("refused") if number == 2 else number)
    for _ in range(2):
        (failure,) = pipeline.run([1, 2, 3], **INLINE).failures
        assert ("refused" in failure.error, Path("out/state/sum.bin").read_text().split()[0]) == (True, "6")
    assert "a saved state already includes it" in failure.error


def test_save_every_holds_for_a_stage_that_inputs_feed():
    Pipeline("p").stage(Sum(), batch=1, save_every=600).run(range(12), **INLINE)
    assert Path("out/state/sum.bin").read_text() == "66 1"


def test_a_commit_that_a_crash_cut_short_is_finished_by_the_next_run(monkeypatch):
    def crash(folder, moves):
        raise HybridError("the power failed")

    with monkeypatch.context() as patch, pytest.raises(HybridError, match="power"):
        patch.setattr(journal, "_publish", crash)
        Pipeline("p").stage(Sum()).run([1, 2], **INLINE)
    assert not Path("out/state").exists()
    run = Pipeline("p").stage(Sum()).run([1, 2, 3], **INLINE)
    assert [outcome.resumed for outcome in run.outcomes] == [True, True, False]
    assert Path("out/state/sum.bin").read_text().split()[0] == "6"


@pytest.mark.parametrize(("cache", "draws"), [(False, 5), (True, 1), ("memory", 1)])
def test_equal_parts_are_drawn_apart_unless_the_stage_has_a_cache(cache, draws):
    pipeline = Pipeline("p").map(lambda x: Split([x] * 5), "split").map(lambda x: os.urandom(8), "draw", cache=cache)
    assert pipeline.map(lambda joined: len(set(joined.parts)), join="split").run([0], **INLINE).results == [draws]


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, batch):
        return [Artifacts({f"{x}.txt": "kept"}, Many([np.full(9000, x * self.factor), "word"])) for x in batch]


@pytest.mark.long
def test_a_cached_stage_is_not_started_after_an_edit_of_a_later_one(executor):
    def run(first, last, items=(1, 2), **options):
        pipeline = Pipeline("p").stage(Scale(first), cache=True).map(lambda value: [value[0], last])
        run = pipeline.run(items, out="out", executor=executor, **options)
        stage = run.summary["stages"]["scale"]
        return [first for first, _ in run.results[::2]], stage["items"], stage["replicas"]

    assert run(10, "a") == ([10, 20], 2, 1)
    Path("out/1.txt").unlink()
    assert (run(10, "b"), Path("out/1.txt").read_text()) == (([10, 20], 0, 0), "kept")
    assert run(10, "c", (1, 2, 3)) == ([10, 20, 30], 1, 1)
    assert run(7, "c") == ([7, 14], 2, 1)
    assert run(7, "c", seed=1)[1] == run(7, "c", force=True)[1] == 2


def test_a_cached_part_is_not_computed_again_in_the_same_run(monkeypatch):
    monkeypatch.setattr(joins, "_REMEMBERED_BYTES", 0)
    pipeline = Pipeline("p", window=1).map(lambda word: Split(word), "spell").map(str.upper, "costly", cache=True)
    run = pipeline.map(lambda joined: "".join(joined.parts), join="spell").run(["ab", "bc", "ca"], **INLINE)
    assert (run.results, run.summary["stages"]["costly"]["items"]) == (["AB", "BC", "CA"], 3)


def test_a_cache_sees_the_file_that_an_item_names():
    for text in ("old", "new"):
        Path("a.txt").write_text(text)
        assert Pipeline("p").map(lambda name: Path(name).read_text(), cache=True).run(["a.txt"], **INLINE).results == [
            text
        ]


def test_a_cache_is_refused_where_results_depend_on_more_than_the_item():
    with pytest.raises(UsageError, match="cannot have a cache"):
        Pipeline("p").stage(Sum(), cache=True)
    with pytest.raises(UsageError, match="is for the parts of a join"):
        Pipeline("p").map(str, cache="memory").run([1], **INLINE)


def test_the_rows_of_a_tensor_are_compact_and_resume():
    import torch

    def embed(batch):
        return list(torch.arange(len(batch) * 768.0).reshape(-1, 768).to(torch.bfloat16))

    first, again = (Pipeline("p").stage(embed, batch=64, wait=1).run(range(64), **INLINE) for _ in range(2))
    assert {row.untyped_storage().nbytes() for row in (*first.results, *again.results)} == {768 * 2}
    assert again.summary["outcomes"]["resumed"] == 64
    assert torch.equal(torch.stack(again.results), torch.stack(embed(range(64))))


def test_frames_dates_and_large_results_resume_and_stay_out_of_the_ledger():
    frame = pd.DataFrame({"a": [1.5, None], "b": ["x", "y"], "c": pd.to_datetime(["2020-01-01", None])}, index=[5, 7])
    moment = datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    values = [frame, frame["a"], moment, datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3), np.arange(500_000)]
    for _ in range(2):
        run = Pipeline("p", settings=1).map(values.__getitem__).run(range(len(values)), **INLINE)
    assert all(outcome.resumed for outcome in run.outcomes)
    pd.testing.assert_frame_equal(run.results[0], frame)
    pd.testing.assert_series_equal(run.results[1], frame["a"])
    assert list(map(repr, run.results[2:5])) == list(map(repr, values[2:5]))
    assert np.array_equal(run.results[5], values[5])
    assert Path("out/ledger.jsonl").stat().st_size < 20_000


def test_a_call_with_a_fixed_cost_gets_larger_batches():
    def fixed(batch):
        time.sleep(0.06 + 0.0002 * len(batch))
        return batch

    assert Pipeline("p").stage(fixed).run(range(200), executor="inline").summary["stages"]["fixed"]["calls"] < 15


def test_a_batch_that_small_items_have_grown_is_bounded_by_bytes_when_large_ones_come(monkeypatch):
    # Every call lasts 0.1 ms by the worker's clock, so that the batch grows however busy the machine is.
    clock = types.SimpleNamespace(perf_counter=itertools.count(0, 1e-4).__next__, monotonic=time.monotonic)
    monkeypatch.setattr("hybrid.pipelines.worker.runner.time", clock)

    def load(sizes):
        return [np.ones(size, "u1") for size in sizes]

    run = Pipeline("p").stage(load).map(len).run([100] * 4000 + [1 << 20] * 200, **INLINE)
    calls = [
        event
        for event in map(json.loads, Path("out/events.jsonl").read_text().splitlines())
        if event["event"] == "call"
    ]
    assert (len(run.results), max(call["items"] for call in calls) > 200) == (4200, True)
    assert max(call["bytes"] for call in calls) < 25 << 20
