"""Each kind of object that `solve` accepts, against python-sat and against truth tables."""

import itertools
import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pysat.card import CardEnc
from pysat.formula import CNF, ITE, PYSAT_FALSE, PYSAT_TRUE, And, Atom, CNFPlus, Equals, Formula, Implies, Neg, Or, XOr
from pysat.solvers import Solver

from hybrid.errors import UsageError
from hybrid.sat import solve
from hybrid.sat.formula import Formula as Flat
from hybrid.sat.solver import clauses_of

VARIABLES = range(1, 5)
GATES = {
    And: lambda *values: all(values),
    Or: lambda *values: any(values),
    XOr: lambda *values: reduce(operator.xor, values),
    Equals: lambda *values: len(set(values)) == 1,
    Neg: operator.not_,
    Implies: lambda a, b: b or not a,
    ITE: lambda a, b, c: b if a else c,
}


def gates(parts):
    counts = {Neg: (1, 1), Implies: (2, 2), ITE: (3, 3)}
    sizes = ((gate, *counts.get(gate, (2, 3))) for gate in GATES)
    return st.one_of(st.tuples(st.just(gate), st.lists(parts, min_size=a, max_size=b)) for gate, a, b in sizes)


def built(tree, leaf=Atom):
    return leaf(tree) if isinstance(tree, int) else tree[0](*(built(part, leaf) for part in tree[1]))


def value(tree, true):
    return tree in true if isinstance(tree, int) else GATES[tree[0]](*(value(part, true) for part in tree[1]))


def clauses_read(source):
    formula = Flat.from_clauses(*clauses_of(source))
    return [[int(formula.names[abs(x) - 1]) * (1 if x > 0 else -1) for x in clause] for clause in formula.clauses()]


def assignments():
    return (
        [sign * n for sign, n in zip(signs, VARIABLES, strict=True)] for signs in itertools.product((1, -1), repeat=4)
    )


@pytest.fixture(autouse=True)
def fresh_pool():
    Formula.cleanup()


@settings(max_examples=400, deadline=None)
@given(st.recursive(st.sampled_from(VARIABLES), gates, max_leaves=10), st.booleans())
def test_a_formula_has_the_models_of_its_truth_table(tree, is_clausified):
    Formula.cleanup()
    for number in VARIABLES:
        Atom(number).clausify()
    formula = built(tree)
    if is_clausified:
        formula.clausify()
    with Solver(bootstrap_with=clauses_read(formula)) as solver:
        assert [solver.solve(true) for true in assignments()] == [value(tree, true) for true in assignments()]


def in_parts(clauses):
    cnf = CNF(from_clauses=clauses[:1])
    cnf.clausify()
    cnf.extend(clauses[1:])
    return cnf


def with_room_for_cardinalities(clauses):
    cnf = CNFPlus()
    cnf.extend(clauses)
    return cnf


KINDS = [
    list,
    iter,
    lambda clauses: {tuple(clause) for clause in clauses},
    lambda clauses: [np.array(clause) for clause in clauses],
    lambda clauses: CNF(from_clauses=clauses),
    in_parts,
    with_room_for_cardinalities,
]
LITERALS = st.sampled_from([*VARIABLES, *(-n for n in VARIABLES)])


@settings(deadline=None)
@given(st.lists(st.lists(LITERALS, min_size=1, max_size=3), min_size=1, max_size=8), st.sampled_from(KINDS))
def test_clauses_in_any_container_have_python_sats_models(clauses, kind):
    Formula.cleanup()
    with Solver(bootstrap_with=clauses_read(kind(clauses))) as ours, Solver(bootstrap_with=clauses) as theirs:
        assert [ours.solve(true) for true in assignments()] == [theirs.solve(true) for true in assignments()]


def test_the_race_answers_for_the_whole_formula():
    x, y, options = Atom(1), Atom(2), {"executor": "inline", "lanes": "cdcl"}
    assert solve((x | y) & ~x & ~y, **options).status == "UNSAT"
    assert solve((x | y) & ~x, **options).model[:2] == [-1, 2]
    assert solve(CardEnc.equals([1, 2, 3], 3), **options).model[:3] == [1, 2, 3]


@pytest.mark.parametrize(
    ("make", "is_satisfiable"),
    [
        (lambda: PYSAT_FALSE, False),
        (lambda: PYSAT_TRUE, True),
        (lambda: Atom(1) & PYSAT_FALSE, False),
        (lambda: Atom(1) | PYSAT_FALSE, True),
        (lambda: Atom("a") & ~Atom("a"), False),
        (lambda: CNF(from_clauses=[[1], [2]]) & ~Atom(1), False),
        (lambda: ~CNF(from_clauses=[[1], [2]]) & Atom(1) & Atom(2), False),
        (lambda: CNF(from_clauses=[[]]), False),
    ],
)
def test_constants_names_and_nested_cnfs_keep_their_meaning(make, is_satisfiable):
    clauses = clauses_read(make())
    with Solver(bootstrap_with=filter(None, clauses)) as solver:
        assert (all(clauses) and solver.solve()) == is_satisfiable


def test_cardinality_constraints_inside_a_formula_are_refused():
    inner = CNFPlus()
    inner.append([[1, 2], 1], is_atmost=True)
    with pytest.raises(UsageError, match="cannot turn this formula into clauses"):
        clauses_of(And(inner, Atom(1), Atom(2)))
