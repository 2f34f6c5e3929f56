"""Each concept of the engine through the real drivers: inline, and on Ray."""

import json
import os
import sys
import threading
import time
import types
from dataclasses import dataclass

import numpy as np
import pytest

from hybrid import HybridError, UsageError
from hybrid.pipelines import INPUT, Artifacts, Context, Done, Failed, Input, Many, Pipeline, Queue, Split, Stop


@pytest.fixture(params=["inline", "ray"])
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


def each(function):
    return lambda batch: [function(item) for item in batch]


class Aware:
    def setup(self, context):
        self.context = context


def test_items_are_filtered_fanned_out_failed_and_recorded(executor, tmp_path, capfd):
    def judge(number):
        if number == 3:
            print("about to fail")
            raise KeyError("three")
        special = {1: None, 2: Many([np.arange(5000), np.arange(2)]), 4: Failed("four"), 5: threading.Lock()}
        return special.get(number, np.array([number]))

    def total(array):
        assert not array.flags.writeable
        return Artifacts({f"sums/{array.sum()}.txt": "é"}, int(array.sum()))

    pipeline = Pipeline("p").stage(each(judge), "judge", gpus=1).stage(each(total), "total")
    run = pipeline.run(range(300), out=tmp_path, executor=executor, gpus=0)

    assert run.results == [0, 4999 * 5000 // 2, 1, *range(6, 300)]
    assert [(one.index, one.stage) for one in run.failures] == [(3, "judge"), (4, "judge"), (5, "judge")]
    assert [one.error[:20] for one in run.failures] == ["KeyError: 'three'", "four", "a lock cannot be sen"]
    assert (tmp_path / "sums/299.txt").read_text() == "é"
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert any('raise KeyError("three")' in event.get("traceback", "") for event in events)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], summary["pipeline"], summary["status"]) == (1, "p", "partial")
    stage = summary["stages"]["judge"]
    assert (stage["device"], stage["replicas"], stage["items"], stage["failed"]) == ("cpu", 1, 297, 3)
    assert stage["calls"] < 100
    assert {"busy_seconds", "starved_seconds", "blocked_seconds"} < stage.keys()
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "about to fail" in printed.err
    assert printed.err.count("judge will run on CPU cores") == 1


def test_a_join_gathers_parts_in_order_across_local_and_remote_stages(executor, tmp_path):
    def expand(letter):
        with (tmp_path / "computed").open("a") as file:
            file.write(letter)
        return Failed("no x") if letter == "x" else np.full(200_000, ord(letter), np.uint8)

    def merge(batch):
        assert len({len(joined.whole) for joined in batch}) == 1
        return [joined.whole + "=" + "".join(chr(part[-1]) for part in joined.parts) for joined in batch]

    pipeline = Pipeline("p").stage(each(lambda word: Split(word, word.upper())), "letters", local=True)
    pipeline.stage(each(expand), "expand", cache="memory").stage(merge, join="letters", key=len, local=True)
    run = pipeline.run(["abba", "cab", "", "axe", "be"], executor=executor)
    assert run.results == ["ABBA=abba", "CAB=cab", "=", "BE=be"]
    assert [(one.name, one.error) for one in run.failures] == [("axe", "no x")]
    assert sorted((tmp_path / "computed").read_text()) == list("abcex")


class Collect(Aware):
    buffer = np.zeros(1000)

    def __call__(self):
        self.buffer[:2] = self.context.replica, self.context.latest("weights")[0]
        return self.buffer


class Learn(Aware):
    def __init__(self):
        self.weights = np.zeros(1000)

    def setup(self, context):
        super().setup(context)
        context.publish("weights", self.weights)

    def __call__(self, batch):
        if self.weights[0] == self.context.shared:
            return [Stop()] * len(batch)
        self.weights += 1
        self.context.publish("weights", self.weights)
        return [(int(one[0]), int(one[1])) for one in batch]

    def save(self):
        return Artifacts({"steps.txt": str(self.weights[0])}, self.weights.tobytes())

    def restore(self, state):
        self.weights[:] = np.frombuffer(state)


@pytest.mark.long
def test_lock_step_feedback_gives_each_round_the_newest_weights_and_resumes_from_state(executor, tmp_path):
    pipeline = Pipeline("p", settings="fixed").source(Collect(), replicas=2).stage(Learn(), save_every=60)
    pipeline.feedback("weights", "learn", "collect", lag=0)
    run = pipeline.run(shared=4, out=tmp_path, executor=executor)
    assert run.results == [(replica, step) for step in range(4) for replica in range(2)]
    assert (run.status, (tmp_path / "steps.txt").read_text()) == ("done", "4.0")
    assert pipeline.run(shared=5, out=tmp_path, executor="inline").results == [(0, 4), (1, 4)]


