"""Jobs with their inputs and outputs in a bucket, and a notebook's, on nodes that cannot see the sender's disk."""

import contextlib
import json
import sys

import nbformat
import psutil
import pytest

from tests.cluster.nodes import can_hide_files, free_port
from tests.cluster.users import CSPB, ROOT, User, three_nodes, wait_until

pytestmark = [pytest.mark.long, pytest.mark.skipif(not can_hide_files(), reason="this system gives no mount namespace")]


@pytest.fixture(scope="module")
def cluster(s3):
    with three_nodes(jobs=True) as cluster:
        yield cluster


@pytest.fixture
def user(cluster):
    with contextlib.closing(User(cluster)) as user:
        user.submit = ["submit", "--address", cluster.url, "--"]
        yield user


def kill_driver(cluster):
    """The process that the job has started on the head node."""
    drivers = []
    for process in psutil.Process(cluster.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            drivers += [process] * (process.cmdline()[1:5] == ["-P", "-m", "hybrid", "run"])
    (driver,) = drivers
    driver.kill()


def killed_once(user, words, has_saved):
    client = user.start(*user.submit, *words)
    wait_until(lambda: client.poll() is not None or has_saved())
    assert client.poll() is None, client.communicate()
    kill_driver(user.cluster)
    errors = client.communicate()[1]
    assert (client.returncode, "killed by signal 9" in errors, "sending" in errors) == (1, True, False), errors


def test_fold_resumes_in_the_bucket_after_its_driver_is_killed(user, s3, esm):
    bucket = s3.bucket()
    database = s3.put(f"{bucket}/db.fasta", (ROOT / "examples/fold/synthetic_database.fasta").read_bytes())
    # The draft compiles once more for the longer protein, which leaves time for the kill.
    queries = s3.put(f"{bucket}/queries.fasta", f">cspB\n{CSPB}\n>twice\n{CSPB * 2}\n")
    words = ["run", "fold", queries, "--db", database, "--esm", "8M"]
    words += ["--alignment-cache", f"{bucket}/alignments", "--out", f"{bucket}/out"]
    killed_once(user, words, lambda: any(name.endswith(".zip") for name in s3.names(f"{bucket}/out/store")))
    output, errors = user.run(*user.submit, *words)
    assert (output.split()[-1], "head node" in errors) == (f"{bucket}/out/structures/twice.pdb", False)
    out = s3.download(f"{bucket}/out", user.folder / "out")
    assert [(out / f"structures/{name}.pdb").read_text().count(" CA ") for name in ("cspB", "twice")] == [61, 122]
    assert (user.summary("out")["outcomes"]["resumed"] > 0, len(s3.names(f"{bucket}/alignments"))) == (True, 2)


def test_rl_resumes_in_the_bucket_after_its_driver_is_killed(user, s3):
    words = user.robot()
    bucket = s3.upload(user.folder, s3.bucket())
    words += ["--robot", f"{bucket}/robot/scene.xml", "--out", f"{bucket}/out", "--checkpoint-every", "1"]
    killed_once(user, [*words, "--steps", "1e9"], lambda: "learn.bin" in s3.names(f"{bucket}/out/state"))
    planned, _ = user.run(*words, "--gpus", "0", "--dry-run")
    saved = int(planned.split("from step ")[1].split()[0].replace(",", ""))
    user.run(*user.submit, *words, "--steps", str(saved + 256))
    s3.download(f"{bucket}/out", user.folder / "out")
    assert [int(row["steps"]) for row in user.table("out/metrics.csv")] == list(range(128, saved + 257, 128))
    assert (saved > 0, user.summary("out")["stages"]["learn"]["calls"] < 8) == (True, True)
    user.assert_placed("out", {"learn": 1}, ["collect"])
    assert "return:" in user.run("eval", f"{bucket}/out", "--episodes", "1")[0]


def test_sat_resumes_in_the_bucket_after_its_driver_is_killed(user, s3):
    _, _, _, *lanes = user.formula()
    bucket = s3.bucket()
    s3.put(f"{bucket}/in/f.cnf", (user.folder / "f.cnf").read_bytes())
    pigeons = [[13 * bird + hole for hole in range(1, 14)] for bird in range(14)]
    clauses = pigeons + [[-a, -b] for hole in zip(*pigeons, strict=True) for a in hole for b in hole if a < b]
    lines = [f"p cnf 182 {len(clauses)}", *(" ".join(map(str, [*clause, 0])) for clause in clauses)]
    s3.put(f"{bucket}/in/hard.cnf", "\n".join(lines))
    words = ["run", "sat", f"{bucket}/in", *lanes, "--out", f"{bucket}/out"]
    killed_once(user, words, lambda: "f.txt" in s3.names(f"{bucket}/out/models"))
    s3.put(f"{bucket}/in/hard.cnf", "p cnf 1 2\n1 0\n-1 0\n")
    user.run(*user.submit, *words)
    out = s3.download(f"{bucket}/out", user.folder / "out")
    user.assert_solved("out", (out / "models/f.txt").read_text())
    assert [row["status"] for row in user.table("out/results.csv")] == ["SAT", "UNSAT"]
    assert user.summary("out")["outcomes"]["resumed"] == 1


KERNEL = """
import json, sys, nbclient, nbformat

class Client(nbclient.NotebookClient):
    def process_message(self, message, *rest):
        if message["msg_type"] in ("display_data", "update_display_data"):
            frames.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *rest)

notebook, frames = nbformat.read(sys.argv[1], as_version=4), []
Client(notebook, allow_errors=True, timeout=280).execute()
print(json.dumps([[cell.outputs for cell in notebook.cells], frames]))
"""
DEFINITIONS = """
import dataclasses, pathlib, time
import hybrid, helper
from hybrid.data import files
from hybrid.pipelines import Artifacts, Pipeline

@dataclasses.dataclass
class Word:
    text: str
    length: int

class Shout:
    def __init__(self):
        self.mark = pathlib.Path("mark.txt").absolute()

    def __call__(self, file):
        while (text := file.read_bytes().decode()) == "hold":
            time.sleep(0.2)
        loud = helper.loud(text) + self.mark.read_text()
        return Artifacts({f"loud/{text}": loud}, Word(loud, len(text)))

pipeline = Pipeline("shout").map(Shout(), batch=1, replicas=2)
"""


def execute(user, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, user.folder / "own.ipynb")
    return user.start("-c", KERNEL, "own.ipynb", program=[sys.executable])


def test_a_notebook_watches_its_pipeline_in_the_bucket_and_resumes_it_in_a_new_kernel(user, cluster, s3):
    user.write("helper.py", "def loud(text):\n    return text.upper()")
    user.write("mark.txt", "!")
    bucket = s3.bucket()
    for name, text in {"1": "one", "2": "hold"}.items():
        s3.put(f"{bucket}/in/{name}", text)
    call = f"hybrid.submit.run(pipeline, files('{bucket}/in'), address='{cluster.url}', out='{bucket}/out')"
    kernel = execute(user, DEFINITIONS, call)
    wait_until(lambda: kernel.poll() is not None or s3.names(f"{bucket}/out/loud"))
    records = len(s3.names(f"{bucket}/out/.hybrid/commits"))
    wait_until(lambda: kernel.poll() is not None or len(s3.names(f"{bucket}/out/.hybrid/commits")) > records + 1)
    assert kernel.poll() is None, kernel.communicate()
    kill_driver(cluster)
    outputs, frames = json.loads(kernel.communicate()[0])
    assert outputs[-1][-1]["ename"] == "HybridError"
    assert any("1 of 2" in frame for frame in frames)
    s3.put(f"{bucket}/in/2", "three")
    shown = "print(run.results, [one.resumed for one in run.outcomes], (run.folder / 'loud/three').read_text())"
    outputs, _ = json.loads(execute(user, "", DEFINITIONS, f"run = {call}", shown, "run").communicate()[0])
    words = "[Word(text='ONE!', length=3), Word(text='THREE!', length=5)]"
    assert outputs[3][0].get("text") == f"{words} [True, False] THREE!\n", outputs
    assert "<title>shout, replica 0</title>" in outputs[4][0]["data"]["text/html"]


SCRIPT = """
import sys
import hybrid
from hybrid.pipelines import Artifacts, Pipeline

def run(function):
    return hybrid.submit.run(Pipeline("p").map(function), [1, 0], address=sys.argv[1], executor="inline", quiet=True)

first = run(lambda n: Artifacts({"n.bin": bytes(range(256)) * 999}, 1 / n))
print(first.status, first.results, first.failures[0].error, (first.folder / "n.bin").read_bytes()[-2:])
try:
    run(lambda n: range(n).__iter__())
except hybrid.UsageError as error:
    print(error)
"""


def test_a_scripts_folder_comes_back_but_not_through_the_log_and_a_result_that_cannot_is_named(user, cluster):
    user.write("script.py", SCRIPT)
    output, _ = user.run("script.py", cluster.url, program=[sys.executable])
    first, second = output.splitlines()
    assert first == r"partial [1.0] ZeroDivisionError: division by zero b'\xfe\xff'"
    assert "cannot be sent back" in second
    logs = cluster.folder / "ray/session_latest/logs"
    assert 0 < max(log.stat().st_size for log in logs.glob("job-driver-*-fetch-*.log")) < 1000
    wait_until(lambda: not list(logs.glob("hybrid-outputs-*")))


WRITING = """
import os, sys
from pathlib import Path
import hybrid
from hybrid.pipelines import Pipeline

def write(path):
    Path("unnamed.txt").write_text("!")
    return path.write_text("!")

os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_MAX_ATTEMPTS"] = sys.argv[3], "1"
items = [Path("figures/old.txt"), Path("figures/new.txt").absolute()]
run = hybrid.submit.run(Pipeline("p").map(write), items, address=sys.argv[1], out=sys.argv[2], executor="inline")
print(run.results)
"""


def test_a_script_that_cannot_reach_the_bucket_gets_its_results_and_the_files_that_it_named(user, cluster, s3):
    user.write("script.py", WRITING)
    user.write("figures/old.txt", "")
    closed = f"http://127.0.0.1:{free_port()}"
    output, errors = user.run("script.py", cluster.url, f"{s3.bucket()}/a", closed, program=[sys.executable])
    written = {file.name: file.read_text() for file in user.folder.rglob("*.txt")}
    assert (output, written) == ("[1, 1]\n", {"old.txt": "!", "new.txt": "!"})
    assert "no timeline" in errors and "keeps the run's other files" in errors


def test_ten_jobs_that_are_submitted_at_once_all_finish(user, s3):
    code = "from hybrid.pipelines import Pipeline\n\ndef build():\n"
    user.write("ten.py", code + "    return Pipeline('ten').map(lambda n: n * n, replicas='auto'), range(20)\n")
    bucket = s3.bucket()
    jobs = [user.start(*user.submit, "run", "ten.py:build", "--out", f"{bucket}/{number}") for number in range(10)]
    for job in jobs:
        output, errors = job.communicate()
        assert (job.returncode, sorted(map(int, output.split()))) == (0, [n * n for n in range(20)]), errors
