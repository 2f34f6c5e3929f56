"""The network on random parameters, one block deep. `benchmarks/fold.py` compares the full depth with ColabFold."""

import itertools
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from alphafold.common import residue_constants
from alphafold.data import feature_processing, parsers, pipeline, pipeline_multimer
from alphafold.model import config as configs
from alphafold.model import model, utils

from hybrid.errors import UsageError
from hybrid.fold import FoldConfig
from hybrid.fold.alphafold import compiles, stages
from hybrid.fold.alphafold import features as featurizing
from hybrid.fold.alphafold.buckets import choose_buckets, operations
from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.inputs import Uploader
from hybrid.fold.alphafold.network import Network
from hybrid.fold.alphafold.parameters import parameters_id
from hybrid.fold.alphafold.plan import Order, Plan
from hybrid.fold.alphafold.program import Architecture, Device, blank_state
from hybrid.fold.alphafold.settings import MONOMER, MULTIMER
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import Alignment, Msa
from hybrid.fold.search.pairing import pair
from hybrid.fold.search.stages import Aligned
from hybrid.fold.store import Recipe, Store, pack
from hybrid.pipelines import Context

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]

# These shapes are shared with test_alphafold_pipeline.py, since each costs a compile.
SINGLE = replace(MONOMER, clusters=4, extra=8, recycles=1)
SEVERAL = replace(MULTIMER, clusters=4, extra=8, recycles=1)
CAGE, HAIRPIN, HELIX = "NLYIQWLKDGGPSSGRPPPS", "GYDPETGTWG", "AEAAKEA"


def family(query, depth=20):
    rng = random.Random(0)
    rows = ("".join(rng.choice("ASTKW-") if rng.random() < 0.5 else a for a in query) for _ in range(depth))
    headers = tuple(f"tr|A0A{n:03}|A0A{n:03}_SP{n}" for n in range(depth))
    return Alignment(query, headers, tuple(row[:3] + "gs" + row[3:] for row in rows))


def monomer(depth=20):
    return Msa((CAGE,), (family(CAGE, depth),))


def complex_of(*chains):
    unpaired = tuple(map(family, dict.fromkeys(chains)))
    return Msa(chains, unpaired, pair(unpaired) if len(unpaired) > 1 else ())


@pytest.fixture(scope="module")
def network(weights):
    return Network(weights)


def predict(network, features, model=3, length=20):
    return network.predict([Uploader().upload(features, length)], model)[0]


def assert_same(a, b, angstrom=1e-3):
    assert np.nanstd(a.positions) > 1
    np.testing.assert_allclose(a.positions, b.positions, atol=angstrom)
    np.testing.assert_allclose(a.plddt, b.plddt, atol=0.01)
    np.testing.assert_allclose(a.pae, b.pae, atol=5e-3)
    assert (a.ptm, a.ranking()) == pytest.approx((b.ptm, b.ranking()), abs=1e-3)


def test_a_monomer_is_what_alphafolds_own_runner_predicts(network, weights):
    config = configs.model_config("model_3_ptm")
    config.data.eval.max_msa_clusters, config.data.common.max_extra_msa = 4, 8
    config.model.num_recycle = config.data.common.num_recycle = 1
    config.model.global_config.bfloat16, config.model.global_config.subbatch_size = False, 4096
    config.model.embeddings_and_evoformer.update(evoformer_num_block=1, extra_msa_stack_num_block=1)
    runner = model.RunModel(config, utils.flat_params_to_haiku(np.load(weights / "params_model_3_ptm.npz")))
    raw = pipeline.make_sequence_features(CAGE, "x", 20) | pipeline.make_msa_features(
        [parsers.parse_a3m(monomer().a3m())]
    )
    theirs, _ = runner.predict(runner.process_features(raw, random_seed=7), random_seed=7)

    ours = predict(network, make_features(monomer(), SINGLE, seed=7), model=3, length=20)
    present = theirs["structure_module"]["final_atom_mask"].astype(bool)
    assert (np.isfinite(ours.positions).all(-1) == present).all()
    # Its results are in half precision.
    np.testing.assert_allclose(
        ours.positions[present], theirs["structure_module"]["final_atom_positions"][present], atol=0.02
    )
    np.testing.assert_allclose(ours.pae, theirs["predicted_aligned_error"], atol=0.02)
    assert ours.ranking() == pytest.approx(float(theirs["ranking_confidence"]), abs=0.05)
    other_seed = predict(network, make_features(monomer(), SINGLE, seed=8), model=3, length=20)
    assert np.nanmax(np.abs(other_seed.positions - ours.positions)) > 0.1