class Guess(Aware):
    def __call__(self):
        self.context.state["guess"] = self.context.state.get("guess", -1) + 1
        return self.context.state["guess"] if self.context.state["guess"] < 50 else Done()


class Check(Aware):
    def __call__(self, batch):
        return [Stop(guess) if guess * guess == self.context.shared else None for guess in batch]


def test_each_scope_has_its_own_shared_value_state_and_stop(executor):
    pipeline = Pipeline("roots").scoped(at_once=2).source(Guess()).stage(Check(), queue=Queue(items=4))
    outcomes = pipeline.run([49, 2, 9, 0], executor=executor).outcomes
    assert [(one.values, one.stage) for one in outcomes] == [
        ((7,), "check"),
        ((), None),
        ((3,), "check"),
        ((0,), "check"),
    ]


class Solver(Aware):
    def __call__(self):
        if self.context.shared == "hard":
            (self.folder / "pid").write_text(str(os.getpid()))
            sum(range(10**18))  # Never lets another thread run, like a native solver.
        return Stop((self.context.shared, self.context.restarts))


@pytest.mark.long
@pytest.mark.parametrize("local", [True, False])
def test_a_replica_stuck_in_native_code_is_replaced_when_its_scope_closes(local, ray_cluster, tmp_path):
    class Watch(Aware):
        def __call__(self):
            time.sleep(0.01)
            return Stop() if self.context.shared == "hard" and (tmp_path / "pid").exists() else None

    solver = Solver()
    solver.folder = tmp_path
    pipeline = Pipeline("p").scoped().source(solver, local=local, grace=0).source(Watch(), local=True, cpus=0, grace=60)
    assert pipeline.run(["easy", "hard", "next"]).results == [("easy", 0), ("next", 1)]


@pytest.mark.long
@pytest.mark.parametrize("local", [True, False])
def test_a_dead_worker_is_replaced_and_only_the_item_that_kills_it_fails(local, ray_cluster):
    def work(number):
        return os._exit(9) if number == 2 else number

    run = Pipeline("p").stage(each(work), "work", local=local, retries=0, batch=2).run(range(6))
    assert run.results == [0, 1, 3, 4, 5]
    assert run.failures[0].error == ("its worker died with exit code 9" if local else "its worker died")


class Total(Aware):
    total = 0

    def __call__(self, batch):
        if batch == [3] and not self.context.restarts:
            os._exit(1)
        self.total += batch[0]
        return [self.total]

    def save(self):
        return str(self.total).encode()

    def restore(self, state):
        self.total = int(state)


def test_a_replacement_worker_gets_the_saved_state():
    assert Pipeline("p").stage(Total(), batch=1, local=True).run(range(6)).results == [0, 1, 3, 6, 10, 15]


def test_a_worker_has_its_thread_limit_and_sees_no_gpu(ray_cluster):
    def look(_):
        return [os.environ[name] for name in ("OMP_NUM_THREADS", "PJRT_NPROC", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")]

    pipeline = Pipeline("p").stage(each(look), "a", cpus=3).stage(each(look), "b", after=INPUT, cpus=3, local=True)
    assert pipeline.run([0], cpus=4).results == [["3", "3", "", "cpu"]] * 2


class Broken:
    def __init__(self, error):
        self.error = error

    def setup(self, context):
        raise self.error

    def __call__(self, batch):
        return batch


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError("no model"), HybridError), (UsageError("no model"), UsageError)]
)
def test_a_stage_that_cannot_start_ends_the_run_with_its_cause(error, raised, tmp_path):
    with pytest.raises(raised, match="no model"):
        Pipeline("p").stage(Broken(error)).run([1], executor="inline", out=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_an_optional_stage_that_cannot_start_is_left_out(capfd):
    pipeline = Pipeline("p").stage(Broken(OSError("no model")), optional=True).stage(each(abs), "abs", after=INPUT)
    run = pipeline.run([-1, -2], executor="inline")
    assert (run.status, run.results) == ("done", [1, 2])
    assert "no model" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda batch: None, "must return a list"),
        (lambda batch: [1, 2], "gave 2 for 1"),
        (lambda batch: [Split([1])], "a later stage joins it"),
        (lambda batch: [Done()], "only a source"),
        (lambda batch: [Artifacts({"../escape": ""})], "inside the run folder"),
        (lambda batch: [Artifacts({"/tmp/escape": ""})], "inside the run folder"),
        (lambda batch: [Artifacts({"./ledger.jsonl": ""})], "run folder's own"),
        (lambda batch: [Artifacts({"a": 1})], "bytes or text"),
    ],
)
def test_a_wrong_result_fails_its_item_and_says_why(stage, message, tmp_path):
    run = Pipeline("p").stage(stage).run([0], executor="inline", out=tmp_path)
    assert run.status == "failed"
    assert message in run.failures[0].error


