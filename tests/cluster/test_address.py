"""`--address`, on real nodes that cannot see the driver's files."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import pytest

from hybrid import UsageError
from hybrid.cluster.connect import contact
from hybrid.pipelines import Carried
from hybrid.pipelines.worker.usercode import ImportContext
from tests.cluster.nodes import Nodes, can_hide_files, free_port
from tests.cluster.users import CSPB, GPU_NODE, ROOT, SMALL_RL, TETRAHEDRON, User, three_nodes, wait_until

pytestmark = pytest.mark.long

separate_disks = pytest.mark.skipif(not can_hide_files(), reason="this system gives no mount namespace")

OWN = """
import os, pathlib
from hybrid.pipelines import Carried, Pipeline
import helper

class Look:
    def __init__(self):
        self.table = Carried("table.txt")

    def setup(self, context):
        self.text = self.table.path().read_text()

    def __call__(self, batch):
        return [[helper.WORD, self.text, os.path.exists(one), os.environ["CUDA_VISIBLE_DEVICES"]] for one in batch]

def accelerate(batch):
    return [[*one, os.environ["CUDA_VISIBLE_DEVICES"]] for one in batch]

def build():
    return Pipeline("own").stage(Look()).stage(accelerate, gpus=1), [os.path.abspath("table.txt")]
"""


@pytest.fixture(scope="module")
def cluster():
    with three_nodes(jobs=False) as cluster:
        yield cluster


@pytest.fixture
def user(cluster):
    with contextlib.closing(User(cluster)) as user:
        yield user


def own(user):
    user.write("own.py", OWN)
    user.write("helper.py", "WORD = 'beside'")
    user.write("table.txt", "carried")
    return ["run", "own.py:build", "--out", "out"]


@separate_disks
def test_a_users_pipeline_takes_its_modules_and_files_to_nodes_that_cannot_see_them(user, cluster):
    output, _ = user.run(*own(user), "--address", cluster.address)
    assert json.loads(output)[:4] == ["beside", "carried", False, ""]
    assert json.loads(output)[4] in ("0", "1")
    user.assert_placed("out", {"accelerate": 1}, ["look"])


def test_fold_carries_a_small_database_and_predicts_on_the_gpu_node(user, cluster, esm):
    _, errors = user.run(*user.proteins(), "--address", cluster.address, "--out", "out")
    user.assert_folded("out")
    assert "JAX_PLATFORMS=cpu is set on a GPU's node" in errors


def test_rl_carries_a_robot_with_its_meshes_and_learns_on_the_gpu_node(user, cluster):
    user.run(*user.robot(), "--address", cluster.address, "--out", "out")
    user.assert_trained("out")


def test_sat_descends_on_the_gpu_node(user, cluster):
    output, _ = user.run(*user.formula(), "--address", cluster.address, "--out", "out", code=10)
    user.assert_solved("out", output)


def test_a_users_task_takes_the_model_beside_it(user, cluster):
    source = (ROOT / "examples/reacher.py").read_text()
    arm = source.split('ARM = """')[1].split('"""')[0]
    user.write("task/arm.xml", arm.replace("<default>", '<asset><mesh file="meshes/tip.obj"/></asset><default>'))
    user.write("task/meshes/tip.obj", TETRAHEDRON)
    user.write(
        "task/reach.py", source.replace("from_string(ARM)", "from_file(__file__.replace('reach.py', 'arm.xml'))")
    )
    user.run("run", "rl", "task/reach.py:Reach", *SMALL_RL, "--address", cluster.address, "--out", "out")
    user.assert_placed("out", {"learn": 1}, ["collect"])


@separate_disks
def test_a_large_database_that_a_node_lacks_is_named_with_the_node(user, cluster):
    user.write("queries.fasta", f">cspB\n{CSPB}\n")
    user.write("large.fasta", f">homolog\n{CSPB}\n" * 4000 + f">{'x' * 999}\nA\n" * (Carried.MOST_BYTES // 1000))
    words = ["run", "fold", "queries.fasta", "--db", "large.fasta", "--search-only", "--alignment-cache", "cache"]
    words += ["--address", cluster.address, "--out", "out"]
    place = (user.folder / "large.fasta").relative_to(cluster.disk)
    (cluster.disk_of(cluster.cpu_node) / place).parent.mkdir(parents=True)
    (cluster.disk_of(cluster.cpu_node) / place).hardlink_to(user.folder / "large.fasta")
    _, errors = user.run(*words, code=2)
    assert str(user.folder / "large.fasta") in errors
    assert (cluster.gpu_node[:8] in errors, cluster.cpu_node[:8] in errors) == (True, False)


@separate_disks
def test_weights_are_needed_on_the_gpu_node_alone(user, cluster, esm):
    (user.folder / "esm").mkdir()
    shutil.copy(esm, user.folder / "esm")
    words = [*user.proteins(), "--esm", "esm", "--address", cluster.address, "--out", "out"]
    _, errors = user.run(*words, code=2)
    assert f"{user.folder}/esm/model.safetensors" in errors
    assert cluster.gpu_node[:8] in errors
    shutil.copytree(
        user.folder / "esm", cluster.disk_of(cluster.gpu_node) / user.folder.relative_to(cluster.disk) / "esm"
    )
    user.run(*words)
    user.assert_folded("out")


def test_a_gpu_that_jax_cannot_use_is_refused_unless_the_nodes_owner_says_so(nodes):
    nodes.add(cpus=1, gpus=1, env={"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "99"})
    user = User(nodes)
    _, errors = user.run(*user.formula(), "--address", nodes.address, code=2)
    assert "JAX cannot use the GPU" in errors


@pytest.mark.parametrize("token", ["0" * 64, None])
def test_a_wrong_or_missing_token_is_named(user, cluster, token):
    _, errors = user.run(*own(user), "--address", cluster.address, env={"RAY_AUTH_TOKEN": token}, code=2)
    assert errors.splitlines()[-1].startswith(f"error: --address {cluster.address}: the cluster's token is missing or")
    assert len(errors.splitlines()) <= 2


def test_more_gpus_than_a_fixed_cluster_has_are_refused(user, cluster):
    assert "the Ray cluster has 2" in user.run(*own(user), "--address", cluster.address, "--gpus", "3", code=2)[1]


def test_an_address_that_cannot_be_reached_is_refused():
    for address, cause in {
        f"127.0.0.1:{free_port()}": "Connection refused",
        "127.0.0.1": "not HOST:PORT",
        "127.0.0.1:99999": "out of range",
        "http://127.0.0.1:8265": "use hybrid submit",
    }.items():
        with pytest.raises(UsageError, match=f"--address {address}: .*{cause}"):
            contact(address)


def test_a_port_that_is_not_rays_is_refused(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, errors = user.run(*own(user), "--address", f"127.0.0.1:{silent.getsockname()[1]}", code=2)
    assert "does not answer as Ray's head does" in errors


def test_a_run_asks_the_autoscaler_for_its_gpus_and_waits_for_them():
    script = (
        "import ray, sys; from ray.autoscaler.v2.sdk import get_cluster_resource_state as state\n"
        "print(state(ray._raylet.GcsClient(address=sys.argv[1])).cluster_resource_constraints)"
    )
    as_under_ray_up = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_enable_autoscaler_v2": "1"}
    with Nodes(cpus=1, env=as_under_ray_up) as cluster, contextlib.closing(User(cluster)) as user:
        driver = user.start(*own(user), "--address", cluster.address, "--gpus", "1")
        wait_until(lambda: "waiting up to 20 minutes for the autoscaler" in driver.stderr.readline())
        assert '"GPU"' in user.run(cluster.address, program=[sys.executable, "-c", script])[0]
        cluster.gpu_node = cluster.add(cpus=1, gpus=1, env=GPU_NODE)
        assert driver.wait() == 0
        user.assert_placed("out", {"accelerate": 1}, ["look"])
        assert '"GPU"' not in user.run(cluster.address, program=[sys.executable, "-c", script])[0]


NOTEBOOK = """
import nbclient, nbformat, sys

