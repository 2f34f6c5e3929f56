import pytest

from hybrid.cluster.frameworks import prepare_jax
from hybrid.fold.weights import find_checkpoint


@pytest.fixture(scope="session")
def checkpoint():
    """The real weights of the smallest ESM-2. Tests fold at most 64 residues with it, so they share one compile."""
    prepare_jax("cpu")
    return find_checkpoint("8M")
