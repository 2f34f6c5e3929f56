"""A run folder in a bucket, on a real S3 server."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet
import pytest

from hybrid import HybridError, UsageError
from hybrid.buckets import mirror
from hybrid.cli.main import main
from hybrid.data import Jsonl, Parquet, files
from hybrid.pipelines import Artifacts, Pipeline, RunFolder
from hybrid.pipelines.driver import commit, shards
from tests.pipelines.workload import Tally

INLINE = {"executor": "inline", "quiet": True}
ODD = "it's [a] *?#%20+ é😀.txt"


def page(number):
    return Artifacts({f"pages/{number}.txt": f"page {number}\n" * 1000}, number * number)


def pages():
    return Pipeline("pages").map(page)


def downloads(s3):
    """The names of the objects that have been read, but for the log's."""
    names = (path.split("/", 3)[3:] for method, path, _ in s3.control() if method == "GET")
    return {name for (name,) in filter(None, names) if not name.startswith(".hybrid/commits/")}


def rows(s3, out):
    tables = (pyarrow.parquet.read_table(io.BytesIO(s3.get(f"{out}/rows/{name}"))) for name in s3.names(f"{out}/rows"))
    return [row for table in tables for row in table.to_pylist()]


def test_a_bucket_gets_the_files_that_a_disk_does_and_the_machine_keeps_none(s3, bucket, capsys):
    local = pages().run(range(3), out="local", **INLINE).folder
    run = pages().run(range(3), out=f"{bucket}/a b", executor="inline")
    on_disk = {str(file.relative_to(local)) for file in local.rglob("*") if file.is_file()} - {".lock"}
    assert {name for name in s3.names(f"{bucket}/a b") if not name.startswith(".hybrid/commits/")} == on_disk
    assert s3.get(f"{bucket}/a b/pages/2.txt") == (local / "pages/2.txt").read_bytes()
    assert (run.results, str(run.folder)) == ([0, 1, 4], f"{bucket}/a b")
    assert sorted(file.name for file in run.folder.glob("pages/*")) == ["0.txt", "1.txt", "2.txt"]
    assert f"out: {bucket}/a b\n" in (run.folder / "config.yaml").read_text()
    assert f"report: {bucket}/a b/report.html" in capsys.readouterr().err
    assert b"working-copies" not in s3.get(f"{bucket}/a b/report.html")
    assert {file.name for file in Path("cache").rglob("*") if file.is_file()} <= {"lock", "owner"}


def test_a_resume_on_another_machine_downloads_no_artifact(s3, bucket, move):
    pages().run(range(5), out=f"{bucket}/a", **INLINE)
    move()
    s3.control()
    run = pages().run(range(6), out=f"{bucket}/a", **INLINE)
    assert ([one.resumed for one in run.outcomes], run.results) == ([True] * 5 + [False], [0, 1, 4, 9, 16, 25])
    assert downloads(s3) == {
        "run.json",
        "manifest.json",
        "summary.json",
        "ledger.jsonl",
        "events.jsonl",
        "written.jsonl",
    }
    assert len(s3.get(f"{bucket}/a/ledger.jsonl").splitlines()) == 6


def test_a_file_that_is_edited_or_deleted_in_the_bucket_is_made_again_and_the_edit_is_kept(s3, bucket):
    out = f"{bucket}/a"
    pages().run(range(4), out=out, **INLINE)
    right = s3.get(f"{out}/pages/1.txt")
    s3.put(f"{out}/pages/1.txt", right.upper())
    s3.delete(f"{out}/pages/2.txt")
    s3.put(f"{out}/notes.txt", "mine")
    run = pages().run(range(4), out=out, **INLINE)
    assert [one.resumed for one in run.outcomes] == [True, False, False, True]
    assert (s3.get(f"{out}/pages/1.txt"), s3.get(f"{out}/kept/1/pages/1.txt")) == (right, right.upper())
    assert (s3.get(f"{out}/notes.txt"), len(s3.names(f"{out}/pages"))) == (b"mine", 4)


