"""A run of `workload.py` in a process of its own, watched through its run folder."""

import contextlib
import json
import subprocess
import sys
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet

from hybrid.buckets.urls import working_path
from tests.pipelines import workload


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"no end to waiting for {condition}"
        time.sleep(0.05)
    return value


def read_lines(path):
    """The last line may be half written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def marked(marker):
    """The processes that have inherited a variable."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if marker in process.environ():
                found.append(process)
    return found


class Victim:
    """With `s3`, its folder is in a bucket. It is then watched in its working copy, and judged from a download."""

    def __init__(self, folder, cluster, *flags, s3=None):
        self.folder, self.cluster, self.flags, self.process = folder, cluster, flags, None
        self.marker = f"MARK_{uuid.uuid4().hex}"
        self.s3, self.url = s3, s3 and f"{s3.bucket()}/out"
        self.out = working_path(self.url) if s3 else folder / "out"

    def start(self):
        command = ["run", f"{workload.__file__}:build", "--out", self.url or "out", *self.flags]
        command += ["--address", self.cluster.address]
        with (self.folder / "stdout").open("w") as results, (self.folder / "stderr").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "hybrid", *map(str, command)],
                cwd=self.folder,
                env=self.cluster.environment | {self.marker: ""},
                stdout=results,
                stderr=log,
            )
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "stderr").read_text()

    def events(self, kind, **wanted):
        wanted["event"] = kind
        return [one for one in read_lines(self.out / "events.jsonl") if wanted.items() <= one.items()]

    def finished(self):
        # A commit that a kill cut short is entered a second time, word for word.
        entries = {json.dumps(entry): entry for entry in read_lines(self.out / "ledger.jsonl")}.values()
        return [int(Path(name).stem) for entry in entries for name in entry["files"] if name.startswith("sums/")]

    def wait_for(self, condition):
        def is_met():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(is_met)

    def wait_for_more(self, count):
        def entered():
            with contextlib.suppress(FileNotFoundError):
                return (self.out / "ledger.jsonl").read_bytes().count(b'"sums/')
            return 0

        before = entered()
        self.wait_for(lambda: entered() >= before + count)

    def end(self, resumes=False):
        """Let it finish. Gives the inputs, and how many of them failed or were lost, doubled, wrong and done again.

        If it `resumes`, a run that ends with failed inputs is started once more, as its user would.
        """
        count = max(self.finished()) + 3 * workload.WINDOW
        (self.folder / "partial").write_text(str(count))
        (self.folder / "partial").replace(self.folder / "enough")
        if self.process.wait(300) and resumes:
            self.start().process.wait(300)
        if self.s3:
            self.out = self.s3.download(self.url, self.folder / "out")
        results = read_lines(self.folder / "stdout")
        counted = Counter(range(count))
        if "--tally" in self.flags:
            results = [list(row.values()) for row in pyarrow.parquet.read_table(self.folder / "out/rows").to_pylist()]
            counted = Counter(json.loads((self.folder / "out/state/tally.bin").read_text()))
        seen, right = Counter(number for number, _ in results), workload.expected(count)
        files = {int(path.stem): int(path.read_text()) for path in (self.folder / "out/sums").glob("[0-9]*.txt")}
        return count, {
            # Even if a later run has made it good.
            "failed": len(self.events("failure")),
            "lost": sum(not (seen[number] and counted[number]) for number in range(count)),
            "doubled": len(results) - len(seen) + counted.total() - len(counted),
            "wrong": sum(result not in right or files.get(result[0]) != result[1] for result in results),
            "redone": len(self.finished()) - len(set(self.finished())),
        }
