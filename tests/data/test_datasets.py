"""The oracles are pyarrow's own dataset reader and Python's `json`."""

import datetime
import gzip
import http.server
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hybrid.data import Csv, Jsonl, Parquet, files
from hybrid.pipelines import Failed, HybridError, Many, Pipeline, UsageError
from hybrid.pipelines.driver import shards
from tests.pipelines.test_exactly_once import INLINE, Sum, executor, here  # noqa: F401


def make(name, ids):
    Path("in").mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": list(ids)}), f"in/{name}.parquet")


def written(kind=Parquet):
    if kind is Parquet:
        return pq.read_table("out/rows").to_pylist()
    return [json.loads(line) for file in sorted(Path("out/rows").iterdir()) for line in file.read_text().splitlines()]


def ids(kind=Parquet):
    return sorted(row["id"] for row in written(kind))


def invert(row):
    return row | {"inverse": 1 / (row["id"] - 707)}


def invert_all(table):
    return table.append_column("inverse", pc.divide(1, pc.subtract(table["id"], 707)))


@pytest.mark.long
@pytest.mark.parametrize(("batch", "function"), [(None, invert), (128, invert_all)])
def test_a_bad_row_fails_alone_and_is_named_by_file_and_row(batch, function, executor):  # noqa: F811
    make("a", range(500))
    make("b", range(500, 1000))
    pipeline = Pipeline("p").read(Parquet(batch=batch)).map(function, retries=0).write(Parquet())
    for resumed in (0, 1):
        run = pipeline.run(files("in"), out="out", executor=executor)
        assert ([failure.name for failure in run.failures], run.status) == (["in/b.parquet, row 208"], "partial")
        assert (ids(), run.summary["outcomes"]["resumed"]) == ([id for id in range(1000) if id != 707], resumed)


@pytest.mark.parametrize("kind", [Parquet, Jsonl])
@pytest.mark.parametrize("shard_bytes", [2000, 1 << 20])
def test_the_dataset_follows_its_inputs_as_they_change(kind, shard_bytes, monkeypatch):
    def run(shift=0, **options):
        pipeline = Pipeline("p").read(Parquet()).map(lambda row: {"id": row["id"] + shift}).write(kind())
        return pipeline.run(files("in/*.parquet"), **INLINE | options).summary["outcomes"]["resumed"], ids(kind)

    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    for number, name in enumerate("abc"):
        make(name, range(100 * number, 100 * number + 100))
    assert run(limit=1) == (0, list(range(100)))
    assert run() == (1, list(range(300)))
    assert (run(), Path("out/kept").exists()) == ((3, list(range(300))), False)
    make("b", [150])
    assert run(limit=2) == (1, [*range(100), 150, *range(200, 300)])
    Path("in/a.parquet").unlink()
    assert run() == run() == (2, [150, *range(200, 300)])
    max(Path("out/rows").iterdir()).write_text("damaged")
    assert run()[1] == [150, *range(200, 300)]
    assert run(shift=1) == (0, [151, *range(201, 301)])
    assert any(file.read_bytes() == b"damaged" for file in Path("out/kept").rglob("part-*"))


KILLED = """
import os, sys
from hybrid.data import Parquet, files
from hybrid.pipelines import Pipeline
from hybrid.pipelines.driver import commit, shards

shards.SHARD_BYTES = commit.SHARD_BYTES = 9000

def work(row):
    if str(row["id"]) == sys.argv[1]:
        os.kill(os.getpid(), 9)
    return row

pipeline = Pipeline("p", settings=1).read(Parquet()).map(work, batch=50).write(Parquet())
print(pipeline.run(files("in"), out="out", executor="inline").summary["outcomes"]["resumed"])
"""


def test_each_row_is_written_once_across_kills():
    for number in range(10):
        make(number, range(500 * number, 500 * number + 500))
    for last in (1250, 3750):
        assert subprocess.run([sys.executable, "-c", KILLED, str(last)]).returncode == -signal.SIGKILL
        assert len(ids()) == len(set(ids())) < last
    assert 0 < int(subprocess.check_output([sys.executable, "-c", KILLED, "none"])) < 10
    assert ids() == list(range(5000))


