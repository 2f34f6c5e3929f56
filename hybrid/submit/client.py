"""The sender's side of a job: start it, follow it, stop it, and bring back what it made."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from hybrid.cache import private_cache_folder
from hybrid.console import say, shortened, visible
from hybrid.errors import HybridError, UsageError
from hybrid.files import write_atomically
from hybrid.submit import outputs, protocol
from hybrid.submit.jobs_api import JobServer, Unreachable
from hybrid.submit.options import JobOptions
from hybrid.submit.package import Submission, pack, user_name, zipped
from hybrid.submit.protocol import FORMAT_VERSION, ORDER, FetchOrder, order_text

_ENTRYPOINT = "exec python -P -m hybrid.submit.head"
# By default Ray kills a job three seconds after it asks it to stop, which may be too few for a checkpoint.
_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}
_OWNER, _LONGEST_TITLE = "hybrid_user", 300


def _print(content: bytes) -> None:
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def own_jobs(server: JobServer) -> list[dict[str, Any]]:
    """Ray's details of the jobs that a user of this name has submitted, oldest first."""
    jobs = (job for job in server.jobs() if (job.get("metadata") or {}).get(_OWNER) == user_name())
    return sorted(jobs, key=lambda job: job["start_time"])


@dataclass
class SubmittedJob:
    """`out` and `others` are the only local paths that its outputs may be written to. The cluster cannot add any."""

    server: JobServer
    name: str
    out: Path | None
    others: Sequence[Path] = ()
    quiet: bool = False
    kept: str | None = None
    sent_at: float = field(default_factory=time.time)

    @classmethod
    def start(cls, server: JobServer, submission: Submission, options: JobOptions, fetch: bool) -> Self:
        name = options.name + time.strftime("-%Y%m%d-%H%M%S-") + secrets.token_hex(3)
        package = pack(name, submission, options.also, fetch)
        job = cls(server, name, package.out, package.outputs, submission.quiet, package.kept)
        receipt = {"format_version": FORMAT_VERSION, "out": job.out, "others": job.others, "quiet": job.quiet}
        write_atomically(_receipt(name), json.dumps(receipt, default=str))
        try:
            # The head ignores its argument, which is for Ray's list of jobs to show.
            command = f"{_ENTRYPOINT} {shlex.quote(shortened(visible(options.title), _LONGEST_TITLE))}"
            metadata = {"title": options.title, _OWNER: user_name()}
            server.submit(name, command, package.archive, _ENVIRONMENT | dict(options.env), metadata, options.pip)
        except KeyboardInterrupt:
            with contextlib.suppress(HybridError):
                server.stop(name)
            raise
        return job

    @classmethod
    def find(cls, server: JobServer, name: str) -> Self:
        """A job from another machine, or one whose receipt has gone with the cache, is brought back to runs/NAME."""
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"{name!r} is not the name of a job; hybrid submit prints one when it starts it")
        if not server.details(name)["entrypoint"].startswith(_ENTRYPOINT):
            raise UsageError(f"{name} was not started by hybrid submit: use `ray job logs` and `ray job stop`")
        try:
            receipt, sent_at = json.loads(_receipt(name).read_text()), _receipt(name).stat().st_mtime
        except (OSError, ValueError):
            return cls(server, name, None)
        others = [Path(name) for name in receipt["others"]]
        return cls(server, name, receipt["out"] and Path(receipt["out"]), others, receipt["quiet"], sent_at=sent_at)

    def command(self, flag: str) -> str:
        insecure = ["--insecure"] if self.server.insecure else []
        return shlex.join(["hybrid", "submit", "--address", self.server.url, *insecure, flag, self.name])

    def wait(self, fetch: bool, replay: bool = True, on_output: Callable[[bytes], None] = _print) -> int:
        """Print what the run prints, from its start, and bring back its outputs. Returns its exit code."""
        facts: dict[str, Any] = {}
        foreign: deque[str] = deque(maxlen=10)

        def hear(line: str) -> None:
            stream, content = protocol.decode_line(line)
            if stream == "job":
                facts.update(content)
                if "out" in content and not content["is_shared"]:
                    say(f"the head node keeps the run folder in {content['out']}", self.quiet and fetch)
            elif stream == "out" and replay:
                on_output(content)
            elif stream == "err" and replay:
                say(content.decode(errors="backslashreplace").removesuffix("\n"))
            elif stream is None:
                foreign.append(line)

        try:
            with self._stopped_by_signals():
                details = self.server.follow(self.name, hear)
            if self.out:
                (self.out / protocol.marker_of(self.name)).unlink(missing_ok=True)
            written = self._fetch(facts) if fetch else []
            if "files" in facts and len(written) != facts.get("count"):
                say(f"the head node keeps the run's other files in {facts['files']}")
        except KeyboardInterrupt:
            say(f"left the job; to follow it and bring back its outputs: {self.command('--attach')}")
            return 130
        except Unreachable as error:
            raise HybridError(f"{error}; the job may go on, and to follow it: {self.command('--attach')}") from None
        if "exit" in facts:
            return int(facts["exit"])
        if details["status"] == "STOPPED":
            return 130
        raise _failure(details, foreign)

    @contextlib.contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM stops the job, and we follow its log to the end. The second stops following."""

        def stop() -> None:
            try:
                self.server.stop(self.name)
                say("stopping the job; press Ctrl-C again to leave without its outputs")
            except HybridError as error:
                say(f"warning: could not stop the job ({error}); try again with: {self.command('--stop')}")

        def handle(*_: object) -> None:
            for number in before:
                signal.signal(number, signal.default_int_handler)
            # Not a daemon, so that the request is made even if this process leaves at once.
            threading.Thread(target=stop).start()

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.getsignal(number) for number in numbers}
        try:
            for number in before:
                signal.signal(number, handle)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _fetch(self, facts: dict[str, Any]) -> list[Path]:
        """Returns the files that it wrote outside the run folder."""
        out = self.out or Path("runs", self.name)
        sources = {outputs.OUT: facts["out"]} if "out" in facts and not (facts["is_shared"] and self.out) else {}
        if "files" in facts and self.others:
            sources[outputs.OTHERS] = facts["files"]
        if not sources:
            return []
        try:
            with self._archive(FetchOrder(sources, outputs.digests(out) if outputs.OUT in sources else {})) as archive:
                written = outputs.unpack(archive, out, self.others, self.sent_at)
        except Unreachable:
            raise
        except (HybridError, OSError, zlib.error) as error:
            raise HybridError(
                f"cannot bring back the outputs: {error}\nThey are in {' and '.join(sources.values())} on the head "
                f"node; to try again: {self.command('--attach')}"
            ) from None
        brought = [out] if outputs.OUT in sources and (out / "run.json").exists() else []
        touched, own = {place for path in written for place in (path, *path.parents)}, private_cache_folder("jobs")
        brought += [other for other in self.others if other in touched and not other.is_relative_to(own)]
        if brought:
            say(
                f"brought back {shortened(', '.join(map(os.path.relpath, brought)), 1000)}",
                self.quiet and self.out is not None,
            )
        return written

    @contextlib.contextmanager
    def _archive(self, order: FetchOrder) -> Iterator[IO[bytes]]:
        name, offer = f"{self.name}-fetch-{secrets.token_hex(3)}", dict[str, Any]()
        said: deque[str] = deque(maxlen=10)

        def hear(line: str) -> None:
            stream, content = protocol.decode_line(line)
            if stream == "job" and "sha256" in content:
                offer.update(content)
                raise _Whole
            if stream != "job":
                said.append(line if stream is None else content.decode(errors="replace").strip())

        def keep(piece: bytes) -> None:
            digest.update(piece)
            file.write(inflater.decompress(piece))

        digest, inflater = hashlib.sha256(), zlib.decompressobj(31)
        # Not the system's temporary folder, which is often in memory.
        with tempfile.TemporaryFile(dir=_made(private_cache_folder("jobs"))) as file:
            package = zipped({ORDER: order_text(order).encode()})
            self.server.submit(name, _ENTRYPOINT, package, {}, {"title": f"outputs of {self.name}"})
            try:
                with contextlib.suppress(_Whole):
                    message = self.server.follow(name, hear)["message"] or ""
                    raise HybridError((said[-1] if said else message).removeprefix("error: "))
                if "file" not in offer:
                    raise HybridError("the cluster has an older release of hybrid than this machine")
                self.server.download(name, offer["file"], keep)
            finally:
                with contextlib.suppress(HybridError):
                    self.server.stop(name)
            if offer["sha256"] != digest.hexdigest():
                raise HybridError("they came damaged")
            file.seek(0)
            yield file


class _Whole(Exception):
    """The archive is ready. This ends `follow`, since the fetch job runs until it is stopped."""


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _receipt(name: str) -> Path:
    return private_cache_folder("jobs") / f"{name}.json"


def _failure(details: dict[str, Any], foreign: Sequence[str]) -> HybridError:
    """The error for a job that ended before the run reported an exit code."""
    said = [line for line in foreign if line and not re.search("Running entrypoint|Runtime env is setting up", line)]
    if any(re.search(r"No module named '?hybrid|python: not found", line) for line in said):
        return HybridError(f"the head node's python has no hybrid, or an old one: install it on each node ({said[-1]})")
    message = str(details.get("message") or details["status"]).partition(", last available logs")[0]
    # Ray ends its own traceback with what pip printed.
    _, is_install, printed = message.partition("lines of stdout:")
    if is_install and details.get("error_type") == "RUNTIME_ENV_SETUP_FAILURE":
        return UsageError(f"--pip: the head node could not install the packages:{printed.rstrip()}")
    return HybridError("\n".join([f"the job ended before the run did: {message.strip()}", *said]))
