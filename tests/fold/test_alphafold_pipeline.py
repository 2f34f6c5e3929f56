import gzip
import json
import os
import pickle
import resource
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import gemmi
import numpy as np
import psutil
import pytest
from matplotlib.image import imread

import hybrid.fold
from hybrid.cli.main import main
from hybrid.errors import UsageError
from hybrid.fold import FoldConfig, interfaces
from hybrid.fold.alphafold import finish, stages
from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.network import Network
from hybrid.fold.alphafold.plan import Plan
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.alphafold.settings import MONOMER
from hybrid.fold.inputs.query import Pair, Query
from hybrid.fold.msa import Alignment, Msa
from hybrid.fold.results import _interface_scores
from hybrid.pipelines import Context

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]

CAGE, HAIRPIN, HELIX = "NLYIQWLKDGGPSSGRPPPS", "GYDPETGTWG", "AEAAKEA"


@pytest.fixture
def fold(tmp_path, weights):
    """Run on the given records, and return the result with the number of jobs that reached the network."""
    (tmp_path / "db.fasta").write_text(f">near\n{CAGE.replace('S', 'T', 1)}\n")

    def fold(records, **settings):
        (tmp_path / "q.csv").write_text("id,sequence\n" + "".join(f"{name},{one}\n" for name, one in records.items()))
        defaults = {"weights": weights, "models": 3, "recycles": 1, "max_msa": "4:8", "plots": False, "quiet": True}
        defaults |= {"db": tmp_path / "db.fasta", "alignment_cache": tmp_path / "cache", "executor": "inline"}
        result = hybrid.fold.predict(tmp_path / "q.csv", out=tmp_path / "run", **defaults | settings)
        return result, json.loads((result.folder / "summary.json").read_text())["stages"]["predict"]["items"]

    return fold


def chains_in(path):
    model = gemmi.read_structure(str(path))[0]
    return {chain.name: gemmi.one_letter_code([residue.name for residue in chain]) for chain in model}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_mixed_batch_gets_colabfolds_files(fold):
    result, _ = fold({"cage": CAGE, "short": HAIRPIN, "trimer": f"{HELIX}:{HAIRPIN}:{HELIX}"}, plots=True, mmcif=True)
    assert [(row.id, row.length, row.homologs, row.model, row.iptm is None) for row in result.table] == [
        ("cage", 20, 1, "alphafold2_ptm_model_3_seed_000", True),
        ("short", 10, 0, "alphafold2_ptm_model_3_seed_000", True),
        ("trimer", 24, 0, "alphafold2_multimer_v3_model_3_seed_000", False),
    ]
    assert chains_in(result.folder / "structures/short.pdb") == {"A": HAIRPIN}
    for name in ("trimer.pdb", "trimer.cif"):
        assert chains_in(result.folder / "structures" / name) == {"A": HELIX, "B": HAIRPIN, "C": HELIX}
    entities = gemmi.read_structure(str(result.folder / "structures/trimer.cif")).entities
    assert [(one.name, one.subchains, len(one.full_sequence)) for one in entities] == [
        ("1", ["A", "C"], 7),
        ("2", ["B"], 10),
    ]
    folder, tag = result.folder / "models/trimer", "rank_001_alphafold2_multimer_v3_model_3_seed_000"
    plots = {f"trimer_{name}.png" for name in ("plddt", "pae", "coverage")}
    errors = "trimer_predicted_aligned_error_v1.json"
    ranked = {f"trimer_unrelaxed_{tag}.pdb", f"trimer_scores_{tag}.json"}
    assert names_in(folder) == {*ranked, errors, "trimer_interfaces.csv", *plots}
    assert all(imread(folder / name).std() > 0.05 for name in plots)
    scores = json.loads((folder / f"trimer_scores_{tag}.json").read_text())
    assert (set(scores), np.shape(scores["pae"])) == (
        {"plddt", "pae", "max_pae", "ptm", "iptm", "ipsae", "pdockq", "pdockq2"},
        (24, 24),
    )
    assert json.loads((folder / errors).read_text())["predicted_aligned_error"] == scores["pae"]
    model = gemmi.read_structure(str(result.folder / "structures/trimer.pdb"))[0]
    assert [residue[0].b_iso for chain in model for residue in chain] == pytest.approx(scores["plddt"], abs=0.011)
    assert (result.folder / "alignments/trimer.a3m").read_text().startswith("#7,10\t2,1\n")


