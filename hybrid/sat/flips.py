"""The compiled inner loops of local search.

Literals are codes (see `literal_codes`), so `values[code >> 1] ^ (code & 1)` is a literal's truth. Indices are
unsigned because numba tests every signed index for wrap-around.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from hybrid.cache import code_cache_folder
from hybrid.sat.formula import Formula, literal_codes

# numba would write beside this file.
vars(numba.config)["CACHE_DIR"] = os.environ.get("NUMBA_CACHE_DIR") or str(code_cache_folder("numba"))

Indices = NDArray[np.uint32]
_P = ParamSpec("_P")
_R = TypeVar("_R")

_FLAT_MOVE_CHANCE = 0.15
_IMPROVERS_SAMPLED = 64


class Clauses(NamedTuple):
    starts: Indices
    codes: Indices
    occurrence_starts: Indices
    occurrences: Indices
    """The clauses that hold literal c are `occurrences[occurrence_starts[c]:occurrence_starts[c + 1]]`."""


class State(NamedTuple):
    """Scratch space that a search fills from `values` in `prepare`, and then keeps up to date flip by flip."""

    values: NDArray[np.uint8]
    best: NDArray[np.uint8]
    trail: Indices
    """The first variables flipped since `best` was last brought up to date."""
    truth: Indices
    """[clause, 2]: how many literals are true, and the XOR of their variables (the variable itself, if only one)."""
    broken: Indices
    """The unsatisfied clauses, in no order."""
    place: Indices
    """Where each unsatisfied clause is in `broken`."""
    cost: NDArray[np.int32]
    """For each variable, the weight that its flip would break; in `paws`, less the weight that it would repair."""
    weights: NDArray[np.int32]
    heavy: Indices
    """The clauses of weight above one."""
    improvers: Indices
    """A list that includes every variable of negative cost."""
    listed: NDArray[np.uint8]
    flipped_at: NDArray[np.int64]
    counters: NDArray[np.int64]
    random: NDArray[np.uint64]


BROKEN, FEWEST, FLIPS, _HEAVY, _IMPROVERS, _RAISES, _TRAIL = range(7)
"""Places in `State.counters`. FEWEST is the number of clauses that `State.best` leaves unsatisfied."""


def index_clauses(formula: Formula) -> Clauses:
    codes = literal_codes(formula.literals).astype(np.int64)
    owners = np.repeat(np.arange(formula.clause_count), formula.widths)
    counts = np.bincount(codes, minlength=2 * formula.variable_count)
    arrays = formula.starts, codes, np.concatenate([[0], np.cumsum(counts)]), np.sort(codes << 32 | owners)
    return Clauses(*(array.astype(np.uint32) for array in arrays))


def blank_state(formula: Formula, rng: np.random.Generator) -> State:
    variables, clauses = formula.variable_count, formula.clause_count
    return State(
        values=np.zeros(variables, np.uint8),
        best=np.zeros(variables, np.uint8),
        trail=np.zeros(variables // 16 + 1, np.uint32),
        truth=np.zeros((clauses, 2), np.uint32),
        broken=np.zeros(clauses, np.uint32),
        place=np.zeros(clauses, np.uint32),
        cost=np.zeros(variables, np.int32),
        weights=np.zeros(clauses, np.int32),
        heavy=np.zeros(clauses, np.uint32),
        improvers=np.zeros(variables, np.uint32),
        listed=np.zeros(variables, np.uint8),
        flipped_at=np.zeros(variables, np.int64),
        counters=np.zeros(7, np.int64),
        random=rng.integers(1, 2**63, 1, np.uint64),
    )


def _compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    # With reference counting on, each call of a helper would touch every array in its arguments.
    options: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "_nrt": False}
    return cast(Callable[_P, _R], numba.njit(**options)(function))


@_compiled
def _uniform(random: NDArray[np.uint64]) -> float:
    """Xorshift (Marsaglia 2003), in [0, 1). numba's own generator is global, so searches could not be seeded apart."""
    bits = random[0]
    bits ^= bits << np.uint64(13)
    bits ^= bits >> np.uint64(7)
    bits ^= bits << np.uint64(17)
    random[0] = bits
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@_compiled
def _add_cost(state: State, variable: int, change: int) -> None:
    state.cost[variable] += change
    if state.cost[variable] < 0 and not state.listed[variable]:
        state.listed[variable] = 1
        state.improvers[state.counters[_IMPROVERS]] = variable
        state.counters[_IMPROVERS] += 1


