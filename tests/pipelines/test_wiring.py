"""Mistakes in a pipeline, and what fits on a machine. None of these starts a worker."""

import threading

import pytest

from hybrid import UsageError
from hybrid.cluster.machine import Machine, Node
from hybrid.pipelines import Pipeline, Queue
from hybrid.pipelines.scheduler.allocation import allocate

GIB = 1 << 30


def f(batch):
    return batch


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p, "has no stages"),
        (lambda p: p.stage(f).stage(f), 'two stages are called "f"'),
        (lambda p: p.stage(f, after="g"), 'no earlier stage is called "g"'),
        (lambda p: p.stage(dict), "pass an instance"),
        (lambda p: p.stage(f, "../x"), "a name may hold only"),
        (lambda p: p.stage(f, replica=2), 'did you mean "replicas"'),
        (lambda p: p.stage(f, replicas=0), "replicas must be at least 1"),
        (lambda p: p.stage(f, cpus=0.5), "whole number of threads"),
        (lambda p: p.stage(f, gpus=1.5), "gpus above 1"),
        (lambda p: p.stage(f, queue=Queue(keep="best")), "go together"),
        (lambda p: p.stage(f).stage(f, "g").stage(f, "h", after="f", join="f"), "one unbranched line"),
        (lambda p: p.stage(f).stage(f, "g", join="f", queue=Queue(keep="newest")), "cannot drop"),
        (lambda p: p.stage(f).stage(f, "g").feedback("w", "g", "f", lag=1), "must be a source"),
        (lambda p: p.source(f).stage(f, "g", replicas=2).feedback("w", "g", "f", lag=0), "in lock-step"),
        (lambda p: p.source(f), "give no items"),
        (lambda p: p.stage(lambda batch, lock=threading.Lock(): batch), "make such things in setup"),  # noqa: B008
    ],
)
def test_a_mistake_in_the_wiring_is_named(build, message):
    with pytest.raises(UsageError, match=message):
        build(Pipeline("p")).run([1], executor="inline")


def placed(pipeline, cpus=2, gpus=(0,), memory=16 * GIB):
    return allocate(pipeline.graph, Machine(cpus, tuple(Node(count, memory) for count in gpus))).stages


@pytest.mark.parametrize(
    ("options", "gpus", "message"),
    [
        ({"gpus": 1, "replicas": 3}, [2], r"3 × 1 \(f\) = 3 GPUs, but there are 2:"),
        ({"gpus": 0.6, "replicas": 3}, [2], r"3 × 0.6 \(f\) = 1.8 GPUs, but there are 2, and .* cannot span"),
        ({"gpus": 2}, [1, 1], "cannot span"),
        ({"memory": 9 * GIB, "replicas": 2}, [0], r"2 × 9 GiB \(f\) = 18 GiB of memory, but there are 16 GiB"),
        ({"memory": 20 * GIB}, [0, 0], "cannot span nodes"),
    ],
)
def test_what_can_never_fit_is_refused_with_the_arithmetic(options, gpus, message):
    with pytest.raises(UsageError, match=message):
        placed(Pipeline("p").stage(f, **options), gpus=gpus)


@pytest.mark.parametrize(
    ("options", "machine", "expected"),
    [
        ({"gpus": 1}, {"gpus": [4]}, ("gpu", 4, 4)),
        ({"gpus": 0.1}, {"gpus": [1]}, ("gpu", 10, 10)),
        ({"gpus": 0.4}, {"gpus": [1, 1]}, ("gpu", 4, 4)),
        ({"gpus": 1}, {"cpus": 8}, ("cpu", 1, 8)),
        ({"cpus": 4}, {"cpus": 64}, ("cpu", 1, 16)),
        ({"cpus": 4}, {"cpus": 1}, ("cpu", 1, 1)),
        ({"memory": 5 * GIB}, {"cpus": 64}, ("cpu", 1, 3)),
    ],
)
def test_auto_replicas_follow_the_machine(options, machine, expected):
    place = placed(Pipeline("p").stage(f, replicas="auto", **options), **machine)["f"]
    assert (place.device, place.least, place.most) == expected


@pytest.mark.parametrize(("cpus", "collectors", "threads"), [(1, 1, 1), (2, 1, 2), (16, 12, 4)])
def test_auto_sources_get_the_cores_that_fixed_stages_leave(cpus, collectors, threads):
    stages = placed(Pipeline("p").source(f, replicas="auto").stage(f, "learn", cpus=4), cpus)
    assert (stages["f"].least, stages["f"].most, stages["learn"].threads) == (collectors, collectors, threads)
