"""Finds weights that are quantised in blocks among casts and arithmetic."""

from functools import reduce

import numpy as np

from chervil.ir import build, dtypes, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.graph import Value
from chervil.ir.packing import packed_codes, unpacked_codes, with_zero_points
from chervil.ir.partial import Folder
from chervil.passes.constants import array_of, as_given, number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf, Function, Gather, Is, MatMul, names
from chervil.passes.repeats import unrepeated

x, weights, index = names("x weights index")

_MIN_BLOCK = 8
_weights = weights @ (AnyOf(ops.Reshape, ops.Transpose) | Function("mul") | Function("add"))


@rule(MatMul(x, _weights) | Gather(_weights, index, Is(0)))
def recognise_blocks(root: Value, weights: Value) -> Value | None:
    """A matmul's weights or a table, with a scale for each block of constant integers along K, are `Dequantize`."""
    if weights.rank != 2 or weights.dtype != FLOAT32 or 0 in weights.shape:
        return None
    if isinstance(root.op, ops.Gather):
        table = _table(weights, is_transposed=False)
        return table and build.apply(root.op, table, *root.node.inputs[1:])
    table = _table(weights, is_transposed=True)
    return table and build.apply(root.op, root.node.inputs[0], build.transpose(table, (1, 0)))


def _table(weights: Value, is_transposed: bool) -> Value | None:
    """For views of float(codes - zero) * scale + offset."""
    source, chain = ops.under_views(weights)
    if (parts := _parts(source)) is None:
        return None
    folder = Folder()

    def as_rows(y: Value) -> Value:
        shown = build.through(chain, build.broadcast(y, source.shape))
        return build.transpose(shown, (1, 0)) if is_transposed else shown

    def by_block(y: Value, block: int) -> Array | None:
        rows = as_rows(y)
        distinct, count = unrepeated(rows, 1) or (rows, 1)  # the repeats of a small constant are written out
        if (array := folder.static(distinct)) is None:
            return None
        if count % block == 0:
            return array.repeat(count // block, 1)
        spread = array.repeat(count, 1).reshape(len(array), -1, block)
        return spread[..., 0] if (spread == spread[..., :1]).all() else None

    integers, zero, scale, offset = parts
    # With one scale for each row, the matmul may yet be one of integers.
    if (found := unrepeated(as_rows(scale), 1)) is None or found[0].shape[1] == 1 or (block := found[1]) < _MIN_BLOCK:
        return None
    if (codes := _stored(integers)) is None or block * (bits := dtypes.bits_of(codes.dtype)) % 8:
        return None
    zeros, scales, offsets = (by_block(y, block) if y else None for y in (zero, scale, offset))
    if zeros is None or scales is None or (offset and offsets is None):
        return None
    if (array := folder.static(as_rows(codes))) is None or not np.isfinite(scales).all():
        return None
    stored = as_given(ops.under_views(found[0])[0]).dtype
    operands = build.constant(packed_codes(array, bits)), build.constant(scales.astype(stored))
    table = with_zero_points(*operands, zeros.astype(np.int64) - dtypes.integer_range(codes.dtype)[0], bits, block)
    if offsets is None:
        return table
    assert isinstance(table.op, Dequantize)
    return build.apply(table.op, *operands, reduce(build.add, table.node.inputs[2:], build.constant(offsets)))


def _parts(y: Value) -> tuple[Value, Value, Value, Value | None] | None:
    """The codes, the zero points, the scales and any offsets."""
    product, offset = y.node.inputs if y.op.label == "add" else (y, None)
    for whole, scale in (product.node.inputs, product.node.inputs[::-1]) if product.op.label == "mul" else ():
        if not isinstance(whole.op, ops.Cast):
            continue
        (codes,), zero = whole.node.inputs, build.constant(0, INT32)
        if codes.dtype == INT32 and codes.op.label == "sub":
            codes, zero = codes.node.inputs
        codes = codes.node.inputs[0] if codes.op == ops.Cast(INT32) else codes
        if dtypes.is_code(codes.dtype) and codes.shape == y.shape:
            return codes, zero, scale, offset
    return None


def _stored(codes: Value) -> Value | None:
    """A constant of the codes' own width. `Dequantize.decompose` shifts them out of bytes, as written files then do."""
    source, chain = ops.under_views(codes)
    if source.op.label != "and" or source.node.inputs[0].op.label != "shr":
        return codes if isinstance(source.op, ops.Constant) else None
    (packed, shifts), mask = source.node.inputs[0].node.inputs, number_in(source.node.inputs[1])
    bits = 2 if mask == 3 else 4
    if mask != 2**bits - 1 or not all(isinstance(y.op, ops.Constant) for y in (packed, shifts)):
        return None
    is_last = packed.dtype == np.uint8 and packed.shape[-1:] == (1,) and shifts.shape[-1:] == (8 // bits,)
    if not is_last or array_of(shifts).ravel().tolist() != list(range(0, 8, bits)):
        return None
    return build.through(
        chain, build.constant(unpacked_codes(array_of(packed), bits).view(dtypes.from_name(f"uint{bits}")))
    )


RULES = (recognise_blocks,)
