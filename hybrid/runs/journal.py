"""Publishing files and ledger entries together, so that a crash leaves all of them or none.

The files are first written under staging names. One record then lists them, with the entries. Once that record is on
disk the commit has happened, and whoever opens the folder next finishes it.
"""

import json
import shutil
import uuid
from pathlib import Path

from hybrid.buckets.access import release
from hybrid.files import JsonLines, sync_files, write_atomically, writing
from hybrid.runs.ledger import LEDGER, Entry, Ledger
from hybrid.runs.outputs import INTERNAL, inside

_STAGED, RECORD = f"{INTERNAL}/staged", f"{INTERNAL}/commit.json"


def staging_path(folder: Path) -> Path:
    path = inside(folder, f"{_STAGED}/{uuid.uuid4().hex}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def commit(folder: Path, ledger: Ledger, files: dict[str, Path], entries: list[Entry]) -> None:
    """`files` gives the staged file for each path in the folder."""
    sync_files(files.values())
    moves = {name: staged.name for name, staged in files.items()}
    write_atomically(inside(folder, RECORD), json.dumps({"files": moves, "entries": [e.record() for e in entries]}))
    sync_files([folder / INTERNAL])
    _publish(folder, moves)
    for entry in entries:
        ledger.add(entry)
    ledger.flush(durably=True)
    (folder / RECORD).unlink()


def roll_forward(folder: Path) -> None:
    """Finish a commit that a crash cut short, and discard whatever was staged for none."""
    if (path := inside(folder, RECORD)).exists():
        record = json.loads(path.read_bytes())
        _publish(folder, record["files"])
        ledger = JsonLines(folder / LEDGER)
        for entry in record["entries"]:
            ledger.append(entry)
        ledger.close()
        path.unlink()
    shutil.rmtree(inside(folder, _STAGED), ignore_errors=True)


def _publish(folder: Path, moves: dict[str, str]) -> None:
    for name, staged in moves.items():
        source, target = inside(folder, f"{_STAGED}/{staged}"), inside(folder, name)
        with writing(target):
            if source.exists():
                release(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.exists():
                    shutil.copymode(target, source)
                source.replace(target)
    sync_files({(folder / name).parent for name in moves})
