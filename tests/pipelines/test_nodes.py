"""Workers, nodes and the driver come and go on a real cluster."""

import json
import subprocess
import sys
import time

import pytest

from tests.cluster.nodes import Nodes
from tests.pipelines.victim import Victim, marked, wait_until

pytestmark = pytest.mark.long

UNHARMED = {"failed": 0, "lost": 0, "doubled": 0, "wrong": 0, "redone": 0}
# With Ray's defaults it takes half a minute to give up on a node and its objects. benchmarks/chaos.py keeps them.
HASTY = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_object_manager_pull_timeout_ms": "1000",
}


@pytest.fixture(scope="module")
def cluster():
    with Nodes(env=HASTY) as nodes:
        nodes.gpu_node, nodes.cpu_node = nodes.add(cpus=0, gpus=1, env=HASTY), nodes.add(cpus=2, env=HASTY)
        yield nodes


def test_a_dead_worker_and_a_lost_node_cost_no_item_and_a_node_that_joins_is_used(cluster, tmp_path):
    with Victim(tmp_path, cluster) as run:
        run.wait_for_more(5)
        for worker in cluster.workers(cluster.gpu_node):
            worker.kill()
        run.wait_for(lambda: len(run.events("ready", stage="add")) == 2)
        # While the GPU stands still, its inputs collect on the node that is about to go.
        frozen = cluster.workers(cluster.gpu_node)
        for worker in frozen:
            worker.suspend()
        run.wait_for(lambda: run.events("queues")[-1]["items"]["add"] > 5)
        cluster.kill(cluster.cpu_node)
        for worker in frozen:
            worker.resume()
        cluster.cpu_node = cluster.add(cpus=2, gpus=1, env=HASTY)
        run.wait_for(lambda: run.events("ready", stage="add", node=cluster.cpu_node))
        assert (run.end()[1], run.process.returncode) == (UNHARMED, 0)
    assert "a lost node took some of its inputs" in run.log
    assert "raylet" not in run.log
    assert "ray." not in run.log


def test_a_killed_driver_leaves_no_process_and_the_same_command_finishes(cluster, tmp_path):
    with Victim(tmp_path, cluster) as run:
        run.wait_for_more(20)
        workers = cluster.workers(cluster.cpu_node)
        run.process.kill()
        run.process.wait()
        finished = len(run.finished())
        assert workers
        wait_until(lambda: not marked(run.marker) and not set(workers) & set(cluster.workers(cluster.cpu_node)), 15)
        assert run.start().end()[1] == UNHARMED
    assert json.loads((tmp_path / "out/summary.json").read_text())["outcomes"]["resumed"] == finished


def test_a_path_that_a_node_lacks_is_named_with_the_node_before_any_work(cluster, tmp_path):
    with Victim(tmp_path, cluster, "--needs", tmp_path / "uniref.fasta") as run:
        assert run.process.wait(120) == 2
    assert f"{cluster.cpu_node[:8]}) cannot read {tmp_path / 'uniref.fasta'}" in run.log
    assert run.events("ready") == []


DEMAND = """
import sys, ray
from hybrid.cluster.autoscaler import ResourceRequests
from ray.autoscaler.v2.sdk import get_cluster_resource_state

ray.init(sys.argv[1], logging_level="ERROR")
if len(sys.argv) > 2:
    ResourceRequests(most_gpus=2).ask(40, 8)
    print(flush=True)
    sys.stdin.read()
state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
requests = [one for constraint in state.cluster_resource_constraints for one in constraint.resource_requests]
legacy = ray.experimental.internal_kv._internal_kv_get(b"autoscaler_resource_request") or b""
print(*(legacy.count(kind.encode()) + sum(one.count for one in requests if kind in one.request.resources_bundle)
        for kind in ("CPU", "GPU")))
"""


def test_the_autoscaler_hears_the_demand_and_a_killed_driver_withdraws_it(cluster):
    command = [sys.executable, "-c", DEMAND, cluster.address]

    def demand():
        time.sleep(0.5)
        return subprocess.run(command, env=cluster.environment, capture_output=True, text=True, check=True).stdout

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "ask"], env=cluster.environment, **pipes) as driver:
        driver.stdout.readline()
        assert demand() == "40 2\n"
        driver.kill()
    wait_until(lambda: demand() == "0 0\n", 60)


