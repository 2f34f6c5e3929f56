import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybrid.sat import descent, gradient
from hybrid.sat.formula import Formula
from hybrid.sat.gradient import GradientSearch, batch_size
from hybrid.sat.matrix import Matrix, group_clauses, list_occurrences, spread
from hybrid.sat.objectives import EDGE, SHARPNESS, product_force, softmin_force

VARIABLES = 20


@pytest.fixture(scope="module", params=["scatters", "gathers"])
def problem(oracle, request):
    """Clauses of many widths as a dense matrix P [clause, literal] and as groups, with positions for them."""
    clauses = oracle.random(VARIABLES, 60, seed=0, widths=(1, 2, 3, 11), planted=False)
    matrix = np.zeros((len(clauses), 2 * VARIABLES), np.float32)
    for row, clause in enumerate(clauses):
        matrix[row, [literal - 1 if literal > 0 else VARIABLES - literal - 1 for literal in clause]] = 1
    variables, groups = group_clauses(Formula.from_clauses(clauses))
    position = np.random.default_rng(0).uniform(-0.95, 0.95, (variables, 4)).astype(np.float32)
    position[-1] = EDGE
    broken = [oracle.unsatisfied(clauses, oracle.literals(column > 0)) for column in position[:VARIABLES].T]
    occurrences = list_occurrences(variables, groups) if request.param == "gathers" else None
    return matrix, Matrix(groups, occurrences), position, broken


def test_product_force_is_the_gradient_of_the_dense_weighted_objective(problem):
    matrix, sparse, position, broken = problem
    start = position[:VARIABLES]
    weights = 2 + 0.15 * (matrix @ np.concatenate([start > 0, start <= 0]) == 0) - 0.25

    def loss(x):
        return (weights * jnp.exp(matrix @ jnp.log(jnp.concatenate([1 - x, 1 + x]) / 2))).sum()

    gains = tuple(np.ones((group.shape[1], 4), np.float32) for group in sparse.groups)
    force, unsatisfied, _ = jax.jit(product_force)(sparse, position, gains, np.full(4, 0.25, np.float32))
    np.testing.assert_allclose(force[:VARIABLES], -2 * jax.jit(jax.grad(loss))(start), atol=0.02)
    assert unsatisfied.tolist() == broken


def test_softmin_force_is_the_straight_through_gradient_of_the_dense_matrix_product(problem):
    matrix, sparse, position, broken = problem

    def loss(x):
        binary = x + jax.lax.stop_gradient((x > 0) - x)
        counts = matrix @ jnp.concatenate([binary, 1 - binary])
        return jax.nn.logsumexp(-SHARPNESS * counts, axis=0).sum() / SHARPNESS

    force, unsatisfied = jax.jit(softmin_force)(sparse, position)
    np.testing.assert_allclose(force[:VARIABLES], -jax.jit(jax.grad(loss))(position[:VARIABLES]), atol=1e-5)
    assert unsatisfied.tolist() == broken


def test_gathers_sum_a_literal_that_is_in_thousands_of_clauses():
    clauses = [[1, -(2 + number % 50), 60 + number % 7] for number in range(3000)] + [[-1, 2]]
    variables, groups = group_clauses(Formula.from_clauses(clauses))
    occurrences = list_occurrences(variables, groups)
    values = [np.random.default_rng(0).integers(9, size=(group.shape[1], 2)).astype(np.float32) for group in groups]
    expected = np.zeros((2 * variables, 2))
    for group, value in zip(groups, values, strict=True):
        np.add.at(expected, group, value)
    positive, negative = spread(jax.device_put(Matrix(groups, occurrences)), values, variables)
    assert len(occurrences.overflow) > 2
    np.testing.assert_array_equal(np.stack([positive, negative], 1)[:-1], expected.reshape(-1, 2, 2)[:-1])


