"""Where a run's templates come from. The user's files are read once, in the driver, and travel with the stage."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from hybrid.console import listed, say
from hybrid.errors import UsageError
from hybrid.fold.inputs.files import folder_entries, is_folder, stem, suffix
from hybrid.fold.templates.template import KnownChain
from hybrid.pipelines import content_id
from hybrid.textio import read_blocks

# Raise it when a change to the code changes which templates a chain gets.
VERSION = 1
# About 60 MB of atoms.
MAX_RESIDUES = 500_000
MAX_FILE_BYTES = 256 << 20

# The PDB names its assemblies 1abc.pdb1, 1abc.pdb2 and so on.
_SUFFIX = re.compile(r"\.(pdb\d*|ent|cif|mmcif)")
_MOST_NAMED = 5


@dataclass(frozen=True)
class Sources:
    own: tuple[KnownChain, ...]
    """The user's chains that `latest` allows."""
    searched: bool
    latest: date | None
    id: str
    """Of all that a chain's templates depend on, besides its alignment and the files' names."""


def is_too_new(chain: KnownChain, latest: date | None) -> bool:
    return bool(latest and chain.released and chain.released > latest)


def read_sources(paths: Sequence[Path], searched: bool, max_date: str | None) -> Sources:
    try:
        latest = None if max_date is None else date.fromisoformat(max_date.strip())
    except ValueError:
        raise UsageError(f"--max-template-date {max_date}: give a day, as in 2021-09-30") from None
    own: list[KnownChain] = []
    too_new, undated, residues = [], [], 0
    for path in _files(paths):
        chains = _read(path)
        if is_too_new(chains[0], latest):
            too_new.append(path)
            continue
        if latest and not chains[0].released:
            undated.append(path)
        own += chains
        if (residues := residues + sum(len(chain.sequence) for chain in chains)) > MAX_RESIDUES:
            raise UsageError(f"--template-path: over the limit of {MAX_RESIDUES:,} residues in all; give fewer files")
    if too_new and not own and not searched:
        raise UsageError(f"--max-template-date {latest} leaves no template: {_named(too_new)} came out later")
    if too_new:
        say(f"warning: left out as released after {latest}: {_named(too_new)}")
    if undated:
        say(f"warning: used in spite of --max-template-date, for want of a release date: {_named(undated)}")
    content = [(chain.sequence, chain.atoms, chain.coordinates) for chain in own]
    return Sources(tuple(own), searched, latest, content_id([VERSION, content, searched and str(latest)]))


def _files(paths: Iterable[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if is_folder(path):
            entries = folder_entries(path)
            if not (found := [entry for entry in entries if _SUFFIX.fullmatch(suffix(entry)) and not entry.is_dir()]):
                raise UsageError(f"--template-path {path} holds no file that ends in .pdb, .ent, .cif or .mmcif")
            if skipped := sorted(set(entries) - set(found)):
                say(f"warning: skipped as not PDB or mmCIF files: {_named(skipped)}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _read(path: Path) -> list[KnownChain]:
    from hybrid.fold.templates.structures import read_chains

    text = "".join(read_blocks(path, MAX_FILE_BYTES))
    try:
        return read_chains(text, stem(path))
    except UsageError as error:
        raise UsageError(f"--template-path {path}: {error}") from None


def _named(paths: list[Path]) -> str:
    more = [f"{len(paths) - _MOST_NAMED:,} more"] * (len(paths) > _MOST_NAMED)
    return listed([*map(str, paths[:_MOST_NAMED]), *more])
