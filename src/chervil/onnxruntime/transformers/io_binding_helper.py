"""Where ONNX Runtime defines its conversions between element types."""

from chervil.compat.type_helper import TypeHelper

__all__ = ["TypeHelper"]
