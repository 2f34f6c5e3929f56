import pytest


@pytest.fixture(scope="session")
def esm():
    """The smallest ESM-2, downloaded here because the nodes are offline."""
    from hybrid.fold.draft.weights import find_checkpoint

    return find_checkpoint("8M")
