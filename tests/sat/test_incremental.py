"""`hybrid.sat.Solver` beside python-sat's MiniSat."""

import numpy as np
import pytest
from pysat.formula import CNF, WCNF
from pysat.solvers import Minisat22

from hybrid import UsageError
from hybrid.sat import Solver, incremental, solve


def check(oracle, solver, clauses, assumptions):
    with Minisat22(bootstrap_with=clauses) as peer:
        satisfiable = solver.solve(assumptions=assumptions)
        assert satisfiable == peer.solve(assumptions)
        if satisfiable:
            model = solver.get_model()
            assert [abs(literal) for literal in model] == list(range(1, solver.nof_vars() + 1))
            assert (oracle.unsatisfied([*clauses, *zip(assumptions)], model), solver.get_core()) == (0, None)
        else:
            core = solver.get_core() or []
            assert (set(core) <= set(assumptions), peer.solve(core), solver.get_model()) == (True, False, None)
    return satisfiable


@pytest.mark.parametrize("seed", range(3))
def test_a_growing_formula_under_changing_assumptions(oracle, seed):
    rng, clauses, answers = np.random.default_rng(seed), [], []
    with Solver() as solver:
        for clause in oracle.random(60, 300, seed, planted=False):
            clauses.append([7 * literal for literal in clause])
            solver.add_clause(np.array(clauses[-1]))
            assumptions = (7 * rng.integers(1, 64, 4) * rng.choice([-1, 1], 4)).tolist()
            answers.append(check(oracle, solver, clauses, assumptions))
    assert 30 < sum(answers) < 270


@pytest.mark.long
def test_a_call_that_lasts_is_joined_by_the_other_lanes_and_the_solver_goes_on(oracle):
    """CDCL does not finish the random formula, which the walk does. Variable 9000 turns on the pigeons."""
    clauses = oracle.random(3000, 11_850, 1, planted=False)
    pigeons = [[-9000, *(literal + 5000 * np.sign(literal) for literal in clause)] for clause in oracle.pigeons(4)]
    with Solver(CNF(from_clauses=clauses), timeout=200) as solver:
        assert solver.solve(assumptions=[8000])
        assert not oracle.unsatisfied([*clauses, [8000]], solver.get_model())
        solver.append_formula([*pigeons, [-8000, 9000]])
        assert (solver.solve(assumptions=[8000]), solver.get_core()) == (False, [8000])


def test_a_core_from_the_race_is_of_the_assumptions_that_matter(oracle, monkeypatch):
    monkeypatch.setattr(incremental, "_ALONE_SECONDS", 1e-9)
    with Solver([[-900, *clause] for clause in oracle.pigeons(8)]) as solver:
        assert (solver.solve(assumptions=[700, 900, -800]), solver.get_core()) == (False, [900])
        assert solver.solve(assumptions=[700])


def test_a_timeout_raises_and_leaves_the_solver_usable(oracle):
    with Solver([[-900, *clause] for clause in oracle.pigeons(14)], timeout=1) as solver:
        with pytest.raises(TimeoutError):
            solver.solve([900])
        assert (solver.get_model(), solver.get_core()) == (None, None)
        assert solver.solve([-900])


def test_a_model_is_of_the_formula_as_it_was_solved_and_a_bad_clause_adds_nothing():
    with Solver(bootstrap_with=None) as solver:
        solver.add_clause([1])
        assert solver.solve()
        solver.add_clause([-1, 2])
        with pytest.raises(UsageError, match="clause 3 holds 0"):
            solver.add_clause([-1, 0])
        assert solver.get_model() == [1, -2]
        assert (solver.solve(), solver.get_model(), solver.nof_clauses()) == (True, [1, 2], 2)
        solver.add_clause([])
        assert (solver.solve([1]), solver.get_core()) == (False, None)
    with pytest.raises(UsageError, match="has been deleted"):
        solver.solve()
    with pytest.raises(UsageError, match="takes no proof"):
        Solver(proof="p.drat")
    with pytest.raises(UsageError, match="more than plain clauses"):
        Solver(WCNF())


def test_solve_gives_a_core_also_from_a_run_folder(tmp_path):
    clauses, options = [[-10, -20], [5, 6]], {"lanes": "cdcl", "out": tmp_path}
    assert sorted(solve(clauses, [5, 10, 20]).core) == sorted(solve(clauses, [5, 10, 20], **options).core) == [10, 20]
    assert solve([*clauses, [5], [10]], [20], **options).core == [20]
    assert (solve([[1], [-1]]).core, solve([[1]]).core) == ([], None)