def test_a_sum_past_the_range_of_float16_is_exact():
    variables, groups = group_clauses(Formula.from_clauses([[1, 2 + number] for number in range(4000)]))
    sparse = jax.device_put(Matrix(groups, list_occurrences(variables, groups)))
    positive, _ = spread(sparse, [jnp.full((groups[0].shape[1], 1), 64, jnp.float16)], variables)
    assert positive[0, 0] == 4000 * 64


@pytest.mark.parametrize("tuned", [False, True])
def test_a_position_too_near_zero_to_have_a_side_is_not_taken_for_a_model(tuned):
    search = GradientSearch(
        Formula.from_clauses([[1, 2], [-1, 2], [1, -2], [-1, -2]]), np.random.default_rng(0), tuned=tuned
    )
    # The forces here cancel, so each variable is drawn to 0.
    assert {search.advance(100)[0].unsatisfied for _ in range(10)} == {1}
    assert np.abs(descent.projected(jnp.array([[0.0], [1e-9], [-1e-9], [1]]), np.float16)).min() > 0


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(("objective", "size", "ratio"), [("product", None, 3.9), ("softmin", 16, 1.5)])
def test_descent_finds_a_model_and_counts_truly_on_the_way(oracle, objective, size, ratio, tuned):
    clauses = oracle.random(200, int(200 * ratio), seed=1, planted=False)
    formula = Formula.from_clauses(clauses)
    clauses = list(formula.clauses())
    search = GradientSearch(formula, np.random.default_rng(0), objective, size, tuned)
    for _ in range(100):
        found = search.advance(50, keep=3)
        counts = [oracle.unsatisfied(clauses, oracle.literals(one.values)) for one in found]
        assert [one.unsatisfied for one in found] == counts == sorted(counts)
        assert all(((one.confidence >= 0) & (one.confidence <= 1)).all() for one in found)
        if counts[0] == 0:
            break
    assert counts[0] == 0


def test_stalled_candidates_restart_from_the_hint(oracle, monkeypatch):
    formula = Formula.from_clauses(oracle.random(200, 780, seed=1, planted=False))
    solver = GradientSearch(formula, np.random.default_rng(0))
    model = solver.advance(5000)[0]
    assert model.unsatisfied == 0
    monkeypatch.setattr(gradient, "_FIRST_PATIENCE", -1)
    hinted, blind = (GradientSearch(formula, np.random.default_rng(1)) for _ in range(2))
    hinted.trips = blind.trips = 1
    assert hinted.advance(1, model.values)[0].unsatisfied < 30 < blind.advance(1)[0].unsatisfied


@pytest.mark.parametrize("tuned", [False, True])
def test_formulas_of_like_size_share_one_compiled_program(oracle, tuned):
    compiled = []
    for variables, count in [(200, 780), (230, 850)]:
        formula = Formula.from_clauses(oracle.random(variables, count, seed=2))
        GradientSearch(formula, np.random.default_rng(0), tuned=tuned).advance(variables)
        compiled.append(descent.descend._cache_size())
    assert compiled[0] == compiled[1]


def test_a_gpus_batch_is_no_larger_than_its_launches_can_hide():
    def size(variables):
        return batch_size(variables, 4 * variables, 12 * variables, memory=60 << 30)

    assert [size(variables) for variables in (100, 2000, 40_000, 1_000_000)] == [4096, 256, 32, 32]


@pytest.mark.parametrize("tuned", [False, True])
def test_batch_shrinks_with_memory_and_its_compiled_program_fits(oracle, tuned):
    formula = Formula.from_clauses(oracle.random(500, 2000, seed=3, widths=(3, 12)))
    variables, groups = group_clauses(formula)
    shape = variables, sum(group.shape[1] for group in groups), sum(group.size for group in groups)
    size = batch_size(*shape, memory=16 << 20)
    assert batch_size(*shape, memory=1000) == 1 < size == batch_size(*shape, memory=64 << 20) // 4
    search = GradientSearch(formula, np.random.default_rng(0), size=size, tuned=tuned)
    used = descent.descend.lower(search.matrix, search.batch, search.rates, 4, "product").compile().memory_analysis()
    assert used.argument_size_in_bytes + used.temp_size_in_bytes < 16 << 20
