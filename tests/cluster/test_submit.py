"""`hybrid submit` and `ray job submit`, against a real job server whose nodes cannot see the sender's files."""

import contextlib
import http.server
import json
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import dratify
import psutil
import pytest

from hybrid.cli.main import main
from hybrid.submit.package import MOST_BYTES
from tests.cluster.nodes import can_hide_files, free_port
from tests.cluster.users import User, three_nodes, wait_until

pytestmark = [pytest.mark.long, pytest.mark.skipif(not can_hide_files(), reason="this system gives no mount namespace")]

ODD = 'it\'s "a" $HOME `id`; #\t: é😀'
UNSATISFIABLE = "p cnf 2 4\n1 2 0\n-1 2 0\n1 -2 0\n-1 -2 0\n"

OWN = """
import dataclasses, pathlib, time
from hybrid.pipelines import Artifacts, Failed, Pipeline, Positional
import helper

@dataclasses.dataclass
class Config:
    folder: Positional[pathlib.Path]
    suffix: pathlib.Path | None = None
    note: pathlib.Path | None = None
    text: str = ""

@dataclasses.dataclass
class Read:
    config: Config

    def __call__(self, paths):
        text = paths[0].read_text()
        while text == "hold":
            time.sleep(1)
        if text == "bad":
            return [Failed("a bad item")]
        suffix = self.config.suffix.read_text() if self.config.suffix else ""
        return [Artifacts({f"read/{paths[0].name}": text}, [helper.WORD, text + suffix, self.config.text])]

def build(config: Config):
    if config.note:
        config.note.write_text(pathlib.Path("extra.txt").read_text())
    return Pipeline("own").stage(Read(config), batch=1), sorted(config.folder.iterdir())
"""


@pytest.fixture(scope="module")
def cluster():
    with three_nodes(jobs=True) as cluster:
        yield cluster


@pytest.fixture
def user(cluster):
    with contextlib.closing(User(cluster)) as user:
        user.submit = ["submit", "--address", cluster.url]
        yield user


def own(user, *items):
    user.write("code/own.py", OWN)
    user.write("code/helper.py", "WORD = 'beside'")
    for index, text in enumerate(items):
        user.write(f"items/{index}", text)
    return ["run", "code/own.py:build", "items", "--out", "out"]


def status(user, errors):
    job = next(line for line in errors.splitlines() if line.startswith("job: ")).split()[1]
    script = "import sys; from ray.job_submission import JobSubmissionClient as C; "
    script += "print(C(sys.argv[1]).get_job_status(sys.argv[2]))"
    return user.run(user.cluster.url, job, program=[sys.executable, "-c", script])[0].strip()


def on_head(cluster, path):
    return cluster.disk_of(cluster.head) / Path(path).relative_to(cluster.disk)


def kept(cluster, errors):
    line = next(line for line in errors.splitlines() if line.startswith("the head node keeps the run folder in "))
    return on_head(cluster, line.partition(" folder in ")[2])


