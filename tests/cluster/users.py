"""A user of a cluster with a head, a CPU node and a GPU node, and some inputs for each pipeline."""

import contextlib
import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.nodes import Nodes, can_hide_files

ROOT = Path(__file__).parents[2]
CSPB = "MLEGKVKWFNSEKGFGFIEVEGQDDVFVHFSAIQGEGFKTLEEGQAVSFEIVEGNRGPQAA"
TETRAHEDRON = "v 0 0 0\nv 0.02 0 0\nv 0 0.02 0\nv 0 0 0.02\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
# The GPUs are logical, so the node's owner tells JAX to keep to the CPU. A process there sees both by default.
GPU_NODE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "0,1"}
SMALL_RL = ["--steps", "256", "--envs", "8", "--horizon", "16", "--hidden", "16", "--collectors", "2"]
SMALL_RL += ["--minibatches", "2", "--device", "cpu", "--gpus", "1"]


@contextlib.contextmanager
def three_nodes(jobs):
    with Nodes(jobs=jobs, separate_disks=can_hide_files()) as cluster:
        cluster.cpu_node = cluster.add(cpus=2)
        cluster.gpu_node = cluster.add(cpus=1, gpus=2, env=GPU_NODE)
        yield cluster


class User:
    """Works in a folder that no node can see, where the system allows that."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.folder = Path(tempfile.mkdtemp(dir=cluster.disk)) / "work"
        self.folder.mkdir()
        self.started = []

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def start(self, *words, env=None, program=(sys.executable, "-m", "hybrid")):
        environment = {name: value for name, value in (self.cluster.environment | (env or {})).items() if value}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.started.append(subprocess.Popen([*program, *words], cwd=self.folder, env=environment, text=True, **pipes))
        return self.started[-1]

    def run(self, *words, code=0, stdin="", **options):
        process = self.start(*words, **options)
        output, errors = process.communicate(stdin)
        assert (process.returncode, "Traceback" in errors) == (code, False), errors
        return output, errors

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()

    def summary(self, out):
        return json.loads((self.folder / out / "summary.json").read_text())

    def table(self, name):
        return list(csv.DictReader((self.folder / name).read_text().splitlines()))

    def assert_placed(self, out, on_gpu, on_cpu):
        """Each replica of a stage in `on_gpu` had its stage's share of a GPU on the GPU node, and no other saw one."""
        events = map(json.loads, (self.folder / out / "events.jsonl").read_text().splitlines())
        ready = [event for event in events if event["event"] == "ready" and event.get("node")]
        assert {event["stage"] for event in ready} >= {*on_gpu, *on_cpu}
        held = {(e["stage"], e["replica"]): (e["node"], e["devices"]) for e in ready if e["stage"] in on_gpu}
        assert set(held.values()) <= {(self.cluster.gpu_node, "0"), (self.cluster.gpu_node, "1")}
        for gpu in held.values():
            assert sum(on_gpu[stage] for (stage, _), place in held.items() if place == gpu) <= 1
        assert {event["devices"] for event in ready if event["stage"] not in on_gpu} == {""}

    def proteins(self):
        """Returns the words of a run of fold."""
        self.write("queries.fasta", f">cspB\n{CSPB}\n")
        (self.folder / "../data").mkdir()
        shutil.copy(ROOT / "examples/fold/synthetic_database.fasta", self.folder / "../data/db.fasta")
        cache = ["--alignment-cache", "alignments"]
        return ["run", "fold", "queries.fasta", "--db", "../data/db.fasta", "--esm", "8M", *cache]

    def assert_folded(self, out):
        (row,) = self.table(f"{out}/results.csv")
        assert (row["id"], row["status"]) == ("cspB", "ok")
        assert int(row["homologs"]) > 0
        assert (self.folder / out / "structures/cspB.pdb").read_text().count(" CA ") == len(CSPB)
        self.assert_placed(out, {"contacts": 0.5, "predict": 0.5}, ["search", "featurize", "restrain", "finish"])

    def robot(self):
        """A robot in three files and three folders. Returns the words of a run of rl."""
        body = (ROOT / "hybrid/rl/tasks/quadruped.xml").read_text()
        mesh = '<geom type="mesh" mesh="badge" contype="0" conaffinity="0" mass="0"/>'
        self.write("robot/parts/body.xml", body.replace("</body>", f"{mesh}</body>", 1))
        self.write("meshes/a & b.obj", TETRAHEDRON)
        self.write(
            "robot/scene.xml",
            '<mujoco><compiler meshdir="../meshes"/><asset><mesh name="badge" file="a &amp; b.obj"/></asset>'
            '<include file="parts/body.xml"/></mujoco>',
        )
        return ["run", "rl", "quadruped-walk", "--robot", "robot/scene.xml", *SMALL_RL]

    def assert_trained(self, out):
        assert int(self.table(f"{out}/metrics.csv")[-1]["steps"]) == 256
        assert json.loads((self.folder / out / "policy.json").read_text())["robot"] == f"{self.folder}/robot/scene.xml"
        self.assert_placed(out, {"learn": 1}, ["collect"])

    def formula(self):
        """Returns the words of a run of sat that only Ray's workers can finish."""
        shutil.copy(ROOT / "examples/random-3sat.cnf", self.folder / "f.cnf")
        return ["run", "sat", "f.cnf", "--lanes", "gradient,guided"]

    def assert_solved(self, out, output):
        true = {int(word) for line in output.splitlines() if line.startswith("v ") for word in line.split()[1:]}
        lines = (self.folder / "f.cnf").read_text().splitlines()
        clauses = [set(map(int, line.split()[:-1])) for line in lines if line[0] not in "cp"]
        assert all(true & clause for clause in clauses)
        assert not any(-literal in true for literal in true - {0})
        self.assert_placed(out, {"gradient": 1}, ["guided"])


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
