"""Whole programs that start a Ray of their own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import uuid
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from hybrid import HybridError, UsageError
from hybrid.cluster.machine import Machine, Node
from hybrid.cluster.ray_internals import TESTED_VERSIONS, leave_out_dashboard
from tests.cluster.users import ROOT

pytestmark = pytest.mark.long

PRELUDE = """
import os, pathlib, sys, time
from hybrid.pipelines import *

def hold(batch):
    if batch == [2] and not os.path.exists("holding"):
        pathlib.Path("holding").touch()
        time.sleep(1000)
    return batch

def build():
    return Pipeline("p").stage(lambda batch: batch, "local", local=True).stage(hold, batch=1), range(4)
"""


class Program:
    """Every process that it starts inherits a marked home folder, by which they are found."""

    keeps_ray_variables = False

    def __init__(self, folder):
        self.folder, self.home = folder, folder / uuid.uuid4().hex
        self.home.mkdir()
        (folder / "own.py").write_text(PRELUDE)

    def start(self, *argv):
        environment = {key: value for key, value in os.environ.items() if self.keeps_ray_variables or "RAY_" not in key}
        # Ray retitles its processes, which would otherwise wipe the environment that /proc shows.
        environment |= {"HOME": str(self.home), "SPT_NOENV": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *argv], cwd=self.folder, env=environment, process_group=0, **pipes)

    def run_own(self, *flags):
        return self.start("-m", "hybrid", "run", "own.py:build", "--out", "out", *flags)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home):
                    found.append(process)
        return found


@pytest.fixture
def program(tmp_path):
    program = Program(tmp_path)
    yield program
    for process in program.processes():
        process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_two_results(program, driver):
    def has_two():
        assert driver.poll() is None, driver.stderr.read()
        return (program.folder / "holding").exists() and (program.folder / "out/ledger.jsonl").read_text().count(
            "\n"
        ) == 2

    wait_until(has_two)


def assert_resumes(program):
    output, _ = program.run_own("--executor", "inline").communicate()
    assert output.split() == ["0", "1", "2", "3"]
    assert json.loads((program.folder / "out/summary.json").read_text())["outcomes"]["resumed"] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_private_ray_keeps_to_loopback_and_an_interrupt_leaves_only_a_folder_that_resumes(program, number):
    driver = program.run_own("--quiet")
    wait_for_two_results(program, driver)
    processes = program.processes()
    assert {"raylet", "gcs_server"} < {process.name() for process in processes}
    assert not [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]
    assert not [process for process in processes if "DashboardAgent" in " ".join(process.cmdline())]
    sockets = [one for process in processes for one in process.net_connections()]
    addresses = {address.ip for one in sockets for address in (one.laddr, one.raddr) if address}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    os.killpg(driver.pid, number)
    assert driver.communicate()[1] == "interrupted; to resume, run the same command with --out out\n"
    assert (driver.returncode, program.processes(), list(program.home.iterdir())) == (130, [], [])
    assert json.loads((program.folder / "out/summary.json").read_text())["status"] == "interrupted"
    assert_resumes(program)


@pytest.mark.parametrize("version", [TESTED_VERSIONS[0], TESTED_VERSIONS[-1], "2.999"])
def test_the_example_runs_on_the_oldest_the_newest_and_an_unknown_ray_and_contacts_nobody(version, tmp_path):
    """strace sees every address that any process names, even for a moment."""
    oldest = Path(sys.prefix, "ray-oldest")
    if not (oldest.exists() and shutil.which("strace")):
        pytest.skip("this needs strace, and the Ray that make test-all installs")
    path = [oldest] if version == TESTED_VERSIONS[0] else []
    if version == "2.999":
        path = [tmp_path]
        later = "import ray\nray.__version__ = '2.999.0'\n"
        (tmp_path / "sitecustomize.py").write_text(later)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))}
    options = {"env": environment, "cwd": tmp_path, "text": True}
    found = subprocess.check_output([sys.executable, "-c", "import ray; print(ray.__version__)"], **options)
    assert found.startswith(version)
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,bind", "-o", "calls"]
    run = [sys.executable, "-m", "hybrid", "run", f"{ROOT}/examples/primes.py:primes", "--limit", "1e6"]
    assert json.loads(subprocess.check_output([*trace, *run], **options))["primes"] == 78_498
    named = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
    assert "127.0.0.1" in named
    assert set(named) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_allowed_versions_of_ray_are_the_tested_ones():
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(requirement.specifier for requirement in dependencies if requirement.name == "ray")
    assert tuple(allowed.filter(f"2.{minor}" for minor in range(200))) == TESTED_VERSIONS


@pytest.mark.parametrize("name", ["start_api_server", "start_head_processes"])
def test_a_ray_that_has_renamed_its_api_server_is_not_started(name, monkeypatch):
    from ray._private.node import Node

    monkeypatch.delattr(Node, name)
    with pytest.raises(HybridError, match="cannot be kept from contacting other hosts"):
        leave_out_dashboard()


def test_runs_inside_open_run_share_one_ray(program):
    script = PRELUDE + (
        "with open_run(quiet=True) as session:\n"
        "    pipeline = Pipeline('p').stage(lambda batch: [os.getppid()])\n"
        "    print(len({pipeline.run([0], session.config).results[0] for _ in range(2)}))\n"
    )
    output, errors = program.start("-c", script).communicate()
    assert (output, errors, program.processes()) == ("1\n", "", [])


def test_nothing_outlives_a_driver_that_is_killed(program):
    driver = program.run_own()
    wait_for_two_results(program, driver)
    keeper = next(one for one in program.processes() if "hybrid.cluster.supervisor" in " ".join(one.cmdline()))
    ray_folder = Path(json.loads(keeper.cmdline()[-1])["folder"])
    assert (ray_folder.stat().st_mode & 0o777, bool(list(ray_folder.glob("*/session_*/sockets")))) == (0o700, True)
    driver.kill()
    driver.communicate()
    wait_until(lambda: not program.processes())
    assert not ray_folder.exists()
    assert_resumes(program)


def test_an_unguarded_script_can_abandon_a_boot_and_then_run_twice_with_fractional_gpus(program):
    script = PRELUDE + (
        "race = Pipeline('race').source(lambda: Stop('local'), 'quick', local=True).source(lambda: None, 'slow')\n"
        "print(race.run(quiet=True).results)\n"
        "class Look:\n"
        "    def __call__(self, batch):\n"
        "        names = 'CUDA_VISIBLE_DEVICES', 'XLA_PYTHON_CLIENT_PREALLOCATE'\n"
        "        return [[*one, *map(os.environ.get, names)] for one in batch]\n"
        "halves = Pipeline('p').stage(Look(), gpus=0.5).stage(Look(), 'b', gpus=0.5)\n"
        "print(halves.run([[]], gpus=1, quiet=True).results)\n"
        "print(Pipeline('p').stage(Look()).run([[]], cpus=1, gpus=1, quiet=True).results)\n"
        "print(sys.modules['ray'].is_initialized(), 'RAY_AUTH_TOKEN' in os.environ)\n"
    )
    (program.folder / "script.py").write_text(script)
    output, errors = program.start("script.py").communicate()
    assert errors == ""
    assert output.splitlines() == ["['local']", "[['0', 'false', '0', 'false']]", "[['', None]]", "False False"]
    assert program.processes() == []


def test_a_run_joins_a_cluster_by_its_address_and_leaves_it_running(program, ray_cluster, monkeypatch):
    import ray

    (program.folder / "holding").touch()
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    program.keeps_ray_variables = True
    output, errors = program.run_own("--address", ray.get_runtime_context().gcs_address, "--quiet").communicate()
    assert (output.split(), errors) == (["0", "1", "2", "3"], "")
    assert [node["Alive"] for node in ray.nodes()] == [True]


def test_a_cluster_can_be_used_in_part_but_not_beyond_its_gpus():
    cluster = Machine(64, (Node(2, 1), Node(2, 1)))
    assert cluster.limited(8, 3) == Machine(8, (Node(2, 1), Node(1, 1)))
    with pytest.raises(UsageError, match="the Ray cluster has 4"):
        cluster.limited(None, 5)