def test_more_models_and_seeds_add_to_the_earlier_ones_and_are_ranked(fold, monkeypatch):
    made, predict = [], Network.predict
    monkeypatch.setattr(
        Network, "predict", lambda *given: made.append((given[2], given[1][0].features.seed)) or predict(*given)
    )
    result, _ = fold({"cage": CAGE})
    folder = result.folder / "models/cage"
    (folder / "cage_notes.txt").write_text("mine")
    result, _ = fold({"cage": CAGE}, models="1,3", seeds=2)
    assert sorted(made) == [(1, 0), (1, 1), (3, 0), (3, 1)]
    means = [np.mean(json.loads(path.read_text())["plddt"]) for path in sorted(folder.glob("*_scores_*"))]
    assert means == sorted(set(means), reverse=True)
    assert len(means) == 4
    best = folder / f"cage_unrelaxed_rank_001_{result.table[0].model}.pdb"
    assert best.read_text() == (result.folder / "structures/cage.pdb").read_text()

    result, jobs = fold({"cage": CAGE}, models="1,3", seeds=2, rank="ptm", keep_models=2)
    kept = [json.loads(path.read_text())["ptm"] for path in sorted(folder.glob("*_scores_*"))]
    assert (jobs, len(kept), len(list(folder.glob("*.pdb")))) == (0, 2, 2)
    stored = [Prediction.unpack(gzip.decompress(path.read_bytes())) for path in result.folder.glob("store/*.npz.gz")]
    best = max(stored, key=lambda prediction: prediction.ptm)
    assert result.table[0].model.endswith(f"model_{best.model}_seed_{best.seed:03}")

    assert fold({"cage": CAGE}, models=1)[1] == 0
    assert [path.name for path in folder.glob("*.pdb")] == [
        "cage_unrelaxed_rank_001_alphafold2_ptm_model_1_seed_000.pdb"
    ]
    assert (folder / "cage_notes.txt").exists()


def test_a_screen_gives_every_seed_only_to_its_shortlist_and_keeps_a_ranges_numbers(fold, tmp_path, monkeypatch):
    made, predict = [], Network.predict
    monkeypatch.setattr(Network, "predict", lambda *given: made.append(given[1][0].features.seed) or predict(*given))
    (tmp_path / "library.fasta").write_text(f">cage\n{CAGE}\n>pin\n{HAIRPIN}\n>helix\n{HELIX}AKA\n")
    (tmp_path / "baits.txt").write_text("cage:7-13:2\n")
    (tmp_path / "candidates.txt").write_text("pin\nhelix\ncage:1-10\n")
    screen = {"pairs": [tmp_path / "baits.txt", tmp_path / "candidates.txt"], "library": tmp_path / "library.fasta"}
    screen |= {"mmcif": True}
    first = fold({"alone": CAGE}, **screen)[0].table[1:]
    assert (made, [row.models for row in first]) == ([0] * 4, [1] * 3)
    best = max(first, key=lambda row: (row.ipsae, row.ranking_score, row.id))
    for _ in range(2):
        result, _ = fold({"alone": CAGE}, seeds=2, shortlist=1, **screen)
        assert made == [0, 0, 0, 0, 1, 1]
        assert {row.id: row.models for row in result.table[1:]} == {row.id: 1 + (row is best) for row in first}
    assert "stale" not in json.loads((result.folder / "summary.json").read_text())
    assert (best.bait, best.chains, best.interface[-1]) == ("cage_7-13_x2", 3, "C")
    for path in (*result.folder.glob(f"structures/{best.id}.*"), *result.folder.glob(f"models/{best.id}/*.pdb")):
        assert [chain[0].seqid.num for chain in gemmi.read_structure(str(path))[0]] == [7, 7, 1]

    # As the release stored it: with no table of interfaces.
    for path in result.folder.glob("store/*.zip"):
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist() if name != interfaces.TABLE}
        query = next(row for row in result.table if row.id == best.id)
        if sum("_scores_" in name for name in files) == 2 and b"iptm" in b"".join(files.values()):
            scores = _interface_scores(files, Query("", "", ("A",) * 3, pair=Pair("", "", 2)))
            assert scores == pytest.approx({name: getattr(query, name) for name in scores}, abs=0.006)
            break
    else:
        pytest.fail("no bundle has two models")


def test_resume_redoes_a_query_whose_sequence_or_settings_changed(fold):
    records = {"cage": CAGE, "short": HAIRPIN}
    assert [fold(records)[1], fold(records)[1]] == [2, 0]
    result, jobs = fold(records | {"short": HELIX, "copy": CAGE})
    assert (jobs, chains_in(result.folder / "structures/short.pdb")) == (1, {"A": HELIX})
    assert "copy_predicted_aligned_error_v1.json" in names_in(result.folder / "models/copy")
    assert fold(records, recycles=0)[1] == 2


def test_a_query_that_runs_out_of_memory_fails_alone(fold):
    fold({"cage": CAGE})
    limits = resource.getrlimit(resource.RLIMIT_AS)
    # The pair features of 1,500 residues are 1.1 GB a copy, and the network holds several.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (3 << 30), limits[1]))
    try:
        result, _ = fold({"huge": CAGE * 75, "other": CAGE[::-1]})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert [row.status for row in result.table] == ["failed", "ok"]
    assert "out of memory at 1,500 residues" in result.table[0].error


@pytest.mark.parametrize("crash", [False, True])
def test_a_failed_relaxation_keeps_the_unrelaxed_model(fold, monkeypatch, capsys, crash):
    records = {"cage": CAGE.replace("Q", "X")}
    before = (fold(records)[0].folder / "structures/cage.pdb").read_text()
    if crash:
        monkeypatch.setattr(finish.Relax, "_relax", lambda *_: 1 / 0)
    result, jobs = fold(records, relax=True)
    assert (jobs, result.table[0].status, result.table[0].relaxed) == (0, "ok", False)
    assert (result.folder / "structures/cage.pdb").read_text() == before
    assert '"cage" is left unrelaxed' in capsys.readouterr().err


