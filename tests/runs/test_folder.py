import csv
import io
import json

import pytest

from hybrid import HybridError, UsageError
from hybrid.runs.folder import RunFolder, default_folder
from hybrid.runs.progress import say
from hybrid.runs.tables import csv_text


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused_untouched(folder, message, pipeline="p", **options):
    before = contents(folder)
    with pytest.raises(UsageError, match=message):
        RunFolder.open(folder, pipeline, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "run.json"])
def test_a_folder_with_foreign_files_is_refused(name, tmp_path):
    (tmp_path / name).write_text("{}")
    assert_refused_untouched(tmp_path, name)


def test_a_live_run_another_pipeline_another_identity_and_a_later_format_are_refused(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with RunFolder.open(tmp_path, "p", identity={"layers": (64, 64)}):
        assert_refused_untouched(tmp_path, "another run is using")
    assert_refused_untouched(tmp_path, "a run of p, not q", "q")
    assert_refused_untouched(tmp_path, r"layers \[64, 64\], not \[8\]", identity={"layers": (8,)})
    RunFolder.open(tmp_path, "p", identity={"layers": (64, 64)}).close()
    marker = tmp_path / "run.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2}))
    assert_refused_untouched(tmp_path, "upgrade hybrid")


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_file_is_no_folder(out, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--out"):
        RunFolder.open(tmp_path / out, "p")


def test_a_write_that_fails_names_the_file_and_leaves_nothing_behind(tmp_path):
    with RunFolder.open(tmp_path, "p") as folder:
        folder.write("a/b", "old")
        before = contents(tmp_path)
        with pytest.raises(HybridError, match=r"cannot write .*/a: "):
            folder.write("a", "new")
        assert contents(tmp_path) == before


def test_two_runs_in_one_second_get_different_default_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {default_folder("../p") for _ in range(3)}
    assert len(folders) == 3
    assert {str(folder.parent) for folder in folders} == {"runs"}


def test_text_stays_text_in_a_table_and_numbers_stay_numbers():
    cells = ["=1+1", " @x", "-a", -1.5, 'a,"b"\r\nc', "d\re", None]
    (_, row) = csv.reader(io.StringIO(csv_text("abcdefg", [cells]), newline=""))
    assert row == ["'=1+1", "' @x", "'-a", "-1.5", 'a,"b"\r\nc', "d\re", ""]


def test_text_stays_text_in_a_terminal(capsys):
    say("a\x1b[2Jé")
    assert capsys.readouterr().err == "a\\x1b[2Jé\n"