@_compiled
def _add_cost_to_all(clauses: Clauses, state: State, clause: int, change: int) -> None:
    for position in range(clauses.starts[clause], clauses.starts[clause + 1]):
        _add_cost(state, clauses.codes[position] >> 1, change)


@_compiled
def _note_flip(state: State, variable: int) -> None:
    """Keep `best` up to date. Copying it whole at each new record would make the first descent quadratic."""
    counters = state.counters
    if counters[_TRAIL] < len(state.trail):
        state.trail[counters[_TRAIL]] = variable
    counters[_TRAIL] += 1
    counters[FLIPS] += 1
    if counters[BROKEN] < counters[FEWEST]:
        if counters[_TRAIL] <= len(state.trail):
            for index in range(counters[_TRAIL]):
                state.best[state.trail[index]] ^= 1
        else:
            for index in range(len(state.values)):
                state.best[index] = state.values[index]
        counters[FEWEST], counters[_TRAIL] = counters[BROKEN], 0


@_compiled
def prepare(clauses: Clauses, state: State, weighted: bool) -> None:
    """Start from `state.values`, for `paws` if `weighted` and otherwise for `probsat`."""
    for counter in range(len(state.counters)):
        state.counters[counter] = 0
    for variable in range(len(state.values)):
        state.cost[variable] = state.listed[variable] = state.flipped_at[variable] = 0
        state.best[variable] = state.values[variable]
    for clause in range(len(state.weights)):
        count = owner = 0
        for position in range(clauses.starts[clause], clauses.starts[clause + 1]):
            code = int(np.int64(clauses.codes[position]))
            if state.values[code >> 1] ^ (code & 1):
                count += 1
                owner ^= code >> 1
        state.truth[clause, 0], state.truth[clause, 1], state.weights[clause] = count, owner, 1
        if count == 1:
            state.cost[owner] += 1
        elif count == 0:
            state.place[clause] = state.counters[BROKEN]
            state.broken[state.counters[BROKEN]] = clause
            state.counters[BROKEN] += 1
            if weighted:
                _add_cost_to_all(clauses, state, clause, -1)
    state.counters[FEWEST] = state.counters[BROKEN]


@_compiled
def probsat(clauses: Clauses, state: State, chances: NDArray[np.float64], flips: int) -> None:
    """probSAT (Balint and Schöning 2012): in a random broken clause, flip by `chances[clauses it would break]`."""
    starts, codes, occurrence_starts, occurrences = clauses
    truth, broken, place, cost = state.truth, state.broken, state.place, state.cost
    count, top = state.counters[BROKEN], len(chances) - 1
    for _ in range(flips):
        if count == 0:
            break
        clause = broken[np.uint32(_uniform(state.random) * count)]
        first, last = starts[clause], starts[clause + 1] - 1
        total = 0.0
        for position in range(first, last + 1):
            total += chances[np.uint32(min(cost[codes[np.uint32(position)] >> 1], top))]
        total *= _uniform(state.random)
        chosen = first
        for position in range(first, last):
            total -= chances[np.uint32(min(cost[codes[np.uint32(position)] >> 1], top))]
            chosen += total > 0
        code = codes[np.uint32(chosen)]
        variable = np.uint32(code >> 1)
        state.values[variable] ^= 1
        breaks = 0
        # The updates of `cost` are arithmetic, not branches: the processor cannot predict these counts.
        for position in range(occurrence_starts[code], occurrence_starts[code + 1]):
            clause = occurrences[position]
            true, owner = truth[clause, 0], truth[clause, 1]
            truth[clause, 0], truth[clause, 1] = true + 1, owner ^ variable
            cost[np.uint32(owner * (true == 1))] -= true == 1
            if true == 0:
                count -= 1
                moved = broken[np.uint32(count)]
                broken[place[clause]], place[moved] = moved, place[clause]
                breaks += 1
        for position in range(occurrence_starts[code ^ 1], occurrence_starts[(code ^ 1) + 1]):
            clause = occurrences[position]
            true, owner = truth[clause, 0] - 1, truth[clause, 1] ^ variable
            truth[clause, 0], truth[clause, 1] = true, owner
            cost[np.uint32(owner * (true == 1))] += true == 1
            broken[np.uint32(count)], place[clause] = clause, count
            count += true == 0
        cost[variable] = breaks
        state.counters[BROKEN] = count
        _note_flip(state, np.int64(variable))  # type: ignore[arg-type]


