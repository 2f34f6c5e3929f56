"""The run folder's `store/`, where results are named by a hash of their inputs. Users' files are copied from it.

So a renamed or repeated query costs nothing, and a changed setting redoes only the steps after it. What a search has
found is also copied to a cache that all runs share.
"""

import base64
import contextlib
import functools
import gzip
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.buckets.access import here, is_file, put
from hybrid.buckets.bucket import Bucket
from hybrid.buckets.urls import url_of
from hybrid.cache import private_cache_folder
from hybrid.console import say
from hybrid.errors import HybridError
from hybrid.files import file_digest, write_atomically
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import Alignment, Pairing, TemplateHit, distinct
from hybrid.pipelines import content_id

# Raise this, or a model's own VERSION, when a change to the code changes what is stored.
SEARCH_VERSION = 2
_PAIRS_VERSION = _TEMPLATES_VERSION = 1

LARGEST_HASHED_FILE = 1 << 30


@dataclass(frozen=True)
class Slot:
    """Where one query's files lie, relative to the run folder."""

    chains: dict[str, str]
    """The alignment of each distinct chain that needs a search."""
    alignment: str
    outputs: str
    """A `bundle` of the files that the user gets."""
    templates: dict[str, str] = field(default_factory=dict)
    """With `--templates`, each distinct chain's template hits."""
    pairs: str | None = None
    """The paired rows, if they need a search of their own."""

    @property
    def relaxed(self) -> str:
        return self.outputs.replace(".zip", ".relaxed.zip")


@dataclass(frozen=True)
class Recipe:
    """All that a query's alignment depends on, besides the query."""

    search: object = None
    """What a searched chain's alignment depends on."""
    dated: object = None
    """The same with huge databases known by their `files_id`, as in the first release's folders and cache."""
    pairs: object = None
    """What paired rows depend on, if the search gives them. Otherwise they are made from the chains' alignments."""
    pairing: Pairing = field(default_factory=Pairing)
    templates: object = None
    """What template hits depend on besides `search`, if they are wanted."""


@dataclass(frozen=True)
class Found:
    """What searches have given for a query's chains."""

    alignments: dict[str, Alignment] = field(default_factory=dict)
    template_hits: dict[str, tuple[TemplateHit, ...]] = field(default_factory=dict)
    paired: tuple[Alignment, ...] | None = None

    def __or__(self, other: "Found") -> "Found":
        return Found(
            self.alignments | other.alignments, self.template_hits | other.template_hits, other.paired or self.paired
        )

    def files(self, slot: Slot) -> dict[str, bytes]:
        texts = {name: self.alignments[chain].a3m() for chain, name in slot.chains.items() if chain in self.alignments}
        for chain, name in slot.templates.items():
            if (hits := self.template_hits.get(chain)) is not None:
                texts[name] = json.dumps([vars(hit) | {"mmcif": base64.b64encode(hit.mmcif).decode()} for hit in hits])
        if slot.pairs and self.paired:
            texts[slot.pairs] = json.dumps([(chain.query, chain.headers, chain.rows) for chain in self.paired])
        return {name: pack(text.encode()) for name, text in texts.items()}


