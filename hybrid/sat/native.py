"""What python-sat's solvers can do but its Python classes do not offer, reached through its library's own symbols.

These symbols are no public interface. So nothing else in the package names one, and `problem()` tries them all before
they are used.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pysolvers  # type: ignore[import-not-found]
from pysat.solvers import Cadical300, Kissat404

_CADICAL = "_ZN10CaDiCaL3006Solver"
_SYMBOLS: dict[str, tuple[Any, ...]] = {
    # The symbol, the type of its result, and those of its arguments after the solver.
    "kissat_solve": ("kissat_solve", c_int),
    "kissat_terminate": ("kissat_terminate", None),
    "kissat_set_option": ("kissat_set_option", c_int, c_char_p, c_int),
    "kissat_init_proof": ("kissat_init_proof", None, c_void_p, c_bool),
    "kissat_release_proof": ("kissat_release_proof", None),
    "assume": (f"{_CADICAL}6assumeEi", None, c_int),
    "solve": (f"{_CADICAL}5solveEv", c_int),
    "terminate": (f"{_CADICAL}9terminateEv", None),
    "connect_learner": (f"{_CADICAL}15connect_learnerEPNS_7LearnerE", None, c_void_p),
    "connect_propagator": (f"{_CADICAL}27connect_external_propagatorEPNS_18ExternalPropagatorE", None, c_void_p),
    "disconnect_propagator": (f"{_CADICAL}30disconnect_external_propagatorEv", None),
    "observe": (f"{_CADICAL}16add_observed_varEi", None, c_int),
    "is_eliminated": (f"{_CADICAL}10is_witnessEi", c_bool, c_int),
    "unphase": (f"{_CADICAL}7unphaseEi", None, c_int),
    "fopen": ("fopen", c_void_p, c_char_p),
    "ferror": ("ferror", c_int),
    "fclose": ("fclose", c_int),
}
_ANSWERS = {10: True, 20: False}
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


@functools.cache
def _library() -> SimpleNamespace:
    library, functions = ctypes.CDLL(pysolvers.__file__, use_errno=True), SimpleNamespace()
    for name, (symbol, result, *arguments) in _SYMBOLS.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, [c_void_p, *arguments]
        setattr(functions, name, function)
    return functions


def _address(capsule: object) -> int:
    return int(_open_capsule(capsule, None))


def _kissat(solver: Kissat404) -> c_void_p:
    """python-sat keeps a pair: the solver, and its highest variable."""
    return c_void_p.from_address(_address(solver.kissat))


def set_options(solver: Kissat404, options: Mapping[str, int]) -> None:
    for name, value in options.items():
        _library().kissat_set_option(_kissat(solver), name.encode(), value)


def solve(solver: Kissat404 | Cadical300, assumptions: Sequence[int] = ()) -> bool | None:
    """Like `solver.solve_limited`, but other threads run meanwhile, and one of them may `terminate` it."""
    library = _library()
    if isinstance(solver, Kissat404):
        code = library.kissat_solve(_kissat(solver))
    else:
        pointer, solver.prev_assumps = _address(solver.cadical), list(assumptions)
        for literal in assumptions:
            library.assume(pointer, literal)
        code = library.solve(pointer)
    solver.status = answer = _ANSWERS.get(code)
    return answer


def terminate(solver: Kissat404 | Cadical300) -> None:
    if isinstance(solver, Kissat404):
        _library().kissat_terminate(_kissat(solver))
    else:
        _library().terminate(_address(solver.cadical))


@contextlib.contextmanager
def tracing(solver: Kissat404, path: Path) -> Iterator[None]:
    """Kissat writes binary DRAT to `path` inside this block, which must enclose the adding of its clauses."""
    library = _library()
    if not (stream := library.fopen(os.fsencode(path), b"wb")):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    # Kissat's record of a file starts with the stream. The rest holds flags and a count of bytes.
    file = (c_void_p * 8)(stream)
    library.kissat_init_proof(_kissat(solver), file, True)
    try:
        yield
    finally:
        library.kissat_release_proof(_kissat(solver))
        has_failed = library.ferror(stream) | library.fclose(stream)
    if has_failed:
        raise OSError(f"Kissat could not write all of its proof to {path.parent}; is that disk full?")


def has_lost_proof(solver: Cadical300) -> bool:
    """CaDiCaL ignores an error in writing its proof."""
    return bool(_library().ferror(_address(solver.prfp)))


class _Object:
    """A C++ object with a virtual destructor, which is never called, and then `methods` in their declared order."""

    def __init__(self, *methods: Any) -> None:
        self._methods = methods  # They must live as long as the table.
        self._table = (c_void_p * (2 + len(methods)))(None, None, *(ctypes.cast(m, c_void_p) for m in methods))
        self.memory = (c_void_p * 2)(ctypes.addressof(self._table), None)


def _method(function: Callable[..., object], result: Any, *arguments: Any) -> Any:
    return CFUNCTYPE(result, c_void_p, *arguments)(function)


class Port:
    """Learnt clauses out of one CaDiCaL, and into it."""

    def __init__(self, solver: Cadical300, longest: int = 0) -> None:
        self._solver, self._pointer = solver, _address(solver.cadical)
        self.learnt: list[int] = []
        """The solver appends the literals of each clause that it learns, and a 0."""
        self.longest = c_int(longest)
        """Longer clauses are left out."""
        append, limit = self.learnt.append, self.longest
        self._learner = _Object(
            _method(lambda _, size: size <= limit.value, c_bool, c_int),
            _method(lambda _, literal: append(literal), None, c_int),
        )
        _library().connect_learner(self._pointer, self._learner.memory)

    def is_eliminated(self, literal: int) -> bool:
        return bool(_library().is_eliminated(self._pointer, abs(literal)))

    def add_learnt(self, clauses: Sequence[Sequence[int]]) -> None:
        """Add clauses that the solver may forget again.

        A clause on an eliminated variable is skipped, since it would bring back all of that variable's clauses.
        """
        library, variables = _library(), {abs(literal) for clause in clauses for literal in clause}
        gone = {sign * variable for variable in filter(self.is_eliminated, variables) for sign in (1, -1)}
        kept = [(*clause, 0) for clause in clauses if gone.isdisjoint(clause)]
        left, literals = itertools.count(len(kept), -1), itertools.chain.from_iterable(kept)

        def has_clause(_: int, is_forgettable: Any) -> bool:
            is_forgettable[0] = True
            return next(left) > 0

        nothing = _method(lambda _: 0, c_int)
        # Only a propagator can add such a clause. It is connected for one call of one decision.
        propagator = _Object(
            *(nothing,) * 3,
            _method(lambda _: True, c_bool),
            *(nothing,) * 3,
            _method(has_clause, c_bool, POINTER(c_bool)),
            _method(lambda _: next(literals), c_int),
        )
        library.connect_propagator(self._pointer, propagator.memory)
        for variable in variables - gone:
            library.observe(self._pointer, variable)
        self._solver.dec_budget(1)
        solve(self._solver)
        library.disconnect_propagator(self._pointer)

    def release_phases(self, literals: Sequence[int]) -> None:
        """Undo `set_phases`, which would otherwise force them for good."""
        for literal in literals:
            _library().unphase(self._pointer, literal)


@functools.cache
def problem() -> str | None:
    """Why this python-sat's symbols cannot be used, or None if they can."""
    try:
        _library()
    except (OSError, AttributeError) as error:
        return f"this python-sat does not export its solvers' functions ({str(error).rpartition('/')[2]})"
    # The names of CaDiCaL's functions hold its version. Kissat's do not, so it must be the only one.
    kissats = {name.partition("_")[0] for name in dir(pysolvers) if name.startswith("kissat")}
    clauses = [[1, 2, 7], [1, -2, 7], [-1, 2, 7], [-1, -2, 7]]
    with Kissat404(bootstrap_with=clauses) as kissat, Cadical300(bootstrap_with=clauses) as cadical:
        if kissats != {"kissat404"} or c_int.from_address(_address(kissat.kissat) + 8).value != 7:
            return "this python-sat holds Kissat in an unknown way"
        cadical.configure({"lucky": 0, "inprocessing": 0, "preprocesslight": 0})
        port = Port(cadical, 3)
        works = solve(kissat) and solve(cadical, [-7]) is False and port.learnt[-1:] == [0]
        port.add_learnt([[1, 2]])
        works = works and solve(cadical, [-1]) and solve(cadical, [-1, -2]) is False
        return None if works else "this python-sat's solvers failed a trial of sharing"
