"""A resumed run redoes whatever a change affects, and says why. A script runs afresh each time, as a user's does."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from hybrid.cli.main import main
from hybrid.pipelines import Artifacts, Failed, Input, Pipeline, UsageError, content_id, stored_as

INLINE = {"executor": "inline", "out": "out"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def python(script):
    done = subprocess.run([sys.executable, "-B", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


CASES = """
import importlib, json, sys
from pathlib import Path
import mid, top
from hybrid.pipelines import Pipeline

def value(name):
    return int((next(Path(name).iterdir()) if Path(name).is_dir() else Path(name)).read_text())

def lazily(batch):
    import lazy
    return [lazy.f()]

def by_name(batch):
    return [importlib.import_module("com" + sys.intern("puted")).f()]

class Load:
    def __init__(self, path):
        self.path = path
    def __call__(self, batch):
        return [value(self.path)]

def read(batch):
    return [value(batch[0])]

cases = {
    "a helper": (lambda batch: [top.f()], 0, {}),
    "a lazy helper": (lazily, 0, {}),
    "a helper by a computed name": (by_name, 0, {"local": True}),
    "a helper's helper": (lambda batch: [mid.f()], 0, {}),
    "weights as a Path": (Load(Path("w.txt")), 0, {}),
    "weights as a str": (Load("w.txt"), 0, {}),
    "weights in the code": (lambda batch: [value("model")], 0, {}),
    "weights as a folder": (Load(Path("model")), 0, {}),
    "weights in needs": (lambda batch: [value("txt.w"[::-1])], 0, {"needs": [Path("w.txt")]}),
    "an input Path": (read, Path("w.txt"), {}),
    "an input str": (read, "w.txt", {}),
    "an input folder": (read, Path("model"), {}),
}
for name, (stage, item, options) in cases.items():
    print(f"== {name}", file=sys.stderr, flush=True)
    run = Pipeline("p").stage(stage, "s", **options).run([item], out=f"out/{name}", executor="inline")
    print(json.dumps([name, run.results, run.outcomes[0].resumed]))
"""
NAMED = ["top", "lazy", "computed", "deep", *["w.txt"] * 7, "model"]


def test_each_kind_of_dependency_is_redone_when_it_changes_and_only_then():
    def run(number):
        write(dict.fromkeys(["w.txt", "model/w.txt"], str(number)))
        write({f"{name}.py": f"def f(): return {number}" for name in ("top", "lazy", "deep", "computed")})
        done = python("main.py")
        return [json.loads(line)[1:] for line in done.stdout.splitlines()], done.stderr.split("== ")[1:]

    write({"main.py": CASES, "mid.py": "def f():\n    import deep\n    return deep.f()"})
    assert run(1)[0] == [[[1], False]] * 12
    write({"main.py": CASES.replace("def read(", "# A note.\n\ndef unused(): ...\n\ndef read(")})
    assert run(1)[0] == [[[1], True]] * 12
    found, said = run(2)
    assert found == [[[2], False]] * 12
    for text, name in zip(said, NAMED, strict=True):
        assert any(name in line and "changed" in line for line in text.splitlines()), text


def test_stored_ids_depend_on_neither_the_place_of_the_code_nor_its_bytecode():
    stage = (
        "class Twice:\n    def __call__(self, batch):\n        assert batch\n        return [2 * x for x in batch]\n"
    )
    script = "from hybrid.pipelines import Pipeline\n"
    script += "run = Pipeline('p').stage(Twice()).run([1], out='out', executor='inline')\n"
    write({"a.py": f"{stage}{script}", "stages.py": f"\n\n{stage}"})
    write({"b.py": f"from stages import Twice\n{script}print(run.outcomes[0].resumed)"})
    python("a.py")
    # With -O the assertion is not compiled.
    assert subprocess.check_output([sys.executable, "-BO", "b.py"], text=True) == "True\n"


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

cell = InteractiveShell.instance().run_cell
cell("import pydantic; from hybrid.pipelines import Pipeline")
cell("def scale(batch):\\n    return [Options().factor * x for x in batch]")
for factor in (2, 2, 3):
    cell(f"class Options(pydantic.BaseModel):\\n    factor: int = {factor}")
    cell("run = Pipeline('p').stage(scale).run([1], out='out', executor='inline')").raise_error()
    cell("print(run.results, run.outcomes[0].resumed)")
"""


def test_a_new_default_of_a_pydantic_model_in_a_notebook_is_redone():
    write({"notebook.py": NOTEBOOK})
    done = python("notebook.py")
    assert done.stdout.splitlines() == ["[2] False", "[2] True", "[3] False"]
    assert "Options has changed, so every input is done again" in done.stderr


