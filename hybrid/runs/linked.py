"""The files that an XML model, such as a robot's MJCF, refers to. Finding them needs no simulator."""

import html
import itertools
import os
import re
from pathlib import Path

_ATTRIBUTE = re.compile(r"""\b(file\w*|meshdir|texturedir|assetdir)\s*=\s*(?:"([^"]*)"|'([^']*)')""")
_MOST_BYTES = 64 << 20


def linked_files(model: Path) -> list[Path]:
    """Its includes, meshes and textures, and theirs: those that exist and are named by relative paths.

    Formats and their versions differ in what a path starts from, so each possible start is tried.
    """
    model = _plain(model)
    found, read = {model: None}, set[Path]()
    names: dict[str, None] = {}
    folders = {"": None}
    while unread := [path for path in found if path not in read and (path == model or _is_xml(path))]:
        read.update(unread)
        for attribute, double, single in itertools.chain.from_iterable(map(_attributes, unread)):
            text = html.unescape(double or single).replace("\\", "/")
            if attribute.startswith("file"):
                # With `strippath`, only the last part counts.
                names |= dict.fromkeys([text, text.rpartition("/")[2]])
            else:
                folders[text] = None
        starts = dict.fromkeys(path.parent for path in found if path in read)
        for start, folder, name in itertools.product(starts, folders, names):
            if not Path(folder, name).is_absolute() and os.path.isfile(start / folder / name):  # noqa: PTH113
                found[_plain(start / folder / name)] = None
    return list(found)[1:]


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _is_xml(path: Path) -> bool:
    return _head(path, 256).lstrip("\ufeff \t\r\n").startswith("<")


def _attributes(path: Path) -> list[tuple[str, str, str]]:
    return _ATTRIBUTE.findall(_head(path, _MOST_BYTES))


def _head(path: Path, count: int) -> str:
    """Whoever opens the model will say what is wrong with a file that cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(count).decode(errors="surrogateescape")
    except OSError:
        return ""
