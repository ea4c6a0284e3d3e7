import onnxruntime
import pytest

import chervil.onnxruntime


@pytest.fixture(params=[onnxruntime, chervil.onnxruntime], ids=["oracle", "chervil"])
def ort(request):
    """A test that takes this runs against both modules, so what it expects is what ONNX Runtime really does."""
    return request.param