def test_code_that_was_edited_after_it_was_loaded_is_not_taken_for_its_file():
    script = "from hybrid.pipelines import Pipeline\ndef add(batch): return [x + 1 for x in batch]\n"
    script += "text = open(__file__).read(); open(__file__, 'w').write(text.replace('x + 1', 'x - 1', 1))\n"
    write({"main.py": script + "print(Pipeline('p').stage(add).run([5], out='out', executor='inline').results)"})
    assert [python("main.py").stdout for _ in range(2)] == ["[6]\n", "[4]\n"]


class Seeded:
    def setup(self, context):
        self.context = context

    def __call__(self, batch):
        return [[self.context.seed, self.context.shared]] * len(batch)


def test_under_settings_a_new_seed_or_shared_value_resumes_with_a_line_and_force_redoes_it(capsys):
    def run(number, **options):
        return Pipeline("p", settings="v1").stage(Seeded()).run([0], seed=number, shared=number, **INLINE | options)

    run(1)
    assert (run(1).results, "another" in capsys.readouterr().err) == ([[1, 1]], False)
    assert run(2).results == [[1, 1]]
    assert "made with another seed and shared value" in capsys.readouterr().err
    assert run(2, force=True).results == run(2).results == [[2, 2]]
    assert ("another" in capsys.readouterr().err, "force" in Path("out/config.yaml").read_text()) == (False, False)


def draw(batch):
    return [os.urandom(8) for _ in batch]


def test_equal_inputs_keep_their_own_results():
    first = Pipeline("p").stage(draw).run([1, 1, 1], **INLINE).results
    again = Pipeline("p").stage(draw).run([1, 1, 2, 1, 1], **INLINE).results
    assert ([again[0], again[1], again[3]], len(set(again))) == (first, 5)


def save(batch):
    return [Artifacts({f"text/{x}.txt": x}) for x in batch]


def test_the_files_of_removed_inputs_are_listed_as_stale_and_removed_on_request(capsys):
    Pipeline("p").stage(save).run(list("abc"), **INLINE)
    write(
        {"out/text/c.txt": "my edit", "out/notes.txt": "mine", "cache/jax/old": "", "cache/jax/new": "", "cache/x": ""}
    )
    for name in ("cache/jax/old", "cache/x"):
        os.utime(name, (0, 0))
    Pipeline("p").stage(save).run(["a"], **INLINE)
    assert "stale: 2 files" in capsys.readouterr().err
    before = set(map(str, Path().rglob("*")))
    assert main(["clean", "out"]) == 0
    assert capsys.readouterr().out.split("\n")[:2] == ["stale  out/text/b.txt", "stale  out/text/c.txt"]
    assert set(map(str, Path().rglob("*"))) == before
    assert main(["clean", "out", "--yes"]) == 0
    assert before - set(map(str, Path().rglob("*"))) == {"out/text/b.txt", "out/text/c.txt", "cache/jax/old"}
    assert Path("out/kept/1/text/c.txt").read_text() == "my edit"


def test_a_run_that_has_not_seen_all_its_inputs_lists_nothing_as_stale():
    def items():
        yield "a"
        raise OSError("the listing broke off")

    Pipeline("p").stage(save).run(list("ab"), **INLINE)
    with pytest.raises(OSError, match="broke off"):
        Pipeline("p").stage(save).run(items(), **INLINE)
    assert "stale" not in json.loads(Path("out/summary.json").read_text())


def test_a_dry_run_gives_each_reason_and_writes_nothing(capsys):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    assert Pipeline("p").stage(save).run(["a"], dry_run=True, **INLINE).outcomes[0].status == "pending"
    assert not list(Path().iterdir())
    write({"c": "1"})
    Pipeline("p").stage(save).run(list("abc"), **INLINE)
    write({"c": "2", "out/text/b.txt": ""})
    before = contents()
    run = Pipeline("p").stage(save).run(list("abcd"), dry_run=True, **INLINE)
    reasons = [None, "its file text/b.txt is missing or edited", "it has changed", "not done before"]
    assert [outcome.reason for outcome in run.outcomes] == reasons
    assert "would do 3 of 4 inputs" in capsys.readouterr().out
    run = Pipeline("p").stage(save).run(["a"], dry_run=True, seed=1, **INLINE)
    assert (run.outcomes[0].reason, contents()) == ("the seed has changed", before)


@dataclass
class Writer:
    folder: str

    def __call__(self, pairs):
        for source, target in pairs:
            Path(target).write_bytes(os.urandom(8) + Path(source).read_bytes())
            Path(self.folder, f"{target}.log").write_bytes(os.urandom(8))
        return [1] * len(pairs)


