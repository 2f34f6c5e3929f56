"""Clause sharing, cubes and their proofs, against MiniSat and a DRAT checker."""

import collections
import csv
import io
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import dratify
import numpy as np
import pytest
from pysat.solvers import Minisat22

from hybrid.cluster.machine import Node
from hybrid.pipelines import Context, Done, Machine
from hybrid.sat import Solver, drat, native, solve
from hybrid.sat.budget import Budget, formulas_at_once
from hybrid.sat.cdcl import Tuning, search_for
from hybrid.sat.config import SatConfig
from hybrid.sat.cubes import Cubes
from hybrid.sat.exchange import Exchange
from hybrid.sat.formula import Formula
from hybrid.sat.parallel import Parallel
from hybrid.sat.simplify import complete
from hybrid.sat.worker import Board, Plan, Report, Worker, join

FORCED = {"cubes_after": 10, "most_conflicts": 8}


def race(formula, plan, proof=None, seed=0):
    """Workers take turns at random, each with a board that may be old. Returns the exchange, them, and any model."""
    exchange, rng = Exchange(formula, plan, proof), np.random.default_rng(seed)
    workers = [Worker(exchange.formula, number, plan) for number in range(plan.workers)]
    boards = collections.deque([exchange.board], maxlen=3)
    while not exchange.refuted:
        found = workers[rng.integers(plan.workers)].advance(boards[rng.integers(len(boards))])
        if not isinstance(found, Report):
            return exchange, workers, complete(formula, exchange.formula, found)
        exchange.hear(found)
        boards.append(exchange.board)
    return exchange, workers, None


def mixed(oracle, seed):
    """Random 3-SAT at the threshold. Half also have gates, whose outputs the simplifier eliminates."""
    variables = 60 + seed % 25
    clauses = oracle.random(variables, int(4.2 * variables), seed, planted=False)
    for gate, (a, b, c) in enumerate(clauses[: 40 * (seed % 2)], variables + 1):
        clauses.remove([a, b, c])
        clauses += [[gate, c], [-gate, a, b], [gate, -a], [gate, -b]]
    return clauses


def is_satisfiable(clauses, assumptions=()):
    with Minisat22(bootstrap_with=clauses) as solver:
        return solver.solve(assumptions)


def text_of(path, formula):
    with path.open("rb") as binary:
        drat.translate(binary, formula, text := io.BytesIO(), binary=False)
    return text.getvalue().decode()


def test_this_python_sat_can_share():
    assert native.problem() is None


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
def test_seeded_formulas_with_sharing_and_cubes_forced_on_agree_with_minisat(oracle, count):
    seen, by_cubes = collections.Counter(), 0
    for seed in range(count):
        clauses = mixed(oracle, seed)
        assumptions = [literal for literal in (1, -2, 3, -4) if seed % 3 == 0]
        formula = Formula.from_clauses(clauses).with_units(assumptions)
        exchange, workers, values = race(formula, Plan(2 + seed % 5, seed, len(assumptions), **FORCED), seed=seed)
        assert (values is not None) == is_satisfiable(clauses, assumptions), seed
        if values is None:
            core = formula.named(exchange.refuted.core)
            assert set(core) <= set(assumptions)
            assert not is_satisfiable(clauses, core), seed
        else:
            assert not oracle.unsatisfied([*clauses, *zip(assumptions)], formula.named(oracle.literals(values)))
        seen["satisfiable"] += values is not None
        seen["unsatisfiable"] += values is None
        seen["imported"] += any(worker.imported for worker in workers)
        seen["split"] += bool(exchange.cubes)
        by_cubes += bool(exchange.cubes and not exchange.cubes.open)
    assert min(seen.values()) > count / 3, seen
    # With sharing, a worker mostly refutes the whole formula before the last cube is closed.
    assert by_cubes > count / 50


