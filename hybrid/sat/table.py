"""`results.csv` and the models in a run folder."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from pathlib import PurePath

from hybrid.pipelines import RunFolder
from hybrid.sat.answer import Result
from hybrid.tables import csv_text

COLUMNS = ("file", "status", "seconds", "found_by", "model", "error")
SUFFIXES = re.compile(r"(\.(cnf|dimacs))?(\.(gz|bz2|xz|lzma))?$", re.IGNORECASE)

_REWRITE_SECONDS = 1.0
_LONGEST_STEM = 50


class ResultTable:
    """One row for each of `files` that has a result, in their order."""

    def __init__(self, folder: RunFolder, files: Sequence[str]) -> None:
        self._folder = folder
        self._models = _model_names(files)
        self._results: dict[int, Result] = {}
        self._written = time.monotonic()

    @property
    def results(self) -> list[Result]:
        return [self._results[index] for index in sorted(self._results)]

    def add(self, index: int, result: Result) -> None:
        self._results[index] = result
        if result.assignment:
            self._folder.write(self._models[index], "".join(result.competition_output()), per_input=True)
        else:
            # The file may have been satisfiable before an edit.
            self._folder.remove(self._models[index])
        if time.monotonic() - self._written > _REWRITE_SECONDS:
            self.write()

    def write(self) -> None:
        rows = [
            (
                result.file,
                result.status,
                round(result.seconds, 3),
                result.found_by,
                result.assignment and self._models[index],
                result.error,
            )
            for index, result in sorted(self._results.items())
        ]
        self._folder.write("results.csv", csv_text(COLUMNS, rows))
        self._written = time.monotonic()


def _model_names(files: Sequence[str]) -> list[str]:
    """Distinct names, even for files of one name in two folders and on a disk that ignores case."""
    names: dict[str, str] = {}
    repeats: dict[str, int] = {}
    for file in files:
        name = stem = SUFFIXES.sub("", PurePath(file).name)[: 4 * _LONGEST_STEM].lstrip(".") or "formula"
        if len(stem.encode(errors="replace")) > 4 * _LONGEST_STEM:
            name = stem = stem[:_LONGEST_STEM]
        while name.casefold() in names:
            repeats[stem] = repeats.get(stem, 1) + 1
            name = f"{stem}-{repeats[stem]}"
        names[name.casefold()] = f"models/{name}.txt"
    return list(names.values())