@pytest.mark.parametrize("chains", [(HAIRPIN, HAIRPIN), (HELIX, HELIX, HAIRPIN)])
def test_a_complex_has_the_features_of_alphafolds_own_pipeline(chains):
    msa, each = complex_of(*chains), {}
    for name, chain in zip("ABC", chains, strict=False):
        rows = pipeline.make_msa_features([parsers.parse_a3m(family(chain).a3m())])
        polyalanine_with_no_atoms = {
            "template_aatype": np.tile(np.eye(22)[residue_constants.HHBLITS_AA_TO_ID["A"]], (1, len(chain), 1)),
            "template_all_atom_positions": np.zeros((1, len(chain), 37, 3), np.float32),
            "template_all_atom_masks": np.zeros((1, len(chain), 37), np.float32),
        }
        raw = pipeline.make_sequence_features(chain, name, len(chain)) | rows | polyalanine_with_no_atoms
        each[name] = pipeline_multimer.convert_monomer_features(
            raw | {f"{k}_all_seq": v for k, v in rows.items() if k != "num_alignments"}, name
        )
    theirs = feature_processing.pair_and_merge(pipeline_multimer.add_assembly_features(each))
    ours = make_features(msa, SEVERAL, seed=0).arrays
    # AlphaFold drops the unpaired rows that are paired too, which here is all. ColabFold keeps them.
    depth = len(theirs["msa"])
    assert (depth, ours["msa_mask"][:, 0].sum()) == (21, 63 if msa.paired else 21)
    for name in ("msa", "deletion_matrix", "cluster_bias_mask"):
        np.testing.assert_array_equal(ours[name][:depth], theirs[name])
    for name in ("aatype", "asym_id", "sym_id", "entity_id", "residue_index", "template_aatype", "seq_mask"):
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize(
    ("msa", "settings", "lengths"), [(monomer(), SINGLE, (20, 27)), (complex_of(HELIX, HAIRPIN), SEVERAL, (17, 24))]
)
def test_padding_changes_neither_atoms_nor_scores(network, weights, msa, settings, lengths, monkeypatch):
    plain, single_pass = Network(weights, tuned=False), make_features(msa, replace(settings, recycles=0), seed=0)
    tuned = predict(network, single_pass, length=lengths[1])
    # What is recycled is rounded to half precision, which would now and then turn the last digit into the third.
    monkeypatch.setattr(
        "hybrid.fold.alphafold.network.blank_state",
        lambda length: {name: array.astype("float32") for name, array in blank_state(length).items()},
    )
    assert_same(*(predict(plain, make_features(msa, settings, seed=0), length=length) for length in lengths), 2e-4)
    assert_same(tuned, predict(plain, single_pass, length=lengths[0]), 2e-4)


def test_stacked_proteins_fold_and_stop_recycling_as_they_do_alone(network):
    settings, uploader = replace(SINGLE, recycles=3, tolerance=2.5), Uploader()
    msas = [monomer(), Msa((HELIX,), (family(HELIX),)), Msa((HAIRPIN,), (family(HAIRPIN),))]
    proteins = [uploader.upload(make_features(msa, settings, seed), 20) for seed, msa in enumerate(msas)]
    together, alone = network.predict(proteins, 3, stack=4), [network.predict([each], 3)[0] for each in proteins]
    assert [(made.seed, made.recycles) for made in together] == [(made.seed, made.recycles) for made in alone]
    assert len({made.recycles for made in alone}) > 1, [made.recycles for made in alone]
    for both in zip(together, alone, strict=True):
        assert_same(*both, angstrom=0.01)


def test_a_pass_that_runs_out_of_memory_goes_smaller_and_stays_so(weights, monkeypatch):
    network, features, tried = Network(weights), make_features(monomer(), SINGLE, seed=0), []
    recycle, expected = network._recycle, predict(network, features)

    def short_of_memory(architecture, *rest):
        tried.append(architecture.subbatch)
        if architecture.subbatch > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return recycle(architecture, *rest)

    monkeypatch.setattr(network, "_recycle", short_of_memory)
    for _ in range(2):
        assert_same(predict(network, features), expected, angstrom=0.01)
    assert tried[0] > 4 and tried[-2:] == [4, 4] and tried.count(tried[0]) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_the_subbatch_falls_with_length_and_rises_with_memory(fused):
    def ways(length, gibibytes, tuned=True):
        return Device(gibibytes << 30, fused).architectures(Architecture(False, 512, 5120, True), length, tuned)

    assert ways(256, 60)[0].subbatch > ways(256, 12)[0].subbatch > ways(3000, 12)[0].subbatch >= 4
    assert ways(256, 60)[0].layers == ("fused" if fused else "plain")
    assert [ways(256, 60)[-1]] == ways(256, 60, tuned=False) == [Architecture(False, 512, 5120, True)]


