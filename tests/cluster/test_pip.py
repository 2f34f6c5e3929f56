"""`hybrid submit --pip`, with a folder of wheels in the place of an index."""

import contextlib
import json
import site
import venv
import zipfile

import pytest

from tests.cluster.nodes import Nodes
from tests.cluster.users import User

pytestmark = pytest.mark.long

PIPELINE = """
from hybrid.pipelines import Pipeline

def salute(name):
    import salutes
    return f"{salutes.WORD}, {name}"

def build():
    return Pipeline("p").map(salute), ["you"]
"""
WHEEL = {
    "salutes.py": "WORD = 'hail'",
    "salutes-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: salutes\nVersion: 1.0\n",
    "salutes-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "salutes-1.0.dist-info/RECORD": "",
}


def test_a_package_reaches_the_workers_and_one_that_cannot_be_had_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "salutes-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    # Ray copies the nodes' whole environment, so they get a small one that points to this.
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    with Nodes(jobs=True, python=tmp_path / "venv/bin/python") as nodes, contextlib.closing(User(nodes)) as user:
        nodes.add(cpus=1)
        user.write("p.py", PIPELINE)
        submit = ["submit", "--address", nodes.url, "--env", "PIP_NO_INDEX=1", "--env", f"PIP_FIND_LINKS={tmp_path}"]
        output, _ = user.run(*submit, "--pip", "salutes==1.0", "--", "run", "p.py:build")
        assert json.loads(output) == "hail, you"
        _, errors = user.run(*submit, "--pip", "salutes==2.0", "--", "run", "p.py:build", code=2)
        assert "No matching distribution found for salutes==2.0" in errors
