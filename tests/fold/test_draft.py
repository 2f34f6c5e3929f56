import itertools
import math

import gemmi
import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from tmtools import tm_align

from hybrid.fold.draft import buckets, esm
from hybrid.fold.draft import model as draft
from hybrid.fold.draft.buckets import BUCKETS, MAX_LENGTH, length_bucket
from hybrid.fold.draft.confidence import lddt
from hybrid.fold.draft.energy import energy, overlap
from hybrid.fold.draft.folding import fold
from hybrid.fold.draft.restraints import make_restraints, pad_restraints, separation
from hybrid.fold.draft.starts import starting_chains
from hybrid.fold.structure import Structure

pytestmark = pytest.mark.long

MYB = "GKTRWTREEDEKLKKLVEQNGTDDWKVIANYLPNRTDVQCQHRWQKVLNPE"
HELIX = "AEAAAKEAAAKEAAAKEAAAKA"


@pytest.fixture(scope="module")
def model(checkpoint):
    return esm.load_parameters(checkpoint)


def predict(model, *sequences, stacked=False):
    maps = draft.contacts(model, sequences, stacked)
    problems = [
        draft.make_problem(text, logits, 0 * logits, seed=0) for text, logits in zip(sequences, maps, strict=True)
    ]
    folded = zip(problems, draft.fold_problems(problems, stacked), strict=True)
    return [draft.make_structure(problem.sequence, problem.odds, models) for problem, models in folded]


def fold_one(sequence, logits):
    restraints = make_restraints(sequence, logits)
    problem = starting_chains(restraints, 64, seed=0), pad_restraints(restraints, 64)
    return np.asarray(fold(*jax.tree.map(lambda part: part[None], problem)))[0, 0, : len(sequence)]


def chain_of(structure):
    return gemmi.read_pdb_string(structure.pdb())[0]["A"]


def position(residue, name):
    return residue[name][0].pos


def test_every_length_has_a_bucket_that_wastes_little():
    for length in range(1, MAX_LENGTH + 1):
        assert length <= length_bucket(length) <= max(BUCKETS[0], 1.5 * length)


def test_the_pdb_is_a_chemically_valid_chain_of_l_amino_acids(model):
    (structure,) = predict(model, MYB)
    chain = chain_of(structure)
    assert gemmi.one_letter_code([residue.name for residue in chain]) == MYB
    for residue, confidence in zip(chain, structure.confidence, strict=True):
        assert [atom.name for atom in residue] == ["N", "CA", "C", "O", "CB"][: 4 if residue.name == "GLY" else 5]
        assert [atom.b_iso for atom in residue] == pytest.approx([confidence] * len(residue), abs=0.01)
        n, ca, c, o, *cb = (atom.pos for atom in residue)
        assert [n.dist(ca), ca.dist(c), c.dist(o)] == pytest.approx([1.458, 1.525, 1.231], abs=0.01)
        assert math.degrees(gemmi.calculate_angle(n, ca, c)) == pytest.approx(111, abs=12)
        if cb:
            assert ca.dist(cb[0]) == pytest.approx(1.53, abs=0.01)
            # This improper torsion is +34° in an L-amino acid and −34° in a D.
            assert math.degrees(gemmi.calculate_dihedral(ca, n, c, cb[0])) == pytest.approx(34, abs=8)
    for first, second in itertools.pairwise(chain):
        assert position(first, "C").dist(position(second, "N")) == pytest.approx(1.329, abs=0.01)
        assert abs(math.degrees(gemmi.calculate_omega(first, second))) > 179
    atoms = np.array([[residue.seqid.num, *atom.pos.tolist()] for residue in chain for atom in residue])
    assert cdist(atoms[:, 1:], atoms[:, 1:])[atoms[:, :1] - atoms[:, 0] > 1].min() > 2.2


def test_a_predicted_helix_is_right_handed_and_hydrogen_bonded(checkpoint):
    logits = np.where(np.isin(separation(len(HELIX)), (3, 4)), -3.0, -10.0)
    chain = chain_of(Structure((HELIX,), draft.ATOM_NAMES, fold_one(HELIX, logits), np.zeros(len(HELIX))))
    for index in range(2, len(HELIX) - 5):
        torsions = gemmi.calculate_phi_psi(chain[index - 1], chain[index], chain[index + 1])
        assert np.degrees(torsions) == pytest.approx([-62, -43], abs=15)
        assert position(chain[index], "O").dist(position(chain[index + 4], "N")) == pytest.approx(3, abs=0.4)


