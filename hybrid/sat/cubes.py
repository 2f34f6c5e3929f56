"""Cube and conquer (Heule et al. 2011): the search is split on a few variables, and each part is refuted alone."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

Cube = tuple[int, ...]


class Cubes:
    """Every way to give values to `variables`. A refutation closes all the cubes that it covers, not only its own."""

    def __init__(self, variables: list[int]) -> None:
        self._variables = variables
        self.open: dict[Cube, None] = dict.fromkeys(self._level(len(variables)))
        self.dealt: dict[int, Cube] = {}
        """By worker."""

    def close(self, refuted: Iterable[int]) -> None:
        """No model has all of the literals `refuted`."""
        literals = set(refuted)
        self.open = {cube: None for cube in self.open if not literals.issubset(cube)}
        self.dealt = {worker: cube for worker, cube in self.dealt.items() if cube in self.open}

    def deal(self, workers: Iterable[int]) -> None:
        """Once every open cube has a worker, idle ones join those that have the fewest."""
        crowd = Counter(self.dealt.values())
        for worker in workers:
            if worker not in self.dealt and self.open:
                self.dealt[worker] = cube = min(self.open, key=crowd.__getitem__)
                crowd[cube] += 1

    def lemmas(self) -> Iterator[list[int]]:
        """With all cubes closed, each of these clauses follows from earlier ones by unit propagation."""
        for depth in reversed(range(len(self._variables))):
            yield from ([-literal for literal in cube] for cube in self._level(depth))

    def _level(self, depth: int) -> Iterator[Cube]:
        """The first variable changes fastest, so cubes that are dealt together differ in the best variables."""
        choices = ((variable, -variable) for variable in reversed(self._variables[:depth]))
        return (cube[::-1] for cube in itertools.product(*choices))
