import pytest

from hybrid.accelerators.environment import prepare_jax
from hybrid.fold.draft.weights import find_checkpoint


@pytest.fixture(scope="session")
def checkpoint():
    """The real weights of the smallest ESM-2. Tests fold at most 64 residues with it, so they share one compile."""
    prepare_jax("cpu")
    return find_checkpoint("8M")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Random parameters in DeepMind's layout, one block deep: pTM models 1 and 3, and multimer model 3."""
    from hybrid.fold.alphafold.random_parameters import layout, write

    prepare_jax("cpu")
    folder = tmp_path_factory.mktemp("weights")
    for name, model, multimer in (("1_ptm", 1, False), ("3_ptm", 3, False), ("3_multimer_v3", 3, True)):
        write(folder / f"params_model_{name}.npz", layout(model, multimer, blocks=1), seed=model)
    return folder


@pytest.fixture
def quick_compiles(monkeypatch):
    """One of the structure module's eight equal layers, and no optimiser, in this process."""
    import jax
    from alphafold.model import config

    for defaults in (config.CONFIG, config.CONFIG_MULTIMER):
        monkeypatch.setitem(defaults.model.heads.structure_module, "num_layer", 1)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
