import collections
import enum
import time
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PureWindowsPath

import numpy as np
import pytest

from hybrid import UsageError
from hybrid.pipelines import Artifacts, Failed, Input, Interrupted, Pipeline


@dataclass
class Scale:
    factor: int = 2

    def __call__(self, batch):
        return [Artifacts({f"{x}.txt": str(x * self.factor)}, x * self.factor) if x else Failed("0") for x in batch]


def run(stage, items, out, **options):
    return Pipeline("p").stage(stage, "stage", **options).run(items, out=out, executor="inline")


def redone(result):
    return [one.index for one in result.outcomes if not one.resumed]


def test_only_new_and_failed_inputs_are_done_again_whatever_their_order_or_the_resources(tmp_path):
    run(Scale(), [0, 1, 2], tmp_path)
    again = run(Scale(), [3, Input(2, name="renamed"), 1, 0], tmp_path, replicas=2, batch=5)
    assert (again.results, redone(again)) == ([6, 4, 2], [0, 3])
    assert again.summary["stages"]["stage"]["items"] == 1


def test_a_changed_setting_is_redone_and_so_is_a_change_back_whose_files_were_replaced(tmp_path):
    run(Scale(), [1], tmp_path)
    assert run(Scale(3), [1], tmp_path).results == [3]
    assert redone(run(Scale(), [1], tmp_path)) == [0]
    assert (tmp_path / "1.txt").read_text() == "2"


def test_changed_code_is_redone(tmp_path):
    run(lambda batch: [x + 1 for x in batch], [1], tmp_path)
    assert redone(run(lambda batch: [x + 1 for x in batch], [1], tmp_path)) == []
    assert run(lambda batch: [x + 2 for x in batch], [1], tmp_path).results == [3]


def test_a_path_is_matched_by_its_files_content(tmp_path):
    def read(batch):
        return [path.read_text() for path in batch]

    for text in ("one", "two"):
        (tmp_path / "a").write_text(text)
        assert run(read, [tmp_path / "a"], tmp_path / "out").results == [text]


def test_a_deleted_artifact_and_a_cut_off_ledger_are_made_good(tmp_path):
    run(Scale(), [1, 2, 3], tmp_path)
    (tmp_path / "1.txt").unlink()
    ledger = tmp_path / "ledger.jsonl"
    ledger.write_bytes(ledger.read_bytes()[:-9])
    assert redone(run(Scale(), [1, 2, 3], tmp_path)) == [0, 2]
    assert redone(run(Scale(), [1, 2, 3], tmp_path)) == []


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Row:
    name: str
    more: object


def test_resumed_results_equal_fresh_ones(tmp_path):
    value = Row("é", [(1, 2), {(1, 2): {3}}, {"$path": b"\0"}, Colour.RED, np.float32(0.5), tmp_path, float("inf")])
    for resumed in (False, True):
        (outcome,) = run(lambda batch: [(value, np.eye(2))], [0], tmp_path).outcomes
        assert (outcome.resumed, outcome.values[0][0]) == (resumed, value)
        assert outcome.values[0][1].flags.writeable
        np.testing.assert_array_equal(outcome.values[0][1], np.eye(2), strict=True)


def test_a_result_that_the_ledger_cannot_hold_is_still_delivered(tmp_path, capfd):
    for _ in range(2):
        assert run(lambda batch: [Fraction(1, 3)], [0], tmp_path).results == [Fraction(1, 3)]
    assert "a Fraction cannot be kept" in capfd.readouterr().err


def test_a_finished_input_is_not_loaded(tmp_path):
    run(Scale(), [Input(id="a", load=lambda: 4)], tmp_path)
    assert run(Scale(), [Input(id="a", load=lambda: pytest.fail("loaded"))], tmp_path).results == [8]


def test_a_timeout_is_tried_again_only_with_a_longer_limit(tmp_path):
    def resumed(limit):
        pipeline = Pipeline("p").scoped(limit).source(lambda: time.sleep(0.001))
        (outcome,) = pipeline.run([0], out=tmp_path, executor="inline").outcomes
        assert outcome.status == "timeout"
        return outcome.resumed

    assert [resumed(limit) for limit in (0.02, 0.02, 0.01, 0.04)] == [False, True, True, False]


@dataclass
class Total:
    total: int = 0

    def __call__(self, batch):
        self.total += batch[0]
        return [self.total]

    def save(self):
        return str(self.total).encode()

    def restore(self, state):
        self.total = int(state)


def test_an_interrupted_stage_with_state_counts_each_input_once(tmp_path):
    def items():
        yield from range(1, 5)
        raise KeyboardInterrupt

    pipeline = Pipeline("p", window=2).stage(Total(), batch=1)
    with pytest.raises(Interrupted) as caught:
        pipeline.run(items(), out=tmp_path, executor="inline")
    assert (caught.value.run.status, caught.value.run.results) == ("interrupted", [1, 3, 6, 10])
    assert pipeline.run(range(1, 7), out=tmp_path, executor="inline").results == [1, 3, 6, 10, 15, 21]


def test_a_saved_state_is_refused_to_other_settings(tmp_path):
    run(Total(), [1], tmp_path)
    with pytest.raises(UsageError, match=r"stage .* has a saved state, and .* has changed since.*--force"):
        run(Total(100), [1], tmp_path)


def test_a_result_is_in_the_ledger_before_the_next_input_is_read(tmp_path):
    def lines():
        return (tmp_path / "ledger.jsonl").read_text().count("\n")

    items = [Input(load=lines, id=name) for name in "abc"]
    assert Pipeline("p", window=1).stage(lambda batch: batch).run(items, out=tmp_path, executor="inline").results == [
        0,
        1,
        2,
    ]


class Tagged(list):
    unit = "m"


VALUES = {
    "masked array": lambda: np.ma.masked_equal([1.0, -9999.0, 3.0], -9999.0),
    "record array": lambda: np.rec.array([(1, 2.0)], names="a,b"),
    "Counter": lambda: collections.Counter("aab"),
    "OrderedDict": lambda: collections.OrderedDict(b=1, a=2),
    "defaultdict": lambda: collections.defaultdict(list, a=[1]),
    "subclass of list": lambda: Tagged([1]),
    "numpy's float": lambda: {"mean": np.float64(2), "name": np.str_("a")},
    "pure path": lambda: PureWindowsPath("c:/a"),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_resumed_run_gives_the_very_same_value(name, tmp_path):
    for _ in range(2):
        (found,) = run(lambda batch: [VALUES[x]() for x in batch], [name], tmp_path).results
        assert (type(found), repr(found)) == (type(VALUES[name]()), repr(VALUES[name]()))


def test_an_edited_artifact_is_kept(tmp_path):
    run(Scale(), [1], tmp_path)
    (tmp_path / "1.txt").write_text("my edit")
    run(Scale(), [1], tmp_path)
    run(Scale(3), [1], tmp_path)
    assert {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("1.txt")} == {
        "1.txt": "3",
        "kept/1/1.txt": "my edit",
    }


def test_artifacts_are_kept_though_the_run_was_given_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = run(Scale(), [1, 2], None).folder
    assert [(folder / f"{x}.txt").read_text() for x in (1, 2)] == ["2", "4"]
    assert str(folder) in capsys.readouterr().err