@_compiled
def paws(clauses: Clauses, state: State, patience: int, steps: int) -> None:
    """PAWS (Thornton et al. 2004): descend on weighted clauses, and at a minimum raise the broken ones' weights.

    After every `patience` raises, all raised weights fall by one.
    """
    for _ in range(steps):
        if state.counters[BROKEN] == 0:
            break
        variable = _best_improver(state)
        if variable < 0 and _uniform(state.random) < _FLAT_MOVE_CHANCE:
            variable = _oldest_flat_move(clauses, state)
        if variable >= 0:
            _flip_weighted(clauses, state, variable)
            _note_flip(state, variable)
        else:
            _raise_weights(clauses, state)
            if state.counters[_RAISES] % patience == 0:
                _lower_weights(clauses, state)


@_compiled
def _best_improver(state: State) -> int:
    best, lowest, seen = -1, 0, 0
    for index in range(state.counters[_IMPROVERS] - 1, -1, -1):
        variable = state.improvers[index]
        cost = state.cost[variable]
        if cost >= 0:
            state.listed[variable] = 0
            state.counters[_IMPROVERS] -= 1
            state.improvers[index] = state.improvers[state.counters[_IMPROVERS]]
            continue
        if cost < lowest or (cost == lowest and state.flipped_at[variable] < state.flipped_at[best]):
            best, lowest = variable, cost
        seen += 1
        if seen == _IMPROVERS_SAMPLED:
            break
    return best


@_compiled
def _oldest_flat_move(clauses: Clauses, state: State) -> int:
    best = -1
    for index in range(min(state.counters[BROKEN], _IMPROVERS_SAMPLED)):
        clause = state.broken[index]
        for position in range(clauses.starts[clause], clauses.starts[clause + 1]):
            variable = int(np.int64(clauses.codes[position] >> 1))
            if state.cost[variable] == 0 and (best < 0 or state.flipped_at[variable] < state.flipped_at[best]):
                best = variable
    return best


@_compiled
def _flip_weighted(clauses: Clauses, state: State, variable: int) -> None:
    truth, counters = state.truth, state.counters
    code = 2 * variable + state.values[variable]
    after = -state.cost[variable]
    state.values[variable] ^= 1
    state.flipped_at[variable] = counters[FLIPS] + 1
    for position in range(clauses.occurrence_starts[code], clauses.occurrence_starts[code + 1]):
        clause = clauses.occurrences[position]
        if truth[clause, 0] == 1:
            _add_cost(state, truth[clause, 1], -state.weights[clause])
        elif truth[clause, 0] == 0:
            _add_cost_to_all(clauses, state, clause, state.weights[clause])
            counters[BROKEN] -= 1
            moved = state.broken[counters[BROKEN]]
            state.broken[state.place[clause]], state.place[moved] = moved, state.place[clause]
        truth[clause, 0] += 1
        truth[clause, 1] ^= variable
    for position in range(clauses.occurrence_starts[code ^ 1], clauses.occurrence_starts[(code ^ 1) + 1]):
        clause = clauses.occurrences[position]
        truth[clause, 0] -= 1
        truth[clause, 1] ^= variable
        if truth[clause, 0] == 1:
            state.cost[truth[clause, 1]] += state.weights[clause]
        elif truth[clause, 0] == 0:
            _add_cost_to_all(clauses, state, clause, -state.weights[clause])
            state.broken[counters[BROKEN]], state.place[clause] = clause, counters[BROKEN]
            counters[BROKEN] += 1
    state.cost[variable] = after


@_compiled
def _raise_weights(clauses: Clauses, state: State) -> None:
    state.counters[_RAISES] += 1
    for index in range(state.counters[BROKEN]):
        clause = state.broken[index]
        state.weights[clause] += 1
        if state.weights[clause] == 2:
            state.heavy[state.counters[_HEAVY]] = clause
            state.counters[_HEAVY] += 1
        _add_cost_to_all(clauses, state, clause, -1)


@_compiled
def _lower_weights(clauses: Clauses, state: State) -> None:
    for index in range(state.counters[_HEAVY] - 1, -1, -1):
        clause = state.heavy[index]
        state.weights[clause] -= 1
        if state.weights[clause] == 1:
            state.counters[_HEAVY] -= 1
            state.heavy[index] = state.heavy[state.counters[_HEAVY]]
        if state.truth[clause, 0] == 0:
            _add_cost_to_all(clauses, state, clause, 1)
        elif state.truth[clause, 0] == 1:
            _add_cost(state, state.truth[clause, 1], -1)
