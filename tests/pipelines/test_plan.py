"""`plan` on made-up recordings, against arithmetic, and on a real one."""

import json
import random

import pytest

from hybrid import UsageError
from hybrid.cli.main import main
from hybrid.pipelines import Done, Failed, Many, Pipeline, Split, plan
from hybrid.pipelines.planning.service import Sample, Service


def copy(batch):
    return batch


def record(folder, pipeline, items=40, cost=None, driver=0.0, **seconds):
    """A real run's log, with the times that a test wants. `cost` may add to a call's."""
    pipeline.run(range(items), out=folder, executor="inline", cpus=2, gpus=0, quiet=True)
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    calls = sum(event["event"] == "call" and event["items"] > 0 for event in events)
    for event in events:
        event["t"] = 0
        if event["event"] == "start":
            event["executor"] = "ray"
        elif event["event"] == "call":
            event.update(overhead=0, seconds=seconds[event["stage"]] * event["items"] + (cost(event) if cost else 0))
        elif event["event"] == "driver":
            event.update(launch_seconds=0, input_seconds=0, writer_seconds=0, call_seconds=driver * calls)
    (folder / "events.jsonl").write_text("".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events))
    return folder


def stream():
    return Pipeline("p").stage(copy, "search", replicas="auto").stage(copy, "predict", gpus=1, replicas="auto")


@pytest.mark.parametrize(
    ("cpus", "gpus", "speedup", "seconds_each"), [(8, 0, 1, 30 / 8), (12, 2, 50, 20 / 12), (64, 4, 5, 2 / 4)]
)
def test_the_scarcer_hardware_sets_the_makespan(cpus, gpus, speedup, seconds_each, tmp_path):
    folder = record(tmp_path, stream(), search=20, predict=10)
    prediction = plan(folder, cpus=cpus, gpus=gpus, gpu_speedup=speedup, items=3000)
    assert prediction.seconds == pytest.approx(3000 * seconds_each, rel=0.05)
    assert prediction.cpus_per_gpu == (pytest.approx(20 / (10 / speedup) + 1) if gpus else None)
    assert prediction.stages["predict"].busy > 0.95 or cpus < 64


def test_the_driver_becomes_the_limit_on_a_large_machine(tmp_path):
    folder = record(tmp_path, Pipeline("p").stage(copy, replicas="auto", batch=1), driver=0.01, copy=1)
    prediction = plan(folder, cpus=1000, items=5000)
    assert (prediction.seconds, prediction.driver_busy) == pytest.approx((50, 1), rel=0.05)


def test_fan_out_filters_and_shared_parts_carry_over_to_more_items(tmp_path):
    pipeline = Pipeline("p").stage(lambda batch: [Many([n, -n, n]) if n % 2 else None for n in batch], "fan")
    pipeline.stage(lambda batch: [Split([abs(n), "shared"]) for n in batch], "split")
    pipeline.stage(copy, "part", cache="memory").stage(copy, "join", join="split")
    folder = record(tmp_path, pipeline, fan=1, split=1, part=1, join=1)
    assert plan(folder, cpus=1, items=400).seconds == pytest.approx(10 * (40 + 60 + 21 + 60), rel=0.01)


def test_a_key_is_warmed_once_however_many_items_have_it(tmp_path):
    pipeline = Pipeline("p").stage(copy, key=lambda number: number % 4 == 0, batch=1)
    folder = record(tmp_path, pipeline, copy=1, cost=lambda call: 100 * call["cold"] + 3 * (call["key"] == 0))
    assert plan(folder, items=1000).seconds == pytest.approx(2 * 100 + 250 * 4 + 750, rel=0.01)


class Collect:
    def setup(self, context):
        self.context, self.calls = context, 0

    def __call__(self):
        self.calls += 1
        if self.calls > 50:
            return Done()
        self.context.record(steps=100 * self.calls)
        return self.calls


