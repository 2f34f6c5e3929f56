import base64
import io
import json
import re

import gemmi
import matplotlib.image
import numpy as np
import pytest

from hybrid.fold.pictures import Backbone, confidence_plot, error_plot, structure_picture


def helix(count, chains="A"):
    """Right-handed, with an α-helix's radius, rise and twist."""
    angles = np.radians(100) * np.arange(count)
    positions = np.stack([2.3 * np.cos(angles), 2.3 * np.sin(angles), 1.5 * np.arange(count)], 1)
    return Backbone(positions, np.linspace(0, 100, count), np.repeat(list(chains), count // len(chains)))


def test_the_backbone_is_what_gemmi_reads(data):
    path = data / "fold/structures/1CTF_A.pdb"
    structure = gemmi.read_structure(str(path))
    atoms = [residue["CA"][0] for residue in structure[0][0]]
    backbone = Backbone.read(path)
    assert backbone.positions == pytest.approx(np.array([atom.pos.tolist() for atom in atoms]))
    assert backbone.confidence == pytest.approx([atom.b_iso for atom in atoms], abs=0.01)


@pytest.mark.parametrize("seed", range(6))
def test_a_helix_stays_right_handed_and_lies_across_the_picture(seed):
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    one = helix(30)
    faced = Backbone(one.positions @ turn * np.linalg.det(turn), one.confidence, one.chains).facing()
    assert gemmi.calculate_dihedral(*(gemmi.Position(*point) for point in faced[:4])) == pytest.approx(0.87, abs=0.05)
    assert np.ptp(faced, axis=0).argmax() == 0


def test_aligned_errors_keep_their_rows_and_columns(tmp_path):
    errors = np.zeros((300, 300))
    errors[:150, 240:] = 31
    (tmp_path / "a.json").write_text(json.dumps({"predicted_aligned_error": errors.tolist()}))
    data = base64.b64decode(re.search(r'base64,([^"]+)', error_plot(tmp_path / "a.json"))[1])
    is_pale = matplotlib.image.imread(io.BytesIO(data))[..., 0] > 0.5
    assert np.array_equal(is_pale, errors[::3, ::3] > 0)


def test_two_chains_are_not_joined():
    one = helix(20, "AB")
    one.positions[10:] += (100, 0, 0)
    curves = np.array(re.findall(r"q(\S+) (\S+) (\S+) (-?\d+)", structure_picture(one)), int)
    assert len(curves) == 2 * 20
    assert np.abs(curves).max() < 20


def test_each_residue_gets_a_bar_of_its_confidence():
    bars = sorted((int(x), 100 - int(top)) for x, top in re.findall(r"M(\d+)\.5 100V(\d+)", confidence_plot(helix(11))))
    assert bars == [(index, 10 * index) for index in range(11)]


@pytest.mark.parametrize(
    "text", ["", "ATOM      1  CA  ALA A   1      cut", f"{'ATOM      1  CA  ALA A':30}{'nan':>8}"]
)
def test_a_damaged_file_has_no_picture(tmp_path, text):
    (tmp_path / "a.pdb").write_text(text)
    assert Backbone.read(tmp_path / "a.pdb") is None