def test_names_are_not_patterns_and_large_results_come_back(s3, bucket, move):
    pipeline = Pipeline("odd").map(lambda name: Artifacts({f"in/{name}": name}, name * 20_000))
    for is_resumed in (False, True):
        run = pipeline.run([ODD, "a"], out=f"{bucket}/{ODD}", **INLINE)
        assert ([one.resumed for one in run.outcomes], run.results) == ([is_resumed] * 2, [ODD * 20_000, "a" * 20_000])
        move()
    assert s3.get(f"{bucket}/{ODD}/in/{ODD}").decode() == ODD


def test_a_dataset_gains_a_column_loses_an_input_and_starts_again_as_on_a_disk(s3, bucket, move):
    pipeline, out = Pipeline("rows").map(dict).write(Parquet()), f"{bucket}/a"
    first = [{"a": os.urandom(200_000).hex()}, {"a": "two"}]
    pipeline.run(first, out=out, **INLINE)
    move()
    s3.control()
    pipeline.run([*first, {"a": "three"}], out=out, **INLINE)
    assert sum(size for method, path, size in s3.control() if method == "GET" and "/rows/" in path) < 200_000
    pipeline.run([first[1], {"a": "three"}, {"a": "four", "b": 4}], out=out, **INLINE)
    assert rows(s3, out) == [{"a": "two", "b": None}, {"a": "three", "b": None}, {"a": "four", "b": 4}]
    pipeline.run([{"c": 1}], out=out, force=True, **INLINE)
    assert rows(s3, out) == [{"c": 1}]
    kept = [row["a"] for number in (1, 2) for row in rows(s3, f"{out}/kept/{number}")]
    assert set(kept) == {first[0]["a"], "two", "three", "four"}


def test_a_search_for_inputs_does_not_go_into_a_run_folder(s3, bucket):
    s3.put(f"{bucket}/in.jsonl", '{"a": 1}\n')
    Pipeline("copy").read(Jsonl()).write(Jsonl()).run(files(bucket), out=f"{bucket}/out", **INLINE)
    for pattern in (bucket, f"{bucket}/**/*.jsonl"):
        assert [file.name for file in files(pattern)] == [f"{bucket}/in.jsonl"]
    assert len(files(f"{bucket}/out/rows")) == 1