JOB = """
import sys, time
from hybrid.pipelines import Pipeline

pipeline = Pipeline("job")
for number in range(int(sys.argv[2])):
    pipeline.map(lambda x: time.sleep(0.01) or x + 1, f"s{number}", gpus=float(sys.argv[3]))
print(pipeline.run(range(50), address=sys.argv[1], quiet=True).results[-1])
"""


def jobs(nodes, *shapes):
    commands = ([sys.executable, "-c", JOB, nodes.address, *map(str, shape)] for shape in shapes)
    started = [subprocess.Popen(one, env=nodes.environment, stdout=subprocess.PIPE, text=True) for one in commands]
    try:
        return [int(job.communicate(timeout=200)[0]) for job in started]
    finally:
        for job in started:
            job.kill()


def test_jobs_that_share_a_small_cluster_all_finish(nodes):
    nodes.add(cpus=2, gpus=1)
    assert jobs(nodes, (3, 0), (4, 0), (5, 0)) == [52, 53, 54]
    assert jobs(nodes, (2, 0.5), (2, 0.5)) == [51, 51]


HOLDER = """
import io, itertools, sys, time, ray
from hybrid.pipelines import Pipeline

ray.init(sys.argv[1], logging_level="ERROR")
other = ray.remote(num_cpus=1)(type("Other", (), {"ping": lambda self: None})).remote()
ray.get(other.ping.remote())

def nap(x):
    began = time.time()
    time.sleep(0.05)
    return began, time.time()

def release(outcome):
    # On a busy machine the run looks at the cluster less often, so the calls are counted from when it has noticed.
    if "other jobs hold or want 1 core" in said.getvalue():
        spans.append(outcome.values[0])
        if len(spans) == 60:
            ray.kill(other)

spans, said = [], io.StringIO()
sys.stderr = said
pipeline = Pipeline("p", window=16).map(abs, batch=1).map(nap, replicas="auto", batch=1)
pipeline.run(itertools.takewhile(lambda _: len(spans) < 400, range(2000)), on_result=release)
print([any(late[0] < early[1] - 0.02 for early, late in zip(part, part[1:])) for part in (spans[30:60], spans[-30:])])
"""


def test_a_run_keeps_to_the_core_that_another_job_leaves_and_grows_when_that_ends(nodes):
    nodes.add(cpus=2)
    command = [sys.executable, "-c", HOLDER, nodes.address]
    assert subprocess.check_output(command, env=nodes.environment, text=True) == "[False, True]\n"


def test_a_node_on_which_a_stage_always_fails_is_left_out(nodes):
    bad, _ = nodes.add(cpus=1, env={"BROKEN": "1"}), nodes.add(cpus=1)
    job = JOB.replace("time.sleep(0.01)", "time.sleep(0.1 / ('BROKEN' not in __import__('os').environ))")
    job = job.replace("gpus=float(sys.argv[3])", "replicas=2, batch=1")
    done = subprocess.run(
        [sys.executable, "-c", job, nodes.address, "1"], env=nodes.environment, capture_output=True, text=True
    )
    assert (done.stdout, f"{bad[:8]}) is left out" in done.stderr, "failed:" in done.stderr) == ("50\n", True, False)


LATECOMER = """
import sys, time, ray
from hybrid.pipelines import Pipeline

ray.init(sys.argv[1], logging_level="ERROR")
other_job = "import ray, sys; ray.init(sys.argv[1]); ray.get(ray.remote(num_cpus=2)(lambda: 0).remote())"

def numbers():
    import subprocess
    number = 0
    while ray.available_resources().get("CPU", 0) >= 2:
        yield (number := number + 1)
    other = subprocess.Popen([sys.executable, "-c", other_job, sys.argv[1]], stdout=subprocess.DEVNULL)
    while other.poll() is None:
        yield (number := number + 1)
    print(other.returncode)

Pipeline("p", window=16).map(lambda x: time.sleep(0.1), "nap", replicas="auto", batch=1).run(numbers(), quiet=True)
"""


def test_an_elastic_stage_gives_cores_back_to_a_job_that_waits(nodes):
    nodes.add(cpus=4)
    command = [sys.executable, "-c", LATECOMER, nodes.address]
    assert subprocess.check_output(command, env=nodes.environment, text=True, timeout=200) == "0\n"


