import re
import shlex
import shutil
import subprocess
import sys
import time

import pytest
from rich.cells import cell_len

from hybrid.runs.progress.status import Gauge, progress_line
from hybrid.runs.progress.terminal import render

# Each item waits for a file, so the test decides when the run moves on.
PROGRAM = """
import os, time
from hybrid.pipelines import Pipeline

class Gate:
    def setup(self, context):
        self.context = context
    def __call__(self, batch):
        while not os.path.exists(f"go{batch[0]}"):
            time.sleep(0.02)
        self.context.record(note="[bold]x[/bold] \\x1b[2J")
        return [f"result {batch[0]}"]

def build():
    return Pipeline("gated").stage(Gate(), batch=1, local=True).describe(unit="things"), [0, 1, 2]
"""
COMMAND = [sys.executable, "-m", "hybrid", "run", "own.py:build", "--out", "out"]


def read(run, now):
    return Gauge("p", run.history).read(now)


def test_the_estimate_ignores_start_up_and_resumed_inputs(script):
    status = read(script({"a": {}}, total=100).up("a", at=10).count(30, done=60, resumed=50), 30)
    assert (status.count, status.fraction, status.left) == ("60 of 100 inputs", 0.6, "about 80 s left")


@pytest.mark.parametrize(("seconds", "left"), [(None, "about 60 s left"), (50, "at most 30 s left")])
def test_a_resumed_budget_is_estimated_from_this_runs_steps_or_ends_at_the_time_limit(script, seconds, left):
    run = script({"a": {}}, goal={"steps": 1000}, seconds=seconds).up("a", at=10)
    run.log(20, "figures", stage="a", figures={"steps": 300}).log(30, "figures", stage="a", figures={"steps": 400})
    status = read(run.count(30), 30)
    assert (status.count, status.left) == ("400 of 1,000 steps", left)


def test_a_race_shows_its_time_limit_and_the_lowest_figure_of_the_present_scope(script):
    run = script({"a": {}}, scoped=True, limit=60, total=1, lowest=["left_over"]).up("a")
    for value in (9, 3, 7):
        run.log(2, "figures", stage="a", figures={"left_over": value})
    status = read(run, 15)
    assert (status.left, status.fraction, status.figures) == ("at most 45 s left", 0.25, "left over 3")
    run.log(16, "scope", status="done", stage="a").log(17, "figures", stage="a", figures={"left_over": 8})
    assert read(run, 18).figures == "left over 8"


def test_a_stage_says_what_it_is_waiting_for(script):
    run = script({"a": {"wants_gpu": True}}, setup={"a": "loading the model"}).log(0, "launch", stage="a", replica=0)
    assert progress_line(read(run, 1)) == "[   1 s] a: starting Ray"
    assert progress_line(read(run.log(4, "joined"), 5)) == "[   5 s] a: loading the model"
    run.log(6, "ready", stage="a", replica=0).history.sent(6, "a", 0, cold=True)
    assert read(run, 18).stages[0].doing == "first call, compiling: 12 s"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("width", [10, 30, 60, 120])
def test_no_line_is_wider_than_the_terminal(script, width, encoding):
    run = script({"段階" * 4: {}, "b": {}}, total=10**9).up("b", replicas=3, busy=20).count(30, done=10**6)
    run.log(30, "launch", stage="段階" * 4, replica=0).log(30, "figures", stage="b", figures={"a\nb": "é" * 200})
    lines = [re.sub(r"\x1b\[[0-9;]*m", "", line) for line in render(read(run, 30), width, encoding)]
    assert len(lines) == 5
    assert max(map(cell_len, lines)) <= width
    "".join(lines).encode(encoding)


def test_a_log_gets_plain_lines_without_importing_rich(tmp_path):
    (tmp_path / "own.py").write_text(PROGRAM)
    (tmp_path / "go0").touch()
    command = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        try:
            before = "".join(iter(lambda: (line := process.stderr.readline()) * ("1 of 3 things" not in line), ""))
        finally:
            (tmp_path / "go1").touch()
            (tmp_path / "go2").touch()
        out, after = process.communicate()
    assert out.splitlines() == [f'"result {number}"' for number in range(3)]
    assert "report: out/report.html" in after
    assert "\x1b" not in before + after
    assert not re.search(r"\| +rich$", before + after, re.MULTILINE)


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
@pytest.mark.parametrize("ending", ["", "| cat"])
def test_in_a_terminal_results_scroll_above_one_display_that_leaves_nothing_behind(tmp_path, ending):
    (tmp_path / "own.py").write_text(PROGRAM)
    tmux = ["tmux", "-u", "-f", "/dev/null", "-S", "socket"]

    def screen_with(text):
        deadline = time.monotonic() + 60
        while True:
            screen = subprocess.check_output([*tmux, "capture-pane", "-pJ"], cwd=tmp_path, encoding="utf-8")
            if text in screen:
                return [line.rstrip() for line in screen.splitlines() if line.strip()]
            assert time.monotonic() < deadline, screen
            time.sleep(0.1)

    shell = f"{shlex.join(COMMAND)} {ending}; echo ended; sleep 60"
    subprocess.run([*tmux, "new", "-d", "-x", "70", "-y", "20", shell], cwd=tmp_path, check=True)
    try:
        screen_with("0 of 3 things")
        (tmp_path / "go0").touch()
        _, result, headline, heading, stage, figures = screen_with("1 of 3 things")
        assert (result, figures) == ('"result 0"', r"note [bold]x[/bold] \x1b[2J")
        assert (headline.split()[0], heading.split()[0], stage.split()[0]) == ("gated", "stage", "gate")
        (tmp_path / "go1").touch()
        (tmp_path / "go2").touch()
        _, *lines, _ = screen_with("ended")
        assert [line for line in lines if "result" in line] == [f'"result {number}"' for number in range(3)]
        assert len(lines) == 5, "the results, the verdict and the report's name"
    finally:
        subprocess.run([*tmux, "kill-server"], cwd=tmp_path, check=True)
