"""ONNX Runtime's operators on weights that are quantised in blocks."""

import numpy as np

from chervil.formats.building.common import axis_of, expect_rank, merged, repeated, reshape_axis, unsqueezed, widen
from chervil.formats.onnx.operators.contrib import INT, contrib, refuse, standard
from chervil.formats.onnx.operators.contrib_fused import plus
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build, dims, dtypes
from chervil.ir.build import at_most, both
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, INT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect
from chervil.ir.packing import packed_codes, unpacked_codes, with_zero_points

# What bitsandbytes' 4-bit values stand for, as fractions of a block's largest magnitude.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


def _unpacked(call: OnnxCall, packed: Value, bits: int, what: str) -> Value:
    """Unpacks the quantised values in bytes along the last axis, lowest bits first."""
    _expect_bytes(packed, what)
    if bits == 8:
        return packed
    if (array := call.region.folder.static(packed)) is not None:
        return build.constant(unpacked_codes(array, bits))
    shifted = build.elementwise("shr", unsqueezed(packed, -1), build.constant(range(0, 8, bits), "u1"))
    return merged(build.elementwise("and", shifted, 2**bits - 1), packed.rank - 1)


def _expect_bytes(packed: Value, what: str) -> None:
    expect(packed.dtype == np.uint8 and packed.rank, f"{what} must be a tensor of uint8, not {packed.type}")


def _table(
    call: OnnxCall, codes: Value, scales: Value, zero: Value, bits: int, block: int, int8_activations: bool = False
) -> Value:
    """The zero points are a scalar, or one for each scale."""
    if (zeros := call.region.folder.static(zero)) is not None:
        return with_zero_points(codes, scales, zeros, bits, block, int8_activations)
    op = Dequantize(bits, block, 2 ** (bits - 1), int8_activations)
    return build.apply(op, codes, scales, build.mul(build.sub(op.zero, build.cast(zero, FLOAT32)), widen(scales)))


def _dequantized(quantized: Value, zero: Value, scale: Value) -> Value:
    wide = scale.dtype if dtypes.is_float(zero.dtype) else INT32
    return build.mul(build.cast(build.sub(build.cast(quantized, wide), build.cast(zero, wide)), scale.dtype), scale)


