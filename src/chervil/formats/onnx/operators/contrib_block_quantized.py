"""ONNX Runtime's operators on weights that are quantised in blocks."""

import numpy as np

from chervil.formats.building.common import axis_of, expect_rank, merged, repeated, resized, unsqueezed, widen
from chervil.formats.onnx.operators.contrib import INT, contrib, refuse, standard
from chervil.formats.onnx.operators.contrib_fused import plus
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build, dims, dtypes
from chervil.ir.build import at_most, both
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

# What bitsandbytes' 4-bit values stand for, as fractions of a block's largest magnitude.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


def _unpacked(call: OnnxCall, packed: Value, bits: int, what: str) -> Value:
    """Unpacks the quantised values in bytes along the last axis, lowest bits first."""
    expect(packed.dtype == np.uint8 and packed.rank, f"{what} must be a tensor of uint8, not {packed.type}")
    if bits == 8:
        return packed
    if (array := call.region.folder.static(packed)) is None:
        shifts = build.constant(range(0, 8, bits), "u1")
        shifted = build.elementwise("shr", unsqueezed(packed, -1), shifts)
        return merged(build.elementwise("and", shifted, 2**bits - 1), packed.rank - 1)
    quantized = np.empty((*array.shape[:-1], array.shape[-1] * 8 // bits), np.uint8)
    for position in range(8 // bits):
        quantized[..., position :: 8 // bits] = (array >> position * bits) & (2**bits - 1)
    return build.constant(quantized.view(dtypes.from_name(f"uint{bits}")))


def _dequantized(quantized: Value, zero: Value, scale: Value) -> Value:
    wide = scale.dtype if dtypes.is_float(zero.dtype) else INT32
    return build.mul(build.cast(build.sub(build.cast(quantized, wide), build.cast(zero, wide)), scale.dtype), scale)


@contrib(
    "MatMulNBits",
    widened=True,
    note="The activations stay floats, whatever `accuracy_level` allows. Not with `weight_prepacked`. `g_idx` "
    "works with any `bits` and zero points; ONNX Runtime's CPU kernel is right only for 4 bits and no packed ones.",
    K=INT,
    N=INT,
    bits=4,
    block_size=INT,
    accuracy_level=0,
    weight_prepacked=0,
)
def matmul_n_bits(
    call: OnnxCall,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
) -> Value:
    refuse(weight_prepacked=call["weight_prepacked"])
    k, n, block = map(call.positive, ("K", "N", "block_size"))
    bits, blocks = call.choice("bits", (2, 4, 8)), -(-k // block)
    quantized = build.reshape(_unpacked(call, b, bits, "the weights"), (n, blocks, block))
    if zero_points is None:
        zero = build.constant(np.broadcast_to(np.array(2 ** (bits - 1), quantized.dtype), (n, blocks, 1)))
    elif dtypes.is_float(zero_points.dtype):
        zero = zero_points
    else:  # each row fills whole bytes
        rows = build.reshape(zero_points, (n, -(-blocks * bits // 8)))
        zero = build.slice_axis(_unpacked(call, rows, bits, "the zero points"), 1, 0, blocks)
    zero, scales = (build.reshape(x, (n, blocks, 1)) for x in (zero, scales))
    # The last block is zero-padded in the activations, so that the weights keep their form.
    expect_rank(a, 1)
    a = call.region.conform(a, (*a.shape[:-1], k), "the activations")
    a = build.pad(a, [(0, 0)] * (a.rank - 1) + [(0, blocks * block - k)])
    if g_idx:  # the block of each input channel
        expect_rank(g_idx, 1, 1)
        groups = build.pad(build.slice_axis(g_idx, 0, 0, k), [(0, blocks * block - k)], blocks - 1)
        known, stored = call.region.folder.static(groups), call.region.folder.static(quantized)
        if known is not None and stored is not None and (np.sort(known) == np.arange(known.size) // block).all():
            order = np.argsort(known, kind="stable")  # makes the blocks contiguous again
            a = build.gather(a, [build.constant(order, INT64)], a.rank - 1)
            quantized = build.constant(stored.reshape(n, -1)[:, order].reshape(stored.shape))
        else:
            zero, scales = (build.reshape(build.gather(x, [groups], 1), quantized.shape) for x in (zero, scales))
    weights = _dequantized(quantized, zero, scales)
    return plus(standard(call, "MatMul", a, build.transpose(merged(weights, 1), (1, 0))), bias)


@contrib(
    "MatMulBnb4",
    widened=True,
    note="Large weights stay one byte each, and are expanded at every run. `transB=0` follows the schema, which ONNX "
    "Runtime's CPU kernel does not.",
    K=INT,
    N=INT,
    block_size=INT,
    quant_type=INT,
    transB=1,
    training_mode=0,  # only stops ONNX Runtime from caching the weights
)
def matmul_bnb4(call: OnnxCall, a: Value, b: Value, absmax: Value) -> Value:
    """The blocks run through the flattened [N, K] weights, and the high half of a byte comes first."""
    k, n, block = map(call.positive, ("K", "N", "block_size"))
    table = build.constant((_FP4, _NF4)[call.choice("quant_type", (0, 1))], a.dtype)
    count = k * n
    b = call.region.conform(merged(b, 0), [-(-count // 2)], "the weights")
    absmax = call.region.conform(merged(absmax, 0), [-(-count // block)], "absmax")
    pairs = resized(_unpacked(call, b, 4, "the weights"), 0, b.shape[0], 2)
    quantized = build.slice_axis(merged(build.slice_axis(pairs, 1, 1, 2, -1), 0), 0, 0, count)
    length = int(np.gcd(k, block))  # so many neighbours always share a row and a scale
    scales = build.slice_axis(repeated(absmax, 0, block // length), 0, 0, count // length)
    quantized, scales = (build.reshape(x, (n, k // length, size)) for x, size in ((quantized, length), (scales, 1)))
    if call["transB"]:
        quantized, scales = (build.move_axis(x, 0, -1) for x in (quantized, scales))
    weights = build.mul(build.gather(table, [build.cast(quantized, INT32)]), scales)
    return standard(call, "MatMul", a, build.reshape(weights, (k, n) if call["transB"] else (n, k)))


@contrib("GatherBlockQuantized", bits=4, block_size=128, gather_axis=0, quantize_axis=1)
def gather_blocks(
    call: OnnxCall, data: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    axis, blocked = axis_of(call["gather_axis"], data.rank), axis_of(call["quantize_axis"], data.rank)
    is_float = "float" in data.dtype.name
    expect(not (is_float and zero_points), f"{data.type} cannot have zero points")
    zero = zero_points or build.constant(0, INT32)
    if data.dtype == np.uint8:
        bits = call.choice("bits", (2, 4, 8))
        data, zero = _unpacked(call, data, bits, "the data"), build.constant(2 ** (bits - 1), INT32)
        if zero_points:
            zero = _unpacked(call, zero_points, bits, "the zero points")
            zero = build.slice_axis(zero, data.rank - 1, 0, scales.shape[-1])
    is_whole = is_float and call["block_size"] == 0
    block = dims.maximum(data.shape[blocked], 1) if is_whole else call.positive("block_size")
    shape = [dims.ceildiv(size, block) if i == blocked else size for i, size in enumerate(data.shape)]
    if is_float and scales.rank == data.rank and scales.shape[blocked] == shape[blocked]:
        scales = build.broadcast(scales, shape)
    # An index out of range gives zeros.
    indices, length = build.cast(indices, INT64), data.shape[axis]
    is_inside = both(at_most(-length, indices), build.less(indices, length))
    indices = build.where(is_inside, build.where(build.less(indices, 0), build.add(indices, length), indices), 0)
    quantized = build.gather(data, [indices], axis)

    def spread(x: Value, what: str) -> Value:
        x = call.region.conform(x, shape, what)
        if axis == blocked:
            return build.gather(x, [build.div(indices, block)], axis)
        place = blocked if blocked < axis else blocked + indices.rank - 1
        x = repeated(build.gather(x, [indices], axis), place, block)
        return build.slice_axis(x, place, 0, quantized.shape[place])

    zero = spread(zero, "the zero points") if zero.rank else zero
    factors = widen(spread(scales, "the scales"))
    y = build.mul(build.cast(quantized, factors.dtype), factors) if is_float else _dequantized(quantized, zero, factors)
    is_inside = build.reshape(is_inside, indices.shape + (1,) * (data.rank - 1 - axis))
    return build.where(is_inside, build.cast(y, scales.dtype), 0)
