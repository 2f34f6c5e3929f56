"""Hung workers, hopeless stages, signals and full disks, on one real machine."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hybrid import HybridError, UsageError
from hybrid.cluster.requirements import Requirement
from hybrid.pipelines import Pipeline
from tests.cluster.nodes import can_hide_files
from tests.pipelines.victim import wait_until

pytestmark = pytest.mark.long


def test_a_worker_that_hangs_in_native_code_is_replaced_and_only_its_item_fails():
    def work(batch):
        return [sum(range(10**18)) if number == 2 else number for number in batch]

    run = Pipeline("p").stage(work, local=True, batch=1, retries=0).run(range(5), item_timeout=2)
    assert run.results == [0, 1, 3, 4]
    assert run.failures[0].error == "it passed the time limit of 2 s for an item"


def test_a_stage_that_fails_every_item_ends_the_run_with_the_cause_unless_some_were_done_before(tmp_path):
    def work(batch):
        return [number if number < 0 else {}["model"] for number in batch]

    pipeline = Pipeline("p").stage(work, retries=0)
    with pytest.raises(HybridError, match="its first 16 items all failed with KeyError: 'model'"):
        pipeline.run(range(10**9), executor="inline")
    pipeline.run([-1], executor="inline", out=tmp_path)
    assert pipeline.run([-1, *range(40), -2], executor="inline", out=tmp_path).results == [-1, -2]


@pytest.mark.parametrize(
    ("need", "message"), [(Path("/no/such.fasta"), "cannot read /no/such.fasta"), ("no-such", "has no program no-such")]
)
def test_a_stage_does_not_start_without_what_it_needs(need, message):
    with pytest.raises(UsageError, match=message):
        Pipeline("p").stage(sorted, needs=[Path(__file__), "sh", need]).run([1], executor="inline")


def test_another_version_of_a_needed_file_is_refused(tmp_path):
    (path := tmp_path / "db").write_text("new")
    need = Requirement.of(path, is_cluster=True)
    assert need.problem() is None
    path.write_text("older")
    assert "of 5 bytes and not 3" in need.problem()


OWN = """
import time
from hybrid.pipelines import *

class Count:
    total = 0
    def __call__(self, batch):
        time.sleep(0.02)
        self.total += len(batch)
        return [self.total] * len(batch)
    def save(self):
        time.sleep(0.5)
        return str(self.total).encode()
    def restore(self, state):
        self.total = int(state)

def counting():
    return Pipeline("p").source(lambda: 1, local=True).stage(Count(), batch=1, save_every=999)

def writing():
    return Pipeline("p").stage(lambda batch: [Artifacts({f"{n}.bin": bytes(5000)}, n) for n in batch]), range(400)
"""
HYBRID = [sys.executable, "-m", "hybrid", "run"]


def test_sigterm_for_every_process_of_a_job_still_saves_the_state(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [*HYBRID, "own.py:counting", "--out", "out"]
    with (
        (tmp_path / "totals").open("w") as totals,
        psutil.Popen(command, cwd=tmp_path, env=environment, stdout=totals) as driver,
    ):
        wait_until(lambda: driver.poll() is not None or len((tmp_path / "totals").read_text()) > 20)
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        time.sleep(0.5)
        driver.terminate()
        assert driver.wait() == 130
    assert (tmp_path / "out/state/count.bin").read_text() == (tmp_path / "totals").read_text().split()[-1]
    assert [one["deaths"] for one in json.loads((tmp_path / "out/summary.json").read_text())["stages"].values()] == [
        0,
        0,
    ]


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


@pytest.mark.parametrize("cause", ["No space left on device", "File too large"])
def test_a_full_disk_gives_one_clear_error_and_a_folder_that_resumes(cause, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "small").mkdir()
    command = [*HYBRID, "own.py:writing", "--quiet", "--executor", "inline", "--out"]
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    if cause == "File too large":
        first = subprocess.run([*command, "out"], preexec_fn=limit_file_size, **options)
    elif can_hide_files():
        script = 'mount -t tmpfs -o size=1m tmpfs small && "$@"; code=$?; cp -r small/out out; exit $code'
        small = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
        first = subprocess.run([*small, *command, "small/out"], **options)
    else:
        pytest.skip("a small disk cannot be mounted here")
    errors = [line for line in first.stderr.splitlines() if not line.startswith("warning:")]
    assert (first.returncode, len(errors)) == (1, 1), first.stderr
    assert errors[0].startswith("error: cannot write")
    assert cause in errors[0]

    second = subprocess.run([*command, "out"], check=True, **options)
    assert sorted(map(int, second.stdout.split())) == list(range(400))
    assert json.loads((tmp_path / "out/summary.json").read_text())["outcomes"]["resumed"] > 50
    assert {path.stat().st_size for path in (tmp_path / "out").glob("*.bin")} == {5000}


def test_neither_a_slow_caller_nor_inline_turns_count_against_a_time_limit():
    pipeline = Pipeline("p").stage(sorted, local=True, batch=1, retries=0, timeout=1.5)
    assert pipeline.run([0, 1], on_result=lambda one: time.sleep(0 if one.index else 2)).status == "done"
    pipeline = Pipeline("p").stage(lambda batch: time.sleep(0.1) or batch, retries=0, timeout=0.01)
    assert pipeline.run([0, 1], executor="inline").results == [0, 1]