@contrib(
    "MatMulNBits",
    note="`accuracy_level=4` allows int8 activations, unless there is a `g_idx`. Not with `weight_prepacked`. `g_idx` "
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
    _expect_bytes(b, "the weights")
    scales = build.reshape(scales, (n, blocks))
    if zero_points is None:
        zero = build.constant(2 ** (bits - 1), np.uint8)
    elif dtypes.is_float(zero_points.dtype):
        zero = build.reshape(zero_points, (n, blocks))
    else:  # each row fills whole bytes
        rows = build.reshape(zero_points, (n, -(-blocks * bits // 8)))
        zero = build.slice_axis(_unpacked(call, rows, bits, "the zero points"), 1, 0, blocks)
    # The last block is zero-padded in the activations, so that the weights keep their form.
    expect_rank(a, 1)
    x = call.region.conform(widen(a), (*a.shape[:-1], k), "the activations")
    x = build.pad(x, [(0, 0)] * (a.rank - 1) + [(0, blocks * block - k)])
    expect(block * bits % 8 == 0, f"a block of {block} weights of {bits} bits does not fill whole bytes")
    codes = build.reshape(b, (n, blocks * block * bits // 8))
    if g_idx:
        x, weights = _regrouped(call, x, codes, scales, zero, g_idx)
    else:
        weights = _table(call, codes, scales, zero, bits, block, call["accuracy_level"] == 4)
    y = standard(call, "MatMul", x, build.transpose(weights, (1, 0)))
    return build.cast(plus(y, bias and widen(bias)), a.dtype)


def _regrouped(call: OnnxCall, x: Value, codes: Value, scales: Value, zero: Value, g_idx: Value) -> tuple[Value, Value]:
    """The activations and the weights, where `g_idx` gives the block of each input channel."""
    expect_rank(g_idx, 1, 1)
    k, bits, block, blocks = call["K"], call["bits"], call["block_size"], scales.shape[1]
    groups = build.pad(build.slice_axis(g_idx, 0, 0, k), [(0, blocks * block - k)], blocks - 1)
    quantized = _unpacked(call, codes, bits, "the weights")
    known, stored = call.region.folder.static(groups), call.region.folder.static(quantized)
    if known is not None and stored is not None and (np.sort(known) == np.arange(known.size) // block).all():
        order = np.argsort(known, kind="stable")  # makes the blocks contiguous again
        codes = build.constant(packed_codes(stored[:, order], bits))
        x = build.gather(x, [build.constant(order, INT64)], x.rank - 1)
        return x, _table(call, codes, scales, zero, bits, block)
    zero, scales = (build.gather(widen(y), [groups], 1) if y.rank else y for y in (zero, scales))
    return x, _dequantized(quantized, zero, scales)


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
    pairs = reshape_axis(_unpacked(call, b, 4, "the weights"), 0, b.shape[0], 2)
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
    zero, bits = zero_points or build.constant(0, INT32), call["bits"]
    is_packed, shape = data.dtype == np.uint8, list(data.shape)
    if is_packed:
        shape[-1] *= 8 // call.choice("bits", (2, 4, 8))
        zero = build.constant(2 ** (bits - 1), INT32)
        if zero_points:
            zero = _unpacked(call, zero_points, bits, "the zero points")
            zero = build.slice_axis(zero, data.rank - 1, 0, scales.shape[-1])
    length, width, is_whole = shape[axis], shape[blocked], is_float and call["block_size"] == 0
    block = dims.maximum(width, 1) if is_whole else call.positive("block_size")
    shape[blocked] = dims.ceildiv(width, block)
    if is_float and scales.rank == data.rank and scales.shape[blocked] == shape[blocked]:
        scales = build.broadcast(scales, shape)
    scales = call.region.conform(scales, shape, "the scales")
    zero = call.region.conform(zero, shape, "the zero points") if zero.rank else zero
    # An index out of range gives zeros.
    indices = build.cast(indices, INT64)
    is_inside = both(at_most(-length, indices), build.less(indices, length))
    indices = build.where(is_inside, build.where(build.less(indices, 0), build.add(indices, length), indices), 0)
    is_table = (data.rank, axis, blocked) == (2, 0, 1) and not is_float and width % block == 0
    if is_table and (table := _gathered_table(call, data, scales, zero)):
        y = build.gather(table, [indices])
    else:
        quantized = build.gather(_unpacked(call, data, bits, "the data") if is_packed else data, [indices], axis)

        def spread(x: Value) -> Value:
            if axis == blocked:
                return build.gather(x, [build.div(indices, block)], axis)
            place = blocked if blocked < axis else blocked + indices.rank - 1
            x = repeated(build.gather(x, [indices], axis), place, block)
            return build.slice_axis(x, place, 0, quantized.shape[place])

        zero, factors = spread(zero) if zero.rank else zero, widen(spread(scales))
        y = build.mul(widen(quantized), factors) if is_float else _dequantized(quantized, zero, factors)
    is_inside = build.reshape(is_inside, indices.shape + (1,) * (data.rank - 1 - axis))
    return build.where(is_inside, build.cast(y, scales.dtype), 0)


def _gathered_table(call: OnnxCall, data: Value, scales: Value, zero: Value) -> Value | None:
    """Bytes are packed already. The parser has unpacked narrower integers, so only constants are worth packing."""
    block = call["block_size"]
    if data.dtype == np.uint8:
        return _table(call, data, scales, zero, call["bits"], block)
    if not dtypes.is_code(data.dtype) or (array := call.region.folder.static(data)) is None:
        return None
    bits, shift = dtypes.bits_of(data.dtype), -dtypes.integer_range(data.dtype)[0]
    if block * bits % 8:
        return None
    codes = build.constant(packed_codes(array, bits))
    return _table(call, codes, scales, build.add(build.cast(zero, INT32), shift), bits, block)