class Store:
    """With no `cache`, nothing is shared."""

    def __init__(self, folder: Path, recipe: Recipe, cache: Path | None, force: bool = False) -> None:
        self.folder, self._recipe, self._cache = folder, recipe, cache
        self._search, self._dated = (
            content_id([SEARCH_VERSION, search]) for search in (recipe.search, recipe.dated or recipe.search)
        )
        self._can_share, self._force = True, force
        self._renewed: set[str] = set()
        """With `force`, the results that have been searched again, and need not be a third time."""
        self._digest = functools.cache(file_digest)

    def slot(self, query: Query, model: object) -> Slot:
        """`model` is all that the outputs depend on, besides the alignment."""
        if self._dated != self._search:
            slot = self._slot(self._dated, query, model)
            if is_file(self.folder / slot.alignment):
                return slot
        return self._slot(self._search, query, model)

    def _slot(self, search: str, query: Query, model: object) -> Slot:
        recipe, chains = self._recipe, distinct(query.chains)
        pairing = recipe.pairing if len(chains) > 1 else Pairing()
        names = {chain: _chain_name(search, chain) for chain in query.unaligned}
        pairs = None
        if recipe.pairs and len(chains) > 1 and not query.a3m and pairing.mode != "unpaired":
            pairs = store_name([_PAIRS_VERSION, recipe.pairs, pairing.strategy, chains], "pairs.gz")
            names = {} if pairing.mode == "paired" else names
        source: object = search
        if query.a3m:
            source = [SEARCH_VERSION, file_digest(query.a3m), *[query.part] * bool(query.part)]
        elif query.chain_a3ms:
            own = [[self._digest(a3m.path), a3m.part, a3m.span] for a3m in query.chain_a3ms]
            source = [search if names or pairs else SEARCH_VERSION, own]
        # A setting at its default is left out, so that a new one changes no stored name.
        settings: list[object] = [[pairing.mode, pairing.strategy]] * (pairing != Pairing())
        templates = {}
        if recipe.templates:
            settings.append(origin := [_TEMPLATES_VERSION, search, recipe.templates])
            templates = {chain: store_name([origin, chain], "templates.gz") for chain in chains}
        alignment = store_name([source, query.chains, *settings], "a3m.gz")
        return Slot(names, alignment, store_name([alignment, model], "zip"), templates, pairs)

    def read(self, name: str) -> bytes | None:
        return _unpack(self.folder / name)

    def reusable(self, name: str) -> bytes | None:
        return None if self._force else self.read(name)

    def found(self, slot: Slot) -> Found:
        """What this run or another has already searched."""
        alignments, template_hits, paired = {}, {}, None
        for chain, name in slot.chains.items():
            if data := self._find(name, _chain_name(self._search, chain), _chain_name(self._dated, chain)):
                lines = data.decode().removesuffix("\n").split("\n")
                alignments[chain] = Alignment(chain, tuple(header[1:] for header in lines[2::2]), tuple(lines[3::2]))
        for chain, name in slot.templates.items():
            if data := self._find(name):
                hits = (hit | {"mmcif": base64.b64decode(hit["mmcif"])} for hit in json.loads(data))
                template_hits[chain] = tuple(TemplateHit(**hit) for hit in hits)
        if slot.pairs and (data := self._find(slot.pairs)):
            paired = tuple(Alignment(query, tuple(headers), tuple(rows)) for query, headers, rows in json.loads(data))
        return Found(alignments, template_hits, paired)

    def _find(self, *names: str) -> bytes | None:
        names = tuple(name for name in distinct(names) if not self._force or name in self._renewed)
        return next(filter(None, itertools.chain(map(self.read, names), map(self._cached, names))), None)

    def _cached(self, name: str) -> bytes | None:
        try:
            return _unpack(self._shared(name)) if self._cache else None
        except HybridError as error:
            say(f"warning: this run goes on without the alignment cache: {error}")
            self._cache = None
            return None

    def share(self, slot: Slot, is_resumed: bool = False) -> None:
        """Copy what was searched for a query to the cache. A run may have been killed before it could."""
        if is_resumed and url_of(self.folder) and not url_of(self._cache):
            return  # Each machine that resumed the run would download all of its alignments.
        names = [*slot.chains.values(), *slot.templates.values(), *filter(None, [slot.pairs])]
        self._renewed.update(names if self._force else ())
        for name in names if self._cache and self._can_share else ():
            try:
                if (self._force or self._lacks(self._shared(name), is_resumed)) and self.read(name):
                    put(self._shared(name), here(self.folder / name).read_bytes())
            except HybridError as error:
                say(f"warning: other runs will not get this run's alignments: {str(error).partition(';')[0]}")
                self._can_share = False
                return

    def _lacks(self, path: Path, is_resumed: bool) -> bool:
        """A resumed run does not download a bucket's copy to see whether it is damaged."""
        return not Bucket(url).stat("") if is_resumed and (url := url_of(path)) else _unpack(path) is None

    def _shared(self, name: str) -> Path:
        assert self._cache
        return self._cache / Path(name).name[:2] / Path(name).name


def _chain_name(search: str, chain: str) -> str:
    return store_name([search, (chain,)], "a3m.gz")


def store_name(content: object, extension: str) -> str:
    return f"store/{content_id(content)}.{extension}"


def pack(data: bytes) -> bytes:
    return gzip.compress(data, compresslevel=3, mtime=0)


def _unpack(path: Path) -> bytes | None:
    """None if the file is missing, empty, cut off or damaged, which gzip's checksum tells."""
    try:
        return gzip.decompress(here(path).read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None


def bundle(files: Mapping[str, bytes | str]) -> bytes:
    """A zip of files named by their paths in the run folder, where `{id}` is a placeholder for the query's id."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=3)
    return packed.getvalue()


def files_id(paths: Iterable[Path], digests: Mapping[Path, str] | None = None) -> str:
    """An id for a set of files, whatever their names. A huge file's size and date stand in for its content."""
    marks = []
    for path in set(paths):
        status = path.stat()
        huge = status.st_size > LARGEST_HASHED_FILE
        marks.append(
            f"{status.st_size} {status.st_mtime_ns}" if huge else digests[path] if digests else file_digest(path)
        )
    return content_id(sorted(marks))


def database_digest(path: Path, quiet: bool = True) -> str:
    """Of all of a file. A huge one is read once, and its digest is kept for as long as the file is untouched."""
    status = path.stat()
    if status.st_size <= LARGEST_HASHED_FILE:
        return file_digest(path)
    mark = content_id([status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    note = private_cache_folder("databases") / f"{mark}.sha256"
    with contextlib.suppress(OSError):
        return note.read_text()
    say(f"reading {path} once, to know it by its content ({status.st_size / 1e9:,.1f} GB)", quiet)
    digest = file_digest(path)
    with contextlib.suppress(HybridError):
        write_atomically(note, digest)
    return digest
