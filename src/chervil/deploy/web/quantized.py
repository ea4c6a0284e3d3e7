"""The forms in which a CPU's schedules keep weights in blocks, as expressions of the model's own arrays.

The schedules pack them with NumPy, which is faster than evaluating these, but says nothing that a browser could repeat.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.composites import Composite
from chervil.ir.dtypes import FLOAT32, FLOAT64, Array
from chervil.ir.graph import Graph, TensorType, Value
from chervil.ir.target import CpuTarget
from chervil.lower.schedules.cpu.blocks.layout import STEP, BlockLayout
from chervil.lower.select import im2col
from chervil.lower.select.weights import PackedWeights, packed_table


@frozen
class PackBits(Composite):
    """The low 1, 2, 4 or 8 bits of each byte along the last axis. The first lands in the lowest bits."""

    bits: int
    label = "pack"

    def infer(self, *inputs: TensorType) -> TensorType:
        *leading, size = inputs[0].shape
        return TensorType(inputs[0].dtype, (*leading, size * self.bits // 8))

    def decompose(self, *inputs: Value) -> Value:
        x, count = build.elementwise("and", inputs[0], 2**self.bits - 1), 8 // self.bits
        fields = (build.slice_axis(x, x.rank - 1, n, x.shape[-1] // count, count) for n in range(count))
        return reduce(build.add, (build.mul(field, 1 << n * self.bits) for n, field in enumerate(fields)))


@frozen
class UnpackBits(Composite):
    """The inverse of `PackBits`."""

    bits: int
    label = "unpack"

    def infer(self, *inputs: TensorType) -> TensorType:
        *leading, size = inputs[0].shape
        return TensorType(inputs[0].dtype, (*leading, size * 8 // self.bits))

    def decompose(self, *inputs: Value) -> Value:
        x = build.reshape(inputs[0], (*inputs[0].shape, 1))
        fields = build.concat([build.elementwise("shr", x, shift) for shift in range(0, 8, self.bits)], x.rank - 1)
        return build.reshape(build.elementwise("and", fields, 2**self.bits - 1), self.infer(inputs[0].type).shape)


def forms(graph: Graph, target: CpuTarget) -> Iterator[Value]:
    for node in graph.all_nodes():
        if not node.op.is_effect and (weights := packed_table(node.output)):
            yield from _offsets_as_zero_points(weights)
            yield from _for_float_matmul(weights)
            if layout := BlockLayout.choose(weights.op, target):
                yield from _for_integer_matmul(weights, layout)


def _offsets_as_zero_points(weights: PackedWeights) -> Iterator[Value]:
    if weights.offsets is not None:
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(weights.offsets / weights.scales.astype(FLOAT32)).clip(-128, 127)
            steps = np.where(weights.scales == 0, np.copysign(1, weights.offsets), steps.round()).astype(np.int8)
        yield build.mul(_cast(steps, FLOAT32), _cast(weights.scales, FLOAT32))


def _for_float_matmul(weights: PackedWeights) -> Iterator[Value]:
    codes, bits = build.constant(weights.packed), weights.op.stored_bits
    matrices = [codes, _cast(weights.scales, FLOAT32), _offsets_from(weights, 0)]
    if bits == 2 or weights.op.block % 8:
        matrices += [unpacked := build.apply(UnpackBits(bits), codes)]
        matrices += [build.apply(PackBits(4), im2col.filled(unpacked, 1, 2))]
    return (build.transpose(x, (1, 0)) for x in matrices)


def _for_integer_matmul(weights: PackedWeights, layout: BlockLayout) -> Iterator[Value]:
    yield _code_panels(weights, layout)
    factors = [_cast(weights.scales, FLOAT32)]
    if weights.offsets is not None:
        factors.append(_cast(weights.offsets, FLOAT32))
    if weights.op.zero != layout.centre:
        factors.append(_offsets_from(weights, layout.centre))
    for x in factors:
        x = build.pad(x, [(0, 0), (0, int(weights.shape[1] % STEP > 0))])
        panels = im2col.packed(build.transpose(x, (1, 0)), layout.nr)
        yield from (panels, build.cast(panels, np.float16))


def _code_panels(weights: PackedWeights, layout: BlockLayout) -> Value:
    """`BlockLayout.pack` for words of two parts. Codes of a single bit plane move without being unpacked."""
    codes, bits = build.constant(weights.packed), weights.op.stored_bits
    is_packed = bits == layout.bits
    x, step = (codes, STEP * bits // 8) if is_packed else (build.apply(UnpackBits(bits), codes), STEP)
    x = im2col.filled(im2col.filled(x, 0, layout.nr), 1, step)
    panels, steps, blocks = x.shape[0] // layout.nr, x.shape[1] // step, STEP // layout.block
    x = build.transpose(
        build.reshape(x, (panels, layout.nr, steps, blocks, 2, step // blocks // 2)), (0, 2, 1, 4, 3, 5)
    )
    planes = []
    for _, _, width, first in layout.fields(0):
        plane = build.reshape(x, (panels, steps, 2 * layout.nr, step // 2))
        plane = plane if is_packed else build.apply(PackBits(width), build.elementwise("shr", plane, first))
        plane = build.transpose(build.reshape(plane, (*plane.shape[:3], width, 2)), (0, 1, 3, 2, 4))
        planes.append(build.pad(plane, [(0, 0), (0, 0), (first, layout.bits - first - width), (0, 0), (0, 0)]))
    return reduce(build.add, planes)


def _offsets_from(weights: PackedWeights, zero: int) -> Value:
    """`PackedWeights.offsets_from`, as float32."""
    shift = build.mul(_cast(weights.scales, FLOAT64), zero - weights.op.zero)
    return build.cast(shift if weights.offsets is None else build.add(shift, _cast(weights.offsets, FLOAT64)), FLOAT32)


def _cast(array: Array, dtype: object) -> Value:
    return build.cast(build.constant(array), dtype)