def test_buckets_follow_measured_compiles_and_reuse_the_lengths_that_are_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))

    def buckets():
        costs = compiles.costs(True, MONOMER)
        return set(choose_buckets([100] * 9 + [250], 512, 20, costs.compiling, compiled=costs.loading).values())

    assert buckets() == {100, 250}
    compiles.note(True, MULTIMER, 300, compile_seconds=600, pass_seconds=1)
    assert buckets() == {250}
    compiles.note(True, MONOMER, 256, compile_seconds=600, pass_seconds=1)
    assert buckets() == {256}


def test_a_shallow_alignment_in_its_small_shape_gives_what_the_full_shape_gives(network, monkeypatch):
    monkeypatch.setattr(featurizing, "SHALLOW", 3)
    small = make_features(monomer(depth=2), SINGLE, seed=0)
    monkeypatch.setattr(featurizing, "SHALLOW", 0)
    full = make_features(monomer(depth=2), SINGLE, seed=0)
    assert [Uploader().upload(one, 20).batch(0)["msa_mask"].shape[0] for one in (small, full)] == [3, 4]
    assert_same(*(predict(network, features, model=3, length=20) for features in (small, full)))


def test_chains_come_back_in_the_order_given(network):
    grouped, mixed = (
        predict(network, make_features(complex_of(*chains), SEVERAL, seed=0), model=3, length=24)
        for chains in ((HELIX, HELIX, HAIRPIN), (HELIX, HAIRPIN, HELIX))
    )
    order = np.r_[0:7, 14:24, 7:14]
    np.testing.assert_array_equal(mixed.positions, grouped.positions[order])
    np.testing.assert_array_equal(mixed.pae, grouped.pae[order][:, order])
    assert mixed.ranking() == pytest.approx(80 * mixed.iptm + 20 * mixed.ptm)


def test_models_with_and_without_template_layers_and_all_lengths_of_a_bucket_share_an_executable(network):
    first = predict(network, make_features(monomer(), SINGLE, seed=0), model=3, length=20)
    compiled = len(network.executables)
    second = predict(network, make_features(monomer(), SINGLE, seed=0), model=1, length=20)
    predict(network, make_features(Msa((HELIX,), (Alignment(HELIX),)), SINGLE, seed=1), model=1, length=20)
    assert len(network.executables) == compiled
    assert np.nanmax(np.abs(first.positions - second.positions)) > 1


def test_a_homomer_and_a_heteromer_share_an_executable(network):
    predict(network, make_features(complex_of(HELIX, HAIRPIN), SEVERAL, seed=0), model=3, length=24)
    compiled = len(network.executables)
    dimer = predict(network, make_features(complex_of(HAIRPIN, HAIRPIN), SEVERAL, seed=0), model=3, length=24)
    assert (len(network.executables), dimer.pae.shape, 0 < dimer.iptm < 1) == (compiled, (20, 20), True)


@pytest.mark.parametrize(("tolerance", "recycles"), [(0.0, 3), (100.0, 1)])
def test_recycling_stops_early_once_the_structure_settles(network, tolerance, recycles):
    features = make_features(monomer(), replace(SINGLE, recycles=3, tolerance=tolerance), seed=0)
    assert predict(network, features, model=3, length=20).recycles == recycles


