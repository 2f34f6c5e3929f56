"""What has to travel with a user's file: the modules beside it that it imports, and the XML models that they name."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.pipelines.carried import Carried
from hybrid.runs.linked import linked_files

_MOST_BYTES = 32 << 20
_IMPORTERS = ("import_module", "__import__")


def needed_files(entries: Iterable[Path], folder: Path) -> list[Path]:
    """`entries` lie in `folder`. A module counts if code imports it, even inside a function, or if it is loaded now."""
    found, texts = dict.fromkeys([*entries, *_loaded(folder)]), set[str]()
    unread = list(found)
    while unread:
        nodes = _nodes(file := unread.pop())
        texts |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        for name in _imported(nodes, file.relative_to(folder).parts[:-1]):
            new = [path for path in _files_of(name, folder) if path not in found]
            found |= dict.fromkeys(new)
            unread += new
    if _size(found) > _MOST_BYTES:
        raise UsageError(f"the pipeline in {folder} imports over {_MOST_BYTES >> 20} MiB of Python: install it instead")
    names = {text.rpartition("/")[2] for text in texts if text.endswith(".xml")}
    places = dict.fromkeys([folder, *(file.parent for file in found)])
    models = (
        model for place in places for pattern in ("*.xml", "*/*.xml", "*/*/*.xml") for model in place.glob(pattern)
    )
    for model in sorted({model for model in models if model.name in names}) if names else ():
        more = found | dict.fromkeys(file for file in (model, *linked_files(model)) if file.is_relative_to(folder))
        if _size(more) <= Carried.MOST_BYTES:
            found = more
    return sorted(found)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _loaded(folder: Path) -> Iterator[Path]:
    """By their names, since an environment may lie in the folder too."""
    for name, module in list(sys.modules.items()):
        file = Path(str(getattr(module, "__dict__", {}).get("__file__")))
        if file.is_relative_to(folder) and file in (files := _files_of(name, folder)):
            yield from files


def _nodes(file: Path) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will say why.
        return list(ast.walk(ast.parse(file.read_bytes())))
    return []


def _imported(nodes: list[ast.AST], package: tuple[str, ...]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                start = [*(package[: len(package) - level + 1] if level else ()), *filter(None, [module])]
                yield from (".".join([*start, alias.name]) for alias in aliases)
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(value=str(name)), *_]
            ):
                if called in _IMPORTERS:
                    yield name


def _files_of(module: str, folder: Path) -> list[Path]:
    """Its own and those of the packages that it is in. The folder comes last on the path, after Python's library."""
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names:
        return []
    stems = (folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1))
    return [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]
