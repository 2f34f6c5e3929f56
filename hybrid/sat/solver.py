"""Solving one formula."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import Input, Outcome, build_config, content_id, open_run
from hybrid.sat.answer import Result
from hybrid.sat.config import SatConfig
from hybrid.sat.dimacs import Parsed, read_dimacs
from hybrid.sat.formula import MAX_VARIABLE, Formula, checked_literals
from hybrid.sat.pipeline import build
from hybrid.sat.table import ResultTable

Source = str | os.PathLike[str] | Iterable[Iterable[int]]


def solve(formula: Source, assumptions: Iterable[int] = (), **options: Any) -> Result:
    """Solve a DIMACS file, a list of clauses or a pysat formula.

    Args:
        formula: A path, clauses as lists of integers, or a pysat `CNF` or `Formula`.
        assumptions: Literals that must be true.
        options: The flags of `hybrid run sat`, such as `timeout`, `lanes`, `proof`, `seed` and `out`.

    Returns:
        A `Result`, whose `status` is `"SAT"`, `"UNSAT"` or `"UNKNOWN"`. A model has been checked against the clauses.

    >>> solve([[1, 2], [-1]], timeout=60).model
    [-1, 2]
    """
    inputs = [formula] if isinstance(formula, str | os.PathLike) else []
    return solve_one(build_config(SatConfig, {"quiet": True, **options, "inputs": inputs}), formula, assumptions)


def solve_one(config: SatConfig, source: Source, assumptions: Iterable[int] = ()) -> Result:
    start = time.monotonic()
    units = checked_literals(assumptions, "assumptions")
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    name = str(path or "formula")
    with contextlib.ExitStack() as stack:
        try:
            parsed = read_in_time(path, config) if path else Parsed(formula_of(source), ())
        except TimeoutError:
            return Result("UNKNOWN", time.monotonic() - start, file=name)
        for warning in parsed.warnings:
            say(f"warning: {warning}")
        formula = parsed.formula.with_units(units)
        session = stack.enter_context(open_run(config, framework="JAX" if "gradient" in config.lanes else None))
        config = session.config
        folder = session.folder("sat", inputs=[path] if path else []) if config.out else None
        proofs = stack.enter_context(_proof_folder(config.proof, path)) if config.proof else None
        # The ledger keeps no proofs, so a run that wants one cannot resume.
        identity = content_id(formula) if folder and not proofs else uuid.uuid4().hex
        left = config.timeout and max(1e-3, start + config.timeout - time.monotonic())
        run = build(config, session.local_machine, proofs=proofs).run(
            [Input(formula, name=name, id=identity)], config, out=folder, time_limit=left
        )
        outcome = next(iter(run.outcomes), None)
        seconds = outcome.seconds if outcome and outcome.resumed else time.monotonic() - start
        result = to_result(outcome, name, seconds, parsed.warnings)
        if folder:
            table = ResultTable(folder, [name])
            table.add(0, result)
            table.write()
        if result.status == "ERROR":
            raise HybridError(f"{name}: {result.error}")
        if outcome and proofs and config.proof and result.status == "UNSAT":
            (proofs / outcome.values[0].proof).replace(config.proof)
        return result


def to_result(outcome: Outcome | None, name: str, seconds: float, warnings: tuple[str, ...]) -> Result:
    if outcome and outcome.values:
        model = outcome.values[0].model
        return Result("SAT" if model else "UNSAT", seconds, outcome.stage, name, warnings, assignment=model)
    if outcome and outcome.status == "failed":
        return Result("ERROR", seconds, None, name, warnings, outcome.error)
    return Result("UNKNOWN", seconds, None, name, warnings)


def read_in_time(path: Path, config: SatConfig) -> Parsed:
    """Raises TimeoutError at the time limit, even if `path` is a pipe that has gone silent."""
    if config.timeout is None:
        return read_dimacs(path, strict=config.strict, relaxed=config.relaxed)
    deadline = time.monotonic() + config.timeout
    parsed: Future[Parsed] = Future()

    def read() -> None:
        try:
            parsed.set_result(read_dimacs(path, strict=config.strict, relaxed=config.relaxed, deadline=deadline))
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            parsed.set_exception(error)

    # An executor would wait for its thread at exit.
    threading.Thread(target=read, daemon=True).start()
    return parsed.result(min(config.timeout, threading.TIMEOUT_MAX))


def formula_of(source: Any) -> Formula:
    from pysat import formula as pysat

    if isinstance(source, pysat.WCNF) or getattr(source, "atmosts", None):
        raise UsageError(f"this {type(source).__name__} holds more than plain clauses; encode it as CNF first")
    # Iterating over one of pysat's formulas gives all of its encoding, and `clauses` only the top of it.
    is_foreign = hasattr(source, "clauses") and not isinstance(source, pysat.Formula)
    if is_foreign or not isinstance(source, Iterable) or isinstance(source, bytes | Mapping):
        raise UsageError(f"cannot solve {source!r:.60}; give a path, a list of clauses or a pysat formula")
    declared = source.nv if isinstance(source, pysat.CNF) else 0
    if declared > MAX_VARIABLE:
        raise UsageError(f"the formula declares {declared} variables, past the limit of {MAX_VARIABLE:,}")
    try:
        return Formula.from_clauses(source, declared)
    except pysat.FormulaError as error:
        raise UsageError(f"python-sat cannot turn this formula into clauses: {error}") from error


def _is_proof(path: Path) -> bool:
    """True of an empty file, or DRAT that ends in the empty clause. Any other file may be a formula, named in error."""
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16)
            file.seek(max(path.stat().st_size - 3, 0))
            return not start or (not start.strip(b"0123456789- d\n") and file.read() in (b"0\n", b"\n0\n"))
    except OSError:
        return False


@contextlib.contextmanager
def _proof_folder(proof: Path, formula: Path | None) -> Iterator[Path]:
    """A folder from which the winner's proof can be moved into place. It is made early, to catch a bad path."""
    if proof.exists() and not proof.is_file():
        raise UsageError(f"--proof {proof}: this is a folder or a device; name an ordinary file")
    if formula and formula.exists() and proof.exists() and proof.samefile(formula):
        raise UsageError(f"--proof {proof}: this is the formula itself; name another file")
    if proof.exists() and not _is_proof(proof):
        raise UsageError(f"--proof {proof}: this file holds something other than a proof; name another, or delete it")
    try:
        folder = tempfile.TemporaryDirectory(prefix=".hybrid-proof-", dir=proof.absolute().parent)
    except OSError as error:
        raise UsageError(f"--proof {proof}: cannot write in {proof.parent} ({error.strerror})") from None
    with folder as name:
        yield Path(name)