cells = [
    "import early\\nfrom hybrid.pipelines import Pipeline",
    "def shout(word):\\n    import late\\n    return early.loud(word) + late.MARK",
    f"print(*Pipeline('p').map(shout).run(['hi'], address={sys.argv[1]!r}, quiet=True).results)",
]
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
nbclient.NotebookClient(notebook).execute()
print(*(output.text for output in notebook.cells[-1].outputs if output.get("name") == "stdout"), end="")
"""
SCRIPT = """
import sys, early
from hybrid.pipelines import Pipeline

print(*Pipeline("p").map(early.loud).run(["hi!"], address=sys.argv[1]).results)
"""


def test_the_modules_beside_a_notebook_or_a_script_travel_and_no_others(user, cluster):
    files = {"early": "def loud(word):\n    return word.upper()", "late": "MARK = '!'", "diary": "", "script": SCRIPT}
    for name, text in files.items():
        user.write(f"{name}.py", text)
    assert user.run("-c", NOTEBOOK, cluster.address, program=[sys.executable])[0] == "HI!\n"
    output, errors = user.run("script.py", cluster.address, program=[sys.executable])
    assert (output, "sending to the cluster: early.py\n" in errors) == ("HI!\n", True)


def test_a_package_that_the_nodes_have_installed_keeps_its_data_unless_its_code_differs(tmp_path):
    code = "import pathlib\nWORD = pathlib.Path(__file__).with_name('word.txt').read_text()\n"
    (tmp_path / "site/mylib").mkdir(parents=True)
    (tmp_path / "site/mylib/__init__.py").write_text(code)
    (tmp_path / "site/mylib/word.txt").write_text("installed")
    for sent, word in ((code, "installed"), ("WORD = 'edited'", "edited")):
        context = ImportContext("/nowhere", ["/nowhere"], {"/nowhere": {"mylib/__init__.py": sent.encode()}})
        worker = f"from {ImportContext.__module__} import *; {context}.enter(); import mylib; print(mylib.WORD)"
        worker = f"import sys; sys.path.append({str(tmp_path / 'site')!r}); {worker}"
        assert subprocess.check_output([sys.executable, "-c", worker], text=True) == f"{word}\n"
