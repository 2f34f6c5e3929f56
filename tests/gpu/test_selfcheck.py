"""A tuned path has to prove itself, once for each device and set of versions."""

import dataclasses
import multiprocessing
import os

import numpy as np
import pytest

from hybrid.accelerators.selfcheck import SelfCheck, relative_error
from hybrid.pipelines import Context
from hybrid.sat import descent, lanes, matrix, objectives


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text("first")
    return SelfCheck("a kernel", "a card", ["numpy"], tmp_path)


def test_a_trial_is_made_again_only_for_another_device_version_or_source(check, monkeypatch):
    trials = []

    def count(check):
        assert check.passes(lambda: trials.append(1), pytest.fail, restarts=0)
        return len(trials)

    assert [count(check), count(check), count(dataclasses.replace(check, device="another"))] == [1, 1, 2]
    monkeypatch.setattr(np, "__version__", "99")
    assert [count(check), count(check)] == [3, 3]
    (check.source / "kernel.py").write_text("second")
    assert count(check) == 4


@pytest.mark.parametrize(("message", "is_kept"), [("bad PTX\nand more", True), ("RESOURCE_EXHAUSTED: 2 GiB", False)])
def test_a_failure_is_one_line_in_every_run_unless_memory_was_short(check, message, is_kept):
    def fail():
        raise RuntimeError(message)

    warnings = []
    assert [check.passes(trial, warnings.append, 0) for trial in (fail, lambda: None)] == [False, not is_kept]
    line = "the tuned path of a kernel failed on a card, so the plain one is used: RuntimeError: "
    line += message.splitlines()[0]
    assert warnings == [line] * (1 + is_kept)


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_trial_that_kills_its_worker_fails_and_one_that_was_interrupted_does_not(check, restarts):
    worker = multiprocessing.get_context("spawn").Process(target=check.passes, args=[os.abort, print, 0])
    worker.start()
    worker.join()
    warnings = []
    assert check.passes(lambda: None, warnings.append, restarts) == (not restarts)
    assert [text.rpartition(": ")[2] for text in warnings] == ["its process died"] * restarts


def test_a_cache_that_cannot_be_written_costs_only_the_trial(check, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(check.source / "kernel.py"))
    assert check.passes(lambda: None, pytest.fail, 0)


def test_a_number_that_is_not_finite_never_agrees():
    assert relative_error([[1.0], [np.nan]], [[1.0], [1.0]]) == np.inf
    assert relative_error([[3.0, 4.5]], [[3.0, 4.0]]) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("kernels", "is_faulty", "expected"),
    [("auto", False, (True, 0)), ("auto", True, (False, 1)), ("tuned", True, (True, 0)), ("plain", False, (False, 0))],
)
def test_the_gradient_lane_on_a_gpu_takes_the_path_that_it_should(
    check, monkeypatch, request, kernels, is_faulty, expected
):
    def forgets_the_overflow(sparse, *rest):
        lists = sparse.occurrences
        return matrix.spread(
            sparse._replace(occurrences=lists and lists._replace(rest=0 * lists.rest + lists.rest.max())), *rest
        )

    monkeypatch.setattr("hybrid.accelerators.environment.prepare_jax", lambda device, warn: device)
    descent.descend.clear_cache()
    if is_faulty:
        monkeypatch.setattr(objectives, "spread", forgets_the_overflow)
        request.addfinalizer(descent.descend.clear_cache)
    lane, context = lanes.Gradient(kernels=kernels), Context(device="gpu")
    lane.setup(context)
    assert (lane.tuned, len(context.effects.warnings)) == expected