@pytest.mark.parametrize(
    "options", [{}, {"shares": False}, {"cubes_after": math.inf}], ids=["both", "cubes", "sharing"]
)
def test_the_joined_proof_verifies_with_its_deletions(oracle, tmp_path, options):
    cases = [clauses for seed in range(24) if not is_satisfiable(clauses := mixed(oracle, seed))]
    cases += [oracle.pigeons(6), oracle.random(140, 640, 1, planted=False), [[3], [-3]], [[]]]
    deletions = 0
    for seed, clauses in enumerate(cases):
        clauses = [[3 * literal for literal in clause] for clause in clauses]
        formula, tuned = Formula.from_clauses(clauses), FORCED | options
        race(formula, Plan(4, with_proof=True, **tuned), tmp_path / "proof", seed)
        proof = text_of(tmp_path / "proof", formula)
        assert dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), proof).ok, seed
        deletions += proof.count("d ")
    assert deletions > 500


def test_no_lemma_enters_the_proof_after_a_lost_report_or_from_an_earlier_exchange(oracle, tmp_path):
    plan = Plan(2, with_proof=True, **FORCED)
    exchange = Exchange(Formula.from_clauses(oracle.pigeons(6)), plan, tmp_path / "proof")
    worker, before = Worker(exchange.formula, 0, plan), (tmp_path / "proof").read_bytes()
    lost, later = worker.advance(exchange.board), worker.advance(exchange.board)
    exchange.hear(later)
    exchange.hear(Worker(exchange.formula, 1, plan).advance(Board(exchange="the one before")))
    assert ((tmp_path / "proof").read_bytes(), exchange.shared) == (before, 0)
    exchange.hear(lost)
    assert len((tmp_path / "proof").read_bytes()) > len(before)


def test_a_worker_takes_in_the_clauses_of_others_once_and_never_its_own(oracle):
    formula = Formula.from_clauses(oracle.pigeons(8))
    worker, contradiction = Worker(formula, 0, Plan(2, most_conflicts=1)), join(zip([*range(1, 73), *range(-72, 0)]))
    assert worker.advance(Board(((0, 0, contradiction),))).core is None
    assert worker.advance(Board(((0, 1, contradiction),))).core is None
    assert worker.advance(Board(((1, 1, contradiction),))).core == ()


def test_a_refutation_closes_every_cube_under_it_and_idle_workers_join_the_rest():
    cubes = Cubes([1, 2, 3])
    cubes.deal(range(4))
    assert len(set(cubes.dealt.values())) == 4
    cubes.close([1])
    cubes.close([-1, 2])
    cubes.deal(range(4))
    assert collections.Counter(cubes.dealt.values()) == {(-1, -2, 3): 2, (-1, -2, -3): 2}


def test_real_workers_share_split_and_give_a_proof(oracle, tmp_path):
    clauses = oracle.random(150, 680, 2, planted=False)
    result = solve(clauses, lanes="parallel", cpus=3, proof=tmp_path / "p.drat", out=tmp_path / "run")
    assert (result.status, result.found_by, is_satisfiable(clauses)) == ("UNSAT", "parallel", False)
    assert dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), (tmp_path / "p.drat").read_text()).ok
    stages = json.loads((tmp_path / "run/summary.json").read_text())["stages"]
    assert (sorted(stages), stages["parallel"]["failed"]) == (["exchange", "parallel"], 0)


@pytest.mark.parametrize("seed", [1, 7])
def test_a_worker_with_nobody_to_share_with_is_another_kissat(oracle, seed):
    assert [(plan.workers, plan.kissats) for plan in map(Plan.for_cores, (1, 3, 63))] == [(0, 1), (3, 0), (56, 7)]
    result = solve(clauses := mixed(oracle, seed), lanes="parallel", cpus=1)
    assert (result.found_by, result.status == "SAT") == ("parallel", is_satisfiable(clauses))
    assert result.status == "UNSAT" or not oracle.unsatisfied(clauses, result.model)


def test_the_parallel_lane_gives_a_core_and_completes_a_model(oracle):
    clauses = [*mixed(oracle, 1)[40:], [-500, -501], [502, 503]]
    assert solve(clauses, [502, 501, 500], lanes="parallel").core in ([500, 501], [501, 500])
    assert not oracle.unsatisfied([*clauses, [501]], solve(clauses, [501], lanes="parallel").model)