@pytest.mark.parametrize("rank", ["plddt", "ptm"])
def test_a_query_stops_at_the_first_pass_that_reaches_the_score_whatever_shares_its_stack(network, weights, rank):
    msas, steps = (
        [Msa((chain,), (family(chain),)) for chain in (CAGE, HELIX, HAIRPIN)],
        [(0, 1), (0, 3), (1, 1), (1, 3)],
    )

    def passes(msa):
        """Every pass, in ColabFold's order."""
        for (seed, number), recycles in itertools.product(steps, (0, 1)):
            features = make_features(msa, SINGLE, seed)
            yield predict(network, replace(features, settings=replace(SINGLE, recycles=recycles)), number)

    every = [list(passes(msa)) for msa in msas]
    scores = sorted(made.ranking(rank) for each in every for made in each)
    stage, ends = stages.Predict(weights, SINGLE, "tuned", stack=4), set()
    stage.setup(Context())
    stage.network = network
    for score in [(scores[place] + scores[place + 1]) / 2 for place in (2, 12, 17, 22)]:
        names = {seed: {number: f"{seed} {number}" for number in (1, 3)} for seed in (0, 1)}
        order = Order(replace(SINGLE, stop_at_score=score, rank=rank), 20, (), names)
        runs = [
            run for split in stages.SplitBySeed()([Aligned(None, msa, order) for msa in msas]) for run in split.parts
        ]
        for done, each in zip(stage(stages.Featurize()(runs)), every, strict=True):
            last = next((place for place, made in enumerate(each) if made.ranking(rank) >= score), 7)
            assert list(done.files) == [f"{seed} {number}" for seed, number in steps[: last // 2 + 1]]
            assert [made.recycles for made in done.result] == [1] * (last // 2) + [last % 2]
            assert_same(done.result[-1], each[last], angstrom=0.01)
            # Predictions that an earlier run stored beyond the stop are left out.
            stored = replace(order, made=tuple(made.pack() for made in each[1::2][len(done.result) :]))
            assert [(made.seed, made.model) for made in stored.predictions(done.result)] == steps[: last // 2 + 1]
            ends.add(last)
    assert {0, 7} < ends, ends


def test_a_resumed_query_needs_only_what_comes_before_a_stored_prediction_that_reaches_the_score(
    network, weights, tmp_path
):
    made, query = predict(network, make_features(monomer(), SINGLE, seed=1), model=1), Query("q", "", (CAGE,))
    store = Store(tmp_path, Recipe(), None)
    (tmp_path / "store").mkdir()

    def missing(score):
        config = FoldConfig(weights=weights, single_sequence=True, models=(1, 3), seeds=3, stop_at_score=score)
        plan, slot = Plan(config, [query], on_gpu=False, replicas=1), store.slot(query, None)
        (tmp_path / plan.order(query, slot, store).missing[1][1]).write_bytes(pack(made.pack()))
        return {seed: list(models) for seed, models in plan.order(query, slot, store).missing.items()}

    assert missing(made.ranking() - 1) == {0: [1, 3]}
    assert missing(made.ranking() + 1) == {0: [1, 3], 1: [3], 2: [1, 3]}


def test_with_dropout_no_query_is_padded(weights, tmp_path):
    queries, store = [Query("q", "", (chain,)) for chain in (CAGE, HELIX)], Store(tmp_path, Recipe(), None)
    for dropout, buckets in ((False, 1), (True, 2)):
        config = FoldConfig(weights=weights, single_sequence=True, models=(3,), use_dropout=dropout)
        plan = Plan(config, queries, on_gpu=False, replicas=1)
        assert len({plan.order(query, store.slot(query, None), store).bucket for query in queries}) == buckets


def test_an_unknown_residue_of_a_complex_gets_a_backbone_and_cb(network):
    made = predict(network, make_features(complex_of("AEXAKEA", HAIRPIN), SEVERAL, seed=0), length=24)
    assert np.isfinite(made.positions[2, :, 0]).nonzero()[0].tolist() == [0, 1, 2, 3, 4]
    assert np.linalg.norm(made.positions[2, [0, 2, 3]] - made.positions[2, 1], axis=1) == pytest.approx(
        [1.46, 1.53, 1.53], abs=0.01
    )


@pytest.mark.parametrize("compile_cost", [0, 1e11, 1e12, 1e13, 1e20])
def test_buckets_cost_no_more_than_any_other_choice(compile_cost):
    lengths = random.Random(0).choices([30, 31, 45, 60, 62, 80, 150, 151, 400], k=40)

    def cost(tops):
        padded = np.array([min(top for top in tops if top >= length) for length in lengths], float)
        return compile_cost * len(tops) + 2 * operations(padded, 16).sum()

    *shorter, longest = sorted(set(lengths))
    choices = ((*tops, longest) for count in range(9) for tops in itertools.combinations(shorter, count))
    buckets = choose_buckets(lengths, rows=16, passes=2, compile_cost=compile_cost)
    assert all(buckets[length] == min(top for top in buckets.values() if top >= length) for length in lengths)
    assert cost(set(buckets.values())) == pytest.approx(min(map(cost, choices)))


def test_two_replicas_get_a_bucket_each_of_about_equal_work():
    lengths = range(100, 200, 5)

    def imbalance(replicas):
        buckets = choose_buckets(lengths, rows=16, passes=1, compile_cost=7e12, replicas=replicas)
        tops, counts = np.unique([buckets[length] for length in lengths], return_counts=True)
        small, large = sorted(counts * operations(tops.astype(float), 16))
        return large / small

    assert imbalance(replicas=2) < 1.2 < imbalance(replicas=1)


def test_parameters_that_are_cut_off_or_misnamed_are_refused(weights, tmp_path):
    path = weights / "params_model_3_ptm.npz"
    assert parameters_id(path, multimer=False) != parameters_id(weights / "params_model_1_ptm.npz", multimer=False)
    with pytest.raises(UsageError, match="does not hold the model that its name says"):
        parameters_id(path, multimer=True)
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(UsageError, match="cut off or damaged"):
        parameters_id(tmp_path / "cut.npz", multimer=False)
