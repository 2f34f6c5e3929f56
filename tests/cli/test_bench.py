import json
import os
import re

import pytest

from hybrid.bench import suite
from hybrid.cli.main import main

pytestmark = pytest.mark.long

# Python runs it as it starts, so it reaches each section's own process.
FAULTS = """
import os, sys
if "softmin" in sys.argv[-1]:
    os.abort()
if "product" in sys.argv[-1]:
    from hybrid.sat import matrix, objectives
    objectives.spread = lambda sparse, *rest: matrix.spread(sparse, *rest)[:: -1 if sparse.occurrences else 1]
"""


def sections(folder):
    return {section["section"]: section for section in json.loads((folder / "bench.json").read_text())["sections"]}


def test_bench_times_both_paths_and_records_the_machine(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(suite._SECTIONS, "sat", ("product",))
    assert main(["bench", "sat", "--gpus", "0", "--out", str(tmp_path)]) == 0
    record, product = json.loads((tmp_path / "bench.json").read_text()), sections(tmp_path)["product"]
    assert record["hardware"]["cores"] >= 1 and {"python", "jax", "numpy"} <= set(record["versions"])
    assert 0 < product["error"] < product["tolerance"]
    assert all(min(product[path].values()) > 0 for path in ("plain", "tuned"))
    assert re.search(r"plain .* steps/s .* compile .* MiB\n  tuned .*\n  ratio .* agrees", capsys.readouterr().out)
    assert main(["bench", "sat", "--out", str(tmp_path)]) == 2
    assert "holds the figures of an earlier bench" in capsys.readouterr().err


def test_a_section_that_disagrees_or_crashes_stops_no_other_and_no_ray_is_needed(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert main(["bench", "sat", "--gpus", "0", "--executor", "inline", "--out", str(tmp_path / "out")]) == 1
    found, printed = sections(tmp_path / "out"), capsys.readouterr()
    assert found["product"]["failure"].startswith("the paths differ by")
    assert found["softmin"]["failure"] == "exit code -6"
    assert 0 < found["pipeline"]["share"] <= 1
    assert (printed.out.count("FAILED"), printed.err) == (2, "2 sections failed\n")


@pytest.mark.timeout(900)
def test_every_section_passes(tmp_path):
    assert main(["bench", "--out", str(tmp_path)]) == 0
