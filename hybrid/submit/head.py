"""What a job runs on the head node."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from hybrid.buckets.urls import is_url
from hybrid.errors import HybridError, UsageError
from hybrid.files import file_digest, write_atomically
from hybrid.jobpaths import SENT, SETTINGS, runs_home
from hybrid.runs.folder import check_run_folder
from hybrid.submit import outputs, protocol
from hybrid.submit.protocol import (
    DATES,
    FILES,
    ORDER,
    SEED,
    STANDARD_INPUT,
    Destination,
    RunOrder,
    history,
    mark,
    read_order,
)

_LONGEST_LINE = 1 << 20
_writing = threading.Lock()


def main() -> int:
    stopping = threading.Event()
    # Ray sends SIGTERM to the run too, and we must keep relaying its output while it saves its state.
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    folders = map(Path, os.environ["PYTHONPATH"].split(os.pathsep))
    package = next(folder for folder in folders if folder.name == os.environ["HYBRID_PACKAGE"]).resolve()
    try:
        order = read_order(package / ORDER)
        if not isinstance(order, RunOrder):
            outputs.send(order, _write, stopping)
            return 0
        code = _run(order, package, stopping)
    except (HybridError, OSError) as error:
        _write("err", os.fsencode(f"error: on the head node, {socket.gethostname()}: {error}\n"))
        code = 2 if isinstance(error, UsageError) else 1
    _write("job", {"exit": code})
    return code


def _write(stream: protocol.Stream, content: bytes | dict[str, Any]) -> None:
    with _writing:
        sys.stdout.buffer.write(protocol.encode_line(stream, content))
        sys.stdout.buffer.flush()


def _run(order: RunOrder, package: Path, stopping: threading.Event) -> int:
    root, settings = package / FILES, dict(order.settings)
    _check_left(order.left)
    _restore_dates(package)
    settings |= {name: str(_kept(settings[name])) for name in order.on_head}
    if order.out:
        # The run then prints paths that are right for the sender.
        link = root / order.out.path.lstrip("/")
        is_dry = bool(settings.get("dry_run"))
        folder, is_shared = _run_folder(order.out, package / SEED, link, is_dry)
        link.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(link, ignore_errors=True)  # It exists already if some inputs lie in the run folder.
        link.symlink_to(folder)
        if not is_dry:
            _write("job", {"out": str(folder), "is_shared": is_shared})
    elif settings.get("out") and not is_url(settings["out"]):
        _write("job", {"out": settings["out"], "is_shared": False})
    (package / SETTINGS).write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-P", "-m", "hybrid", "run", order.pipeline, "--config", str(package / SETTINGS)]
    before = dict(_files(root))
    try:
        return _relay(command, root / order.folder.lstrip("/"), root, package / STANDARD_INPUT, stopping)
    finally:
        _rescue(root, before, runs_home() / order.job)


def _check_left(left: dict[str, int | None]) -> None:
    for name, size in left.items():
        if not Path(name).exists():
            raise UsageError(f"there is no {name}, and it is too large to send: copy it there, and to the nodes")
        if size is not None and Path(name).stat().st_size != size:
            raise UsageError(
                f"{name} has {Path(name).stat().st_size:,} bytes, and the sender's {size:,}: copy it again"
            )


def _restore_dates(package: Path) -> None:
    if (package / DATES).exists():
        for name, date in json.loads((package / DATES).read_bytes()).items():
            os.utime(package / name, ns=(date, date))


def _kept(name: str) -> Path:
    """A path on this node. A relative one starts from `runs_home`."""
    path = Path(os.path.normpath(runs_home() / name))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _run_folder(out: Destination, seed: Path, sent: Path, is_dry: bool) -> tuple[Path, bool]:
    """The sender's folder if this node sees it, or else this node's copy, brought up to date; and whether shared."""
    if (Path(out.path) / out.marker).exists():
        (Path(out.path) / out.marker).unlink()
        return Path(out.path), True
    twin = runs_home() / out.kept
    size, digest = out.history
    if twin.exists():
        check_run_folder(twin)
    has_other_inputs = any(_contents(sent / name) != _contents(twin / name) for name in out.inputs)
    # If the sender has deleted its folder, the run starts afresh, as a local run would.
    if out.is_new or has_other_inputs or mark(history(twin)[:size]) != (size, digest):
        if size and not out.is_seeded:
            raise UsageError(f"{out.path} holds work that {twin} lacks, and is too large to send: copy it there")
        if is_dry:
            seed.mkdir(exist_ok=True)
            return seed, False
        _set_aside(twin)
        for file, _ in sorted(_files(seed), key=lambda pair: outputs.writing_order(pair[0].name)):
            write_atomically(twin / file.relative_to(seed), file.read_bytes())
    twin.mkdir(parents=True, exist_ok=True)
    return twin, False


def _contents(path: Path) -> dict[str, str]:
    """Of a file, or of a folder as it is sent."""
    files = [("", path)] if path.is_file() else outputs.files_in(path)
    return {name: file_digest(file) for name, file in files if not re.search(r"(^|/)(\.|__pycache__/)", name)}


def _set_aside(twin: Path) -> None:
    if history(twin):
        names = (twin.with_name(f"{twin.name}.{number}") for number in range(1, sys.maxsize))
        earlier = twin.rename(next(name for name in names if not name.exists()))
        _write("err", os.fsencode(f"the head node's earlier run in this folder is now {earlier}\n"))
    elif twin.exists():
        shutil.rmtree(twin)


def _relay(command: list[str], folder: Path, root: Path, stdin: Path, stopping: threading.Event) -> int:
    def copy(stream: protocol.Stream, pipe: IO[bytes]) -> None:
        while line := pipe.readline(_LONGEST_LINE):
            _write(stream, line)

    if stopping.is_set():
        return 130
    with (stdin if stdin.exists() else Path(os.devnull)).open("rb") as given:
        pipes: dict[str, Any] = {"stdin": given, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        run = subprocess.Popen(command, cwd=folder, env=os.environ | {SENT: str(root)}, **pipes)
    streams = {"out": run.stdout, "err": run.stderr}
    threads = [threading.Thread(target=copy, args=pipe, daemon=True) for pipe in streams.items()]
    for thread in threads:
        thread.start()
    code = run.wait()
    for thread in threads:
        # A process that the run left behind may hold the pipe for ever.
        thread.join(10)
    if code < 0 and not stopping.is_set():
        _write("err", f"error: the run was killed by signal {-code} on the head node\n".encode())
    return code if code >= 0 else 130 if stopping.is_set() else 1


def _files(root: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    """With their sizes and dates. The link to the run folder is not followed."""
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names if Path(folder).name != "__pycache__"):
            with contextlib.suppress(FileNotFoundError):
                yield path, (path.stat().st_size, path.stat().st_mtime_ns)


def _rescue(root: Path, before: dict[Path, tuple[int, int]], kept: Path) -> None:
    """Take what the run wrote outside its run folder, such as a proof, out of the job's temporary folder."""
    written = [path for path, state in _files(root) if before.get(path) != state]
    for path in written:
        (kept / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, kept / path.relative_to(root))
    if written:
        _write("job", {"files": str(kept), "count": len(written)})


if __name__ == "__main__":
    sys.exit(main())
