"""The source text of the user's own code, and the modules that it imports. Nothing is imported to find out."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import io
import itertools
import linecache
import site
import sys
import sysconfig
import textwrap
import tokenize
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

IMPORTERS = ("import_module", "__import__")

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")), *site.getsitepackages())
_OURS = str(Path(__file__).parents[1] / "_")[:-1]


def is_users_file(file: str) -> bool:
    """Anything but Python's library, an installed package and hybrid itself. An editable install is the user's."""
    return not (file.startswith((*_LIBRARIES, _OURS)) or "/site-packages/" in file or "/dist-packages/" in file)


def is_users_module(name: str) -> bool:
    if name == "__main__":
        return True
    if file := getattr(sys.modules.get(name), "__file__", None):
        return is_users_file(str(file))
    return name.partition(".")[0] not in sys.stdlib_module_names and name not in sys.modules


def users_modules(names: Iterable[str]) -> dict[str, str]:
    """The file of each of these loaded modules that is the user's."""
    files = ((name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__")) for name in names)
    return {name: file for name, file in files if isinstance(file, str) and name != "__main__" and is_users_file(file)}


def files_of(module: str, folder: Path) -> dict[str, Path]:
    """The files in `folder` of a module and of the packages that it is in, by their modules' names."""
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names:
        return {}
    stems = {".".join(parts[:count]): folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)}
    files = ((name, file) for name, stem in stems.items() for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return {name: file for name, file in files if file.is_file()}


def find_module(module: str) -> dict[str, Path]:
    """`files_of` a module wherever an import would find it, if it is the user's."""
    top = module.partition(".")[0]
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    except (ImportError, ValueError):
        return {}
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    folders = (Path(place).parent for place in places if place and is_users_file(f"{place}/"))
    return {name: file for folder in folders for name, file in files_of(module, folder).items()}


def syntax_nodes(file: Path) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(file.read_bytes())))
    return []  # Importing it will say why.


def strings_in(nodes: list[ast.AST]) -> set[str]:
    """The texts that may name a file. A bare word that is a key, or is compared, does not."""
    labels: list[ast.AST | None] = []
    for node in nodes:
        match node:
            case ast.Dict(keys=keys):
                labels += keys
            case ast.Subscript(slice=key):
                labels.append(key)
            case ast.Compare(left=left, comparators=others):
                labels += [left, *others]
    texts = {node: node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    words = {node for node in labels if node in texts and texts[node].isidentifier()}
    return {text for node, text in texts.items() if node not in words}


def strings_of(code: types.CodeType) -> set[str]:
    """The same for a function, whether or not it has source."""
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        if text := source_of(code):
            return strings_in(list(ast.walk(ast.parse(text))))
    constants = (constant for inner in nested_code(code) for constant in inner.co_consts)
    values = (value for one in constants for value in (one if isinstance(one, tuple | frozenset) else [one]))
    return {value for value in values if isinstance(value, str)}


def imports_in(nodes: list[ast.AST], package: tuple[str, ...]) -> Iterator[str]:
    """Every name that may be an imported module, in a function or not."""
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from (_absolute(package, level, module, alias.name) for alias in aliases)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(value=name), *_]):
                if called in IMPORTERS and isinstance(name, str):
                    yield name


def imports_by(code: types.CodeType, package: tuple[str, ...]) -> Iterator[str]:
    """The same for a function, whether or not it has source."""
    for inner in nested_code(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield from (_absolute(package, level.argval, step.argval, name) for name in names.argval or [None])


def _absolute(package: tuple[str, ...], level: int, *names: str | None) -> str:
    return ".".join([*(package[: len(package) - level + 1] if level else ()), *filter(None, names)])


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def module_digest(file: Path) -> str:
    try:
        return text_digest(file.read_text(errors="surrogateescape"))
    except OSError:
        return "missing"


@functools.lru_cache(maxsize=1024)
def text_digest(source: str) -> str:
    """Comments, blank lines and spaces at the end of a line do not count."""
    lines = source.split("\n")
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # A lambda cut out of its line may not balance.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            row, column = token.start[0] - 1, token.start[1]
            if token.type in (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE) and row < len(lines):
                lines[row] = lines[row][:column].rstrip() or "\0"
    kept = "\n".join(line for line in lines if line != "\0").rstrip()
    return hashlib.sha256(kept.encode(errors="surrogatepass")).hexdigest()[:32]


def source_of(code: types.CodeType) -> str | None:
    """A function's text. None if it has none, or if its file has been edited since it was loaded."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    functions, compiled = _parsed(text)
    # A notebook's cell cannot change under its code, and is compiled a statement at a time.
    is_cell = None in linecache.cache.get(code.co_filename, (0, None))[1:2]
    if not is_cell and code not in compiled:
        return None
    nodes = functions.get((code.co_firstlineno, code.co_name), [])
    if len(nodes) > 1:
        places = [(row, column) for row, _, column, end in code.co_positions() if row and column is not None and end]
        nodes = [node for node in nodes if places and all(_holds(node, place) for place in places)][-1:]
    if len(nodes) != 1:
        return None
    if isinstance(nodes[0], ast.Lambda):
        return ast.get_source_segment(text, nodes[0])
    return textwrap.dedent("\n".join(text.split("\n")[code.co_firstlineno - 1 : nodes[0].end_lineno]))


_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _holds(node: _Function, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno or 0, node.end_col_offset or 0)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> tuple[dict[tuple[int, str], list[_Function]], set[types.CodeType]]:
    """A file's functions by first line and name, outer ones first; and the code that the file compiles to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, set()
    functions: dict[tuple[int, str], list[_Function]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            first = min(part.lineno for part in itertools.chain([node], getattr(node, "decorator_list", ())))
            functions.setdefault((first, getattr(node, "name", "<lambda>")), []).append(node)
    return functions, set(nested_code(module))
