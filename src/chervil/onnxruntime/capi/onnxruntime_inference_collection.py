"""Where ONNX Runtime defines its session."""

from chervil.compat.session import InferenceSession
from chervil.compat.values import IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