def test_the_working_copy_drops_what_is_sent_and_old_records_are_folded_into_one(s3, bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_DROPPED_AFTER_SECONDS", 0.0)
    monkeypatch.setattr(mirror, "_RECORDS_IN_A_BASE", 2)
    with RunFolder.open(f"{bucket}/a", "p") as folder:
        for number in range(8):
            folder.write(f"pages/{number}", "text")
            folder.mirror.commit()
        assert [file.name for file in folder.path.glob("pages/*")] == ["7"]
        assert len(s3.names(f"{bucket}/a/.hybrid/commits")) <= 4
        folder.remove("pages/0")
    assert s3.names(f"{bucket}/a/pages") == list("1234567")
    records = map(json.loads, s3.get(f"{bucket}/a/written.jsonl").splitlines())
    assert [kind for record in records for kind in record] == ["files"] * 8 + ["removed"]


def test_a_file_that_is_held_open_stays_and_an_edit_during_the_run_is_kept(s3, bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_DROPPED_AFTER_SECONDS", 0.0)
    with RunFolder.open(f"{bucket}/a", "p") as folder, folder.write("own/log", "").open("ab", buffering=0) as log:
        for text in ("one", "two"):
            folder.write("table.csv", text)
            log.write(text.encode())
            for _ in range(3):
                folder.mirror.commit()
            if text == "one":
                s3.put(f"{bucket}/a/table.csv", "edited")
    assert [s3.get(f"{bucket}/a/{name}") for name in ("own/log", "table.csv", "kept/1/table.csv")] == [
        b"onetwo",
        b"two",
        b"edited",
    ]


def test_a_second_live_run_is_refused_on_this_machine_and_on_another(bucket, move):
    with RunFolder.open(f"{bucket}/a", "pages"):
        for _ in range(2):
            with pytest.raises(UsageError, match=f"--out {bucket}/a: another run is using this folder"):
                pages().run([1], out=f"{bucket}/a", **INLINE)
            move()
    assert pages().run([1], out=f"{bucket}/a", **INLINE).results == [1]


def test_a_run_that_was_taken_for_dead_cannot_write_again(s3, bucket, move, impatient):
    paused = RunFolder.open(f"{bucket}/a", "p")
    move()
    with RunFolder.open(f"{bucket}/a", "p") as folder:
        folder.write("answer.txt", "second")
    paused.write("answer.txt", "first")
    with pytest.raises(HybridError, match="another run has taken over"):
        paused.close()
    assert s3.get(f"{bucket}/a/answer.txt") == b"second"
    RunFolder.open(f"{bucket}/a", "p").close()
    assert s3.get(f"{bucket}/a/answer.txt") == b"second"


def counted(number):
    return Artifacts({f"sums/{number}": str(number)}, [number, 2 * number])


@pytest.mark.long
def test_wherever_the_bucket_is_cut_off_each_input_is_counted_and_written_once(
    s3, bucket, move, impatient, monkeypatch
):
    monkeypatch.setattr(commit, "_UPLOAD_SECONDS", 0.0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    pipeline = Pipeline("tally").map(counted).map(Tally()).write(Parquet())
    pipeline.run(range(2), out=f"{bucket}/start", **INLINE)
    start, step = s3.download(f"{bucket}/start", Path("start")), int(os.environ.get("HYBRID_TEST_STEP", "4"))
    for writes in range(0, 1000, step):
        out, reported = s3.upload(start, f"{bucket}/{writes}"), []
        s3.control(writes_left=writes)
        try:
            pipeline.run(range(4), out=out, on_result=reported.append, **INLINE)
            break
        except HybridError as error:
            assert "Access Denied" in str(error)
        s3.control()
        move()
        again = []
        pipeline.run(range(5), out=out, on_result=again.append, **INLINE)
        assert sorted(json.loads(s3.get(f"{out}/state/tally.bin"))) == list(range(5))
        assert sorted(row["number"] for row in rows(s3, out)) == list(range(5))
        assert {one.name for one in reported} <= {one.name for one in again if one.resumed}
        assert (s3.names(f"{out}/sums"), s3.names(f"{out}/.hybrid/uploads")) == (list("01234"), [])
    assert 30 < writes < 900


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/theirs.txt", "it holds files that are not a run's, such as theirs.txt"),
        ("a", "this is a file"),
        ("a/.hybrid/commit.json", "a copy of a run that was killed"),
        ("a/.hybrid/commits/000000000001", "is damaged"),
    ],
)
def test_a_place_that_is_not_a_runs_is_refused_untouched(s3, bucket, name, message):
    s3.put(f"{bucket}/{name}", "text")
    with pytest.raises(UsageError, match=message):
        pages().run([1], out=f"{bucket}/a", **INLINE)
    assert s3.names(bucket) == [name]


def test_a_missing_bucket_another_pipelines_folder_and_a_store_that_overwrites_are_refused(s3, bucket):
    with pytest.raises(UsageError, match=f"{bucket}-not/a.*bucket does not exist"):
        pages().run([1], out=f"{bucket}-not/a", **INLINE)
    RunFolder.open(f"{bucket}/a", "other").close()
    with pytest.raises(UsageError, match="holds a run of other, not pages"):
        pages().run([1], out=f"{bucket}/a", **INLINE)
    s3.control(is_exclusive=False)
    with pytest.raises(UsageError, match="no conditional writes"):
        pages().run([1], out=f"{bucket}/b", **INLINE)
    assert s3.names(f"{bucket}/b") == []


def test_a_dry_run_writes_nothing(s3, bucket):
    assert [one.status for one in pages().run([1], out=f"{bucket}/a", dry_run=True).outcomes] == ["pending"]
    pages().run([1], out=f"{bucket}/a", **INLINE)
    s3.control()
    planned = pages().run([1, 2], out=f"{bucket}/a", dry_run=True)
    assert [one.index for one in planned.outcomes if one.status == "pending"] == [1]
    assert {method for method, _, _ in s3.control()} == {"GET", "HEAD"}


def test_a_folder_moves_between_a_disk_and_a_bucket_unless_its_run_is_live(s3, bucket):
    out = s3.upload(pages().run(range(2), out="first", **INLINE).folder, f"{bucket}/a")
    assert pages().run(range(3), out=out, **INLINE).summary["outcomes"]["resumed"] == 2
    copy = s3.download(out, Path("second"))
    assert pages().run(range(4), out=copy, **INLINE).summary["outcomes"]["resumed"] == 3
    with RunFolder.open(out, "pages"), pytest.raises(UsageError, match="copied from a bucket while its run was live"):
        pages().run(range(4), out=s3.download(out, Path("third")), **INLINE)


SLOW = """
import time
from hybrid.pipelines import Artifacts, Pipeline

def slow(number):
    time.sleep(0.2)
    return Artifacts({f"n/{number}": "x"}, number)

def build():
    return Pipeline("slow").map(slow, batch=1), range(10_000)
"""


@pytest.mark.long
def test_status_and_report_read_a_live_run_and_what_a_killed_one_printed_is_kept(s3, bucket, capsys):
    Path("slow.py").write_text(SLOW)
    words = ["run", "slow.py:build", "--out", (out := f"{bucket}/a"), "--executor", "inline"]
    with subprocess.Popen([sys.executable, "-m", "hybrid", *words], stdout=subprocess.PIPE) as live:
        try:
            printed = [int(live.stdout.readline()) for _ in range(20)]
            assert (main(["status", out]), main(["report", out])) == (0, 0)
        finally:
            live.kill()
    output = capsys.readouterr().out
    assert output.startswith("running on ") and output.endswith(f"{out}/report.html\n")
    assert b"running" in s3.get(f"{out}/report.html")
    assert main([*words, "--limit", str(len(printed))]) == 0
    assert json.loads(s3.get(f"{out}/summary.json"))["outcomes"]["resumed"] == len(printed)
    assert "waiting" not in capsys.readouterr().err
    assert main([*words, "--limit", "1"]) == main(["plan", out, "--cpus", "8"]) == main(["clean", out]) == 0


def test_clean_removes_a_buckets_stale_files(s3, bucket, capsys):
    for count in (3, 1):
        pages().run(range(count), out=f"{bucket}/a", **INLINE)
    assert main(["clean", f"{bucket}/a", "--yes"]) == 0
    assert (f"stale  {bucket}/a/pages/2.txt" in capsys.readouterr().out, s3.names(f"{bucket}/a/pages")) == (
        True,
        ["0.txt"],
    )
    assert main(["status", f"{bucket}/b"]) == 2
    assert f"{bucket}/b: no such folder" in capsys.readouterr().err


def large(number):
    time.sleep(0.1)
    return Artifacts({f"large/{number}": bytes([number]) * (2 << 20), f"small/{number}": "x"}, number)


@pytest.mark.long
def test_a_worker_puts_a_large_artifact_in_the_bucket_itself(s3, bucket, monkeypatch):
    sent, upload = [], mirror.Mirror._upload
    monkeypatch.setattr(
        mirror.Mirror, "_upload", lambda self, name, *rest: (sent.append(name), upload(self, name, *rest))
    )
    pipeline = Pipeline("large").map(large, local=True)
    assert pipeline.run([1, 2], out=f"{bucket}/a", quiet=True).results == [1, 2]
    assert ("small/2" in sent, "large/2" in sent) == (True, False)
    assert (s3.get(f"{bucket}/a/large/2"), s3.names(f"{bucket}/a/.hybrid/uploads")) == (bytes([2]) * (2 << 20), [])
    assert pipeline.run([1, 2], out=f"{bucket}/a", quiet=True).summary["outcomes"]["resumed"] == 2
