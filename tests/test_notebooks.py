"""The example notebooks, each run from top to bottom in a kernel of its own."""

import math
import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def execute(tmp_path):
    """Gives what each cell's last expression showed, and every progress display that was sent."""

    def run(name):
        shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
        notebook, frames = nbformat.read(tmp_path / f"notebooks/{name}.ipynb", as_version=4), []

        class Client(nbclient.NotebookClient):
            def process_message(self, message, *rest):
                if message["msg_type"] == "update_display_data":
                    frames.append(message["content"]["data"]["text/html"])
                return super().process_message(message, *rest)

        Client(notebook, timeout=280).execute(cwd=tmp_path / "notebooks")
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        printed = "".join(output.get("text", "") for output in outputs).splitlines()
        ours = (
            r"run folder: |report: |no GPU in use|model: draft|downloading |Start-up took|(The|No stage was the) bottle"
        )
        assert [line for line in printed if not re.match(ours, line)] == []
        results = [output.data for output in outputs if output.output_type == "execute_result"]
        return [one.get("text/html") or one["text/plain"] for one in results], frames

    return run


def test_a_pipeline_of_ones_own_shows_progress_in_place_and_then_its_timeline(execute):
    (run, estimate, outcomes), frames = execute("pipeline")
    assert any("of 400 rounds" in frame for frame in frames)
    assert frames[-1] == ""
    assert "<title>throw, replica 0</title>" in run
    assert "and 390 more" in run
    assert float(re.search(r"\d\.\d+", estimate)[0]) == pytest.approx(math.pi, abs=1e-3)
    assert "'resumed': 400" in outcomes


def test_sat(execute):
    (answer, _, table), _ = execute("sat")
    assert "<dd>SAT</dd>" in answer
    assert "blue is true" in answer
    assert table.count(">UNSAT</span>") == 6


def test_rl(execute):
    (training, evaluation, _), frames = execute("rl")
    assert any(re.search(r"of [\d,]+ steps · about .* left · episode return", frame) for frame in frames)
    assert "Return by training time" in training
    assert "<dt>Episodes</dt><dd>10</dd>" in evaluation


def test_fold(execute):
    (result, best), _ = execute("fold")
    assert result.count('class="structure"') == 2 * 3
    assert "runs/fold/structures/" in best
