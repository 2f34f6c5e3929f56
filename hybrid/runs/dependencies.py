"""All that a value depends on besides its data: the user's code that it reaches, and the files that it names.

In the modules that define the stages, only the definitions that are reached count, so that an edit elsewhere in a
notebook redoes nothing. The user's other modules count whole, with whatever they import. Libraries count by name.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.runs import source
from hybrid.runs.fingerprint import Definition, Digest, bound_values, value_id
from hybrid.runs.watched import Watcher, may_be_path

# Where dataclasses, pydantic and attrs keep the fields' types and defaults.
_FIELD_TABLES = ("__dataclass_fields__", "__pydantic_fields__", "__attrs_attrs__")
_BOOKKEEPING = ("__module__", "__qualname__", "__doc__", "__firstlineno__", "__static_attributes__", "_abc_impl")


def content_id(value: object) -> str:
    """A digest of a value that is the same in every process. It suits `Input(id=…)` and the names of stored files.

    Args:
        value: Any data. A `Path` counts with its file's bytes, and an object with the source of your own code for it.

    >>> content_id({"size": 3}) == content_id({"size": 3}) != content_id({"size": 4})
    True
    """
    reached = Dependencies(own=[value]).of(value, with_contents=True)
    return value_id([reached.digest, reached.code]) if reached.code else reached.digest


@dataclass
class Reached:
    digest: str
    """Of the value's data."""
    is_plain: bool = True
    code: dict[str, str] = field(default_factory=dict)
    """A digest for each function, class, variable and module, by its name."""
    names: set[str | Path] = field(default_factory=set)
    """What may be the path of a file or folder."""
    imports_by_name: bool = False
    """Some of the code works out at run time which module to import."""


@dataclass
class _Node:
    """What one definition adds."""

    code: list[tuple[str, str]] = field(default_factory=list)
    names: set[str | Path] = field(default_factory=set)
    uses: list[Definition | tuple[str, Path]] = field(default_factory=list)
    imports_by_name: bool = False


class _Walk(Digest):
    """Puts in a definition's name, and lists the definition for later."""

    def __init__(self, node: _Node, with_contents: bool = False) -> None:
        super().__init__()
        self._node, self._with_contents = node, with_contents
        self.has_opaque = False

    def notice(self, name: str | Path) -> None:
        if may_be_path(name):
            self._node.names.add(name)

    def is_bare_wrapper(self, value: Any) -> bool:
        return super().is_bare_wrapper(value) and not source.is_users_module(type(value).__module__)

    def contents(self, path: Path) -> list[Any]:
        return super().contents(path) if self._with_contents else []

    def definition(self, value: Definition) -> list[Any]:
        module = _module_of(value)
        name = getattr(value, "__qualname__", value.__name__)
        if not source.is_users_module(module):
            # A library's decorator may hold the user's function in its closure. Its defaults are its own business.
            held = bound_values(value)[-1] if isinstance(value, types.FunctionType) else []
            return [name, module.partition(".")[0], held]
        self._node.uses.append(value)
        if isinstance(value, types.FunctionType):
            return [name, _code_digest(value.__code__), *bound_values(value), *vars(value).items()]
        return [name]

    def opaque(self, value: Any) -> list[Any]:
        self.has_opaque = True
        return [type(value)]


class Dependencies:
    """`own` are the stages. Each definition is looked at once, however many values reach it."""

    def __init__(self, own: Iterable[Any]) -> None:
        self.own_modules = {"__main__", *map(_module_of, own)}
        self._nodes: dict[Hashable, tuple[Any, _Node]] = {}
        self._closures: dict[tuple[Hashable, ...], tuple[dict[str, str], set[str | Path], bool]] = {}

    def of(self, value: object, with_contents: bool = False) -> Reached:
        """`with_contents` puts the bytes of each `Path`'s file into the digest."""
        walk = _Walk(node := _Node(), with_contents)
        walk.add(value)
        if not node.uses:
            return Reached(walk.hex(), walk.is_plain, names=node.names)
        if (key := tuple(dict.fromkeys(map(_key, node.uses)))) not in self._closures:
            self._closures[key] = self._follow(node.uses)
        code, names, imports_by_name = self._closures[key]
        return Reached(walk.hex(), False, code, names | node.names, imports_by_name)

    def _follow(self, uses: list[Any]) -> tuple[dict[str, str], set[str | Path], bool]:
        found: dict[Hashable, _Node] = {}
        unread = list(uses)
        while unread:
            if (key := _key(used := unread.pop())) not in found:
                if key not in self._nodes:
                    self._nodes[key] = used, self._read(used)
                found[key] = self._nodes[key][1]
                unread += found[key].uses
        digests: dict[str, list[str]] = {}
        for name, digest in dict.fromkeys(pair for node in found.values() for pair in node.code):
            digests.setdefault(name, []).append(digest)
        code = {name: value_id(digests[name]) for name in sorted(digests)}
        names = set().union(*(node.names for node in found.values()))
        return code, names, any(node.imports_by_name for node in found.values())

    def _read(self, used: Definition | tuple[str, Path]) -> _Node:
        node = _Node()
        if isinstance(used, tuple):
            _read_module(node, *used)
            return node
        module = _module_of(used)
        if isinstance(used, types.ModuleType) or module not in self.own_modules:
            node.uses += _whole(module)
        if isinstance(used, type):
            _add_value(node, used.__qualname__, [_members(used), used.__bases__], module)
        elif isinstance(used, types.FunctionType):
            _read_function(node, used)
        return node