@pytest.mark.parametrize(("lag", "seconds_each"), [(0, 8 / 4 + 1), (1, 8 / 4)])
def test_a_loop_divides_its_collecting_and_is_measured_in_its_own_unit(lag, seconds_each, tmp_path):
    pipeline = Pipeline("p").source(Collect(), replicas=lambda machine: 4 if machine.cpus > 2 else 1)
    pipeline.stage(copy, "learn", gpus=1).feedback("w", "learn", "collect", lag).describe(goal={"steps": 5000})
    prediction = plan(record(tmp_path, pipeline, 0, collect=8, learn=1), cpus=64, gpus=1, items=50_000)
    assert (prediction.unit, prediction.stages["collect"].replicas) == ("steps", 4)
    assert prediction.seconds == pytest.approx(500 * seconds_each, rel=0.03)


def test_a_calls_fixed_cost_is_told_from_its_items():
    rng = random.Random(0)
    sizes = [rng.randint(1, 16) for _ in range(50)]
    service = Service([Sample(size, 5 + size * rng.uniform(0.9, 1.1), 0, size, 0, None, False) for size in sizes])
    assert (service.seconds(None, 1), service.seconds(None, 256)) == pytest.approx((6, 261), rel=0.05)


def test_the_command_labels_a_prediction_of_a_real_run(ray_cluster, tmp_path, capsys):
    stream().run(range(50), out=tmp_path, quiet=True)
    stream().run(range(50), out=tmp_path, quiet=True)
    assert main(["plan", str(tmp_path), "--cpus", "64", "--gpus", "4", "--replicas", "search=3"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Prediction, not a measurement: 50 inputs on 64 cores and 4 GPUs")
    assert "search   cpu            3" in text
    assert "no faster on a GPU: give --gpu-speedup" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": {"serch": 2}}, 'no stage "serch"; did you mean "search"'),
        ({"replicas": {"search": 0}}, "give STAGE=auto"),
        ({"replicas": {"predict": 3}, "gpus": 2}, "3 GPUs, but there are 2"),
        ({"gpu_speedup": 9}, "needs --gpus"),
        ({"items": 10**9}, "at most 3,000,000"),
        ({"cpus": 0}, "--cpus 0"),
    ],
)
def test_a_wrong_flag_is_named(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        plan(record(tmp_path, stream(), search=1, predict=1), **options)


def test_a_race_an_empty_run_a_damaged_log_and_another_folder_are_refused(tmp_path):
    record(tmp_path / "race", stream().scoped(), search=1, predict=1)
    record(tmp_path / "empty", stream(), items=0)
    log = record(tmp_path / "damaged", stream(), search=1, predict=1) / "events.jsonl"
    log.write_text(log.read_text().replace('"outputs"', '"x"'))
    for name, message in {"race": "race", "empty": "no times", "damaged": "damaged", "": "no run.json"}.items():
        with pytest.raises(UsageError, match=message):
            plan(tmp_path / name)


def test_a_failed_input_does_not_hide_shared_parts_and_an_unfinished_run_needs_every_stage(tmp_path):
    pipeline = Pipeline("p").stage(lambda batch: [Split(["shared"]) if n else Failed("") for n in batch], "split")
    log = record(
        tmp_path,
        pipeline.stage(copy, "part", cache="memory").stage(copy, "join", join="split"),
        split=0,
        part=1,
        join=0,
    )
    assert plan(tmp_path, items=400).seconds == pytest.approx(10, rel=0.01)
    lines = (log / "events.jsonl").read_text().splitlines(keepends=True)
    first = next(index for index, line in enumerate(lines) if '"call","stage":"part"' in line)
    (log / "events.jsonl").write_text("".join(lines[:first]))
    with pytest.raises(UsageError, match='no item has passed "part" yet'):
        plan(tmp_path)


def test_recorded_threads_and_ceilings_hold_on_another_machine(tmp_path):
    pipeline = Pipeline("p").stage(copy, cpus=2, replicas=lambda machine: min(4, max(1, machine.cpus // 2)))
    assert plan(record(tmp_path, pipeline, copy=1), cpus=64).stages["copy"].replicas == 4
    with pytest.raises(UsageError, match="was timed with 2 threads"):
        plan(tmp_path, cpus=1)
