"""The converters, one family a file. Importing this package registers them."""

from chervil.formats.building.converters import import_converters
from chervil.formats.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]

import_converters(__name__)

# The standard defines these by function bodies that need only the operators above.
_EXPANDED = (
    *("AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul"),
    *("HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss"),
    *("RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU", "Pack", "Unpack"),
)
OPERATORS.add(None, *_EXPANDED, note="Expanded from the standard's function body.")
