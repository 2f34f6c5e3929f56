"""What `lint-imports` cannot say about the imports."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

import hybrid.pipelines
import hybrid.runs.report

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


def test_no_import_goes_in_a_circle_even_inside_a_function_or_for_types():
    graph = grimp.build_graph("hybrid", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_every_public_name_is_in_the_manual():
    names = [*hybrid.pipelines.__all__, *hybrid.runs.report.__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", MANUAL)] == []


def test_the_three_pipelines_take_only_public_names():
    public = {module.__name__: set(module.__all__) for module in (hybrid.pipelines, hybrid.runs.report)}
    files = (file for name in ("fold", "rl", "sat") for file in (ROOT / "hybrid" / name).rglob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    taken = {(node.module, name.name) for node in nodes if getattr(node, "module", "") in public for name in node.names}
    assert ("hybrid.pipelines", "open_run") in taken
    assert [name for module, name in taken if name not in public[module]] == []


def test_only_one_module_uses_rays_private_api():
    private = re.compile(r"\bray\._|from ray import _|\._remote\(|_spill_on_unavailable")
    assert [file.name for file in (ROOT / "hybrid").rglob("*.py") if private.search(file.read_text())] == [
        "ray_internals.py"
    ]


def test_the_help_of_stage_explains_every_option():
    options = hybrid.pipelines.pipeline.StageOptions.__annotations__
    assert [name for name in options if f" {name}: " not in hybrid.pipelines.Pipeline.stage.__doc__] == []
