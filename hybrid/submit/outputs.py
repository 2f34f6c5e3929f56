"""Bringing outputs back. The Jobs API returns no files, so a second job makes an archive for the dashboard to serve."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

from hybrid.buckets.access import digest_of
from hybrid.console import counted, say
from hybrid.errors import HybridError
from hybrid.files import PARTIAL_PREFIX, file_digest, write_atomically
from hybrid.jobpaths import runs_home
from hybrid.runs.folder import RunFolder
from hybrid.runs.outputs import KEPT, OWN_NAMES, RECORD, Outputs, inside
from hybrid.submit.protocol import FetchOrder, Stream, history

OUT, OTHERS, GONE = "out", "files", "gone"
"""The archive's folders. The last has an empty entry for each file of the sender's run folder that the head's lacks."""

_LONGEST_FETCH = 6 * 3600.0


def writing_order(name: str) -> int:
    """`run.json` comes first, since it marks a run folder. The logs come last, since they list files as written."""
    return {"run.json": 0, RECORD: 2, "ledger.jsonl": 2, "events.jsonl": 3}.get(name, 1)


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in folder.rglob("*"):
        if path.is_file() and path.name != ".lock" and not path.name.startswith(PARTIAL_PREFIX):
            yield path.relative_to(folder).as_posix(), path


def digests(out: Path) -> dict[str, str]:
    """For `FetchOrder.has`. `run.json` is always fetched, since it says which run the files belong to."""
    return {f"{OUT}/{name}": file_digest(path) for name, path in files_in(out) if name != "run.json"}


def send(order: FetchOrder, write: Callable[[Stream, bytes | dict[str, Any]], None], taken: threading.Event) -> None:
    """Offer the archive. The sender stops this job once it has it, and it is then deleted."""
    # The dashboard serves the folder of the jobs' logs, and follows a link from there to a disk that has room.
    link = Path("/proc/self/fd/1").resolve().with_name(f"hybrid-outputs-{os.urandom(16).hex()}.tgz")
    runs_home().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=runs_home(), prefix=PARTIAL_PREFIX) as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
            for source, folder in order.sources.items():
                if not Path(folder).is_dir():
                    raise HybridError(f"{folder} is gone")
                # Reading in the reverse of `writing_order` gives a resumable copy even while a run is still writing.
                for name, path in sorted(files_in(Path(folder)), key=lambda pair: -writing_order(pair[0])):
                    if taken.is_set():
                        return
                    _add(archive, f"{source}/{name}", path, order.has)
            for name in (name.removeprefix(f"{OUT}/") for name in order.has):
                if not Path(order.sources[OUT], name).exists():
                    archive.addfile(tarfile.TarInfo(f"{GONE}/{name}"))
        file.flush()
        link.symlink_to(file.name)
        try:
            write("job", {"file": link.name, "sha256": file_digest(link)})
            taken.wait(_LONGEST_FETCH)
        finally:
            link.unlink()


def _add(archive: tarfile.TarFile, name: str, path: Path, has: dict[str, str]) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if name not in has or has[name] != file_digest(path):
            entry = tarfile.TarInfo(name)
            entry.size = os.fstat(file.fileno()).st_size
            archive.addfile(entry, file)


def unpack(packed: IO[bytes], out: Path | None, others: Sequence[Path], sent_at: float = math.inf) -> list[Path]:
    """Write an archive's run folder to `out`, and those of its other files that lie at or under one of `others`.

    Returns the paths of those other files. Nothing else is written, whatever the archive holds, and none that has
    changed since `sent_at` is replaced.
    """
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        run, gone, written, allowed = {}, [], [], set(others)
        for entry in archive:
            source, *parts = PurePosixPath(entry.name).parts or ("",)
            if not entry.isfile() or source not in (OUT, OTHERS, GONE) or not parts or ".." in parts:
                raise HybridError(f"the head node sent {entry.name!r}, which is not a run's file")
            content = archive.extractfile(entry)
            assert content
            if source == OUT:
                run["/".join(parts)] = content
            elif source == GONE:
                gone.append("/".join(parts))
            elif allowed & {path := Path("/", *parts), *path.parents}:
                written.append(path)
                write_atomically(_place(path, content, sent_at), content)
        if out and "run.json" in run:
            _update(out, run, gone)
    return written


def _place(path: Path, content: IO[bytes], sent_at: float) -> Path:
    if not path.is_file() or path.stat().st_ctime <= sent_at:
        return path
    digest = hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]
    content.seek(0)
    places = itertools.chain([path], (Path(f"{path}.{number}") for number in itertools.count(1)))
    if (place := next(each for each in places if not each.exists() or digest_of(each) == digest)) != path:
        say(f"warning: {os.path.relpath(path)} has changed since the job was sent, so the job's is {place.name}")
    return place


def _cleaned(out: Path, summary: IO[bytes] | None, outputs: Outputs) -> set[str]:
    """The stale files that this folder once had. `hybrid clean` does not reach the head's copy."""
    own = out / "summary.json"
    stale = json.loads(_peek(summary) if summary else own.read_bytes() if own.exists() else "{}").get("stale", ())
    return {name for name in stale if outputs.is_a_runs(name) and not (out / name).exists()}


def _update(out: Path, files: dict[str, IO[bytes]], gone: Sequence[str]) -> None:
    marker = json.loads(_peek(files["run.json"]))
    if "events.jsonl" in gone or (
        "events.jsonl" in files and not _peek(files["events.jsonl"]).startswith(history(out))
    ):
        raise HybridError(f"{out} holds work that the head node's copy lacks, and is left as it is; move it away")
    with RunFolder.open(out, marker["pipeline"], identity=marker["identity"]) as folder:
        cleaned = _cleaned(out, files.get("summary.json"), folder.outputs)
        for name in sorted(files.keys() - {".lock"} - cleaned, key=writing_order):
            if name.partition("/")[0] in (*OWN_NAMES, "tensorboard"):
                write_atomically(inside(out, name), files[name])
            else:
                folder.outputs.receive(name, files[name])
        if count := sum(map(folder.outputs.withdraw, gone)):
            say(f"moved {counted(count, 'file')} that the run no longer has to {os.path.relpath(out / KEPT)}")


def _peek(file: IO[bytes]) -> bytes:
    data = file.read()
    file.seek(0)
    return data
