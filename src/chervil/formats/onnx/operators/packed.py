"""Tensors in GGUF's block formats."""

import math

from chervil.errors import UnsupportedError
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value
from chervil.ir.hosted import gguf
from chervil.ir.ops import expect


@operator("DequantizePacked", note="Not the IQ1, IQ2 and IQ3 formats. On the host, unless the bytes are constant.")
def dequantize_packed(call: OnnxCall, x: Value) -> Value:
    family, _, kind = call["format"].partition(":")
    if family != "gguf" or kind not in gguf.FORMATS:
        raise UnsupportedError(f"the format {call['format']!r} is not supported")
    (elements, size, _), shape, dtype = gguf.FORMATS[kind], call["shape"], supported_type(call["output_dtype"])
    expect(x.dtype == "uint8" and dtypes.is_float(dtype), f"cannot dequantise {x.type} to {dtype.name}")
    is_blocked = min(shape, default=-1) >= 0 and shape[-1] % elements == 0
    expect(is_blocked, f"shape {list(shape)} is not rows of whole blocks")
    count = math.prod(shape)
    x = call.region.conform(x, [count // elements * size], "the packed bytes")
    if (data := call.region.folder.static(x)) is None:
        (y,) = call.region.host("dequantize_gguf", [x], [(FLOAT32, [count])], kind=kind)
    else:  # in the form in which a matmul keeps its weights quantised
        groups = gguf.unpack(data, kind)
        y = build.mul(build.cast(build.constant(groups.codes), FLOAT32), build.constant(groups.scales))
        y = y if groups.offsets is None else build.add(y, build.constant(groups.offsets))
    return build.cast(build.reshape(y, shape), dtype)
