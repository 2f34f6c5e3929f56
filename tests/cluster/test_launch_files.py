"""The files that start a cluster, checked as far as that can be done with no cloud and no Kubernetes."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import tomllib
from pathlib import Path

import psutil
import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from hybrid.cli.flags import parse
from hybrid.fold import FoldConfig
from tests.cluster.nodes import offline_environment
from tests.cluster.users import ROOT, wait_until

# It runs its command once, on this machine.
SRUN = '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec "$@" --node-ip-address=127.0.0.2\n'
# `ray start --address` refuses the variable that binds Ray to loopback, so this Ray gets a network with nothing else.
NO_NETWORK = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
COUNTER = """
import os, pathlib, time
from hybrid.pipelines import Pipeline, Stop

class Count:
    count = 0

    def __call__(self):
        if os.environ["SLURM_JOB_ID"] == "4712":
            return Stop(self.count)
        self.count = 7
        pathlib.Path("counting").touch()
        time.sleep(0.1)

    def save(self):
        return bytes([self.count])

    def restore(self, state):
        self.count = state[0]

def build():
    return Pipeline("count").source(Count(), save_every=1000)
"""


def start_options(commands):
    """As Ray's own parser reads them."""
    from ray.scripts.scripts import start

    return start.make_context("start", shlex.split(commands[-1].partition("ray start")[2])).params


def test_cluster_yaml_passes_rays_schema_installs_this_checkout_and_hides_the_dashboard():
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert start_options(config["head_start_ray_commands"])["dashboard_host"] == "127.0.0.1"
    assert start_options(config["worker_start_ray_commands"])["address"] == "$RAY_HEAD_IP:6379"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for name, group in config["available_node_types"].items():
        setup = config["head_setup_commands"] if name == "head" else config["worker_setup_commands"]
        script = "\n".join(group.get("worker_setup_commands", setup))
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        folder, wanted = re.search(r'cd (\S+) && .* "\.\[(.*)\]"', script).groups()
        assert config["file_mounts"][f"{folder}/pyproject.toml"] == "pyproject.toml"
        assert set(wanted.split(",")) <= extras.keys()
        assert ("cuda" in wanted) == ("GPU" in group["resources"])
        assert "ray-wheels" not in script


def test_cluster_yaml_copies_the_package_alone_and_takes_none_of_rays_wide_rights():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {"hybrid", "pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]}
    assert set(config["file_mounts"].values()) == needed
    nodes = {name: group["node_config"] for name, group in config["available_node_types"].items()}
    # Ray makes a group and a role of its own for whatever lacks these.
    assert all("SecurityGroupIds" in node for node in nodes.values())
    assert [name for name, node in nodes.items() if "IamInstanceProfile" in node] == [config["head_node_type"]]
    policy = (ROOT / "examples/cluster/head-policy.json").read_text()
    assert not re.search(r'"(s3|iam):|"\w+:\*"', policy)
    ending = next(rule for rule in json.loads(policy)["Statement"] if "ec2:TerminateInstances" in rule["Action"])
    assert ending["Condition"]["StringEquals"] == {"ec2:ResourceTag/ray-cluster-name": config["cluster_name"]}


def test_the_rayjob_suits_rays_autoscaler_and_its_command_parses():
    job = yaml.safe_load((ROOT / "examples/cluster/rayjob.yaml").read_text())
    spec = job["spec"]["rayClusterSpec"]
    derived = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})
    gpus = derived["available_node_types"]["gpu"]
    config = parse(FoldConfig, shlex.split(job["spec"]["entrypoint"])[3:], prog="")
    assert config.gpus <= gpus["resources"]["GPU"] * gpus["max_workers"]
    # Its compiled programs outlive the cluster, and a failed query does not start another.
    assert config.exit_zero
    assert yaml.safe_load(job["spec"]["runtimeEnvYAML"])["env_vars"]["HYBRID_CACHE"].startswith("/data/")
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_dockerfile_copies_what_the_package_is_built_from_and_nothing_else_is_sent():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {"hybrid", "pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]}
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    everything, *patterns = (ROOT / ".dockerignore").read_text().split()
    assert set(" ".join(copied).split()) == {pattern[1:] for pattern in patterns if pattern[0] == "!"} == needed
    assert everything == "*"


@pytest.mark.long
def test_the_slurm_script_saves_and_requeues_at_its_signal_and_then_resumes(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no network namespace")
    for name, script in (("srun", SRUN), ("scontrol", '#!/bin/sh\necho "$@" >> scontrol.log\n')):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "my counter.py").write_text(COUNTER)
    environment = offline_environment(tmp_path / "home")
    environment |= {"SLURMD_NODENAME": "127.0.0.2", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1"}
    environment |= {"SLURM_MEM_PER_NODE": "2000"}
    environment |= {
        "PATH": f"{tmp_path}:{environment['PATH']}",
        "SPT_NOENV": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }

    def processes():
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HOME") == environment["HOME"]:
                    found.append(process)
        return found

    def sbatch(number):
        command = [*NO_NETWORK, ROOT / "examples/cluster/slurm.sh", "my counter.py:build", "--out", "out"]
        variables = environment | {"SLURM_JOB_ID": str(number), "RAY_TMPDIR": folder}
        return subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True)

    with tempfile.TemporaryDirectory(prefix="hy-", dir="/tmp") as folder:
        try:
            job = sbatch(4711)
            wait_until(lambda: (tmp_path / "counting").exists() or job.poll() is not None)
            assert sum(process.name() == "raylet" for process in processes()) == 2
            assert [path.stat().st_mode & 0o777 for path in Path(folder).iterdir()] == [0o700]
            raylets = (" ".join(process.cmdline()) for process in processes() if process.name() == "raylet")
            assert all(f"--object_store_memory={600 << 20}" in command for command in raylets)
            job.send_signal(signal.SIGUSR1)
            assert job.wait() == 130
            assert json.loads(Path(tmp_path, "out/summary.json").read_text())["status"] == "interrupted"
            wait_until(lambda: not processes())
            job = sbatch(4712)
            assert (job.communicate()[0], job.returncode) == ("7\n", 0)
            assert not list(Path(folder).iterdir())
            assert (tmp_path / "scontrol.log").read_text() == "requeue 4711\n"
        finally:
            for process in processes():
                process.kill()
