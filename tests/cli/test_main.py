import json
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid.cli.main import main
from hybrid.pipelines.worker.usercode import ImportContext, load

EXAMPLE = Path(__file__).parents[2] / "examples/primes.py"


@pytest.mark.parametrize("argv", [[], ["run", "sat"], ["run", "rl"], ["run", "fold"], ["eval"]])
def test_help_loads_no_heavy_library(argv):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", *argv, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: hybrid")
    assert "hybrid.errors" in loaded
    assert not loaded & {"ray", "jax", "torch", "mujoco", "numba", "pyhmmer", "gymnasium"}


def test_the_example_counts_the_primes_below_a_million_and_resumes(tmp_path, capsys):
    argv = ["run", f"{EXAMPLE}:primes", "--limit", "1e6", "--span", "300000", "--executor", "inline"]
    for resumed in (0, 4):
        assert main([*argv, "--out", str(tmp_path)]) == 0
        assert sum(json.loads(line)["primes"] for line in capsys.readouterr().out.splitlines()) == 78_498
        assert json.loads((tmp_path / "summary.json").read_text())["outcomes"]["resumed"] == resumed
    assert "limit: 1000000\n" in (tmp_path / "config.yaml").read_text()


@pytest.mark.long
@pytest.mark.parametrize("name", ["own_pipeline", "own pipeline", "json"])
def test_a_users_file_reaches_the_workers_with_its_neighbours_whatever_its_name(name, tmp_path, capsys):
    neighbour = f"neighbour_of_{name.replace(' ', '')}"
    (tmp_path / f"{neighbour}.py").write_text("FACTOR = 6")
    (tmp_path / f"{name}.py").write_text(
        "from hybrid.pipelines import Pipeline\n"
        "def divide(batch):\n"
        f"    import {neighbour}\n"
        f"    return [{{(1, 2): {neighbour}.FACTOR // x}} for x in batch]\n"
        "def build():\n"
        "    return Pipeline('own').stage(divide, local=True), [2, 0]\n"
    )
    assert main(["run", f"{tmp_path / name}.py:build", "--out", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr()
    assert printed.out == '{"(1, 2)": 3}\n'
    assert 'item 1, in stage "divide": ZeroDivisionError' in printed.err


def test_a_node_without_the_users_folder_gets_a_copy(tmp_path, monkeypatch):
    (tmp_path / "code/tools").mkdir(parents=True)
    (tmp_path / "code/tools/__init__.py").write_text("ANSWER = 42")
    (tmp_path / "code/far_away.py").write_text("def X():\n    import tools")
    load(f"{tmp_path}/code/far_away.py:X")
    imports = ImportContext.here(with_sources=True)
    (tmp_path / "code").rename(tmp_path / "gone")
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [])
    imports.enter()
    copies = (Path(entry) for entry in sys.path if Path(entry).is_relative_to(tmp_path))
    assert [file.read_text() for copy in copies for file in copy.glob("tools/__init__.py")] == ["ANSWER = 42"]


@pytest.mark.parametrize(
    ("source", "argv", "message"),
    [
        ("", "sat", "did you mean hybrid run sat?"),
        ("", "run tsp", '"tsp" is not a pipeline'),
        ("", "run missing.py:f", "missing.py: no such Python file"),
        ("", "run FILE", "has no function that makes a Pipeline"),
        ("def g(): pass", "run FILE:f", 'has no "f"; it defines g'),
        ("\nx = (", "run FILE:f", "line 2: SyntaxError"),
        ("\n\nimport nowhere", "run FILE:f", "line 3: ModuleNotFoundError"),
        ("def f(config): pass", "run FILE:f", "annotated with a dataclass"),
        ("def f(): return 1", "run FILE:f", "must return (pipeline, items)"),
        ("def f():\n    open('absent.txt')", "run FILE:f", "line 2: FileNotFoundError"),
    ],
)
def test_a_mistake_gives_one_line_and_exit_code_2(source, argv, message, tmp_path, capsys):
    (tmp_path / "a-file.py").write_text(source)
    assert main(argv.replace("FILE", str(tmp_path / "a-file.py")).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
