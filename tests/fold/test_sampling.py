import random
from dataclasses import replace

import numpy as np
import pytest
from alphafold.data import parsers, pipeline
from alphafold.model import config as configs
from alphafold.model import features as transforms

from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.inputs import Uploader
from hybrid.fold.alphafold.settings import MONOMER
from hybrid.fold.msa import Alignment, Msa


def random_msa(length, depth):
    rng, query = random.Random(0), ("NLYIQWLKDGGPSSGRPXPS" * length)[:length]
    rows = [
        "".join(rng.choice([a, a, "-", "X", "B", "A", f"gs{a}"]) for a in query) + "k" * (n % 2) for n in range(depth)
    ]
    return Msa((query,), (Alignment(query, ("h",) * depth, tuple(rows)),))


@pytest.mark.parametrize(("depth", "recycles", "seed"), [(0, 1, 3), (100, 0, 0), (2300, 2, 0), (300, 1, 2**32 - 1)])
def test_each_pass_gets_the_features_of_alphafolds_own_pipeline(depth, recycles, seed):
    msa = random_msa(70, depth)
    features = make_features(msa, replace(MONOMER, clusters=128, extra=64, recycles=recycles), seed)
    config = configs.model_config("model_3_ptm")
    config.data.eval.max_msa_clusters = features.settings.clusters
    config.data.common.update(max_extra_msa=features.settings.extra, num_recycle=recycles)
    raw = pipeline.make_sequence_features(msa.chains[0], "x", 70)
    raw |= pipeline.make_msa_features([parsers.parse_a3m(msa.a3m())])
    theirs, inputs = transforms.np_example_to_features(raw, config, seed), Uploader().upload(features, 70)
    for recycle in range(recycles + 1):
        ours = inputs.batch(recycle)
        assert {"msa_feat", "extra_msa", "target_feat"} < set(ours)
        for name, array in ours.items():
            # XLA's arctangent and numpy's differ in the last place.
            np.testing.assert_allclose(array, theirs[name][recycle], rtol=4e-7, err_msg=name, strict=True)


def test_features_take_a_few_bytes_for_each_cell_of_the_alignment_and_seeds_share_them_on_the_device():
    msa, uploader = random_msa(100, 3000), Uploader()
    first, second = (make_features(msa, MONOMER, seed) for seed in (0, 1))
    assert sum(array.nbytes for array in (first.arrays | first.samples).values()) < 5 * 100 * 3000
    assert uploader.upload(first, 100).arrays is uploader.upload(second, 100).arrays
    other = make_features(random_msa(100, 2999), MONOMER, 0)
    assert uploader.upload(other, 100).arrays is not uploader.upload(first, 100).arrays
