"""Instruction selection for a `Dequantize` under a matmul or a gather: packs its codes, scales and offsets."""

import numpy as np

from chervil.ir import build
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value
from chervil.ir.target import CpuTarget
from chervil.lower.schedules.cpu.blocks.activations import QuantizeActivations
from chervil.lower.schedules.cpu.blocks.gather import BlockGather
from chervil.lower.schedules.cpu.blocks.layout import STEP, BlockLayout
from chervil.lower.schedules.cpu.blocks.matmul import BlockMatMul
from chervil.lower.select import weights

_CHUNK = 1 << 18  # codes that are packed at a time, in the cache


def from_matmul(a: Value, b: Value, target: CpuTarget) -> Value | None:
    packed = weights.packed_weights(b)
    if not packed or not packed.op.int8_activations or not (layout := BlockLayout.choose(packed.op, target)):
        return None
    factors = [_rounded(packed.scales, packed.scales)]
    if packed.offsets is not None or packed.op.zero != layout.centre:
        factors.append(_rounded(packed.offsets_from(layout.centre), packed.scales))
    codes = _codes(packed, layout)
    a = build.pad(a, [(0, 0)] * (a.rank - 1) + [(0, codes.shape[1] * STEP - b.shape[0])])
    op = BlockMatMul(layout, len(packed.packed), packed.op.block)
    return build.apply(op, build.apply(QuantizeActivations(layout), a), codes, *_panels(factors, packed, layout))


def from_gather(table: Value, indices: Value, target: CpuTarget) -> Value | None:
    packed = weights.packed_table(table)
    if not packed or not (layout := BlockLayout.choose(packed.op, target)):
        return None
    factors = [
        x if x.dtype == np.float16 else x.astype(FLOAT32) for x in (packed.scales, packed.offsets) if x is not None
    ]
    op = BlockGather(layout, *packed.shape, packed.op.block, packed.op.zero)
    return build.apply(op, indices, _codes(packed, layout), *_panels(factors, packed, layout))


def _rounded(x: Array, scales: Array) -> Array:
    """As float16, unless that leaves a scale fewer than 11 bits, or an offset an error beyond its scale's."""
    if x.dtype == np.float16:
        return x
    wide = x.astype(FLOAT32)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float16)
    fits = np.abs(narrow - wide) <= np.maximum(np.abs(wide), np.abs(scales)) * 2**-11
    return narrow if fits.all() else wide


def _codes(packed: weights.PackedWeights, layout: BlockLayout) -> Value:
    (n, k), nr = packed.shape, layout.nr
    result = np.empty((-(-n // nr), -(-k // STEP), layout.bits, nr), np.int32)
    count = -(-_CHUNK // (nr * k))
    for first in range(0, len(result), count):
        codes = packed.codes(slice(first * nr, (first + count) * nr))
        result[first : first + count] = layout.pack(_filled(codes, nr, STEP))
    return build.constant(result)


def _panels(factors: list[Array], packed: weights.PackedWeights, layout: BlockLayout) -> list[Value]:
    """[N, blocks] as [panels, blocks, NR], with a block of zeros if K ends in half a step."""
    filled = (_filled(x, layout.nr, 1 + (packed.shape[1] % STEP > 0) * x.shape[1]) for x in factors)
    return [build.constant(x.reshape(-1, layout.nr, x.shape[1]).transpose(0, 2, 1)) for x in filled]


def _filled(x: Array, *multiples: int) -> Array:
    pads = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples)]
    return np.pad(x, pads) if any(after for _, after in pads) else x