def test_the_command_folds_a_single_sequence_and_relaxes_it_on_ray(tmp_path, weights, ray_cluster, capsys):
    (tmp_path / "q.fasta").write_text(">tiny\nAGA\n>bad\nA7\n")
    flags = ["--weights", weights, "--single-sequence", "--models", 3, "--recycles", 0, "--relax", "--no-plots"]
    assert main(["run", "fold", *map(str, [tmp_path / "q.fasta", "--out", tmp_path / "run", *flags])]) == 1
    best = Path(capsys.readouterr().out.splitlines()[0].split()[-1])
    unrelaxed, relaxed = (
        next(tmp_path.glob(f"run/models/tiny/tiny_{kind}_*.pdb")) for kind in ("unrelaxed", "relaxed")
    )
    assert best.read_text() == relaxed.read_text() != unrelaxed.read_text()
    assert chains_in(best) == {"A": "AGA"}


def test_a_tuned_path_that_fails_on_a_real_shape_gives_way_to_the_plain_one(fold, monkeypatch, capsys):
    recycle = Network._recycle

    def fails_if_tuned(network, architecture, *rest):
        if architecture.layers != "plain":
            raise RuntimeError("no kernel for this shape")
        return recycle(network, architecture, *rest)

    monkeypatch.setattr(Network, "_recycle", fails_if_tuned)
    assert fold({"cage": CAGE}, kernels="tuned")[0].table[0].status == "failed"
    capsys.readouterr()
    assert [row.status for row in fold({"cage": CAGE, "other": CAGE[::-1]})[0].table] == ["ok", "ok"]
    assert capsys.readouterr().err.count("so the plain one is used: RuntimeError: no kernel for this shape") == 1


def test_a_call_is_folded_in_stacks_and_a_bad_protein_in_one_fails_alone(weights):
    settings = replace(MONOMER, clusters=4, extra=8, recycles=1)
    stage, job = stages.Predict(weights, settings, "tuned", stack=4), stages.SeedRun(settings, 20, 0, {3: "name"})
    stage.setup(Context())
    chains = [CAGE, HELIX, HAIRPIN, CAGE[::-1], HELIX[::-1]]
    items = stages.Featurize()([(job, Msa((chain,), (Alignment(chain),))) for chain in chains])
    items[1].features.arrays["seq_mask"][0] = np.nan
    first, bad, *rest = stage(items)
    assert "not finite" in bad.reason
    assert [len(made.result[0].plddt) for made in (first, *rest)] == [20, 10, 20, 7]
    assert {stack for _, _, stack, _ in stage.network.executables} == {1, 4}


@pytest.mark.parametrize(
    ("length", "count", "settings", "sizes"),
    [(60, 100, {"single_sequence": True}, (8, 16)), (60, 3, {"single_sequence": True}, (2, 2)), (500, 100, {}, (1, 2))],
)
def test_a_gpu_stacks_only_proteins_that_would_leave_it_waiting(weights, length, count, settings, sizes):
    config = FoldConfig(weights=weights, models=(3,), **settings or {"db": (weights,)})
    plan = Plan(config, [Query(str(n), "", ("A" * length,)) for n in range(count)], on_gpu=True, replicas=1)
    assert (plan.stack, plan.batch) == sizes


@pytest.mark.parametrize("chains", [(CAGE * 5,), (CAGE * 5, CAGE * 5), (CAGE * 5, HELIX * 9)])
def test_the_plan_allows_for_the_features_of_the_deepest_search(weights, chains):
    config = FoldConfig(weights=weights, models=(3,), db=(weights,))
    plan = Plan(config, [Query("a", "", chains)], on_gpu=False, replicas=1)
    unpaired = tuple(Alignment(chain, ("h",) * 10_000, (chain,) * 10_000) for chain in dict.fromkeys(chains))
    msa = Msa(chains, unpaired, unpaired if len(unpaired) > 1 else ())
    assert (
        plan.feature_bytes / 4
        < len(pickle.dumps(make_features(msa, config.settings(len(chains) > 1), 0)))
        < plan.feature_bytes
    )


def test_unified_memory_is_refused_without_a_gpu_and_set_only_when_asked(fold):
    with pytest.raises(UsageError, match="--unified-memory is for a GPU"):
        fold({"cage": CAGE}, unified_memory=True, gpus=0)
    program = (
        "import os; from hybrid.accelerators.environment import prepare_jax; prepare_jax('cpu', unified_memory=%s); "
        "print(os.environ.get('TF_FORCE_UNIFIED_MEMORY'), os.environ.get('XLA_CLIENT_MEM_FRACTION'))"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = [subprocess.check_output([sys.executable, "-c", program % on], env=environment) for on in (False, True)]
    assert printed == [b"None None\n", b"true 4\n"]