def test_without_the_private_symbols_workers_race_alone_and_say_so(oracle, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "problem", lambda: "it is too new")
    clauses, plan = oracle.pigeons(5), Plan(3, with_proof=True, **FORCED)
    formula, proof = Formula.from_clauses(clauses), tmp_path / "proof"
    exchange, workers, _ = race(formula, plan, proof)
    assert (exchange.cubes, [worker.imported for worker in workers]) == (None, [0, 0, 0])
    texts = [text_of(proof, formula)]
    search_for(formula, 0, Tuning(), proof).run()
    for text in [*texts, text_of(proof, formula)]:
        assert dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), text).ok
    feedback = {"simplified": (1, formula), "board": (1, Board())}
    (stage := Parallel(plan)).setup(context := Context(shared=formula, feedback=feedback))
    stage()
    with Solver([[-90, *clause] for clause in clauses]) as solver:
        assert (solver.solve([91, 90]), solver.get_core()) == (False, [90])
    assert context.effects.warnings == ["the workers race without sharing clauses, since it is too new"]


def test_replicas_past_the_memory_sit_a_formula_out():
    def sits_out(replica):
        stage = Parallel(Plan(4), literals=9)
        stage.setup(Context(shared=Formula.from_clauses([[1, 2], [-1]]), replica=replica))
        return isinstance(stage(), Done)

    assert [sits_out(replica) for replica in range(4)] == [False, False, True, True]


def test_default_lanes_use_every_core_and_need_ray_only_with_a_gpu():
    def machine(cpus, gpus=0, gib=256):
        return Machine(cpus, (Node(cpus=cpus, gpus=gpus, memory=gib << 30),))

    lanes = SatConfig().lanes_on(machine(64))
    assert lanes == {"cdcl", "parallel", "walk"}
    assert SatConfig().lanes_on(machine(64, 1)) - lanes == {"gradient", "guided"}
    assert "gradient" in SatConfig(objective="softmin").lanes_on(machine(2))
    for cpus, gib, workers in ((2, 256, 1), (64, 256, 63), (64, 8, 16)):
        assert Budget(lanes, machine(cpus, gib=gib), machine(cpus, gib=gib)).replicas("parallel") == workers
    assert [formulas_at_once(machine(64), lanes, 100, literals) for literals in (1000, 10**8)] == [48, 5]


@pytest.mark.long
def test_a_batch_is_solved_several_at_once_and_the_freed_cores_go_to_the_last(oracle, tmp_path):
    formulas = [oracle.pigeons(14), *(mixed(oracle, seed) for seed in range(12))]
    for index, clauses in enumerate(formulas):
        (tmp_path / f"{index:02}.cnf").write_text(oracle.dimacs(clauses))
    # In a process of its own: beside a Ray that this one has started, local stages get only the cores that are there.
    command = [Path(sys.executable).with_name("hybrid"), "run", "sat", tmp_path, "--out", tmp_path / "run"]
    subprocess.run([*command, "--cpus", "4", "--timeout", "20", "--lanes", "cdcl,parallel"], check=False)
    with (tmp_path / "run/results.csv").open(encoding="utf-8-sig") as table:
        hard, *easy = (row["status"] for row in csv.DictReader(table))
    assert easy == ["SAT" if is_satisfiable(clauses) else "UNSAT" for clauses in formulas[1:]]
    ledger = [json.loads(line) for line in (tmp_path / "run/ledger.jsonl").read_text().splitlines()]
    assert (hard, [entry["status"] for entry in ledger]) == ("UNKNOWN", [*["done"] * 12, "timeout"])
    events = map(json.loads, (tmp_path / "run/events.jsonl").read_text().splitlines())
    figures = list(itertools.chain.from_iterable(event.get("figures", ()) for event in events))
    assert "shared_clauses" in figures
