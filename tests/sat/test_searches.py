"""The searches without the engine, against brute force and plain Python."""

import io
import lzma

import dratify
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pysat.solvers import Cadical195

from hybrid.errors import HybridError
from hybrid.sat import drat, flips
from hybrid.sat.answer import Model, Result
from hybrid.sat.candidate import Candidate
from hybrid.sat.cdcl import KissatSearch, Refuted, Tuning
from hybrid.sat.dimacs import read_dimacs
from hybrid.sat.formula import Formula
from hybrid.sat.guided import GuidedSearch
from hybrid.sat.pacing import GUIDED_WEIGHT, Pace
from hybrid.sat.walk import LocalSearch

literals = st.integers(-6, 6).filter(bool)
small_formulas = st.lists(st.lists(literals, min_size=1, max_size=4), min_size=1, max_size=30).map(Formula.from_clauses)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@seeded
@given(small_formulas)
def test_simplifying_keeps_exactly_the_same_models(oracle, formula):
    after = list(formula.simplified().clauses())
    assert oracle.models(after, formula.variable_count) == oracle.models([*formula.clauses()], formula.variable_count)
    assert all(0 < len(clause) == len({abs(literal) for literal in clause}) for clause in after)


@seeded
@given(small_formulas, st.sampled_from(["default", "sat", "unsat"]))
def test_kissat_agrees_with_brute_force(oracle, formula, bias):
    models = oracle.models(list(formula.clauses()), formula.variable_count)
    values = KissatSearch(formula, Tuning(bias=bias)).run()
    assert oracle.literals(values) in models if models else values == Refuted()


@seeded
@given(small_formulas, st.integers(0, 1000))
def test_guided_agrees_with_brute_force_whatever_the_guidance(oracle, formula, seed):
    rng = np.random.default_rng(seed)
    search = GuidedSearch(formula, rng)
    search.follow(Candidate.without_confidence(rng.random(formula.variable_count) < 0.5, 1))
    for _ in range(2 * formula.variable_count + 2):
        search.advance()
    models = oracle.models(list(formula.clauses()), formula.variable_count)
    assert search.refuted == (not models)
    assert oracle.literals(search.model) in models if models else search.model is None


def test_guided_drops_the_less_confident_half_of_a_core():
    search = GuidedSearch(Formula.from_clauses([[-1, -2], list(range(1, 11))]), np.random.default_rng(0))
    search.follow(Candidate(np.ones(10, bool), np.array([0.6, 0.9, *[0.5] * 8], np.float16), 1))
    search.advance()
    assert (search.model, search.refuted) == (None, False)
    search.advance()
    assert search.model[:2].tolist() == [False, True]


@pytest.mark.long
def test_a_candidate_that_cannot_be_repaired_becomes_a_cube_and_phases(oracle, monkeypatch):
    clauses = oracle.random(2000, 7800, seed=6, planted=False)
    formula, rng = Formula.from_clauses(clauses), np.random.default_rng(0)
    walk = LocalSearch(formula, rng)
    model = next(one for one in (walk.advance(50_000) for _ in range(200)) if not one.unsatisfied)
    monkeypatch.setattr("hybrid.sat.guided._ASSUMED_SHARE", 0)
    guided, unguided = GuidedSearch(formula, rng), GuidedSearch(formula, rng)
    guided.follow(model)
    guided.advance(), unguided.advance()
    assert (oracle.unsatisfied(clauses, oracle.literals(guided.model)), unguided.model) == (0, None)


@pytest.mark.parametrize("weighted", [False, True], ids=["probsat", "paws"])
def test_flip_bookkeeping_matches_a_recount(oracle, weighted):
    clauses = oracle.random(30, 250, seed=1, widths=(2, 3, 5), planted=False)
    formula = Formula.from_clauses(clauses)
    index, state = flips.index_clauses(formula), flips.blank_state(formula, np.random.default_rng(0))
    flips.prepare(index, state, weighted)
    if weighted:
        flips.paws(index, state, 5, 2000)
    else:
        flips.probsat(index, state, 2.5 ** -np.arange(64.0), 2000)
    now = oracle.literals(state.values)

    def broken(assignment):
        return {number for number, clause in enumerate(clauses) if set(assignment).isdisjoint(clause)}

    assert state.counters[flips.FLIPS] > 500
    assert set(state.broken[: state.counters[flips.BROKEN]]) == broken(now)
    assert state.counters[flips.FEWEST] == len(broken(oracle.literals(state.best)))
    for variable, literal in enumerate(now):
        after = broken([-one if one == literal else one for one in now])
        lost, gained = (sum(state.weights[list(part)]) for part in (after - broken(now), broken(now) - after))
        assert state.cost[variable] == lost - weighted * gained


