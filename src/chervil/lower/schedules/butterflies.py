"""The butterflies of one pass of an FFT, each in registers."""

import cmath
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from chervil.ir.dims import Shape
from chervil.ir.graph import Node
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.select.fourier import FftPass

Complex: TypeAlias = tuple[Reg, Reg]


def shape_of(node: Node) -> Shape:
    """Of a pass's butterflies: the row, the group, and the position in a span."""
    op, (rows, length, _) = node.op, node.inputs[0].shape
    assert isinstance(op, FftPass)
    return rows, length // (op.radix * op.span), op.span


def transform(e: Elements, node: Node, at: Index) -> None:
    op, (x, twiddles), b, (row, group, k) = node.op, node.inputs, e.builder, at
    assert isinstance(op, FftPass)
    points = []
    for q in range(op.radix):
        index = [row, q * (x.shape[1] // op.radix) + group * op.span + k]
        z = e.at(x, [*index, 0]), e.at(x, [*index, 1]) if x.shape[2] == 2 else b.constant(0, x.dtype)
        points.append(_times(z, *(e.at(twiddles, [q, k, i]) for i in range(2))) if q and op.span > 1 else z)
    for p, z in enumerate(_dft(points, op.sign)):
        position = (group * op.radix + p) * op.span + k
        with b.when(b.holds((position + 1, op.count))):
            for i in range(2):
                e.write([row // op.lanes, b.alias(position, op.count), i, row % op.lanes], z[i])


def _dft(points: Sequence[Complex], sign: int) -> Sequence[Complex]:
    """By Cooley and Tukey's recursion."""
    if (length := len(points)) == 1:
        return points
    factor = next(n for n in range(2, length + 1) if length % n == 0)
    parts = [_dft(points[q::factor], sign) for q in range(factor)]
    terms = (
        [_times_root_of_unity(z[k % len(z)], sign * q * k, length) for q, z in enumerate(parts)] for k in range(length)
    )
    return [reduce(lambda a, z: (a[0] + z[0], a[1] + z[1]), each) for each in terms]


def _times_root_of_unity(z: Complex, steps: int, length: int) -> Complex:
    """The root is exp(2 pi i * steps / length). Quarter turns are exact."""
    quarters, rest = divmod(4 * (steps % length), length)
    if rest:
        root = cmath.exp(0.5j * cmath.pi * rest / length)
        z = _times(z, root.real, root.imag)
    for _ in range(quarters):
        z = -z[1], z[0]
    return z


def _times(z: Complex, real: Reg | float, imaginary: Reg | float) -> Complex:
    return z[0] * real - z[1] * imaginary, z[0] * imaginary + z[1] * real
