import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts with an empty cache, so that it can count compilations. This is the folder of its files."""
    monkeypatch.setenv("CHERVIL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CHERVIL_CACHE_LIMIT", raising=False)
    return tmp_path / "cache" / "plans"
