import logging

import pytest


@pytest.fixture(autouse=True)
def _fresh_dynamo(monkeypatch):
    torch = pytest.importorskip("torch")
    # With a handler there, such as pytest's, PyTorch formats every graph and guard.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def builds(caplog, monkeypatch):
    """`builds()` counts the plans that were built since it was last called."""
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")
    caplog.set_level(logging.INFO, "chervil")

    def count():
        found = sum("optimising" in record.getMessage() for record in caplog.records)
        caplog.clear()
        return found

    return count
