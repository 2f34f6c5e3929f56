import os
import re
from pathlib import Path

import pytest

from hybrid.cluster.local_ray import private_ray
from tests.buckets.server import S3
from tests.cluster.nodes import Nodes


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier runs the engine inline, and leaves each test's twin on Ray to the long one."""
    for item in items:
        if "ray_cluster" in item.fixturenames or "ray" in re.split(r"[][-]", item.name):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def data():
    """The folder of public instances, structures and robots."""
    folder = os.environ.get("HYBRID_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HYBRID_TEST_DATA does not name a folder of public test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray, which every later run in this process uses."""
    with private_ray():
        yield


@pytest.fixture(scope="session")
def s3():
    """From here on, this process and its children have its address and its keys."""
    with S3() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def nodes():
    """A head with no cores, to which a test may add nodes. Its drivers are subprocesses."""
    with Nodes() as cluster:
        yield cluster
