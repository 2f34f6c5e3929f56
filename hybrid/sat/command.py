"""`hybrid run sat`."""

import signal
import sys
from pathlib import Path
from typing import Any

from hybrid.console import say
from hybrid.jobpaths import decides_job_status
from hybrid.pipelines import Command
from hybrid.sat.answer import Result
from hybrid.sat.cdcl import Tuning
from hybrid.sat.config import SatConfig
from hybrid.sat.description import section
from hybrid.sat.many import solve_many
from hybrid.sat.progress import comment_lines
from hybrid.sat.solver import solve_one

_DESCRIPTION = (
    "Solve CNF formulas. One file gives competition output, and exits 10 if it is satisfiable, 20 if it is not and 0 "
    "if time runs out. Several files or a folder give results.csv and the models in the run folder."
)
EXIT_CODES = {"SAT": 10, "UNSAT": 20}


def run(config: SatConfig) -> int:
    if len(config.inputs) != 1 or config.inputs[0].is_dir():
        return int(any(result.status == "ERROR" for result in solve_many(config, _print_row)))
    result = answer(config, config.inputs[0])
    if config.dry_run:
        return 0
    sys.stdout.writelines(result.competition_output())
    return 0 if config.exit_zero or decides_job_status() else EXIT_CODES.get(result.status, 0)


def answer(
    config: SatConfig, path: Path, tuning: Tuning | None = None, overwrite: bool = False, first_pause: float = 2.0
) -> Result:
    """Solve one file as a program does, with progress, and with `s UNKNOWN` if it is stopped."""
    # Harnesses stop a solver with one of these, which may come before the engine is there to catch it.
    numbers = (signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)
    stops = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    progress = None if config.quiet else comment_lines(first_pause)
    try:
        return solve_one(config, path, tuning=tuning, overwrite=overwrite, progress=progress)
    except KeyboardInterrupt:
        print("s UNKNOWN", flush=True)
        raise
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)


def _print_row(result: Result) -> None:
    if result.error:
        say(f"error: {result.error}")
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in result.file or "")
    print(f"{result.status:<7} {result.seconds:7.2f} s  {result.found_by or '':<8}  {name}", flush=True)


def _for_job(settings: dict[str, Any], has_out: bool) -> dict[str, Any]:
    """Ray takes any exit code but 0 for a failure. One formula gets a run folder only if the user asks for it."""
    inputs = settings.get("inputs", ())
    if not has_out and len(inputs) == 1 and _is_formula(inputs[0]):
        del settings["out"]
    return settings | {"exit_zero": True}


def _is_formula(path: Path) -> bool:
    """A path that exists only on the cluster is taken for a file if it has a suffix."""
    return not path.is_dir() if path.exists() else str(path) == "-" or bool(path.suffix)


COMMAND = Command(
    config=SatConfig, run=run, description=_DESCRIPTION, section=section, outputs=["proof"], for_job=_for_job
)