@pytest.mark.parametrize("name", ["1GUU_A", "1BXY_A"])
def test_true_contacts_fold_into_the_native_and_not_its_mirror_image(data, checkpoint, name):
    chain = gemmi.read_structure(str(data / f"fold/structures/{name}.pdb"))[0][0]
    residues = [residue for residue in chain if residue.find_atom("CA", "*")]
    sequence = gemmi.one_letter_code([residue.name for residue in residues])
    ca = np.array([position(residue, "CA").tolist() for residue in residues])
    cb = np.array([position(residue, "CA" if residue.name == "GLY" else "CB").tolist() for residue in residues])
    logits = np.where(cdist(cb, cb) < 8, 3.0, -6.0)
    # Near the diagonal, the contact head gives low odds except to the pairs that close a turn of helix.
    for offset in (2, 3, 4):
        first = np.arange(len(ca) - offset)
        closes_a_turn = (offset > 2) & (cdist(ca, ca)[first, first + offset] < 6.5)
        logits[first, first + offset] = logits[first + offset, first] = np.where(closes_a_turn, -3, -12)
    best = fold_one(sequence, logits)[:, 1]
    native, mirrored = (tm_align(best * [hand, 1, 1], ca, sequence, sequence).tm_norm_chain2 for hand in (1, -1))
    assert native > 0.6 > mirrored


def test_the_hand_written_gradient_matches_finite_differences_and_ignores_padding():
    rng = np.random.default_rng(0)
    noise = rng.normal(-1.5, 2, (len(MYB), len(MYB)))
    restraints = make_restraints(MYB, noise + noise.T)

    def total(chain, restraints):
        return energy(chain, restraints, 0.6) + overlap(chain, restraints)

    # Unoptimised code compiles in a fraction of the time, and runs only a few times here.
    measure = jax.jit(jax.value_and_grad(total), compiler_options={"xla_backend_optimization_level": 0})
    with jax.enable_x64():
        chain = jax.tree.map(lambda part: np.asarray(part[0], float), starting_chains(restraints, 64, seed=0))
        direction = jax.tree.map(lambda part: rng.normal(size=part.shape), chain)
        above, below = (
            measure(
                jax.tree.map(lambda x, d, step=step: x + step * d, chain, direction), pad_restraints(restraints, 64)
            )[0]
            for step in (1e-6, -1e-6)
        )
        gradient = measure(chain, pad_restraints(restraints, 64))[1]
        slope = sum(np.vdot(part, along) for part, along in zip(gradient, direction, strict=True))
        assert float(above - below) / 2e-6 == pytest.approx(slope, rel=1e-4)
    assert not np.asarray(gradient.trace)[:, len(MYB) + 2 :].any()
    assert not np.asarray(gradient.carbonyl)[:, len(MYB) + 1 :].any()


@pytest.mark.parametrize("sequence", ["M", "GP", "ACDEF", "X" * 30, "G" * 64, "P" * 12])
def test_tiny_and_degenerate_sequences_fold_with_low_confidence(model, sequence):
    (structure,) = predict(model, sequence)
    assert len(chain_of(structure)) == len(sequence)
    steps = np.linalg.norm(np.diff(structure.coordinates[:, 1], axis=0), axis=1)
    assert steps == pytest.approx(3.8, abs=0.02)
    assert 0 < structure.confidence.mean() < 60


def test_a_real_domain_is_trusted_more_than_its_shuffle(model):
    real, shuffled = predict(model, MYB, "".join(np.random.default_rng(0).permutation(list(MYB))))
    assert real.confidence.mean() > shuffled.confidence.mean() + 5


def test_stacked_proteins_fold_as_they_do_alone(model, monkeypatch):
    monkeypatch.setattr(buckets, "MAX_STACK", 2)
    sequences = (MYB, HELIX, MYB[::-1])
    stacked = predict(model, *sequences, stacked=True)
    assert tuple(structure.chains[0] for structure in stacked) == sequences
    # Annealing magnifies rounding errors, so the folds agree and their coordinates need not.
    for together, alone in zip(stacked, predict(model, MYB, HELIX), strict=False):
        assert lddt(together.coordinates[:, 1], alone.coordinates[:, 1]).mean() > 0.7
