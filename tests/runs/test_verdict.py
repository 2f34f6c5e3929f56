import json
import time

import pytest

from hybrid.pipelines import Done, Pipeline, Stop
from hybrid.runs.metrics.bottleneck import judge

GPU = {"wants_gpu": True, "device": "gpu", "replicas": "auto"}
NO_GPU = {"wants_gpu": True}


@pytest.mark.long
def test_a_real_stream_blames_its_slow_stage_in_the_terminal_the_summary_and_the_report(tmp_path, capsys):
    began = time.time()

    def slow(batch):
        # However long start-up took, it is the smaller part of the run.
        time.sleep(2 * (time.time() - began) + 0.5 if batch == [0] else 0)
        return batch

    pipeline = Pipeline("p").stage(lambda batch: batch, "quick", local=True).stage(slow, local=True, batch=1)
    pipeline.describe(advice={"slow": "a smaller --size"}).run(range(4), out=tmp_path, cpus=8)
    verdict = json.loads((tmp_path / "summary.json").read_text())["verdict"]
    assert (verdict["bottleneck"], verdict["accelerator_wait_seconds"]) == ("slow", None)
    assert verdict["text"].endswith("Try more replicas of slow, as cores were free, or a smaller --size.")
    assert verdict["text"] in capsys.readouterr().err
    assert "The bottleneck was slow" in (tmp_path / "report.html").read_text()


def test_a_real_race_names_its_winner_and_no_bottleneck():
    pipeline = Pipeline("p").scoped().source(lambda: Done(), "tortoise", local=True)
    verdict = pipeline.source(lambda: Stop(1), "hare", local=True).run([0]).summary["verdict"]
    assert verdict["text"].startswith("The hare lane answered first")
    assert verdict["bottleneck"] is None


def test_a_starved_gpu_points_at_the_cores_that_feed_it(script):
    run = script({"search": {}, "predict": GPU}, gpus=2, advice={"search": "--search mmseqs2"})
    run.up("search", replicas=8, busy=790).up("predict", replicas=2, busy=50, starved=150).count(101)
    verdict = judge(run.history)
    assert (verdict.bottleneck, verdict.accelerator_wait_seconds) == ("search", 75)
    assert verdict.text == (
        "The bottleneck was search, with 100% of the work on the 8 cores; each of the 2 GPUs waited 75 s (75%) for "
        "input. Try more cores (--cpus, or a cluster with --address), or --search mmseqs2."
    )


def test_a_full_gpu_is_the_bottleneck_even_when_the_cores_are_nearly_full(script):
    run = script({"search": {}, "predict": GPU}, gpus=1)
    run.up("search", replicas=8, busy=640, blocked=160).up("predict", busy=100).count(101)
    run.log(101, "gpu", gpu="GPU 0", samples=[[50, 40, 1.0], [51, 60, 1.0]])
    assert judge(run.history).text == (
        "The bottleneck was predict, busy 100% of the time; the GPU never waited, at 50% utilisation. "
        "Try more GPUs (--gpus)."
    )


def test_on_shared_cores_the_stage_with_most_core_time_is_blamed_though_another_is_busier(script):
    run = script({"read": {}, "predict": NO_GPU}, cpus=2)
    run.up("read", busy=80, waiting=20).up("predict", replicas=2, busy=120, waiting=80).count(101)
    assert judge(run.history).text == (
        "The bottleneck was predict, with 60% of the work on the 2 cores; it had no GPU, and waited 40 s (40%) for "
        "its turn. Try a GPU."
    )


@pytest.mark.parametrize(("advice", "remedy"), [({}, "a larger lag"), ({"collect": "--algo appo"}, "--algo appo.")])
def test_stages_in_lock_step_are_told_to_overlap(script, advice, remedy):
    run = script({"collect": {"source": True}, "learn": GPU}, gpus=1, lag=0, advice=advice)
    run.up("collect", replicas=8, busy=384, blocked=416).up("learn", busy=45, starved=55).count(101)
    verdict = judge(run.history)
    assert verdict.bottleneck == "collect"
    assert f"the GPU waited 55 s (55%) for input. Try {remedy}" in verdict.text


@pytest.mark.parametrize(("joined", "remedy"), [(4, "--executor inline saves the 4.0 s"), (1, "a (loading a model)")])
def test_a_run_that_was_mostly_start_up_names_no_bottleneck(script, joined, remedy):
    run = script({"a": {}}, setup={"a": "loading a model"}).log(joined, "joined").up("a", at=6, busy=1).count(7)
    verdict = judge(run.history)
    assert verdict.bottleneck is None
    assert verdict.text.startswith("Start-up took 6.0 s of the 7.0 s.")
    assert remedy in verdict.text


def test_inline_is_not_advised_where_the_work_would_take_longer_than_ray_did(script):
    run = script({"a": {}}).log(4, "joined").up("a", at=6, replicas=8, busy=30).count(10)
    assert judge(run.history).text.startswith("Start-up took 6.0 s of the 10 s. The last to be ready")


def test_a_gang_is_as_busy_as_each_of_its_members(script):
    run = script({"learn": GPU | {"members": 4}}, gpus=4).up("learn", busy=240, starved=160)
    run.counts["learn"]["replicas"] = 4
    assert "busy 60% of the time; each of the 4 GPUs waited 40 s (40%)" in judge(run.count(101).history).text


def test_inline_the_gpu_waits_only_while_no_replica_is_in_a_call(script):
    run = script({"search": {}, "predict": GPU}, gpus=1, executor="inline")
    run.up("search", busy=20, blocked=80).up("predict", replicas=2, busy=80, starved=120).count(101)
    assert judge(run.history).text == (
        "The bottleneck was predict, with 80% of the work; the GPU waited 20 s (20%) for its turn. "
        "Try --executor ray (stages side by side)."
    )


def test_a_late_stage_is_no_excuse_when_another_worked_all_along(script):
    run = script({"a": {}, "b": {}}).up("a", busy=99).up("b", at=70, busy=1, starved=29).count(100)
    assert judge(run.history).bottleneck == "a"


def test_time_that_went_between_calls_is_blamed_on_no_stage(script):
    verdict = judge(script({"a": {}}).up("a", busy=10, starved=1).count(101).history)
    assert verdict.bottleneck is None
    assert "the busiest, a, worked 10% of the time" in verdict.text


def test_a_winning_lane_that_queued_for_cores_gets_its_flag(script):
    run = script({"x": {"source": True}, "y": {"source": True}}, cpus=1, scoped=True, advice={"y": "--lanes y"})
    run.up("x", busy=75).up("y", busy=25, waiting=75)
    for stage in "yyx":
        run.log(50, "scope", status="done", stage=stage)
    assert judge(run.count(101, done=3, timeout=1).history).text == (
        "Of the inputs, y answered 2, x answered 1 and 1 ran out of time. "
        "The y lane spent 75% of the time waiting for a core: try more cores (--cpus), or --lanes y."
    )
