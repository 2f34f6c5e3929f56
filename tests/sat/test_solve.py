"""The whole race, through `hybrid.sat`."""

import csv
import gzip
import json
import types

import dratify
import numpy as np
import pytest
from pysat.formula import CNF, WCNF, CNFPlus

from hybrid.errors import UsageError
from hybrid.pipelines import Context, Done
from hybrid.sat import solve, solve_files
from hybrid.sat.candidate import Candidate
from hybrid.sat.config import LANES
from hybrid.sat.formula import Formula
from hybrid.sat.lanes import Guided, Walk

QUICK = {"executor": "inline", "lanes": "cdcl"}


def rows(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_takes_a_path_clauses_or_a_pysat_cnf(tmp_path):
    clauses = [[1, 3], [-1]]
    (tmp_path / "f.cnf").write_text("p cnf 3 2\n1 3 0\n-1 0\n")
    for source in (str(tmp_path / "f.cnf"), clauses, CNF(from_clauses=clauses), [np.array(one) for one in clauses]):
        result = solve(source, **QUICK)
        assert (result.status, result.model, result.found_by) == ("SAT", [-1, -2, 3], "cdcl")


def test_assumptions_are_unit_clauses_that_may_name_new_variables():
    assert solve([[2, 5]], assumptions=[-2, 6], **QUICK).model == [-1, -2, -3, -4, 5, 6]
    refuted = solve([[2, 5]], assumptions=[-2, -5], **QUICK)
    assert (refuted.status, refuted.model) == ("UNSAT", None)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([[1], [2, 0]], {}, "clause 2 holds 0"),
        ([1, 2], {}, "clause 1 is 1"),
        ([[1.5]], {}, "expected a list of integers"),
        ([[2**40]], {}, "past the limit"),
        (7, {}, "give a path"),
        ({(1,): 2}, {}, "give a path"),
        (types.SimpleNamespace(clauses=[[1]], xors=[[1]]), {}, "give a path"),
        (WCNF(from_string="p wcnf 1 1 9\n1 1 0\n"), {}, "more than plain clauses"),
        (CNFPlus(from_string="p cnf+ 2 1\n1 2 <= 1\n"), {}, "more than plain clauses"),
        ([[1]], {"assumptions": [0]}, "assumptions holds 0"),
        ([[1]], {"timeout": 0}, "must be a positive"),
        ([[1]], {"lanes": "kissat"}, "one of cdcl"),
        ([[1]], {"lanes": "walk", "proof": "p"}, "needs the cdcl lane"),
        ([[1]], {"proof": "no/such/folder/p"}, "cannot write in"),
    ],
)
def test_mistakes_in_python_are_named(source, options, message):
    with pytest.raises(UsageError, match=message):
        solve(source, **options)


@pytest.mark.parametrize("lanes", [",".join(LANES), "parallel", "guided", "gradient,guided"])
def test_seeded_formulas_agree_with_brute_force(oracle, tmp_path, lanes):
    formulas = [oracle.random(8, 10 + seed, seed, widths=(2, 3), planted=False) for seed in range(30)]
    formulas += [[], [[]], [[1, -1]], [[1, 1], [-1]], [[2, 2, -1], [1]]]
    for index, clauses in enumerate(formulas):
        (tmp_path / f"{index:02}.cnf").write_text(oracle.dimacs(clauses))
    results = solve_files(tmp_path, out=tmp_path / "run", lanes=lanes, executor="inline", timeout=60)
    for clauses, result in zip(formulas, results, strict=True):
        assert result.status == ("SAT" if oracle.models(clauses, 8) else "UNSAT")
        assert result.status == "UNSAT" or oracle.unsatisfied(clauses, result.model) == 0
    assert sum(result.status == "UNSAT" for result in results) > 5


@pytest.mark.parametrize("lane", ["parallel", "gradient", "walk", "guided"])
def test_each_lane_alone_finds_a_model_and_is_named(oracle, lane):
    clauses = oracle.random(200, 780, seed=1)
    result = solve(clauses, lanes=lane, executor="inline", timeout=60)
    assert (result.status, result.found_by, oracle.unsatisfied(clauses, result.model)) == ("SAT", lane, 0)


@pytest.mark.long
def test_lanes_on_ray_outlive_a_time_out_and_serve_the_next_file(oracle, tmp_path, ray_cluster):
    (tmp_path / "a.cnf").write_text(oracle.dimacs(oracle.pigeons(14)))
    clauses = oracle.random(1500, 5700, seed=5, planted=False)
    (tmp_path / "b.cnf").write_text(oracle.dimacs(clauses))
    files = sorted(tmp_path.iterdir())
    hard, easy = solve_files(files, out=tmp_path / "run", lanes="gradient,walk,guided", timeout=40)
    stages = json.loads((tmp_path / "run/summary.json").read_text())["stages"]
    assert (hard.status, easy.status, oracle.unsatisfied(clauses, easy.model)) == ("UNKNOWN", "SAT", 0)
    assert all(stages[lane]["items"] > 1 > stages[lane]["failed"] for lane in ("gradient", "walk", "guided"))