def test_an_input_that_cannot_be_loaded_keyed_or_sent_fails_alone():
    def unreadable():
        raise UsageError("a.txt, line 2: bad")

    items = [Input(load=unreadable, id="a", name="a.txt"), threading.Lock(), 7, Input(load=lambda: "ok")]
    run = Pipeline("p").stage(each(str.upper), "upper", key=len).run(items, executor="inline")
    assert run.results == ["OK"]
    assert [one.name for one in run.failures] == ["a.txt", "item 1", "item 2"]


def test_an_input_that_raises_midway_keeps_the_work_before_it():
    def items():
        yield from range(3)
        raise OSError("disk")

    seen = []
    with pytest.raises(OSError, match="disk"):
        Pipeline("p").stage(each(str), "text").run(items(), executor="inline", on_result=seen.append)
    assert [one.values for one in seen] == [("0",), ("1",), ("2",)]


def test_endless_input_is_read_only_as_far_as_the_queues_allow():
    read = []

    def items():
        while True:
            read.append(len(read))
            yield read[-1]

    pipeline = Pipeline("p").stage(each(lambda x: Stop(x) if x == 20 else None), "s", batch=1, queue=Queue(items=5))
    assert pipeline.run(items(), executor="inline").results == [20]
    assert len(read) <= 26


def test_a_time_limit_with_inputs_left_makes_the_run_partial():
    run = Pipeline("p").stage(each(time.sleep), "sleep", local=True).run([1000], time_limit=0.2)
    assert (run.status, run.outcomes[0].status) == ("partial", "timeout")


def test_a_stage_can_be_tested_with_no_engine():
    @dataclass
    class Scale(Aware):
        def __call__(self, batch):
            self.context.record(seen=len(batch))
            return [item * self.context.latest("factor") for item in batch]

    stage, context = Scale(), Context(feedback={"factor": (1, 3)})
    stage.setup(context)
    assert (stage([1, 2]), context.effects.figures) == ([3, 6], [{"seen": 2}])


@pytest.mark.parametrize("local", [False, True])
def test_a_notebooks_classes_follow_its_variables_from_one_run_to_the_next(local, monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cell = """
import dataclasses, enum
Kind = enum.Enum("Kind", "ONE")
@dataclasses.dataclass(frozen=True)
class Row:
    x: int
    def scaled(self):
        return self.x * FACTOR
class Scale:
    def __call__(self, batch):
        return [(Row(row.scaled() + FACTOR), Kind.ONE) for row in batch]
"""
    exec(cell, vars(notebook))
    for notebook.FACTOR, expected in ((2, 22), (3, 33)):
        pipeline = Pipeline("p").stage(notebook.Scale(), local=local, key=lambda row: row)
        assert pipeline.run([notebook.Row(10)], executor="inline").results == [
            (notebook.Row(expected), notebook.Kind.ONE)
        ]


def test_a_stop_holds_even_if_its_own_input_has_failed_meanwhile():
    def judge(word):
        return {"bad": Failed("bad"), "stop": Stop("found")}.get(word, word)

    pipeline = Pipeline("p").stage(each(lambda n: Many(["bad", "stop"] if n == 1 else ["ok"])), "fan")
    run = pipeline.stage(each(judge), "judge", batch=3).run(range(9), executor="inline")
    assert "found" in run.results
    assert all(one.values for one in run.outcomes if one.status == "done")


def test_state_is_saved_when_the_callers_own_function_raises(tmp_path):
    def on_result(outcome):
        if outcome.values == ((0, 20),):
            raise OSError("full")

    pipeline = Pipeline("p").source(Collect()).stage(Learn(), save_every=600).feedback("weights", "learn", "collect", 0)
    with pytest.raises(OSError, match="full"):
        pipeline.run(shared=99, out=tmp_path, executor="inline", on_result=on_result)
    assert float((tmp_path / "steps.txt").read_text()) >= 21