def test_files_that_a_stage_writes_by_their_names_do_not_make_it_start_again():
    write({"a": "", "b": "", "logs/README": ""})

    def resumed():
        run = Pipeline("p").stage(Writer("logs")).run([("a", "a.out"), ("b", "b.out")], **INLINE)
        return [outcome.resumed for outcome in run.outcomes]

    assert (resumed(), resumed()) == ([False, False], [True, True])
    Path("b.out").unlink()
    assert (resumed(), resumed()) == ([True, False], [True, True])


class Cell:
    def __init__(self, place):
        self.place, self.near = place, []


def grid(size, kind):
    cells = {(x, y): Cell((x, y)) for x in range(size) for y in range(size)}
    for (x, y), cell in cells.items():
        cell.near = kind(cells[p] for p in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)) if p in cells)
    return cells


@pytest.mark.long
@pytest.mark.parametrize("kind", [list, set])
def test_a_graph_of_objects_gets_an_id_that_follows_its_content(kind):
    """Walked as a tree it would never end, and it is deeper than Python's stack."""
    first, second = grid(60, kind), grid(60, kind)
    assert content_id(first[0, 0]) == content_id(second[0, 0])
    second[59, 59].place = None
    assert content_id(first[0, 0]) != content_id(second[0, 0])


def test_values_that_share_their_parts_take_time_by_their_size():
    nested = [0]
    for _ in range(200):
        nested = [nested, nested]
    assert content_id(nested) != content_id(nested[0])
    assert content_id([shared := [1, 2], shared]) == content_id([[1, 2], [1, 2]])


def test_what_cannot_be_pickled_is_named():
    class Slider:
        def __init__(self):
            self.guard = threading.Lock()

    slider = Slider()
    with pytest.raises(UsageError, match='stage "s" cannot be copied to a worker, because slider → guard, a lock,'):
        Pipeline("p").stage(lambda batch: [slider] * len(batch), "s").run([1], **INLINE)
    (failure,) = Pipeline("p").stage(draw).run([{"db": threading.Lock()}], **INLINE).failures
    assert "['db'], a lock, cannot be sent" in failure.error


def test_a_tagged_record_outlasts_a_move_and_a_new_field():
    @stored_as("test:Page")
    @dataclass
    class Page:
        text: str

    def run(kind):
        stage = lambda batch: [kind("a")]  # noqa: E731
        return Pipeline("p", settings=1).stage(stage).run([Input(0, id=content_id(kind("a")))], **INLINE)

    run(Page)

    @stored_as("test:Page", added=["language"])
    @dataclass
    class Sheet:
        text: str
        language: str = "en"

    (outcome,) = run(Sheet).outcomes
    assert (outcome.resumed, outcome.values) == (True, (Sheet("a", "en"),))
    assert content_id(Sheet("a", "de")) != content_id(Sheet("a"))


def test_a_ledger_entry_with_a_key_more_or_less_is_still_read():
    Pipeline("p").stage(draw).run([1], **INLINE)
    entry = json.loads(Path("out/ledger.jsonl").read_text())
    del entry["seconds"]
    write({"out/ledger.jsonl": json.dumps(entry | {"later": time.time()}) + "\n"})
    assert Pipeline("p").stage(draw).run([1], **INLINE).outcomes[0].resumed


EDITS = """
import functools, json, sys
import helper, torch
from hybrid.pipelines import Pipeline

class Decorated:
    @torch.no_grad()
    def __call__(self, batch):
        return [FACTOR]

def times(batch, factor):
    return [factor]

class Scaled:
    def __init__(self, function, factor):
        functools.update_wrapper(self, function)
        self.factor = factor
    def __call__(self, batch):
        return self.__wrapped__(batch, self.factor)

def attributed(batch):
    return [attributed.factor]

helper.factor = attributed.factor = FACTOR
partial = functools.update_wrapper(functools.partial(times, factor=FACTOR), times)
for name, stage in enumerate([Decorated(), partial, Scaled(times, FACTOR), attributed, lambda batch: [helper.factor]]):
    run = Pipeline("p").stage(stage, "s").run([0], out=f"out/{name}", executor="inline")
    print(json.dumps([*run.results, run.outcomes[0].resumed]))
"""


@pytest.mark.long
def test_an_edit_behind_a_decorator_a_wrapper_or_an_attribute_is_redone():
    for factor, resumed in ((2, False), (2, True), (3, False)):
        write({"main.py": EDITS.replace("FACTOR", str(factor)), "helper.py": "factor = 0"})
        assert list(map(json.loads, python("main.py").stdout.splitlines())) == [[factor, resumed]] * 5


