"""Fourier transforms and mel filters. They are host functions."""

from chervil.formats.building.common import axis_of, expect_rank
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_NOTE = "On the host if the length is dynamic, exceeds 2²² or has a prime factor above 19."


def _transformed(call: OnnxCall, x: Value, length: Dim, inverse: bool) -> Value:
    """Of x, which is [..., n, 1 or 2]."""
    (parts,), halved = call.region.fixed(x.shape[-1:], "the last size of a signal"), bool(call["onesided"])
    expect(parts in (1, 2) and dtypes.is_float(x.dtype), f"a signal is floats with a last size of 1 or 2, not {x.type}")
    call.region.require(1, "at_most", length, "the length of a Fourier transform")
    tail = (length, 1) if halved and inverse else (length // 2 + 1 if halved else length, 2)
    operands, result = [x, build.sizes([length], ())], (x.dtype, (*x.shape[:-2], *tail))
    return call.region.host("fourier", operands, [result], inverse=inverse, halved=halved)[0]


@operator("DFT", widened=True, note=_NOTE)
def dft(call: OnnxCall, x: Value, dft_length: Value | None = None, axis_value: Value | None = None) -> Value:
    expect_rank(x, 2)
    axis = axis_of(call.region.ints(axis_value, "axis")[0] if axis_value else call.get("axis", -2), x.rank)
    expect(axis < x.rank - 1, "the last axis holds the real and imaginary parts")
    natural = 2 * (x.shape[axis] - 1) if call["inverse"] and call["onesided"] else x.shape[axis]
    length = call.region.size(dft_length, "dft_length") if dft_length else natural
    y = _transformed(call, build.move_axis(x, axis, -2), length, bool(call["inverse"]))
    return build.move_axis(y, x.rank - 2, axis)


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
    return _transformed(call, frames, length, False)


@operator("MelWeightMatrix", note="On the host, unless its operands are constants.")
def mel_weight_matrix(call: OnnxCall, *operands: Value) -> Value:
    bands, length = (call.region.size(x, what) for x, what in zip(operands, ("num_mel_bins", "dft_length")))
    scalars = [build.reshape(x, ()) for x in operands]
    scalars[3:] = [build.cast(x, FLOAT32) for x in scalars[3:]]
    (weights,) = call.region.host("mel_weights", scalars, [(FLOAT32, (length // 2 + 1, bands))])
    return build.cast(weights, supported_type(call["output_datatype"]))
