"""Solving one formula."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from hybrid.buckets.access import here
from hybrid.buckets.urls import named
from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import Input, Outcome, RunSession, build_config, content_id, open_run
from hybrid.sat import native
from hybrid.sat.answer import Result, Verdict
from hybrid.sat.budget import BYTES_PER_LITERAL
from hybrid.sat.cdcl import Background, Tuning, search_for, verdict_of
from hybrid.sat.config import SatConfig
from hybrid.sat.dimacs import Parsed, read_dimacs
from hybrid.sat.formula import MAX_VARIABLE, Formula, checked_literals
from hybrid.sat.pacing import HEAD_START_SECONDS
from hybrid.sat.pipeline import Race, build
from hybrid.sat.proof import open_proof
from hybrid.sat.table import ResultTable

Source = str | os.PathLike[str] | Iterable[Iterable[int]]
Progress = contextlib.AbstractContextManager[Callable[[dict[str, Any]], None] | None]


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
    >>> solve([[1, 2], [-1]], assumptions=[3, -2], timeout=60).core
    [-2]
    """
    inputs = [formula] if isinstance(formula, str | os.PathLike) else []
    return solve_one(build_config(SatConfig, {"quiet": True, **options, "inputs": inputs}), formula, assumptions)


def solve_one(config: SatConfig, source: Source, assumptions: Iterable[int] = (), **request: Any) -> Result:
    """`request` is as for `solve_formula`."""
    start = time.monotonic()
    units = checked_literals(assumptions, "assumptions")
    path = here(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        parsed = read_in_time(path, config) if path else Parsed(Formula.from_clauses(*clauses_of(source)), ())
    except TimeoutError:
        return Result("UNKNOWN", time.monotonic() - start, file=named(path))
    for warning in parsed.warnings:
        say(f"warning: {warning}")
    result = solve_formula(config, parsed.formula.with_units(units), units, start, path, **request)
    return dataclasses.replace(result, warnings=parsed.warnings)


def solve_formula(
    config: SatConfig,
    formula: Formula,
    assumptions: list[int],
    start: float,
    path: Path | None = None,
    *,
    tuning: Tuning | None = None,
    started: Background | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Race on a formula whose last clauses are `assumptions`.

    Args:
        start: When the time limit began, by `time.monotonic`.
        started: The cdcl lane's search, if it is under way.
        overwrite: Let the proof replace any file.
        progress: Is entered for the length of the search, and gives a function that takes its figures.
    """
    name, deadline = named(path or "formula"), start + (config.timeout or math.inf)
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(open_run(config, framework="JAX" if config.may_descend else None))
        folder = session.folder("sat", inputs=[path] if path else []) if config.out else None
        proof = None
        if config.proof and not config.dry_run:
            proof = stack.enter_context(open_proof(config.proof, config.binary, path, overwrite, deadline))
        # A proof refutes the formula together with its assumptions.
        assumed, tuning = 0 if proof else len(assumptions), tuning or Tuning(config.seed)
        with progress or contextlib.nullcontext() as on_record, contextlib.ExitStack() as searching:
            outcome = None
            if not started and _may_start_here(session, formula):
                started = searching.enter_context(Background(search_for(formula, assumed, tuning, None)))
                outcome = _answered_alone(config, formula, started, deadline)
            if not outcome:
                race = Race(tuning=tuning, assumed=assumed, proofs=proof.spool if proof else None, started=started)
                # The ledger keeps no proofs, so a run that wants one cannot resume.
                identity = content_id(formula) if folder and not proof else uuid.uuid4().hex
                run = build(session, race).run(
                    [Input(formula, name=name, id=identity)],
                    session.config,
                    out=folder,
                    time_limit=config.timeout and max(1e-3, deadline - time.monotonic()),
                    on_record=on_record,
                    quiet=config.quiet or not (folder or config.dry_run),
                )
                outcome = next(iter(run.outcomes), None)
        seconds = outcome.seconds if outcome and outcome.resumed else time.monotonic() - start
        result = to_result(outcome, name, seconds, (), assumptions)
        if folder:
            table = ResultTable(folder, [name])
            table.add(0, result)
            table.write()
        if outcome and result.status == "ERROR":
            # If Kissat has aborted, its last words are the cause.
            last_words = re.findall(r"kissat: fatal error: .*", outcome.traceback or "")
            raise HybridError("; ".join([f"{name}: {result.error}", *last_words[-1:]]))
        if outcome and proof and result.status == "UNSAT":
            proof.write(outcome.values[0].proof, formula)
        return result


def _may_start_here(session: RunSession[SatConfig], formula: Formula) -> bool:
    """Whether the cdcl lane may be a thread of this process, which Kissat would abort if memory or a disk ran out."""
    config = session.config
    needs_engine = config.out or config.dry_run or config.proof or config.item_timeout
    fits = 4 * BYTES_PER_LITERAL * len(formula.literals) < session.local_machine.memory
    return "cdcl" in (config.lanes or ["cdcl"]) and fits and not needs_engine and not native.problem()


def _answered_alone(config: SatConfig, formula: Formula, started: Background, deadline: float) -> Outcome | None:
    """An easy formula starts no process. A cluster or GPUs that were asked for are still checked, by the engine."""
    if config.address or config.gpus:
        return None
    if not started.search.loaded.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
        return Outcome(index=0, name="", status="timeout")
    if not wait([started.answer], HEAD_START_SECONDS).done:
        return None
    verdict = verdict_of(formula, started.answer.result())
    return Outcome(index=0, name="", status="done", values=(verdict,) if verdict else (), stage="cdcl")


def to_result(
    outcome: Outcome | None, name: str, seconds: float, warnings: tuple[str, ...], assumptions: Iterable[int] = ()
) -> Result:
    if outcome and outcome.values:
        verdict: Verdict = outcome.values[0]
        lane = "parallel" if outcome.stage == "exchange" else outcome.stage
        if verdict.model:
            return Result("SAT", seconds, lane, name, warnings, assignment=verdict.model)
        # A stored core may be of other assumptions, if these were clauses then.
        known = verdict.core is not None and not outcome.resumed
        core = list(verdict.core or ()) if known else list(dict.fromkeys(assumptions))
        return Result("UNSAT", seconds, lane, name, warnings, core=core)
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


def clauses_of(source: Any) -> tuple[Iterable[Iterable[int]], int]:
    """All the clauses of what a user has passed, and the number of variables that it declares."""
    from pysat import formula as pysat

    if isinstance(source, pysat.WCNF) or getattr(source, "atmosts", None):
        raise UsageError(f"this {type(source).__name__} holds more than plain clauses; encode it as CNF first")
    # Iterating over one of pysat's formulas gives all of its encoding, and `clauses` only the top of it.
    is_foreign = hasattr(source, "clauses") and not isinstance(source, pysat.Formula)
    if is_foreign or not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
        raise UsageError(f"cannot solve {source!r:.60}; give a path, a list of clauses or a pysat formula")
    declared = source.nv if isinstance(source, pysat.CNF) else 0
    if declared > MAX_VARIABLE:
        raise UsageError(f"the formula declares {declared} variables, past the limit of {MAX_VARIABLE:,}")
    try:
        return list(source) if isinstance(source, pysat.Formula) else source, declared
    except pysat.FormulaError as error:
        raise UsageError(f"python-sat cannot turn this formula into clauses: {error}") from error
