"""A pass of an FFT. Each thread does one small transform in registers."""

import cmath
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TypeAlias

from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.select.fourier import FftPass

Complex: TypeAlias = tuple[Reg, Reg]


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    op, (x, twiddles), (e, b) = context.anchor_op(FftPass), context.anchor.inputs, context.start(1)
    rows, length, parts = x.shape
    threads = rows, length // (op.radix * op.span), op.span
    with grid.thread_index(b, threads) as (row, group, k):
        points = []
        for q in range(op.radix):
            index = [row, q * (length // op.radix) + group * op.span + k]
            z = e.at(x, [*index, 0]), e.at(x, [*index, 1]) if parts == 2 else b.constant(0, x.dtype)
            points.append(_times(z, *(e.at(twiddles, [q, k, i]) for i in range(2))) if q and op.span > 1 else z)
        for p, z in enumerate(_transformed(points, op.sign)):
            position = (group * op.radix + p) * op.span + k
            with b.when(b.holds((position + 1, op.count))):
                for i in range(2):
                    e.write([row, b.alias(position, op.count), i], z[i])
    yield Scheduled(e, grid.workgroups_for(b, threads))


def _transformed(points: Sequence[Complex], sign: int) -> Sequence[Complex]:
    """By Cooley and Tukey's recursion."""
    if (length := len(points)) == 1:
        return points
    factor = next(n for n in range(2, length + 1) if length % n == 0)
    parts = [_transformed(points[q::factor], sign) for q in range(factor)]
    terms = ([_turned(z[k % len(z)], sign * q * k, length) for q, z in enumerate(parts)] for k in range(length))
    return [reduce(lambda a, z: (a[0] + z[0], a[1] + z[1]), each) for each in terms]


def _turned(z: Complex, steps: int, length: int) -> Complex:
    """Times a root of unity. Quarter turns are exact."""
    quarters, rest = divmod(4 * (steps % length), length)
    if rest:
        root = cmath.exp(0.5j * cmath.pi * rest / length)
        z = _times(z, root.real, root.imag)
    for _ in range(quarters):
        z = -z[1], z[0]
    return z


def _times(z: Complex, real: Reg | float, imaginary: Reg | float) -> Complex:
    return z[0] * real - z[1] * imaginary, z[0] * imaginary + z[1] * real