def test_the_cluster_of_these_tests_keeps_to_loopback(cluster):
    addresses = set()
    for process in psutil.Process(cluster.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_users_pipeline_goes_with_its_inputs_and_comes_back_and_resumes(user, cluster):
    words = [*own(user, "a", "bad"), "--config", "settings.yaml", f"--text={ODD}", "--note", "note.txt"]
    user.write(".gitignore", "*")
    user.write(f"../{ODD}", "!")
    user.write("extra.txt", "sent too")
    user.write("settings.yaml", f"suffix: {json.dumps(str(user.folder.parent / ODD), ensure_ascii=False)}")
    output, errors = user.run(*user.submit, "--send", "extra.txt", "--", *words, code=1)
    assert json.loads(output) == ["beside", "a!", ODD]
    assert "a bad item" in errors
    assert (user.folder / "out/read/0").read_text() == (kept(cluster, errors) / "read/0").read_text() == "a"
    assert (user.folder / "note.txt").read_text() == "sent too"
    user.write("items/1", "b")
    (user.folder / "note.txt").unlink()
    output, _ = user.run(*user.submit, "--send", "extra.txt", "--", *words)
    assert [json.loads(line)[1] for line in output.splitlines()] == ["a!", "b!"]
    assert user.summary("out")["outcomes"]["resumed"] == 1


def test_an_unsatisfiable_formula_is_a_succeeded_job_and_its_proof_comes_back(user):
    words = ["run", "sat", "-", "--proof", "proof.drat", "--lanes", "cdcl"]
    output, errors = user.run(*user.submit, "--", *words, stdin=UNSATISFIABLE)
    assert [line for line in output.splitlines() if not line.startswith("c ")] == ["s UNSATISFIABLE"]
    assert status(user, errors) == "SUCCEEDED"
    assert dratify.check_proof(dratify.parse_dimacs(UNSATISFIABLE), (user.folder / "proof.drat").read_text()).ok


def test_a_plain_ray_job_succeeds_on_an_answer_and_keeps_its_outputs(user, cluster):
    user.write("f.cnf", UNSATISFIABLE)
    command = ["hybrid", "run", "sat", "f.cnf", "--lanes", "cdcl", "--out", "plain/a", "--proof", "plain.drat"]
    output, _ = user.run("job", *user.submit, "--working-dir", ".", "--", *command, program=["ray"])
    assert "s UNSATISFIABLE" in output
    home = cluster.disk / "home/hybrid-runs"
    assert f"{home}/plain/a" in output
    assert "UNSAT" in on_head(cluster, home / "plain/a/results.csv").read_text()
    assert on_head(cluster, home / "plain.drat").is_file()


def test_a_plain_ray_job_runs_on_the_nodes_and_keeps_its_default_folder(user, cluster):
    words = own(user, "a")[:-2]
    output, _ = user.run("job", *user.submit, "--working-dir", ".", "--", "hybrid", *words, program=["ray"])
    assert '["beside", "a", ""]' in output
    (out,) = on_head(cluster, cluster.disk / "home/hybrid-runs/runs").glob("own-*")
    assert (out / "read/0").read_text() == "a"


def test_fold_finishes_as_a_job(user, esm):
    output, _ = user.run(*user.submit, "--", *user.proteins())
    (out,) = (user.folder / "runs").iterdir()
    user.assert_folded(out)
    assert (user.folder / output.split()[-1]).samefile(out / "structures/cspB.pdb")


def test_rl_finishes_as_a_job_and_its_policy_can_be_scored_here(user):
    user.run(*user.submit, "--", *user.robot(), "--out", "out")
    user.assert_trained("out")
    assert "return:" in user.run("eval", "out", "--episodes", "1")[0]


def test_sat_finishes_as_a_job(user):
    output, errors = user.run(*user.submit, "--", *user.formula(), "--out", "out")
    user.assert_solved("out", output)
    assert status(user, errors) == "SUCCEEDED"


def test_a_job_that_is_not_waited_for_can_be_stopped_and_followed_later(user, cluster):
    words = own(user, "a", "hold")
    job, errors = user.run(*user.submit, "--no-wait", "--", *words)
    twin = on_head(cluster, cluster.disk / "home" / errors.split("~/")[1].split()[0])
    wait_until((twin / "read/0").exists)
    assert "another run is using this folder" in user.run(*user.submit, "--", *words, code=2)[1]
    assert user.run(*user.submit, "--stop", job.strip())[0] == ""
    assert user.summary("out")["status"] == "interrupted"
    # A machine that did not send the job.
    output, _ = user.run(*user.submit, "--attach", job.strip(), env={"HYBRID_CACHE": "cache"}, code=130)
    assert json.loads(output)[1] == (user.folder / "runs" / job.strip() / "read/0").read_text() == "a"


def test_ctrl_c_stops_the_job_and_brings_back_a_folder_that_resumes_here(user):
    words = own(user, "a", "hold")
    client = user.start(*user.submit, "--", *words)
    assert json.loads(client.stdout.readline())[1] == "a"
    client.send_signal(signal.SIGINT)
    errors = client.communicate()[1]
    assert (client.returncode, status(user, errors)) == (130, "STOPPED")
    user.write("items/1", "b")
    user.run(*words, "--executor", "inline")
    assert user.summary("out")["outcomes"]["resumed"] == 1


def test_a_folder_moves_between_here_and_the_cluster_and_starts_afresh_once_deleted(user, cluster):
    words = [*own(user), "--executor", "inline"]
    for count, is_job in enumerate((False, True, False, True)):
        user.write(f"items/{count}", "a")
        _, errors = user.run(*([*user.submit, "--"] if is_job else []), *words)
        assert user.summary("out")["outcomes"]["resumed"] == count
    shutil.rmtree(user.folder / "out")
    _, errors = user.run(*user.submit, "--", *words)
    assert user.summary("out")["outcomes"]["resumed"] == 0
    assert Path(f"{kept(cluster, errors)}.2/read/3").is_file()


DATASET = """
from hybrid.data import Jsonl, files
from hybrid.pipelines import Pipeline

def build():
    return Pipeline("p").read(Jsonl()).map(lambda n: n * {factor}).write(Jsonl()), files("in.jsonl")
"""


def test_the_rows_of_an_earlier_version_leave_the_senders_dataset_too_but_not_in_a_dry_run(user):
    def rows(factor, *flags):
        user.write("p.py", DATASET.format(factor=factor))
        words = ["run", "p.py:build", "--out", "out", "--executor", "inline", *flags]
        user.run(*user.submit, "--send", "in.jsonl", "--", *words)
        lines = (line for file in user.folder.glob("out/rows/*") for line in file.read_text().splitlines())
        return sorted(json.loads(line)["value"] for line in lines)

    user.write("in.jsonl", "1\n2\n")
    assert (rows(2, "--dry-run"), (user.folder / "out").exists()) == ([], False)
    assert rows(2) == [2, 4]
    names = set(user.folder.glob("out/**/*"))
    assert (rows(10, "--dry-run"), set(user.folder.glob("out/**/*"))) == ([2, 4], names)
    assert rows(10) == [10, 20]


def test_a_large_result_and_a_large_input_from_a_local_run_resume_in_a_job(user):
    words = [*own(user, "a" * 100_000), "--executor", "inline"]
    user.write("code/own.py", OWN.replace("paths[0].read_text()", "paths[0].read_text()[:100_000]"))
    user.write("items/1", "b" * (65 << 20))
    for prefix, resumed in (([], 0), ([*user.submit, "--"], 2)):
        user.run(*prefix, *words)
        assert user.summary("out")["outcomes"]["resumed"] == resumed


def test_inputs_in_the_run_folder_are_read_as_the_sender_has_them(user):
    user.run(*own(user, "a"), "--executor", "inline")
    words = [*user.submit, "--", "run", "code/own.py:build", "out/in", "--out", "out", "--executor", "inline"]
    for texts in ("ab", "cb", "c"):
        shutil.rmtree(user.folder / "out/in", ignore_errors=True)
        for number, text in enumerate(texts):
            user.write(f"out/in/{number + 1}", text)
        assert sorted(json.loads(line)[1] for line in user.run(*words)[0].splitlines()) == sorted(texts)
    assert "earlier run in this folder" not in user.run(*words)[1]


WRITING = """
import os, pathlib
from hybrid.pipelines import Pipeline

def build():
    # These nodes share Ray's folder. Without this file, it looks as it does on a node that has its own.
    if {is_elsewhere}:
        pathlib.Path(os.environ["HYBRID_SENT_FILES"]).with_name("settings.yaml").unlink()
    return Pipeline("p").map(lambda path: path.write_text("!")), [pathlib.Path("figures/a")]
"""


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_stage_is_warned_of_files_that_it_writes_on_another_node_than_the_head(user, is_elsewhere):
    user.write("p.py", WRITING.format(is_elsewhere=is_elsewhere))
    user.write("figures/b", "")
    _, errors = user.run(*user.submit, "--send", "figures", "--", "run", "p.py:build")
    assert ('"figures" are not on the head node' in errors) == is_elsewhere


def test_a_shared_disk_is_written_in_place_and_no_fetch_leaves_outputs_on_the_head(user, cluster, tmp_path):
    words = [*own(user, "a"), "--executor", "inline"]
    _, errors = user.run(*user.submit, "--", *words, "--out", str(tmp_path / "shared"))
    assert (tmp_path / "shared/read/0").is_file()
    assert "head node" not in errors
    _, errors = user.run(*user.submit, "--no-fetch", "--", *words, "--out", str(user.folder / "far"))
    assert kept(cluster, errors) == on_head(cluster, user.folder / "far")
    assert ((kept(cluster, errors) / "read/0").is_file(), (user.folder / "far").exists()) == (True, False)


def test_a_large_input_is_left_as_a_path_on_the_cluster(user, cluster):
    user.write("large.cnf", UNSATISFIABLE + f"c {'x' * 1021}\n" * (MOST_BYTES >> 10))
    words = [*user.submit, "--", "run", "sat", "large.cnf", "--lanes", "cdcl"]
    assert f"there is no {user.folder}/large.cnf, and it is too large to send" in user.run(*words, code=2)[1]
    on_head(cluster, user.folder).mkdir(parents=True)
    shutil.move(user.folder / "large.cnf", on_head(cluster, user.folder))
    words[words.index("large.cnf")] = str(user.folder / "large.cnf")
    assert "s UNSATISFIABLE" in user.run(*words)[0]


@pytest.mark.parametrize(("token", "cause"), [("0" * 64, "refuses this machine's token"), (None, "wants a token")])
def test_a_wrong_or_missing_token_is_named(user, token, cause):
    _, errors = user.run(*user.submit, "--", *own(user, "a"), env={"RAY_AUTH_TOKEN": token}, code=2)
    assert cause in errors
    assert (len(errors.splitlines()), (user.folder / "out").exists()) == (1, False)


def test_a_closed_port_or_one_that_is_not_the_job_servers_is_named(user, cluster):
    words = own(user, "a")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        for address, cause in {
            f"http://127.0.0.1:{free_port()}": "connection refused",
            f"127.0.0.1:{other.server_port}": "is not Ray's job server",
            cluster.address: "cannot reach Ray's job server",
        }.items():
            # Ray's own client would go to RAY_ADDRESS.
            _, errors = user.run("submit", "--address", address, "--", *words, env={"RAY_ADDRESS": cluster.url}, code=2)
            assert errors.startswith(f"error: --address {address}: ")
            assert cause in errors


def test_a_silent_port_and_an_unknown_job_are_named(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "(no answer)" in user.run("submit", "--address", address, "--attach", "a", code=2)[1]
    assert "knows no job a;" in user.run(*user.submit, "--attach", "a", code=2)[1]


def test_a_log_is_picked_up_where_a_broken_connection_left_it(user, cluster):
    connections = []

    def relay(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def tunnel():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(cluster.url.split(":")[2])))
                connections.extend(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=relay, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        client = user.start("submit", "--address", address, "--", *own(user, "a", "hold"), "--executor", "inline")
        assert json.loads(client.stdout.readline())[1] == "a"
        count = len(connections)
        for connection in connections[:count]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: len(connections) >= count + 4)
        client.terminate()
        output, errors = client.communicate()
    assert (client.returncode, output, errors.count("the head node keeps")) == (130, "", 1)
    assert user.summary("out")["status"] == "interrupted"


def test_a_job_has_a_name_and_variables_and_is_listed_with_its_command(user, cluster):
    code = "import os\nfrom hybrid.pipelines import Pipeline\n\ndef build():\n"
    user.write("echo.py", code + "    return Pipeline('echo').map(lambda name: os.environ[name]), ['GREETING']\n")
    address, greeting = ["submit", "--address", cluster.url], ODD.replace("$HOME", "= 5$")
    output, _ = user.run(
        *address, "--name", "my.echo", "--env", f"GREETING={greeting}", "--", "run", "echo.py:build", "--out", ODD
    )
    assert json.loads(output) == greeting
    name, state, _, _, title = user.run(*address, "--list")[0].splitlines()[-1].split(maxsplit=4)
    assert (name[:8], state, title[:30]) == ("my.echo-", "succeeded", "hybrid run echo.py:build --out")
    assert json.loads(user.run(*address, "--attach", name)[0]) == greeting
    assert user.run(*address, "--list", env={"LOGNAME": "somebody-else"})[0] == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "HF_TOKEN=hunter2"], "--env HF_TOKEN is a secret"),
        (["--env", "AWS_SECRET_ACCESS_KEY=hunter2"], "is a secret"),
        (["--pip", "requirements.txt"], "give one package each time"),
        (["--pip=-r more.txt"], "give one package each time"),
        (["--env", "PGPASSWORD=hunter2"], "is a secret"),
        (["--env", "OPENAI_KEY=hunter2"], "is a secret"),
        (["--env", "PIP_EXTRA_INDEX_URL=http://hunter2@127.0.0.1/simple"], "is a secret"),
        (["--pip", "git+https://hunter2@127.0.0.1/a.git"], "or a token"),
        (["--pip", "https://127.0.0.1/a.whl?token=hunter2"], "or a token"),
        (["--env", "DB=host=a password=hunter2"], "is a secret"),
        (["--env", "NGROK_AUTHTOKEN=hunter2"], "is a secret"),
        (["--pip", "libs/mine"], "its full path on the nodes"),
        (["--pip", "mine-1.0.tar.gz"], "its full path on the nodes"),
        (["--pip", "./mine"], "its full path on the nodes"),
        (["--pip", "https://me:hunter2@127.0.0.1/a.whl"], "has a password"),
        (["--env", "PRICE=$five"], "Ray would replace what follows the $"),
        (["--env", "OMP_NUM_THREADS=8"], "hybrid sets this variable itself"),
        (["--env", "hunter2"], "--env takes NAME=VALUE"),
        (["--name", "../up"], "--name '../up'"),
    ],
)
def test_a_bad_name_or_a_secret_is_refused_before_anything_is_sent(flags, message, capsys):
    assert main(["submit", *flags, "--", "run", "sat", "f.cnf"]) == 2
    errors = capsys.readouterr().err
    assert message in errors and "hunter2" not in errors
