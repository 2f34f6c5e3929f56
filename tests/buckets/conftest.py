import itertools

import pytest

from hybrid.buckets import lease


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    s3.control()
    return s3.bucket()


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Call it to go on as another machine, which has none of this one's copies and locks."""
    numbers = itertools.count()
    return lambda: monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / f"cache-{next(numbers)}"))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.0)
