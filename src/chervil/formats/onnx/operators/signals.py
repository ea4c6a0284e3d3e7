"""Fourier transforms and mel filters. They are host functions."""

from chervil.formats.building.common import axis_of, expect_rank
from chervil.formats.building.hosted import fourier_transform
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_NOTE = "On the host if the length is dynamic, exceeds 2²² or has a prime factor above 19."


def _transformed(call: OnnxCall, x: Value, axis: int, length: Dim, inverse: bool) -> Value:
    (parts,) = call.region.fixed(x.shape[-1:], "the last size of a signal")
    expect(parts in (1, 2) and dtypes.is_float(x.dtype), f"a signal is floats with a last size of 1 or 2, not {x.type}")
    return fourier_transform(call.region, x, axis, length, inverse, bool(call["onesided"]))


@operator("DFT", widened=True, note=_NOTE)
def dft(call: OnnxCall, x: Value, dft_length: Value | None = None, axis_value: Value | None = None) -> Value:
    expect_rank(x, 2)
    axis = axis_of(call.region.ints(axis_value, "axis")[0] if axis_value else call.get("axis", -2), x.rank)
    expect(axis < x.rank - 1, "the last axis holds the real and imaginary parts")
    natural = 2 * (x.shape[axis] - 1) if call["inverse"] and call["onesided"] else x.shape[axis]
    length = call.region.size(dft_length, "dft_length") if dft_length else natural
    return _transformed(call, x, axis, length, bool(call["inverse"]))


@operator("STFT", widened=True, note=_NOTE)
def stft(
    call: OnnxCall, x: Value, step: Value, window: Value | None = None, frame_length: Value | None = None
) -> Value:
    expect_rank(x, 2, 3)
    region = call.region
    x = x if x.rank == 3 else build.reshape(x, (*x.shape, 1))  # PyTorch exports a real signal without its last axis
    hop = region.size(step, "frame_step")
    length = region.size(frame_length, "frame_length") if frame_length else window.type.size if window else x.shape[1]
    region.require(1, "at_most", hop, "frame_step")
    starts = build.mul(build.iota((x.shape[1] - length) // hop + 1, 0, 2), hop)
    frames = build.gather(x, [build.add(starts, build.iota(length, 1, 2))], 1)
    frames = build.mul(frames, build.reshape(window, (length, 1))) if window else frames
    return _transformed(call, frames, 2, length, False)


@operator("MelWeightMatrix", note="On the host, unless its operands are constants.")
def mel_weight_matrix(call: OnnxCall, *operands: Value) -> Value:
    bands, length = (call.region.size(x, what) for x, what in zip(operands, ("num_mel_bins", "dft_length")))
    scalars = [build.reshape(x, ()) for x in operands]
    scalars[3:] = [build.cast(x, FLOAT32) for x in scalars[3:]]
    (weights,) = call.region.host("mel_weights", scalars, [(FLOAT32, (length // 2 + 1, bands))])
    return build.cast(weights, supported_type(call["output_datatype"]))
