"""Loading a user's `FILE.py:NAME` or `module:NAME`, and getting the modules beside that file to the workers."""

import hashlib
import importlib.util
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from hybrid.errors import UsageError
from hybrid.jobpaths import SENT
from hybrid.pipelines.carried import on_this_node
from hybrid.runs.source import files_of, find_module, is_users_file

_files: dict[Path, Path] = {}
"""Each file that has been loaded, with the folder that its imports start from."""


def load(target: str) -> Any:
    """The object that a user names on the command line. Later runs send its code to their workers.

    Args:
        target: `FILE.py:NAME`, or `module:NAME` for a module that is installed or lies in the working folder.

    >>> load("math:tau")
    6.283185307179586
    """
    file, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        raise UsageError(f"{target}: expected FILE.py:NAME or module:NAME")
    module = load_file(file) if file.endswith(".py") else _load_module(file)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f'{file} has no "{name}"; it defines {", ".join(own) or "nothing"}')
    return getattr(module, name)


def send_to_workers(files: list[Path], folder: Path) -> None:
    """Make the modules in `folder` importable, here and in later runs' workers."""
    _files.update(dict.fromkeys(files, folder))
    _add_to_path(folder)


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        # Last, so that a neighbour called random.py does not replace the library's.
        sys.path.append(str(folder))


def load_file(file: str) -> Any:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"{file}: no such Python file")
    _files[path] = path.parent
    _add_to_path(path.parent)
    return _import(path, file)


def _load_module(name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name}: neither a Python file nor a module's name")
    if path := files_of(name, Path.cwd()).get(name):
        _files[path] = Path.cwd()
        _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"{name}: {error}") from None
    except Exception as error:
        raise located(error, str(find_module(name).get(name, name))) from error


def _import(path: Path, shown: str) -> Any:
    importlib.invalidate_caches()
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    is_importable = found is not None and found.origin == str(path)
    name = path.stem if is_importable else "hybrid_user_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise located(error, shown) from error
    if not is_importable:
        cloudpickle.register_pickle_by_value(module)
    return module


def located(error: Exception, file: str) -> UsageError:
    """An error from a user's code, as one line that names the last line of `file` that led to it."""
    path = str(Path(file).expanduser().resolve())
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    line = lines[-1] if lines else getattr(error, "lineno", 1)
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return UsageError(f"{file}, line {line}: {cause}")


@dataclass(frozen=True)
class ImportContext:
    """What a worker needs so that imports and relative paths mean what they do in the driver."""

    folder: str
    path: list[str]
    sources: dict[str, dict[str, bytes]]
    """For each folder that `load` has used, and that of a notebook or a script: its modules by relative path."""
    sent: str | None = None
    """The folder of a submitted job's files."""

    @classmethod
    def here(cls, with_sources: bool) -> "ImportContext":
        """Sources are needed only by workers that may be on another machine."""
        sources = {str(folder): files for folder in _folders() if with_sources and (files := _sources(folder))}
        return cls(str(Path.cwd()), [str(Path(entry).absolute()) for entry in sys.path], sources, os.environ.get(SENT))

    def enter(self) -> None:
        sources = {folder: _not_installed(files) for folder, files in self.sources.items()}
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        copies = {folder: str(on_this_node(Path(folder), files)) for folder, files in sources.items() if files}
        path = [copies.get(entry, entry) for entry in self.path]
        # Ray adds folders of its own choosing at the front, where they could hide the driver's modules.
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]


def _not_installed(files: dict[str, bytes]) -> dict[str, bytes]:
    """A package that this node has, with the same Python, is left to it: it may hold data or native code as well."""
    differing = set()
    for name, data in files.items():
        top, *inside = Path(name).parts
        found = importlib.util.find_spec(top) if inside and top.isidentifier() else None
        copies = (Path(place, *inside) for place in (found and found.submodule_search_locations) or ())
        if not any(copy.is_file() and copy.read_bytes() == data for copy in copies):
            differing.add(top)
    return {name: data for name, data in files.items() if Path(name).parts[0] in differing}


def main_folder() -> Path | None:
    """Where a notebook or a script finds the modules beside it."""
    if not (file := getattr(sys.modules["__main__"], "__file__", None)):
        return Path.cwd()
    return Path(file).resolve().parent if is_users_file(file) else None


def _folders() -> set[Path]:
    return {folder for folder in (*_files.values(), main_folder()) if folder and folder.is_dir()}


def _sources(folder: Path) -> dict[str, bytes]:
    from hybrid.pipelines.worker.imports import imported_by_main, needed_files

    entries = [file for file in _files if _files[file] == folder and file.is_file()]
    entries += imported_by_main(folder) if folder == main_folder() else ()
    files = (file for file in needed_files(entries, folder) if is_users_file(str(file)))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
