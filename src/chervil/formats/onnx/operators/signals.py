"""Fourier transforms, as products with a table of sines and cosines."""

import math

from chervil.errors import UnsupportedError
from chervil.formats.onnx.operators.common import axis_of, expect_rank, merged, pad_or_crop, resized
from chervil.formats.onnx.registry import Call, operator
from chervil.ir import build, dims
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_LONGEST = 4096
_NOTE = f"A matrix product, for lengths of up to {_LONGEST:,}."


def _transformed(call: Call, x: Value, length: Dim, count: Dim, sign: int) -> Value:
    """The first `count` terms, [..., count, 2], of the transform of this length of x, which is [..., n, 1 or 2]."""
    (parts,) = call.region.fixed(x.shape[-1:], "the last size of a signal")
    expect(parts in (1, 2), f"the last size of a signal must be 1 or 2, but it is {x.type}")
    if dims.at_most(_LONGEST + 1, length):
        raise UnsupportedError(f"a Fourier transform of length {length} is over the limit of {_LONGEST:,}")
    call.region.require(length, "at_most", _LONGEST, "the length of a Fourier transform")
    # The remainder keeps the angles small, and so exact to the last few bits.
    turns = build.elementwise("rem", build.mul(build.iota(x.shape[-2], 0, 4), build.iota(count, 2, 4)), length)
    angles = build.mul(build.div(build.cast(turns, x.dtype), length), sign * 2 * math.pi)
    cos, sin = build.elementwise("cos", angles), build.elementwise("sin", angles)
    rows = [build.concat([cos, sin], 3), build.concat([build.elementwise("neg", sin), cos], 3)]
    table = merged(merged(build.concat(rows[:parts], 1), 2), 0, 2)
    return resized(build.matmul(merged(x, x.rank - 2), table), x.rank - 2, count, 2)


@operator("DFT", widened=True, note=_NOTE)
def dft(call: Call, x: Value, dft_length: Value | None = None, axis_value: Value | None = None) -> Value:
    expect_rank(x, 2)
    axis = axis_of(call.region.ints(axis_value, "axis")[0] if axis_value else call.get("axis", -2), x.rank)
    expect(axis < x.rank - 1, "the last axis holds the real and imaginary parts")
    is_inverse, is_halved = call["inverse"], call["onesided"]
    natural = 2 * (x.shape[axis] - 1) if is_inverse and is_halved else x.shape[axis]
    length = call.region.size(dft_length, "dft_length") if dft_length else natural
    used, count = (length // 2 + 1 if is_halved and side else length for side in (is_inverse, not is_inverse))
    y = build.with_rank(build.move_axis(x, axis, -2), x.rank + 1)
    y = pad_or_crop(y, [(0, used - size if i == y.rank - 2 else 0) for i, size in enumerate(y.shape)])
    if is_inverse and is_halved:  # each term but the first and the middle one stands for its mirror image too
        term = build.iota(used, 0, 2)
        is_alone = build.equal(build.elementwise("rem", build.mul(term, 2), length), 0)
        y = build.where(is_alone, y, build.mul(y, 2))
    y = _transformed(call, y, length, count, 1 if is_inverse else -1)
    if is_inverse:
        y = build.div(build.slice_axis(y, y.rank - 1, 0, 1) if is_halved else y, length)
    return build.move_axis(resized(y, 0), x.rank - 2, axis)


@operator("STFT", widened=True, note=_NOTE)
def stft(call: Call, x: Value, step: Value, window: Value | None = None, frame_length: Value | None = None) -> Value:
    expect_rank(x, 3, 3)
    region = call.region
    hop = region.size(step, "frame_step")
    length = region.size(frame_length, "frame_length") if frame_length else window.type.size if window else x.shape[1]
    region.require(1, "at_most", hop, "frame_step")
    starts = build.mul(build.iota((x.shape[1] - length) // hop + 1, 0, 2), hop)
    frames = build.gather(x, [build.add(starts, build.iota(length, 1, 2))], 1)
    frames = build.mul(frames, build.reshape(window, (length, 1))) if window else frames
    return _transformed(call, frames, length, length // 2 + 1 if call["onesided"] else length, -1)