UNRELATED = """
import re, time
from os import environ
from pathlib import Path
from random import shuffle
from numpy.random import rand
from hybrid.pipelines import Pipeline

start = environ["STARTED"] = str(time.time())

def stage(batch):
    shuffle(batch)
    return [{"results": re.search("b", "ab").start() + 0 * rand() + len(environ.get("NONE", ""))}]

print(Pipeline("p").stage(stage).run([0], out="out", executor="inline").outcomes[0].resumed)
Path("results/plot").write_text(start)
"""


def test_what_only_looks_like_a_dependency_redoes_nothing():
    write({"main.py": UNRELATED, "results/plot": ""})
    assert [python("main.py").stdout for _ in range(2)] == ["False\n", "True\n"]


def test_the_files_of_inputs_that_failed_are_not_stale():
    Pipeline("p").stage(save).run(list("ab"), **INLINE)
    Pipeline("p").stage(lambda batch: [Failed("down") if x == "a" else x for x in batch]).run(list("ab"), **INLINE)
    assert main(["clean", "out", "--yes"]) == 0
    assert Path("out/text/a.txt").read_text() == "a"


def test_an_input_in_the_run_folder_is_neither_stale_nor_replaced():
    Pipeline("p").stage(save).run(list("ab"), **INLINE)
    inputs = [Path("out/text/a.txt"), "out/text/b.txt"]
    Pipeline("p").stage(lambda batch: [Artifacts({"text/a.txt": "new"})] * len(batch)).run(inputs[:1], **INLINE)
    Pipeline("p").stage(draw).run(inputs, **INLINE)
    assert main(["clean", "out", "--yes"]) == 0
    assert [Path(file).read_text() for file in (*inputs, "out/kept/1/text/a.txt")] == ["a", "b", "new"]


def test_another_runs_results_are_watched_and_its_records_are_not():
    def count(letters):
        Pipeline("up").stage(save).run(list(letters), out="up", executor="inline")
        stage = lambda batch: [len(list(batch[0].glob("text/*")))]  # noqa: E731
        (outcome,) = Pipeline("p").stage(stage).run([Path("up")], **INLINE).outcomes
        return *outcome.values, outcome.resumed

    assert [count("ab"), count("ab"), count("abc")] == [(2, False), (2, True), (3, False)]


def weigh(batch):
    if not Path("w.txt").exists():
        Path("w.txt").write_text("fetched")
    with Path("log.txt").open("a") as log:
        log.write("called")
    return [Path("w.txt").read_text()] * len(batch)


@pytest.mark.parametrize("local", [False, True])
def test_a_file_that_a_stage_made_counts_once_it_is_replaced_and_its_log_never_does(local):
    def run():
        (outcome,) = Pipeline("p").stage(weigh, local=local).run([0], **INLINE).outcomes
        return *outcome.values, outcome.resumed

    write({"log.txt": "earlier"})
    assert [run(), run()] == [("fetched", False), ("fetched", True)]
    write({"w.txt": "mine"})
    assert [run(), run()] == [("mine", False), ("mine", True)]


def test_a_file_that_somebody_edits_during_a_run_is_redone_by_the_next():
    def edit(outcome):
        subprocess.run(["sh", "-c", "printf new > w.txt"], check=True)

    write({"w.txt": "old"})
    assert Pipeline("p").stage(weigh).run([0], on_result=edit, **INLINE).status == "done"
    assert Pipeline("p").stage(weigh).run([0], **INLINE).results == ["new"]


@dataclass
class Reader:
    folder: Path

    def __call__(self, paths):
        return [path.read_text() + (self.folder / "suffix").read_text() for path in paths]


@pytest.mark.parametrize("needs", [[], [Path("in")]])
def test_inputs_in_a_folder_that_a_stage_holds_count_for_themselves_unless_it_needs_the_folder(needs):
    def run():
        inputs = (path for path in sorted(Path("in").glob("*.txt")))
        outcomes = Pipeline("p").stage(Reader(Path("in")), needs=needs).run(inputs, **INLINE).outcomes
        return [outcome.values[0] for outcome in outcomes if not outcome.resumed]

    write({"in/a.txt": "a", "in/b.txt": "b", "in/suffix": "1"})
    assert run() == ["a1", "b1"]
    write({"in/b.txt": "B", "in/c.txt": "c"})
    assert run() == ["a1"] * bool(needs) + ["B1", "c1"]
    write({"in/suffix": "2"})
    assert run() == ["a2", "B2", "c2"]