def test_walk_solves_a_random_formula_and_repairs_a_damaged_model(oracle):
    clauses = oracle.random(1000, 3900, seed=2, planted=False)
    formula = Formula.from_clauses(clauses).simplified()
    search = LocalSearch(formula, np.random.default_rng(0))
    found = next(one for one in (search.advance(50_000) for _ in range(100)) if not one.unsatisfied)
    assert oracle.unsatisfied(clauses, oracle.literals(found.values)) == 0
    damaged = found.values.copy()
    damaged[:10] ^= True
    assert oracle.unsatisfied(clauses, oracle.literals(damaged)) > 0
    fresh = LocalSearch(formula, np.random.default_rng(1))
    assert fresh.repair(damaged, 500).unsatisfied < 3 < fresh.repair(~damaged, 500).unsatisfied


def test_stalled_search_gives_its_core_back_unless_it_is_close():
    far, close = Pace(steps=1), Pace(steps=1)
    assert far.improved(40)
    assert close.improved(1)
    assert far.weight() > GUIDED_WEIGHT > far.weight(rival=1)
    far.stalled_seconds = close.stalled_seconds = 20
    assert not far.improved(40)
    assert far.weight() < GUIDED_WEIGHT < close.weight()
    assert far.improved(39)
    assert far.weight() < GUIDED_WEIGHT
    assert far.improved(35)
    assert far.weight() > GUIDED_WEIGHT


def text_proof(formula, folder):
    assert KissatSearch(formula, Tuning(), folder / "proof").run() == Refuted()
    with (folder / "proof").open("rb") as binary:
        drat.translate(binary, formula, text := io.BytesIO(), binary=False)
    return text.getvalue().decode()


@pytest.mark.parametrize("kind", ["pigeons", "random", "sparse", "units", "empty clause"])
def test_proof_passes_a_checker_against_the_original_numbering(oracle, tmp_path, kind):
    clauses = {
        "pigeons": oracle.pigeons(6),
        "random": oracle.random(110, 560, seed=3, planted=False),
        "sparse": [[literal * 37 for literal in clause] for clause in oracle.pigeons(4)],
        "units": [[5, 5], [-5, 9], [-9], [2, -2]],
        "empty clause": [[1], []],
    }[kind]
    proof = text_proof(Formula.from_clauses(clauses), tmp_path)
    assert dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), proof).ok
    assert proof.splitlines()[-1] == "0"
    if kind in ("pigeons", "random"):
        assert not dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), "0\n").ok


def test_long_proof_of_a_public_instance_passes_a_checker(oracle, data, tmp_path):
    path = data / "sat/prime65537.cnf.xz"
    proof = text_proof(read_dimacs(path).formula, tmp_path)
    assert proof.count("\n") > 5_000
    assert dratify.check_proof(dratify.parse_dimacs(lzma.decompress(path.read_bytes()).decode()), proof).ok


def test_proof_text_matches_python_sat_whatever_the_block_size(oracle, monkeypatch):
    clauses = oracle.random(130, 650, seed=4, planted=False)
    solver = Cadical195(with_proof=True, bootstrap_with=clauses)
    assert not solver.solve()
    expected = solver.get_proof()
    monkeypatch.setattr(drat, "_BLOCK_BYTES", 101)
    solver.prfile.seek(0)
    drat.translate(solver.prfile, Formula.from_clauses(clauses), text := io.BytesIO(), binary=False)
    assert text.getvalue().decode().splitlines() == [*expected, "0"]


def test_model_that_fails_a_clause_is_never_given_out():
    with pytest.raises(HybridError, match="fails 1 clauses"):
        Model.checked(Formula.from_clauses([[1, 2], [-1]]), np.array([True, True]))


@pytest.mark.parametrize("declared", [0, 1, 20_000, 45_001])
def test_output_lists_every_declared_variable_once(oracle, declared):
    true = {variable for variable in (1, 20_000, 20_001, 45_001) if variable <= declared}
    result = Result("SAT", 0.1, "walk", assignment=Model(np.array(sorted(true), np.int32), declared))
    expected = [variable if variable in true else -variable for variable in range(1, declared + 1)]
    assert oracle.read_output("".join(result.competition_output())) == ("SATISFIABLE", expected)
    assert result.model == expected
