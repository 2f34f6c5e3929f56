import csv
import json
import pickle
import random
import re
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest

from hybrid.cli.main import main
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import Pipeline
from hybrid.runs.report import Line, chart, tag
from hybrid.runs.report.writing import Report
from hybrid.tables import csv_text, read_rows

STUCK = """
import time
from hybrid.pipelines import Pipeline

def stuck(batch):
    time.sleep(600)

def build():
    return Pipeline("own").stage(stuck, local=True), [0]
"""


def invert(batch):
    return [1 / x for x in batch]


def status_in(folder):
    return re.search(r'<h1>.*?badge \w+">(\w+)<', (folder / "report.html").read_text())[1]


def test_failures_are_grouped_by_cause_and_the_command_writes_the_same_page_as_the_run(tmp_path):
    run = Pipeline("p").stage(invert, retries=0).run([0, 4, 0.0, "x"], out=tmp_path, executor="inline")
    page = (tmp_path / "report.html").read_text()
    assert status_in(tmp_path) == "partial"
    assert re.search(r"<p>ZeroDivisionError: division by zero</p><p[^>]*>item 0 · in invert", page)
    assert "return [1 / x for x in batch]" in page
    assert "<code>0.25</code>" in page
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text() == page
    assert "ZeroDivisionError" in pickle.loads(pickle.dumps(run))._repr_html_()


def test_a_stage_that_cannot_start_gets_a_report_with_the_cause(tmp_path):
    class Broken:
        def setup(self, context):
            raise OSError("no <model>")

        def __call__(self, batch):
            return batch

    with pytest.raises(HybridError):
        Pipeline("p").stage(Broken()).run([1], out=tmp_path, executor="inline")
    assert status_in(tmp_path) == "failed"
    assert "OSError: no &lt;model&gt;" in (tmp_path / "report.html").read_text()


def test_neither_a_broken_section_nor_an_unwritable_report_fails_a_run(tmp_path, capsys):
    pipeline = Pipeline("p").stage(invert).describe(section=lambda subject: 1 / 0)
    assert pipeline.run([1], out=tmp_path, executor="inline").status == "done"
    assert "This section could not be drawn: ZeroDivisionError" in (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").unlink()
    (tmp_path / "report.html").mkdir()
    assert pipeline.run([1, 2], out=tmp_path, executor="inline").results == [1, 0.5]
    assert "warning: no report was written" in capsys.readouterr().err


def test_a_section_gives_way_to_somebody_who_is_waiting(tmp_path):
    def section(subject):
        return f"{sum(1 for _ in subject.rows('long.csv'))} rows"

    Pipeline("p").stage(invert).run([1], out=tmp_path, executor="inline")
    (tmp_path / "long.csv").write_text(csv_text(["n"], [[n] for n in range(2000)]))
    assert "2000 rows" in Report.of(tmp_path).write(section).read_text()
    assert "hybrid report draws them" in Report.of(tmp_path, seconds=0).write(section).read_text()


def test_a_misspelt_description_is_refused():
    with pytest.raises(UsageError, match="advice"):
        Pipeline("p").describe(advise={})


def test_a_resumed_run_with_nothing_to_do_keeps_the_timeline_of_the_run_that_did_the_work(tmp_path):
    for _ in range(3):
        Pipeline("p").stage(invert).run([1, 2], out=tmp_path, executor="inline")
    page = (tmp_path / "report.html").read_text()
    assert "<title>invert, replica 0</title>" in page
    assert page.count("Nothing was left to do") == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, "killed"), (signal.SIGINT, "interrupted")])
def test_a_call_that_never_returns_is_drawn_while_the_run_is_live_and_after_it_is_ended(tmp_path, number, status):
    (tmp_path / "own.py").write_text(STUCK)
    out, log = tmp_path / "out", tmp_path / "out/events.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "hybrid", "run", "own.py:build", "--out", out], cwd=tmp_path
    ) as process:
        try:
            while not (log.exists() and '"calling":[["stuck"' in log.read_text()):
                assert process.poll() is None
                time.sleep(0.1)
            assert main(["report", str(out)]) == 0
            assert status_in(out) == "running"
            assert "span cpu s4" in (out / "report.html").read_text()
        finally:
            process.send_signal(number)
    if status == "killed":
        with log.open("a") as file:
            file.write('[1]\n{"t":3,"event":"call"}\n{"t":NaN,"event":"end"}\n{"t":3,"event":"st')
        assert main(["report", str(out)]) == 0
    assert status_in(out) == status
    assert "span cpu s4" in (out / "report.html").read_text()


