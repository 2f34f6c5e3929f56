"""A fourth pipeline, in a package of its own, uses all that fold, rl and sat do."""

import csv
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hybrid.cli.main import main

PACKAGE = Path(__file__).parents[2] / "examples/wordcount"


@pytest.fixture
def hybrid(tmp_path):
    """The package as pip would leave it: on the path, beside a record of its entry points."""
    (info := tmp_path / "site/wordcount-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wordcount\nVersion: 1\n")
    groups = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = (f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items())
    (info / "entry_points.txt").write_text("".join(lines))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE), str(info.parent), *sys.path])}

    def run(*words):
        command = [sys.executable, "-m", "hybrid", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_package_adds_a_pipeline_with_flags_a_table_and_a_report_section(hybrid, tmp_path):
    (tmp_path / "a.txt").write_text("to be or not to be")
    (tmp_path / "b.txt").write_text("Be <b>bold</b>")
    assert "run wordcount" in hybrid("--help")
    assert "Leave out shorter words." in hybrid("run", "wordcount", "--help")
    flags = ["a.txt", "b.txt", "--shortest", "2", "--out", "out", "--executor", "inline"]
    assert hybrid("run", "wordcount", *flags).splitlines()[0] == "3 be"
    assert hybrid("run", "wordcount:COMMAND", *flags, "--dry-run") == "would do 0 of 2 inputs\n"
    rows = list(csv.reader((tmp_path / "out/words.csv").read_text().splitlines()))
    assert rows[:3] == [["word", "count"], ["be", "3"], ["to", "2"]]
    (tmp_path / "out/report.html").unlink()
    hybrid("report", "out")
    assert "Distinct words" in (tmp_path / "out/report.html").read_text()


OWN_FLAGS = """
from dataclasses import dataclass
from hybrid.pipelines import Pipeline, RunConfig

@dataclass(frozen=True, kw_only=True)
class Config({base}):
    {name}: str = "default"

def build(config: Config):
    return Pipeline("p").stage(lambda batch: batch), [config.{name}]
"""


@pytest.mark.parametrize(
    ("base", "name"), [("", "force"), ("RunConfig", "force"), ("RunConfig", "dry_run"), ("", "cpus"), ("", "config")]
)
def test_a_users_own_field_wins_over_a_common_flag(base, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(f"own_{base}_{name}.py").write_text(OWN_FLAGS.format(base=base, name=name))
    command = ["run", f"own_{base}_{name}:build"]
    assert main([*command, f"--{name.replace('_', '-')}", "mine", "--out", "out", "--executor", "inline"]) == 0
    assert main([*command, "--run-config" if name == "config" else "--config", "out/config.yaml"]) == 0
    assert capsys.readouterr().out == '"mine"\n' * 2
    assert len(Path("out/ledger.jsonl").read_text().splitlines()) == 1
