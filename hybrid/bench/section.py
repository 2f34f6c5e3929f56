"""One section in a process of its own, so that neither its crash nor its memory affects another section."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from hybrid.accelerators.environment import worker_environment
from hybrid.accelerators.selfcheck import cause_of
from hybrid.bench.measures import Setup
from hybrid.cluster.processes import die_with_parent, python_command


def run_section(pipeline: str, name: str, setup: Setup, log: Path, timeout: float) -> dict[str, Any]:
    """The fields of a `Kernel` or a `Busy`, or `failure`; and `seconds`."""
    answer, start = setup.folder / f"{pipeline}-{name}.json", time.monotonic()
    # Fresh caches, so that compile times are not those of cache hits.
    caches = ("HYBRID_CACHE", "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = os.environ | {variable: str(setup.folder / variable) for variable in caches}
    if not setup.on_gpu and name != "pipeline":
        environment |= worker_environment(threads=1, gpus=0)
    request = json.dumps([pipeline, name, setup.on_gpu, setup.executor, str(answer)])
    try:
        with log.open("wb") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            done = subprocess.run([*python_command(__name__), request], env=environment, timeout=timeout, **streams)
        found = json.loads(answer.read_text()) if answer.exists() else {"failure": f"exit code {done.returncode}"}
    except subprocess.TimeoutExpired:
        found = {"failure": f"no result in {timeout:g} s"}
    return {**found, "seconds": round(time.monotonic() - start, 1)}


def main() -> None:
    die_with_parent()
    pipeline, name, on_gpu, executor, answer = json.loads(sys.argv[1])
    try:
        section = importlib.import_module(f"hybrid.bench.{pipeline}").SECTIONS[name]
        found = dataclasses.asdict(section(Setup(on_gpu, executor, Path(answer).parent)))
    except Exception as error:  # noqa: BLE001 - The error is reported as the section's result.
        traceback.print_exc()
        found = {"failure": cause_of(error)}
    Path(answer).write_text(json.dumps(found))
