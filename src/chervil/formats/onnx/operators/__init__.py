"""The converters, one family a file. Importing this package fills the registry."""

from chervil.formats.onnx.operators import (  # noqa: F401
    attention,
    casts,
    containers,
    contrib_attention,
    contrib_blocks,
    contrib_fused,
    contrib_grouped,
    contrib_quantized,
    control,
    elementwise,
    experimental,
    hosted,
    indexing,
    legacy,
    normalization,
    packed,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    shapes,
    signals,
    strings,
    windows,
)
from chervil.formats.onnx.registry import OPERATORS, Operator

__all__ = ["OPERATORS"]

# The standard defines these by function bodies that need only the operators above.
_EXPANDED = (
    *("AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul"),
    *("HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss"),
    *("RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU", "Pack", "Unpack"),
)
OPERATORS.update(dict.fromkeys(_EXPANDED, Operator(None, note="Expanded from the standard's function body.")))
