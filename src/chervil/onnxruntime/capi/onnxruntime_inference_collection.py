"""Where ONNX Runtime defines its session."""

from chervil.compat.binding import IOBinding
from chervil.compat.session import InferenceSession
from chervil.compat.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
