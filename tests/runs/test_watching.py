"""Following a run from elsewhere: `hybrid status` and `--metrics-port`."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hybrid.cli.main import main
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import Failed, Pipeline
from hybrid.runs.metrics.history import History
from hybrid.runs.metrics.prometheus import serving
from tests.cluster.nodes import free_port
from tests.cluster.users import wait_until

SLOW = """
import time
from hybrid.pipelines import Failed, Pipeline

def nap(number):
    time.sleep(0.05)
    return Failed("too odd") if number == 3 else number

pipeline = Pipeline('a "slow" one').map(nap, batch=1)
pipeline.run(range(5000), out="run", executor="inline", quiet=True, metrics_port={port})
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
        return {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}


def status(capsys):
    code = main(["status", "run"])
    return capsys.readouterr().out if code == 0 else ""


def test_a_live_run_shows_its_time_left_and_its_metrics_and_then_that_it_was_killed(capsys):
    port, name = free_port(), 'a "slow" one'
    with subprocess.Popen([sys.executable, "-c", SLOW.format(port=port)]) as run, contextlib.ExitStack() as stack:
        stack.callback(run.kill)
        wait_until(lambda: "1 failed" in status(capsys))
        state, headline, _, stage, problem, *_ = status(capsys).splitlines()
        assert state == f"running on {socket.gethostname()}"
        assert re.search(r"of 5,000 inputs, 1 failed +about \d+ (min|h)", headline)
        assert stage.split()[:3] == ["nap", "cpu", "1"]
        assert problem == '1 failure in "nap": too odd'

        metrics = scrape(port)
        assert metrics["hybrid_inputs_total", name, "failed"] == metrics["hybrid_stage_failed_total", name, "nap"] == 1
        assert metrics["hybrid_inputs_expected", name] == 5000
        assert metrics["hybrid_stage_replicas", "cpu", name, "nap"] == 1
        done = metrics["hybrid_inputs_total", name, "done"]
        assert metrics["hybrid_stage_seconds_total", name, "nap", "busy"] >= 0.05 * done > 0
        assert metrics["hybrid_queue_items", name, "nap"] > 0
        listening = [each.laddr for each in psutil.Process(run.pid).net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
    shown = status(capsys)
    assert shown.startswith("killed\n") and "left" not in shown


def test_a_finished_run_shows_its_counts_and_its_verdict_and_frees_its_port(capsys):
    pipeline, port = Pipeline("p").map(lambda x: x or Failed("zero"), "half"), free_port()
    for out in ("first", "run"):
        run = pipeline.run(range(4), out=out, executor="inline", quiet=True, metrics_port=port)
    lines = status(capsys).splitlines()
    assert (lines[0], lines[-1]) == ("partial", run.summary["verdict"]["text"])
    assert "4 of 4 inputs, 1 failed" in lines[1] and "\x1b" not in "".join(lines)
    assert "metrics" not in (run.folder / "config.yaml").read_text()


def test_gpus_and_a_stages_own_figures_are_served():
    history, port = History(), free_port()
    history.add({"t": 1, "event": "gpu", "gpu": "node:0", "samples": [[0.5, 20, 1], [1, 85, 2]]})
    history.add({"t": 1, "event": "figures", "stage": "learn", "figures": {"loss": 0.25, "phase": "warm"}})
    with serving("p", history, "127.0.0.1", port):
        metrics = scrape(port)
    assert metrics["hybrid_gpu_utilisation_ratio", "node:0", "p"] == 0.85
    assert metrics["hybrid_gpu_memory_bytes", "node:0", "p"] == 2 << 30
    assert metrics["hybrid_figure", "loss", "p", "learn"] == 0.25


def test_a_port_that_is_taken_is_refused_before_any_work():
    seen = []
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="Address already in use"):
        Pipeline("p").map(seen.append).run([1], executor="inline", metrics_port=taken.getsockname()[1])
    assert seen == []
    with pytest.raises(UsageError, match="--metrics-host needs --metrics-port"):
        Pipeline("p").map(seen.append).run([1], executor="inline", metrics_host="127.0.0.2")


def test_what_a_stopped_run_did_not_get_to_is_not_counted_as_finished(capsys):
    pipeline = Pipeline("p").map(lambda n: Failed("no") if n > 2 else n, batch=1)
    with pytest.raises(HybridError, match="max-failures"):
        pipeline.run(range(50), out="run", executor="inline", quiet=True, max_failures=0)
    outcomes = json.loads(Path("run/summary.json").read_text())["outcomes"]
    assert outcomes["dropped"] > 0
    assert f" {outcomes['done'] + outcomes['failed']} of 50 inputs" in status(capsys)