class ItemIds:
    """Gives an item a digest that covers its data, the user's code for it and the files that it names.

    It can be sent to a worker. `stages` are as for `Dependencies`.
    """

    def __init__(self, stages: Iterable[Any]) -> None:
        self._own_modules = Dependencies(stages).own_modules

    @functools.cached_property
    def _tools(self) -> tuple[Dependencies, Watcher]:
        dependencies = Dependencies([])
        dependencies.own_modules = self._own_modules
        return dependencies, Watcher(None)

    def __call__(self, value: Any) -> str:
        dependencies, watcher = self._tools
        reached = dependencies.of(value)
        return value_id([reached.digest, reached.code, sorted(watcher.snapshot(reached.names).items())])


def _read_function(node: _Node, function: types.FunctionType) -> None:
    code, variables = function.__code__, function.__globals__
    node.code.append((function.__qualname__.replace(".<locals>", ""), _code_digest(code)))
    names = {name for inner in source.nested_code(code) for name in inner.co_names}
    steps = (step for inner in source.nested_code(code) for step in dis.get_instructions(inner))
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    for name in sorted(read & variables.keys()):
        _add_value(node, name, value := variables[name], _module_of(function))
        if isinstance(value, types.ModuleType) and source.is_users_module(value.__name__):
            # Its source does not show what has been assigned to it since.
            for attribute in sorted(names & vars(value).keys() - {"__file__", "__name__"}):
                _add_value(node, f"{name}.{attribute}", vars(value)[attribute], value.__name__)
    package = tuple(filter(None, (variables.get("__package__") or "").split(".")))
    for name in source.imports_by(code, package):
        node.uses += source.find_module(name).items()
    _add_names(node, source.strings_of(code), Path(code.co_filename))
    node.imports_by_name = not names.isdisjoint(source.IMPORTERS)


def _read_module(node: _Node, module: str, file: Path) -> None:
    node.code.append((module_label(module), source.module_digest(file)))
    nodes, parts = source.syntax_nodes(file), tuple(module.split("."))
    for name in source.imports_in(nodes, parts if file.name == "__init__.py" else parts[:-1]):
        node.uses += source.find_module(name).items()
    _add_names(node, source.strings_in(nodes), file)


def module_label(module: str) -> str:
    return "the pipeline's file" if module.startswith(("__main__", "hybrid_user_")) else f"the module {module}"


def _add_value(node: _Node, name: str, value: Any, module: str) -> None:
    walk = _Walk(node)
    node.code.append((name, walk.add(value).hex()))
    if walk.has_opaque:
        # Such as a connection or a loaded model. The code that made it stands for it.
        node.uses += _whole(module)


def _add_names(node: _Node, texts: Iterable[str], file: Path) -> None:
    """A name in code may start from the working folder, or from the code's own."""
    names = set(filter(may_be_path, texts))
    node.names |= names
    if file.is_absolute() and file.parent != Path.cwd():
        folder = file.parent.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file.parent
        node.names |= {str(folder / name) for name in names}


def _whole(module: str) -> list[tuple[str, Path]]:
    file = getattr(sys.modules.get(module), "__file__", None)
    return [(module, Path(file))] if file else []


def _members(kind: type) -> dict[str, Any]:
    members = {}
    for name, member in vars(kind).items():
        if not name.startswith("__") or name in _FIELD_TABLES or type(member) in (int, float, bool, str):
            members[name] = member
        elif _is_users_method(function := getattr(member, "__func__", member)):
            members[name] = function
    return {name: member for name, member in members.items() if name not in _BOOKKEEPING}


def _is_users_method(method: Any) -> bool:
    """A library's decorator may hide it. Those that `dataclasses` wrote follow from the fields, and do not count."""
    held = bound_values(method)[-1] if isinstance(method, types.FunctionType) else [getattr(method, "func", None)]
    return any(
        isinstance(function, types.FunctionType)
        and source.is_users_module(_module_of(function))
        and "__create_fn__" not in function.__code__.co_qualname
        for function in (method, inspect.unwrap(method), *held)
    )


def _code_digest(code: types.CodeType) -> str:
    """Code with no source, as from `python -c`, has only its bytecode. That is done again under another Python."""
    text = source.source_of(code)
    return source.text_digest(text) if text else value_id([sys.version_info[:2], code])


def _module_of(value: Any) -> str:
    """A decorator copies `__module__` from the function that it wraps, so a function goes by its globals."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__", "__main__"))
    inner = getattr(value, "func", None) or getattr(value, "__func__", None)
    if isinstance(inner, types.FunctionType):
        return _module_of(inner)
    return (value if isinstance(value, type) else type(value)).__module__


def _key(used: Definition | tuple[str, Path]) -> Hashable:
    if isinstance(used, types.FunctionType):
        return used.__code__, id(used.__globals__)
    return used if isinstance(used, tuple) else id(used)