def test_every_file_gets_every_column_and_rows_that_do_not_fit_fail_their_input(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    rows = [{"id": 0, "note": None}, {"id": 1, "note": "x", "map": np.eye(2)}, {"id": "two"}, {"id": 3.5}]
    for resumed in (0, 3):
        run = Pipeline("p").map(lambda row: row).write(Parquet()).run(rows, **INLINE)
        assert [(failure.index, "cannot be written" in failure.error) for failure in run.failures] == [(2, True)]
        assert run.summary["outcomes"]["resumed"] == resumed
        assert written() == [
            {"id": 0, "note": None, "map": None},
            {"id": 1, "note": "x", "map": [[1, 0], [0, 1]]},
            {"id": 3.5, "note": None, "map": None},
        ]


def read(reader, content, name="data"):
    Path(name).write_bytes(content)
    run = Pipeline("p").read(reader).run(files(name), executor="inline")
    return run.results, [f"{failure.name}: {failure.error}" for failure in run.failures]


CLEAN = 'zip,name,age\n007,"Åsa, ""Jr""\nand more",3\n010,Bo,\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        gzip.compress(f"\n{CLEAN}\n,,\n".encode()),
        b"sep=;\n" + CLEAN.replace(",", ";").replace("a; ", "a, ").rstrip().encode(),
    ],
)
def test_a_csv_as_people_save_it_gives_the_same_rows(content):
    right = [{"zip": "007", "name": 'Åsa, "Jr"\nand more', "age": 3}, {"zip": "010", "name": "Bo", "age": None}]
    assert read(Csv(types={"age": int}), content) == (right, [])


@pytest.mark.parametrize(
    ("reader", "content", "count", "problem"),
    [
        (Csv(types={"a": int}), b"a,b\n1,2\nx,2\n3,4\n", 2, 'data, line 3: column "a"'),
        (Csv(), b"a,b\n1,2\n1,2,3\n", 1, "data, line 3: it has 3 cells"),
        (Csv(), "a,b\n1,2\nÅ,2\n".encode("cp1252"), 1, "data, line 3: it is not UTF-8"),
        (Csv(), b'a,b\n1,"2\n3,4\n', 0, "line 2: unexpected end of data; is a quotation mark missing?"),
        (Csv(), b"a,a\n1,2\n", 0, 'two columns are called "a"'),
        (Csv(), b"a,b;c\n1,2\n", 0, "give Csv(delimiter"),
        (Jsonl(), b'{"a": 1}\n\n{"a": \n{"a": 3}', 2, "data, line 3: it is not JSON"),
        (Jsonl(batch=9), b'{"a": 1}\n{"a": 2}\nno\n{"a": 3}', 2, "data, line 3: it is not JSON"),
        (Jsonl(), b'[\n{"a": 1}\n]', 0, "JSON over several lines"),
        (Parquet(), b"a,b\n1,2\n", 0, "is not Parquet"),
    ],
)
def test_what_cannot_be_read_is_named(reader, content, count, problem):
    results, (failure,) = read(reader, content)
    assert (len(results), problem in failure) == (count, True), failure


def test_valid_text_is_read_as_it_is():
    assert read(Jsonl(), '"a\ufffd\ufeffb"\n'.encode()) == (["a\ufffd\ufeffb"], [])
    assert read(Csv(quotes=False), b'a\tb\n"Hi" he said\t1\n') == ([{"a": '"Hi" he said', "b": "1"}], [])
    pq.write_to_dataset(pa.table({"id": [1], "year": [2020]}), "hive", ["year"])
    assert Pipeline("p").read(Parquet()).run(files("hive"), executor="inline").results == [{"id": 1, "year": "2020"}]


