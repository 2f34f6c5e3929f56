"""What has to travel with a user's file: the modules beside it that it imports, and the models that they name."""

import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.pipelines.carried import Carried
from hybrid.registry import COMPANIONS, companions
from hybrid.runs.source import files_of, imports_by, imports_in, is_users_file, strings_in, syntax_nodes

_MOST_BYTES = 32 << 20


def needed_files(entries: Iterable[Path], folder: Path) -> list[Path]:
    """`entries` lie in `folder`. A module counts if code imports it, even inside a function, or if it is loaded now."""
    found, texts = dict.fromkeys([*entries, *_loaded(folder)]), set[str]()
    unread = list(found)
    while unread:
        nodes = syntax_nodes(file := unread.pop())
        texts |= strings_in(nodes)
        for name in imports_in(nodes, file.relative_to(folder).parts[:-1]):
            new = [path for path in files_of(name, folder).values() if path not in found]
            found |= dict.fromkeys(new)
            unread += new
    if _size(found) > _MOST_BYTES:
        raise UsageError(f"the pipeline in {folder} imports over {_MOST_BYTES >> 20} MiB of Python: install it instead")
    names = {text.rpartition("/")[2] for text in texts if text.endswith(tuple(COMPANIONS))}
    places = dict.fromkeys([folder, *(file.parent for file in found)])
    models = (below / name for place in places for below in _subfolders(place) for name in names)
    for model in sorted({model for model in models if model.is_file()}) if names else ():
        more = found | dict.fromkeys(file for file in (model, *companions(model)) if file.is_relative_to(folder))
        if _size(more) <= Carried.MOST_BYTES:
            found = more
    return sorted(found)


def imported_by_main(folder: Path) -> Iterator[Path]:
    """What the functions and classes of a notebook or a script import once they are called."""
    for value in list(vars(sys.modules["__main__"]).values()):
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member, types.FunctionType) and member.__module__ == "__main__":
                for name in imports_by(member.__code__, ()):
                    yield from files_of(name, folder).values()


def _subfolders(folder: Path) -> list[Path]:
    return [folder, *folder.glob("[!.]*/"), *folder.glob("[!.]*/[!.]*/")]


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _loaded(folder: Path) -> Iterator[Path]:
    """By their names, since an environment may lie in the folder too."""
    for name, module in list(sys.modules.items()):
        file = Path(str(getattr(module, "__dict__", {}).get("__file__")))
        if (
            file.is_relative_to(folder)
            and is_users_file(str(file))
            and file in (files := files_of(name, folder).values())
        ):
            yield from files