def test_the_timeline_puts_a_call_where_it_happened(script, tmp_path):
    run = script({"a": {}}).up("a", at=16).log(96, "call", stage="a", replica=0, seconds=32).count(128)
    run.save(tmp_path)
    assert main(["report", str(tmp_path), "--to", str(tmp_path / "timeline.svg")]) == 0
    drawing = ElementTree.parse(tmp_path / "timeline.svg")
    ticks = {one.text: float(one.get("x")) for one in drawing.iterfind(".//{*}text")}
    spans = {one.get("class"): one.get("d") for one in drawing.iterfind(".//{*}g/{*}path")}

    def seconds(name):
        ends = re.fullmatch(r"M(\S+) \S+H(\S+)", spans[f"span {name} s4"]).groups()
        return [(float(x) - ticks["0 s"]) / (ticks["100 s"] - ticks["0 s"]) * 100 for x in ends]

    assert [*seconds("starting"), *seconds("cpu"), *seconds("idle")] == pytest.approx([0, 16, 64, 96, 16, 128], abs=0.1)


@pytest.mark.parametrize("calls", [50_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_the_page_stays_small_for_many_calls_on_a_thousand_replicas_with_endless_failures(script, tmp_path, calls):
    rng, stages = random.Random(0), {f"s{number}": {} for number in range(8)}
    run = script(stages, cpus=1000)
    for stage in stages:
        run.up(stage, replicas=125, busy=1000)
    run.count(2).save(tmp_path)
    with (tmp_path / "events.jsonl").open("a") as file:
        for index in range(calls):
            event = {"t": 2 + 5000 * index / calls, "event": "call", "stage": f"s{index % 8}"}
            event |= {"replica": rng.randrange(125), "seconds": rng.random() * 5e6 / calls}
            if index % 50 == 1:
                event |= {
                    "event": "failure",
                    "input": "<" * 200,
                    "error": f"{index}{'<' * 999}",
                    "traceback": "<" * 3000,
                }
            elif index % 5 == 2:
                event |= {"event": "figures", "figures": {f"f{rng.randrange(99)}": rng.random()}}
            file.write(json.dumps(event) + "\n")
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").stat().st_size < 4_000_000
    assert f"{calls // 50 - 100:,} more failed" in (tmp_path / "report.html").read_text()


def test_a_runs_history_does_not_grow_with_its_calls(script):
    history, sizes = script({"a": {}}).up("a").history, []
    tracemalloc.start()
    for index in range(20_000):
        history.add({"t": 1 + index, "event": "call", "stage": "a", "replica": 0, "seconds": 0.5})
        history.add({"t": 1 + index, "event": "figures", "stage": "a", "figures": {"x": index % 7}})
        if index in (1_999, 19_999):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < 1.5 * sizes[0]


@pytest.mark.parametrize(
    "values", [[0], [5, 5], [-3, -3], [1e-12, 2e-12], [-1e299, 1e299], [0, 10**9], [1e15, 1e15 + 1]]
)
@pytest.mark.parametrize("log", [False, True])
def test_a_chart_keeps_any_values_inside_its_frame(values, log):
    figure = ElementTree.fromstring(chart("t", [Line("", list(enumerate(values)))], log=log))
    assert all(0 <= float(dot.get("cy")) <= 200 for dot in figure.iter("circle"))
    assert len(list(figure.iter("circle"))) == len(values)


def test_text_in_an_element_or_an_attribute_stays_text():
    text = "\"'><b>&amp;"
    element = ElementTree.fromstring(tag("p", text, [text], "\x00\udc80", title=text))
    assert (element.text, element.get("title"), len(element)) == (2 * text + r"\x00\udc80", text, 0)


def test_no_cell_of_a_table_can_start_a_formula_and_reading_it_undoes_that(tmp_path):
    cells = ["=1+1", " +x", "\n-x", "@x", "\tx", "＝1", Path("=cmd"), "'plain", "a,=b\r=c"]
    (tmp_path / "t.csv").write_text(csv_text(["=name", "n"], [[cell, -1.5] for cell in cells]), newline="")
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0][0] for row in rows] == [*"'" * 9, "a"]
    assert {row[1] for row in rows[1:]} == {"-1.5"}
    assert [next(iter(row.values())) for row in read_rows(tmp_path / "t.csv")] == list(map(str, cells))


@pytest.mark.parametrize(
    ("marker", "flags", "message"),
    [
        (None, [], "it has no run.json"),
        ("[]", [], "is not a run's"),
        ('{"format_version": 9, "pipeline": "p"}', [], "upgrade hybrid"),
        (None, ["--to", "ledger.jsonl"], "must end in .html or .svg"),
    ],
)
def test_a_folder_that_is_no_run_gives_one_line(tmp_path, capsys, marker, flags, message):
    if marker:
        (tmp_path / "run.json").write_text(marker)
    assert main(["report", str(tmp_path), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
