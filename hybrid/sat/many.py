"""Solving many files in one run, which shares its workers among them and can be resumed."""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hybrid.buckets.urls import named
from hybrid.console import as_given, say
from hybrid.errors import UsageError
from hybrid.files import file_digest
from hybrid.pipelines import Input, Outcome, build_config, open_run
from hybrid.sat.answer import Result, Results
from hybrid.sat.budget import formulas_at_once
from hybrid.sat.cdcl import Tuning
from hybrid.sat.config import SatConfig
from hybrid.sat.dimacs import MAX_BYTES, read_dimacs
from hybrid.sat.formula import Formula
from hybrid.sat.pipeline import Race, build
from hybrid.sat.solver import read_in_time, to_result
from hybrid.sat.table import SUFFIXES, ResultTable
from hybrid.textio import STANDARD_INPUT

PathLike = str | os.PathLike[str]


def solve_files(inputs: PathLike | Iterable[PathLike], **options: Any) -> list[Result]:
    """Solve files and folders of files, several at once, and write `results.csv` and the models to `out`.

    Args:
        inputs: A file or folder, or several.
        options: As for `solve`. `timeout` is for each file.

    Returns:
        A `Result` for each file. That of a bad file has the status `"ERROR"`.

    >>> _ = Path("unit.cnf").write_text("p cnf 1 1\\n1 0\\n")
    >>> [result.status for result in solve_files("unit.cnf", out="runs/batch", timeout=60)]
    ['SAT']
    """
    return solve_many(build_config(SatConfig, {"quiet": True, **options, "inputs": inputs}))


def solve_many(config: SatConfig, on_result: Callable[[Result], None] = lambda result: None) -> list[Result]:
    if config.proof:
        raise UsageError("--proof takes one formula; run each file on its own")
    paths = find_formulas(config.inputs)
    warnings: dict[int, tuple[str, ...]] = {}
    unread: set[int] = set()

    def load(index: int) -> Formula:
        try:
            parsed = read_in_time(paths[index], config)
        except TimeoutError:
            unread.add(index)
            raise UsageError(f"{paths[index]}: the time limit passed while it was being read") from None
        warnings[index] = parsed.warnings
        for warning in parsed.warnings:
            say(f"warning: {warning}")
        return parsed.formula

    def record(outcome: Outcome) -> None:
        if (index := outcome.index) is not None:
            known = None if index in unread else outcome
            result = to_result(known, named(paths[index]), outcome.seconds, warnings.pop(index, ()))
            if outcome.resumed and not config.relaxed:
                # The answer may be from a run that took the file although it is cut off.
                try:
                    read_dimacs(paths[index])
                except UsageError as error:
                    result = Result("ERROR", outcome.seconds, file=named(paths[index]), error=as_given(str(error)))
            table.add(index, result)
            on_result(result)

    inputs = (
        Input(load=functools.partial(load, index), name=named(path), id=_identity(path, config.strict))
        for index, path in enumerate(paths)
    )
    with open_run(config, framework="JAX" if config.may_descend else None) as session:
        folder = session.folder("sat", inputs=paths)
        table = ResultTable(folder, [named(path) for path in paths])
        lanes, largest = session.config.lanes_on(session.machine), max(map(_literals_at_most, paths))
        at_once = formulas_at_once(session.local_machine, lanes, len(paths), largest)
        race = Race(tuning=Tuning(config.seed), time_limit=config.timeout, at_once=at_once)
        pipeline = build(session, race).describe(total=len(paths))
        try:
            pipeline.run(inputs, session.config, out=folder, on_result=record)
        finally:
            table.write()
    return Results(table.results)


def find_formulas(inputs: Sequence[Path]) -> list[Path]:
    """The files given, and those under each folder that are named as CNF or as compressed."""
    if not inputs:
        raise UsageError("no formula given: name a CNF file, a folder of them, or - for standard input")
    paths = []
    for path in inputs:
        if path.is_dir():
            files = [file for file in sorted(path.rglob("*")) if not file.is_dir() and not file.name.startswith(".")]
            found = [file for file in files if SUFFIXES.sub("", file.name) != file.name]
            if not found:
                raise UsageError(f"{path}: no .cnf, .dimacs, .gz, .bz2 or .xz file in this folder; name the files")
            if skipped := sorted(set(files) - set(found)):
                say(f"warning: {path}: skipped {len(skipped)} not named as CNF, such as {skipped[0].name}")
            paths += found
        else:
            paths.append(path)
    return list(dict.fromkeys(paths))


def _literals_at_most(path: Path) -> int:
    """A guess from the file's size: a literal takes five bytes as text, and rarely under half a byte packed."""
    size = path.stat().st_size if path.is_file() else 0
    return size // 5 if path.suffix.lower() in (".cnf", ".dimacs") else 2 * size


def _identity(path: Path, strict: bool) -> str:
    """A hash of the file's content. A pipe or an unreadable file gets a random id, so it is never resumed."""
    try:
        if str(path) != STANDARD_INPUT and path.is_file() and path.stat().st_size <= MAX_BYTES:
            return file_digest(path) + ("-strict" if strict else "")
    except OSError:
        pass  # Reading it will say why.
    return uuid.uuid4().hex