NOTICE = """
import os, sys, time, ray
from hybrid.pipelines import Interrupted, Pipeline, Stop

ray.init(sys.argv[1], logging_level="ERROR")

class Count:
    total = 0

    def __call__(self, batch=None):
        time.sleep(0.05)
        self.total += 1
        result = self.total, ray.get_runtime_context().get_node_id()
        return [result] if batch else Stop(result) if self.total == 100 else result

    def save(self):
        return bytes([self.total])

    def restore(self, state):
        self.total = state[0]

def give_notice(node):
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as preemption
    assert ray._private.worker.global_worker.gcs_client.drain_node(node, preemption, "spot", 0)[0]

def hear(figures):
    if figures["total"] == 10:
        give_notice(figures["node"] if sys.argv[2] != "driver" else ray.get_runtime_context().get_node_id())

class Telling(Count):
    def setup(self, context):
        self.context = context

    def __call__(self, batch=None):
        self.context.record(total=self.total, node=ray.get_runtime_context().get_node_id())
        return super().__call__(batch)

pipeline = Pipeline("p")
if sys.argv[2] == "source":
    pipeline.source(Telling(), save_every=1000)
else:
    pipeline.stage(Telling(), batch=1, save_every=1000)
try:
    run = pipeline.run([] if sys.argv[2] == "source" else range(100), on_record=hear, out=sys.argv[3], quiet=True)
except Interrupted as stopped:
    saved = (stopped.run.folder / "state/telling.bin").read_bytes()[0]
    print(stopped.run.status, saved == len(stopped.run.results) > 10)
else:
    totals, places = zip(*run.results)
    print(totals == tuple(range(1, 101)), len(set(places)), run.summary["stages"]["telling"]["deaths"])
"""


@pytest.mark.parametrize(
    ("who", "said"), [("source", "True 2 0"), ("stage", "True 2 0"), ("driver", "interrupted True")]
)
def test_a_node_that_is_given_notice_is_left_with_the_state_saved_and_no_work_repeated(nodes, who, said, tmp_path):
    nodes.add(cpus=1), nodes.add(cpus=1)
    command = [sys.executable, "-c", NOTICE, nodes.address, who, tmp_path / "out"]
    done = subprocess.run(command, env=nodes.environment, capture_output=True, text=True, timeout=200)
    assert (done.stdout.strip(), "has been given notice" in done.stderr) == (said, True), done.stderr


LEAVING = """
import json, sys, time, ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as preemption
from hybrid.pipelines import Pipeline

ray.init(sys.argv[1], logging_level="ERROR")

class Buffer:
    def __init__(self, path):
        self.path, self.rows = path, []

    def __call__(self, batch):
        time.sleep(0.1)
        self.rows += batch
        return [ray.get_runtime_context().get_node_id()] * len(batch)

    def close(self):
        with open(self.path, "a") as file:
            file.writelines(f"{row}\\n" for row in self.rows)
        self.rows = []

class Saving(Buffer):
    def save(self):
        return json.dumps(self.rows).encode()

    def restore(self, state):
        self.rows = json.loads(state)

nodes = {}

def hear(outcome):
    (node,) = outcome.values
    nodes[outcome.index] = node
    if outcome.index == 1:
        assert ray._private.worker.global_worker.gcs_client.drain_node(node, preemption, "spot", 0)[0]

is_gang = sys.argv[2] == "gang"
stage = Buffer(sys.argv[3]) if is_gang else Saving(sys.argv[3])
pipeline = Pipeline("p").stage(stage, "buffer", batch=1, replicas=1 + is_gang, gang=is_gang, save_every=4)
run = pipeline.run(range(300), on_result=hear, quiet=True)
print(json.dumps([[nodes[0], nodes[1]], [nodes[298], nodes[299]], run.summary["stages"]["buffer"]["deaths"]]))
"""


@pytest.mark.parametrize("who", ["state", "gang"])
def test_a_stage_that_buffers_closes_and_leaves_when_any_of_its_nodes_is_given_notice(nodes, who, tmp_path):
    nodes.add(cpus=1), nodes.add(cpus=1), nodes.add(cpus=1)
    command = [sys.executable, "-c", LEAVING, nodes.address, who, tmp_path / "rows"]
    first, last, deaths = json.loads(subprocess.check_output(command, env=nodes.environment, timeout=200))
    assert (len(set(first)), first[1] in last, deaths) == (1 + (who == "gang"), False, 0)
    assert sorted(map(int, (tmp_path / "rows").read_text().split())) == list(range(300))