def test_no_value_is_changed_on_its_way_into_a_dataset():
    def failures(kind, value):
        run = Pipeline("p").map(lambda _: value).write(kind()).run([0], force=True, **INLINE)
        return [failure.error for failure in run.failures]

    sums = pd.DataFrame({"k": ["a", "a"], "v": [1, 2]}).groupby("k").sum()
    assert (failures(Jsonl, sums), written(Jsonl)) == ([], [{"k": "a", "v": 3}])
    assert "a complex has no form in JSON" in failures(Jsonl, {"v": 1j})[0]
    moments = Many([{"at": datetime.date(2020, 1, 1)}, {"at": datetime.datetime(2020, 1, 1, 12)}])
    assert "mixes dates and times" in failures(Parquet, moments)[0]


def test_a_corrected_input_may_change_a_columns_type_and_a_refused_line_is_reported_by_every_run():
    def run():
        run = Pipeline("p").read(Jsonl()).write(Parquet()).run(files("**/*.jsonl"), **INLINE)
        return [failure.name for failure in run.failures], run.summary["outcomes"]["resumed"], written()

    Path("a.jsonl").write_text('{"a": "1"}\nno\n')
    assert [run(), run()] == [(["a.jsonl, line 2"], resumed, [{"a": "1"}]) for resumed in (0, 1)]
    Path("a.jsonl").write_text('{"a": 1}\n')
    assert run() == ([], 0, [{"a": 1}])


def test_a_table_that_fails_whole_is_named_with_its_size_and_bad_rows_count_at_once():
    make("a", range(100_000))
    pipeline = Pipeline("p").read(Parquet(batch=400)).stage(lambda tables: [*map(invert_all, tables)], retries=0)
    assert [row.name for row in pipeline.run(files("in"), executor="inline").failures] == [
        "in/a.parquet, the 400 rows from row 401"
    ]
    with pytest.raises(HybridError, match="max-failures"):
        Pipeline("p").read(Parquet()).map(lambda row: Failed("no")).run(files("in"), max_failures=5, **INLINE)
    assert json.loads(Path("out/summary.json").read_text())["stages"]["lambda"]["failed"] < 100


def test_a_state_is_not_given_an_edited_file_a_second_time():
    for text, error in (("1\n2\n", []), ("1\n4\n", [True])):
        Path("a.jsonl").write_text(text)
        run = Pipeline("p").read(Jsonl()).stage(Sum()).run(files("a.jsonl"), **INLINE)
        assert ["--force" in failure.error for failure in run.failures] == error
        assert Path("out/state/sum.bin").read_text().split()[0] == "3"


def test_a_cache_sees_a_remote_file_change_and_new_settings():
    def run(settings):
        pipeline = (
            Pipeline("p", settings=settings)
            .map(lambda file: file)
            .map(lambda file: file.read_bytes(), "read", cache=True)
        )
        run = pipeline.run(files("file://a.txt"), **INLINE)
        return run.results, run.summary["stages"]["read"]["items"]

    for text, settings in ((b"old", 1), (b"newer", 1), (b"newer", 2)):
        Path("a.txt").write_bytes(text)
        assert run(settings) == ([text], 1)


def test_a_pattern_that_matches_nothing_is_refused_and_marks_are_passed_over():
    make("a[1]", [1])
    Path("in/_SUCCESS").touch()
    assert files("in") == files("in/a[1].parquet") == files("**/*.parquet", "in") == [Path("in/a[1].parquet")]
    with pytest.raises(UsageError, match="no file matches"):
        files("in/*.csv")


class Tagged(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("ETag", Path("a.jsonl").read_text().strip())
        super().end_headers()


def test_files_are_read_from_a_server_and_again_only_when_they_change():
    def run(pattern):
        run = Pipeline("p").read(Jsonl()).run(files(pattern), **INLINE)
        return run.results, run.outcomes[0].resumed

    Path("a.jsonl").write_text("1\n")
    assert [run("file://*.jsonl"), run("file://*.jsonl")] == [([1], False), ([1], True)]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tagged) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
        assert [run(url), run(url)] == [([1], False), ([1], True)]
        Path("a.jsonl").write_text("2\n")
        assert run(url) == ([2], False)
        server.shutdown()
