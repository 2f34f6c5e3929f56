"""Every Python example in the manual, the release's manual and the docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fold.conftest import checkpoint, weights  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASE = ROOT / "tests/stored/9762202/manual.md"
SMALLER = {
    "steps=1_000_000": "steps=8192",
    'train("InvertedPendulum-v5")': 'train("InvertedPendulum-v5", steps=2048)',
    'out="runs/a")': 'out="runs/a", esm="8M")',
    'weights="alphafold2"': 'weights="alphafold2", models=3, recycles=0, max_msa="4:8", plots=False',
}
# What the examples take for granted.
GIVEN = """
import numpy as np
from hybrid.pipelines import Pipeline
observation = np.zeros(17)
for name in ("Shard", "Search", "Merge", "Collect", "Learn"):
    globals()[name] = type(name, (), {"__call__": len})
pipeline = Pipeline("p")
"""
RELEASED_NAMES = {
    "hybrid": "HybridError UsageError",
    "hybrid.pipelines": "Pipeline Carried Queue INPUT Input Context Many Split Joined Failed Artifacts Stop Done Run "
    "Outcome Interrupted RunConfig Machine plan RunFolder HybridError UsageError",
    "hybrid.fold": "predict",
    "hybrid.sat": "solve solve_files",
    "hybrid.rl": "train evaluate Task MujocoTask ActionSpace",
    "hybrid.rl.tasks.walk": "Walk",
    "hybrid.runs.report": "tag table facts chart Subject",
}
DOCTESTED = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in (ROOT / "hybrid").rglob("*.py")
    if ">>> " in file.read_text()
)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.long
@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize("page", [*filter(examples, PAGES), RELEASE], ids=lambda page: page.stem)
def test_a_pages_examples_run_in_order(page, tmp_path, request):
    current = {block for other in PAGES for block in examples(other)} if page == RELEASE else ()
    script = "\n".join(block for block in examples(page) if block not in current)
    for written, smaller in SMALLER.items():
        script = script.replace(written, smaller)
    shutil.copytree(ROOT / "examples/fold", tmp_path / "examples/fold")
    (tmp_path / "instances").mkdir()
    (tmp_path / "instances/a.cnf").write_text("p cnf 1 1\n1 0\n")
    for name in ("queries.fasta", "uniref90.fasta.gz"):
        (tmp_path / name).write_text(">cage\nNLYIQWLKDGGPSSGRPPPS\n")
    if "alphafold2" in script:
        (tmp_path / "alphafold2").symlink_to(request.getfixturevalue("weights"))
    (tmp_path / "page.py").write_text(GIVEN + script)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "failed" not in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (".fold." in name)) for name in DOCTESTED]
)
def test_a_modules_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_the_names_that_the_release_showed_are_there(module):
    assert set(RELEASED_NAMES[module].split()) <= set(dir(importlib.import_module(module)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_and_every_named_module_exists(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings)]
    for file in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert any((ROOT / folder / file).exists() for folder in ("", "hybrid", "hybrid/pipelines")), file
