import csv
import errno
import fcntl
import io
import json

import pytest

from hybrid import HybridError, UsageError
from hybrid.console import say
from hybrid.pipelines import Pipeline
from hybrid.runs.folder import RunFolder, default_folder
from hybrid.tables import csv_text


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
        folder.write_own("a/b", "old")
        before = contents(tmp_path)
        with pytest.raises(HybridError, match=r"cannot write .*/a: "):
            folder.write_own("a", "new")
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


@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula_whatever_the_list_separator(separator):
    text = csv_text(["id", "n"], [[name, 1] for name in ("a;=1+1", 'b;"=2"', "c\t@x", "d;e\n+1", "f,=3")])
    cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+@"))]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_second_run_is_refused_where_there_is_no_flock(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with RunFolder.open(tmp_path, "p"), pytest.raises(UsageError, match="another run is using"):
        RunFolder.open(tmp_path, "p")
    RunFolder.open(tmp_path, "p").close()


@pytest.mark.parametrize("url", ["ftp://host/a", "memory://a", "https://host/a", "s3://bucket/a/../b"])
def test_a_url_is_no_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="is a URL"):
        Pipeline("p").stage(lambda batch: batch).run([1], out=url, executor="inline")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["events.jsonl", "state", "structures"])
def test_a_link_in_a_strangers_folder_leads_nowhere(name, tmp_path):
    (tmp_path / "home").mkdir()
    RunFolder.open(tmp_path / "run", "p").close()
    (tmp_path / "run" / name).symlink_to(tmp_path / "home")
    with (
        pytest.raises(UsageError, match="leads out of the run folder"),
        RunFolder.open(tmp_path / "run", "p") as folder,
    ):
        folder.write("structures/a.pdb", "x")
    assert not list((tmp_path / "home").iterdir())


def test_text_stays_text_in_a_terminal(capsys):
    say("a\x1b[2Jé")
    assert capsys.readouterr().err == "a\\x1b[2Jé\n"
