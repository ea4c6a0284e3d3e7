import onnxruntime
import pytest
from compat.environments import environment_without

import chervil.onnxruntime
from chervil.devices import survey


@pytest.fixture(autouse=True)
def _no_card(request, monkeypatch):
    """The oracle is ONNX Runtime's CPU package, so only the tests of GPUs see this machine's."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(survey, "gpus", lambda *_: [])


@pytest.fixture(params=[onnxruntime, chervil.onnxruntime], ids=["oracle", "chervil"])
def ort(request):
    """A test that takes this runs against both modules, so what it expects is what ONNX Runtime really does."""
    return request.param


@pytest.fixture(scope="session")
def python_without_onnxruntime(tmp_path_factory):
    """An interpreter with all of this one's packages but the real onnxruntime."""
    return environment_without(tmp_path_factory.mktemp("environment"), "onnxruntime")
