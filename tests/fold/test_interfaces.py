import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import gemmi
import numpy as np
import pytest
from alphafold.common.residue_constants import STANDARD_ATOM_MASK, restype_order
from alphafold.data import mmcif_parsing
from Bio.PDB import MMCIFParser

from hybrid.fold import interfaces
from hybrid.fold.alphafold import outputs
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.modelcif import modelcif
from hybrid.fold.msa import Alignment, Msa
from hybrid.fold.structure import renumbered

FIRST, SECOND = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDG", "NLYIQWLKDGGPSSGRPPPSGYDPETGTWGAEAAKEACH" * 2
CHAINS = (FIRST, SECOND, FIRST)


def predicted(seed, far=()):
    """Chains that touch, unless `far`, with errors that grow with distance and differ by direction."""
    rng = np.random.default_rng(seed)
    centres = np.vstack(
        [rng.normal([12 * n + 200 * (n in far), 0, 0], 6, (len(chain), 3)) for n, chain in enumerate(CHAINS)]
    )
    mask = STANDARD_ATOM_MASK[[restype_order[letter] for letter in "".join(CHAINS)]]
    positions = np.where(mask[..., None], centres[:, None] + rng.normal(0, 1, (len(centres), 37, 3)), np.nan)
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    pae = (distances * rng.uniform(0.1, 0.9, (len(centres), 1)) + rng.uniform(0, 3, distances.shape)).clip(0, 31.75)
    arrays = (array.astype(np.float32) for array in (positions, rng.uniform(40, 98, len(centres)), pae))
    return Prediction(1, seed, *arrays, ptm=0.5, iptm=0.9 - seed / 10, recycles=0)


def files_of(*predictions):
    made = outputs.files(list(predictions), Msa(CHAINS, (Alignment(FIRST), Alignment(SECOND))), "family", plots=False)
    return {name.rpartition("{id}")[2].strip("_"): text for name, text in made.items()}


@pytest.mark.parametrize("far", [(), (2,)])
def test_scores_agree_with_the_ipsae_package(tmp_path, far):
    files = files_of(predicted(0, far))
    (tmp_path / "model.pdb").write_text(files[".pdb"])
    (tmp_path / "scores.json").write_text(scores := files["scores_rank_001_family_model_1_seed_000.json"])
    program = Path(sys.executable).with_name("ipsae")
    subprocess.run([program, tmp_path / "scores.json", tmp_path / "model.pdb", "15", "15"], check=True)
    titles, *lines = (line.split() for line in (tmp_path / "model_15_15.txt").read_text().splitlines() if line)
    theirs = {(line[0], line[1], line[4]): dict(zip(titles, line, strict=True)) for line in lines}
    theirs = {("-".join(sorted(key[:2]) if key[2] == "max" else key[:2]), key[2]): row for key, row in theirs.items()}
    names = {"ipsae": "ipSAE", "pair_iptm": "ipTM_d0chn", "pdockq": "pDockQ", "pdockq2": "pDockQ2", "lis": "LIS"}
    rows = list(csv.DictReader(io.StringIO(files["interfaces.csv"])))
    assert [row["interface"] for row in rows] == ["A-B", "A-C", "B-C"]
    assert all(float(rows[0][name]) > 0.1 for name in names)
    for row in rows:
        wanted = {name: float(theirs[row["interface"], "max"][title]) for name, title in names.items()}
        assert {name: float(row[name]) for name in names} == pytest.approx(wanted, abs=0.001)
    for name, count in {"ipsae": 6, "pdockq": 3, "pdockq2": 6}.items():
        ours = json.loads(scores)[name]
        assert len(ours) == count
        assert ours == pytest.approx({pair: float(theirs[pair, "asym"][names[name]]) for pair in ours}, abs=0.001)


def test_interface_pae_and_plddt_are_means_over_the_contacts():
    prediction = predicted(0)
    files = files_of(prediction)
    model = gemmi.read_pdb_string(files[".pdb"])[0]
    a, b = ([(residue.find_atom("CB", "*") or residue["CA"][0]).pos for residue in model[name]] for name in "AB")
    contacts = [(i, len(a) + j) for i in range(len(a)) for j in range(len(b)) if a[i].dist(b[j]) <= 8]
    row = next(csv.DictReader(io.StringIO(files["interfaces.csv"])))
    assert int(row["contacts"]) == len(contacts)
    both_ways = [prediction.pae[pair] for i, j in contacts for pair in ((i, j), (j, i))]
    assert float(row["interface_pae"]) == pytest.approx(np.mean(both_ways), abs=0.01)
    assert float(row["interface_plddt"]) == pytest.approx(prediction.plddt[np.unique(contacts)].mean(), abs=0.06)


def test_a_baits_own_interface_does_not_count_and_the_spread_is_over_models():
    table = files_of(predicted(0, far=(2,)), predicted(2))["interfaces.csv"]
    whole, screen = interfaces.columns(table), interfaces.columns(table, bait_chains="AB")
    assert (whole["interface"], whole["ipsae"] > 0.3) == ("A-B", True)
    assert (screen["ipsae"], "interface_pae" in screen, screen["models"]) == (0, False, 2)
    second = max(float(row["ipsae"]) for row in csv.DictReader(io.StringIO(table)) if row["interface"][-1] == "C")
    assert screen["ipsae_spread"] == pytest.approx(second / 2, abs=1e-4)
    assert (screen["ranking_score"], screen["ranking_score_spread"]) == (0.82, 0.08)


@pytest.mark.parametrize(("by", "seeds"), [("auto", [0, 1, 2]), ("iptm", [0, 1, 2]), ("plddt", None)])
def test_models_are_ranked_by_the_chosen_measure(by, seeds):
    predictions = [predicted(seed) for seed in (2, 0, 1)]
    by_plddt = [one.seed for one in sorted(predictions, key=lambda one: -one.plddt.mean())]
    assert by_plddt != [0, 1, 2]
    assert [one.seed for one in outputs.rank(predictions, by)] == (seeds or by_plddt)


@pytest.mark.parametrize("starts", [(1, 1, 1), (101, 1, 12_000)])
def test_alphafold_gemmi_and_biopython_read_the_modelcif(starts):
    prediction = predicted(0)
    text = modelcif(renumbered(files_of(prediction)[".pdb"], starts), "q-1.a", CHAINS, is_alphafold=True)
    parsed = mmcif_parsing.parse(file_id="q", mmcif_string=text, catch_all_errors=False).mmcif_object
    assert parsed.chain_to_seqres == dict(zip("ABC", CHAINS, strict=True))
    assert [parsed.seqres_to_structure[chain][0].position.residue_number for chain in "ABC"] == list(starts)
    alphas = [atom.coord for atom in MMCIFParser().get_structure("q", io.StringIO(text)).get_atoms() if atom.id == "CA"]
    np.testing.assert_allclose(alphas, prediction.positions[:, 1], atol=1e-3)
    block = gemmi.cif.read_string(text).sole_block()
    structure = gemmi.make_structure_from_block(block)
    assert [(chain[0].seqid.num, chain[0].label_seq) for chain in structure[0]] == [(start, 1) for start in starts]
    local = [float(value) for value in block.find_values("_ma_qa_metric_local.metric_value")]
    assert local == pytest.approx(prediction.plddt.tolist(), abs=0.006)
    assert list(block.find_values("_ma_qa_metric.type")) == ["pLDDT", "pLDDT"]
