"""The one table of pipelines. It holds names, so nothing is imported until it is used."""

import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

ENTRY_POINTS = "hybrid.pipelines"
"""A package adds a pipeline by naming its `Command` in this group."""


class Listing(NamedTuple):
    command: str
    arguments: str
    summary: str


PIPELINES = {
    "fold": Listing(
        "hybrid.fold.command:COMMAND", "INPUT...", "predict protein structures, with AlphaFold2 or a draft model"
    ),
    "rl": Listing("hybrid.rl.command:COMMAND", "TASK", "train a robot policy"),
    "sat": Listing("hybrid.sat.command:COMMAND", "FILE...", "solve DIMACS formulas"),
}
# Files that refer to further files, which have to travel with them: by suffix, the function that lists those.
COMPANIONS = dict.fromkeys((".xml", ".mjcf", ".urdf"), "hybrid.rl.physics.linked:linked_files")


def installed() -> dict[str, Listing]:
    """Ours, and those of other packages. Looking for those takes some tens of milliseconds."""
    from importlib.metadata import entry_points

    found = {
        entry.name: Listing(entry.value, "", f"from {entry.dist.name if entry.dist else entry.module}")
        for entry in entry_points(group=ENTRY_POINTS)
    }
    return PIPELINES | {name: listing for name, listing in found.items() if name not in PIPELINES}


def find_pipeline(name: str) -> Any:
    """What is listed under this name, or None."""
    listing = PIPELINES.get(name) or installed().get(name)
    return pkgutil.resolve_name(listing.command) if listing else None


def companions(path: Path) -> list[Path]:
    lister = COMPANIONS.get(path.suffix.lower())
    return list(pkgutil.resolve_name(lister)(path)) if lister else []