def test_guided_lane_follows_the_best_candidate_offered(oracle):
    formula = Formula.from_clauses(oracle.random(2000, 7800, seed=6, planted=False))
    stages = Walk(), Guided()
    for stage in stages:
        stage.setup(Context(shared=formula))
    model = next(stop for stop in (stages[0]() for _ in range(1000)) if stop).value.model
    values = np.isin(formula.names, model.true)
    offers = [Candidate.without_confidence(~values, 900), Candidate.without_confidence(values, 1)]
    assert np.mean(np.isin(formula.names, stages[1](offers).value.model.true) == values) >= 0.9


@pytest.mark.parametrize(("lane", "clauses"), [(Guided(False, False), [[1, 2], [-1, 2], [-2]]), (Walk(False), [[]])])
def test_only_cdcl_may_refute_when_a_proof_is_wanted(lane, clauses):
    stage, context = lane, Context()
    context.shared = Formula.from_clauses(clauses)
    stage.setup(context)
    assert isinstance(stage(), Done)


def test_proof_is_written_only_for_unsat_and_again_on_a_rerun(oracle, tmp_path):
    clauses, proof = oracle.pigeons(5), tmp_path / "run/proof.drat"
    for _ in range(2):
        assert solve(clauses, proof=proof, out=tmp_path / "run", **QUICK).found_by == "cdcl"
        assert dratify.check_proof(dratify.parse_dimacs(oracle.dimacs(clauses)), proof.read_text()).ok
        proof.unlink()
    assert solve(clauses[1:], proof=tmp_path / "none.drat", **QUICK).status == "SAT"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_proof_never_replaces_the_formula(tmp_path):
    path = tmp_path / "f.cnf"
    path.write_text("p cnf 1 2\n1 0\n-1 0\n")
    with pytest.raises(UsageError, match="the formula itself"):
        solve(path, proof=path)


def test_proof_replaces_a_proof_and_no_other_file(tmp_path):
    mine, unsat = tmp_path / "mine.cnf", [[1, 2], [-1, 2], [1, -2], [-1, -2]]
    for text in ("p cnf 1 1\n1 0\n", "1 2 0\n-1 0\n", "my notes"):
        mine.write_text(text)
        with pytest.raises(UsageError, match="something other than a proof"):
            solve(unsat, proof=mine, **QUICK)
        assert mine.read_text() == text
    for _ in range(2):
        assert solve(unsat, proof=tmp_path / "proof.drat", **QUICK).status == "UNSAT"


def test_a_cut_off_file_is_an_error_in_a_batch_even_if_an_earlier_run_answered_it(oracle, tmp_path):
    (path := tmp_path / "hole.cnf").write_text("".join(oracle.dimacs(oracle.pigeons(5)).splitlines(keepends=True)[:30]))
    solve_files([path], out=tmp_path / "run", relaxed=True, **QUICK)
    assert rows(tmp_path / "run")[0]["status"] == "SAT"
    for out in ("run", "fresh"):
        solve_files([path], out=tmp_path / out, **QUICK)
        (row,) = rows(tmp_path / out)
        assert (row["status"], row["model"], "is cut off" in row["error"]) == ("ERROR", "", True)
    assert not list((tmp_path / "run/models").iterdir())


def test_many_files_give_one_row_each_and_resume_by_content(oracle, tmp_path):
    inputs, out = tmp_path / "in", tmp_path / "run"
    (inputs / "sub").mkdir(parents=True)
    (inputs / "a.cnf").write_text("p cnf 2 2\n1 0\n-2 0\n")
    (inputs / "bad.cnf").write_text("p cnf 1 1\n1 x 0\n")
    (inputs / "hard.cnf").write_text(oracle.dimacs(oracle.pigeons(14)))
    (inputs / "notes.txt").write_text("not a formula")
    (inputs / "sub/A.cnf.gz").write_bytes(gzip.compress(b"p cnf 2 2\n-1 0\n2 0\n"))
    (inputs / "unsat.cnf").write_text("p cnf 1 2\n1 0\n-1 0\n")
    solve_files([inputs, tmp_path / "missing.cnf"], out=out, timeout=2, **QUICK)
    first = rows(out)
    assert [row["status"] for row in first] == ["SAT", "ERROR", "UNKNOWN", "SAT", "UNSAT", "ERROR"]
    assert 'line 2: "x" is not a literal' in first[1]["error"]
    models = [oracle.read_output((out / row["model"]).read_text())[1] for row in first if row["model"]]
    assert models == [[1, -2], [-1, 2]]

    (inputs / "a.cnf").rename(inputs / "b.cnf")
    (inputs / "bad.cnf").write_text("p cnf 1 1\n1 0\n")
    solve_files(inputs, out=out, timeout=2, **QUICK)
    second = rows(out)
    assert [row["status"] for row in second] == ["SAT", "SAT", "UNKNOWN", "SAT", "UNSAT"]
    assert [second[i]["seconds"] for i in (0, 2, 3, 4)] == [first[i]["seconds"] for i in (0, 2, 3, 4)]
    assert oracle.read_output((out / "models/b.txt").read_text())[1] == [1, -2]
