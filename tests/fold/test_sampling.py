import random
from dataclasses import replace

import numpy as np
import pytest
from alphafold.model.tf import np_backend, random_philox

from hybrid.fold.alphafold import sampling
from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.settings import MONOMER
from hybrid.fold.msa import Alignment, Msa


@pytest.mark.parametrize("depth", [0, 1300])
def test_features_equal_those_of_the_librarys_compiled_steps(depth, monkeypatch):
    rng, query = random.Random(0), "NLYIQWLKDGGPSSGRPPPS" * 2
    rows = ["".join(rng.choice([a, a, "-", "X", "A", f"gs{a}"]) for a in query) for _ in range(depth)]
    msa = Msa((query,), (Alignment(query, ("h",) * depth, tuple(rows)),))
    settings = replace(MONOMER, clusters=128, extra=64, recycles=1)
    ours = make_features(msa, settings, seed=3).arrays
    assert np_backend._jit_cluster_sums is sampling.cluster_sums

    monkeypatch.setattr(sampling, "install", lambda: None)
    monkeypatch.setattr(np_backend, "_jit_cluster_assign", sampling.COMPILED_NEAREST)
    monkeypatch.setattr(np_backend, "_jit_cluster_sums", sampling.COMPILED_SUMS)
    monkeypatch.setattr(random_philox, "_categorical_inner", sampling.COMPILED_DRAW)
    theirs = make_features(msa, settings, seed=3).arrays
    del theirs["random_crop_to_size_seed"]  # It is not seeded, and the network does not read it.
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array, strict=True)
