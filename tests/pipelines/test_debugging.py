"""Finding out why a pipeline of one's own does not work."""

import ctypes
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hybrid.cli.main import main
from hybrid.pipelines import Failed, HybridError, Pipeline, plan
from hybrid.runs.metrics import thinning
from tests.pipelines.test_exactly_once import INLINE, here  # noqa: F401


@pytest.fixture(params=[False, True], ids=["ray", "local"])
def local(request, ray_cluster):
    return request.param


def test_a_replicas_output_is_kept_with_its_programs_and_a_crash_gives_its_signal_and_stack(local):
    def touch_nothing(number):
        print("from Python", number)
        subprocess.run(["sh", "-c", f"echo from a program {number} >&2"], check=True)
        return ctypes.string_at(0) if number else number

    (failure,) = Pipeline("p").map(touch_nothing, "s", batch=1, retries=0, local=local).run([0, 1], out="out").failures
    assert "segmentation fault" in failure.error.lower()
    assert "in touch_nothing" in failure.traceback
    log = Path("out/logs/s-0.log").read_text()
    assert log.startswith("from Python 0\nfrom a program 0\nfrom Python 1\nfrom a program 1\nFatal Python error")


@pytest.mark.long
def test_a_hang_gives_its_stack(local):
    def wait_for_ever(number):
        time.sleep(600)

    (failure,) = Pipeline("p").map(wait_for_ever, timeout=2, retries=0, local=local).run([0]).failures
    assert ("time limit" in failure.error, "in wait_for_ever" in failure.traceback) == (True, True)


def test_max_failures_stops_a_run_that_has_broken_and_it_resumes():
    pipeline = Pipeline("p").map(lambda x: x if x < 50 else Failed("the server is down"), batch=1)
    with pytest.raises(HybridError, match="--max-failures 3"):
        pipeline.run(range(100_000), max_failures=3, **INLINE)
    assert json.loads(Path("out/summary.json").read_text())["outcomes"]["failed"] < 10
    run = pipeline.run(range(100_000), limit=50, **INLINE)
    assert (run.status, run.summary["outcomes"]["resumed"], len(run.outcomes)) == ("done", 50, 50)


ONE = """
from hybrid.pipelines import Pipeline

def odd(x):
    return {"x": float("nan") if x else -float("inf"), (1, 2): x}

def build():
    return Pipeline("one").map(odd), range(5)
"""


def test_a_file_stands_for_its_one_pipeline_and_prints_valid_json(capsys):
    Path("lone.py").write_text(ONE)
    assert main(["run", "lone.py", "--limit", "2", "--executor", "inline"]) == 0
    assert capsys.readouterr().out == '{"x": null, "(1, 2)": 0}\n{"x": null, "(1, 2)": 1}\n'
    Path("pair.py").write_text(f"{ONE}\ndef other():\n    return Pipeline('other').map(odd), []")
    assert main(["run", "pair.py"]) == 2
    assert "choose one: pair.py:build, pair.py:other" in capsys.readouterr().err
    assert main(["run", "pair.py:other"]) == 0
    assert "warning: the run was given no inputs" in capsys.readouterr().err


NESTED = """
from hybrid.pipelines import Pipeline, UsageError

inner = Pipeline("inner").map(abs)

def look(outcome):
    print(inner.run([-1], executor="inline").results)
    try:
        inner.run([-1])
    except UsageError as error:
        print(error)

Pipeline("outer").map(abs).run([1], on_result=look)
"""


@pytest.mark.long
def test_a_second_run_on_a_private_ray_is_refused():
    printed = subprocess.check_output([sys.executable, "-c", NESTED], text=True)
    assert printed.startswith('[1]\npipeline "inner" cannot start while another run is using Ray')


def test_the_event_log_is_bounded_and_plan_still_sees_all_the_work(monkeypatch):
    monkeypatch.setattr(thinning, "STRETCH", 50)
    Pipeline("p").map(abs, batch=1).run(range(3000), **INLINE)
    assert Path("out/events.jsonl").read_text().count('"event":"call"') < 320
    assert plan("out").items == pytest.approx(3000, abs=32)
    assert main(["report", "out"]) == 0
