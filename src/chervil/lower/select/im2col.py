"""Restates convolutions (by im2col), matmuls and pooling as views of their operands, as the schedules take them."""

from dataclasses import replace
from functools import reduce

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Op, TensorType, Value
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

_MAX_TAPS_PER_ROW = 32  # they are unrolled
_MIN_DYNAMIC_TAPS = 16  # a smaller pool window keeps its static loop, even if it may exceed a dynamic input


@frozen
class Depthwise(Op):
    """[batch, height, width, channels] with the weights [tap rows, tap columns, channels].

    On a CPU the image may be bytes beside float32 weights. It then stands for their differences from `zero`.
    """

    window: ops.Window
    zero: int = 0

    def infer(self, *inputs: TensorType) -> TensorType:
        x, w = inputs
        dtype = w.dtype if x.dtype.itemsize == 1 else x.dtype
        return TensorType(dtype, (x.shape[0], *self.window.positions(x.shape[1:3], w.shape[:2]), x.shape[3]))

    @property
    def label(self) -> str:
        return "conv_depthwise"


def is_depthwise(conv: ops.Conv, w: Value) -> bool:
    unrolls = isinstance(w.shape[-1], int) and w.shape[-1] <= _MAX_TAPS_PER_ROW
    unrolls &= w.rank < 5 or (w.rank == 5 and isinstance(w.shape[2], int) and 0 < w.shape[2] <= _MAX_TAPS_PER_ROW)
    return w.shape[:2] == (conv.groups, 1) and conv.groups > 1 and unrolls


def planes(conv: ops.Conv, x: Value, taps: int, fill: build.Operand = 0) -> tuple[ops.Conv, list[Value]]:
    """A 3-D convolution is a sum of 2-D ones. For each tap along the depth: its images [batch * depth, h, w, c]."""
    window, (batch, _, *image) = conv.window, x.shape
    (stride, *strides), (dilation, *dilations), (pair, *pads) = window.strides, window.dilations, window.pads
    (depth,) = ops.Window((stride,), (dilation,), (pair,)).positions(x.shape[1:2], (taps,))
    padded = build.pad(x, [(0, 0), pair, (0, 0), (0, 0), (0, 0)], fill)
    parts = (build.slice_axis(padded, 1, tap * dilation, depth, stride) for tap in range(taps))
    flat = replace(conv, window=ops.Window(tuple(strides), tuple(dilations), tuple(pads)))
    return flat, [build.reshape(part, (batch * depth, *image)) for part in parts]


def depthwise(conv: ops.Conv, x: Value, w: Value, zero: int = 0) -> Value:
    """`zero` is for bytes, as in `Depthwise`."""
    window, rank = conv.window, x.rank
    if rank == 5:
        flat, images = planes(conv, x, estimate(w.shape[2]), zero)
        filters = (
            build.reshape(build.slice_axis(w, 2, n, 1), (*w.shape[:2], *w.shape[3:])) for n in range(len(images))
        )
        return reduce(build.add, (depthwise(flat, *pair, zero) for pair in zip(images, filters)))
    if rank == 3:
        window = ops.Window((1, *window.strides), (1, *window.dilations), ((0, 0), *window.pads))
        x = build.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    taps = build.move_axis(build.reshape(views.before_upcast(w), (conv.groups, *w.shape[-2:])), 0, -1)
    result = build.apply(Depthwise(window, zero), views.with_even_steps(x, contiguous=True), views.stored(taps))
    return build.reshape(result, (result.shape[0], *result.shape[2:])) if rank == 3 else result


@frozen
class ImplicitGemm:
    """A channels-last convolution as an implicit GEMM: [groups, *M, *taps, channels] times [groups, K, N]."""

    conv: ops.Conv
    x: TensorType
    w: TensorType

    @property
    def rows(self) -> Shape:
        return self.x.shape[0], *self.conv.window.positions(self.conv.space(self.x.shape), self.w.shape[2:])

    @property
    def pads(self) -> ops.Pads:
        return (0, 0), *self.conv.window.pads, (0, 0)

    @property
    def k_rank(self) -> int:
        return self.w.rank - 1

    def left(self, padded: Value) -> Value:
        """A: the im2col view of the padded input."""
        window, groups, taps, channels = self.conv.window, self.conv.groups, self.w.shape[2:], padded.shape[-1]
        steps = ((1, *steps, 1) for steps in (window.strides, window.dilations))
        view = build.apply(views.Windows((*self.rows, 1), (1, *taps, channels), *steps), padded)
        return build.move_axis(build.reshape(view, (*self.rows, *taps, groups, channels // groups)), -2, 0)

    def right(self, w: Value) -> Value:
        """B: the weights as [groups, K, N]."""
        shape = self.conv.groups, w.shape[0] // self.conv.groups, dims.product(w.shape[1:])
        return build.move_axis(build.reshape(build.move_axis(w, 1, -1), shape), -1, -2)

    def result(self, matmul: Value) -> Value:
        return build.cast(build.reshape(build.move_axis(matmul, 0, -2), (*self.rows, self.w.shape[0])), self.x.dtype)


def matrices(a: Value, b: Value) -> tuple[Value, Value]:
    """A matmul's operands. `b` loses the last batch axes over which it does not change, which become part of M."""
    batch = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    return build.with_rank(a, max(a.rank, b.rank)), build.reshape(b, b.shape[:batch] + b.shape[-2:])


def result_type(a: TensorType, b: TensorType, k_rank: int, columns: Dim) -> TensorType:
    """Of [*batch, *M, *K] times the packed [*batch, panels, K, panel width]."""
    batch = ops.lined_up(a.shape[: b.rank - 3], b.shape[:-3])
    return TensorType(a.dtype, (*batch, *a.shape[b.rank - 3 : -k_rank], columns))


def pooled(pool: ops.Pool, x: Value, shape: Shape, stores_padding: bool = False) -> Value:
    """A pool as a reduction of a view of its windows. `shape` is the result's."""
    taps, window = pool.clipped(x.shape, _MIN_DYNAMIC_TAPS)
    padded = build.pad(x, window.pads, dtypes.identity_of(pool.function, x.dtype))
    padded = views.stored(padded) if stores_padding and padded != x else padded
    windows = build.apply(views.Windows(shape, taps, window.strides, window.dilations), padded)
    return build.reshape(build.reduce(pool.function, windows, range(x.rank, 2 * x.rank)), shape)


def packed(b: Value, columns: int) -> Value:
    """[..., k, n] as [..., panels, k, columns]: the order in which a tile reads it."""
    *leading, width = b.shape
    panels = dims.ceildiv(width, columns)
    padded = build.pad(b, [(0, 0)] * len(leading) + [(0, dims.maximum(panels * columns - width, 0))])
    return build.move_axis(build.reshape(padded, (*leading, panels, columns)), -2, -3)


def filled(x: Value, axis: int, multiple: int, fill: build.Operand = 0) -> Value:
    """`x`, padded at the end of an axis to a multiple of this length."""
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    pads[axis] = (0, dims.maximum(-x.shape[axis] % multiple, 0))
    return build.pad(x, pads, fill)
