"""The files that an XML model, such as a robot's MJCF, refers to. Finding them needs no simulator."""

import contextlib
import functools
import itertools
import os
from html.parser import HTMLParser
from pathlib import Path

from hybrid.buckets.access import is_file

_MOST_BYTES = 64 << 20
_MODELS, _ASSETS = ("include", "model"), ("mesh", "texture", "hfield", "skin", "flexcomp")


class _References(HTMLParser):
    """MuJoCo takes files that a strict XML parser refuses, and this parser takes them too."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, bool] = {}
        """Whether each is a model, which may refer to more."""
        self.folders, self.strips_paths = {"": None}, False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for attribute, value in attrs:
            text = (value or "").replace("\\", "/")
            if tag in (*_MODELS, *_ASSETS) and attribute.startswith("file"):
                self.files[text] = tag in _MODELS
            elif tag == "compiler" and attribute in ("meshdir", "texturedir", "assetdir"):
                self.folders[text] = None
            self.strips_paths |= (tag, attribute, text) == ("compiler", "strippath", "true")


def linked_files(model: Path) -> list[Path]:
    """The model's includes, meshes and textures, recursively: those that exist and are named by relative paths.

    Formats and their versions differ in which folder a path is relative to, so each possible folder is tried.
    """
    found, read, references = {_plain(model): True}, dict[Path, None](), _References()
    exists = functools.cache(is_file)
    while unread := [path for path, is_model in found.items() if is_model and path not in read]:
        for path in unread:
            read[path] = None
            # Whoever opens the model will say what is wrong with a file that cannot be read.
            with contextlib.suppress(OSError), path.open("rb") as file:
                references.reset()
                references.feed(file.read(_MOST_BYTES).decode(errors="surrogateescape"))
        for start, folder, (name, is_model) in itertools.product(read, references.folders, references.files.items()):
            relative = Path(folder, Path(name).name if references.strips_paths and not is_model else name)
            if not relative.is_absolute() and exists(start.parent / relative):
                found.setdefault(_plain(start.parent / relative), is_model)
    packaged = (find_mesh(model, name) for name in references.files if name.startswith("package://"))
    return list(found | dict.fromkeys(filter(None, packaged), False))[1:]


def find_mesh(urdf: Path, name: str) -> Path | None:
    """A package's folder is often renamed, so the longest ending of `package://NAME/PATH` that exists is taken."""
    if not name.startswith("package://"):
        candidates = [urdf.parent / name.removeprefix("file://")]
    else:
        parts = Path(name.removeprefix("package://")).parts
        candidates = [folder.joinpath(*parts[n:]) for n in range(len(parts)) for folder in _plain(urdf).parents]
    return next((_plain(path) for path in candidates if is_file(path)), None)


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))
