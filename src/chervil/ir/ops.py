"""The primitive operators: their attributes, their types and the checks that keep them in bounds.

Axes are never negative. Where operands "line up", each is a scalar or has the result's rank, and each of its sizes
is the result's or the literal 1; a size that may or may not be 1 goes through `Broadcast` first.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import ClassVar, Literal, TypeAlias

from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import BOOL, INT64, Array, DType, name_of
from chervil.ir.graph import Check, Node, Op, TensorType, TypeMismatch, Value, describe_origin

Reduction: TypeAlias = Literal["add", "mul", "min", "max"]
Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]

FLOAT_FUNCTIONS = (
    *("floor", "ceil", "round", "sqrt", "exp", "log", "log1p", "erf", "tanh", "sigmoid", "gelu", "gelu_tanh"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
COMPARISONS = ("eq", "lt", "le")
# Each function's operand count and the kinds of element that it takes: bool, integer, float, other.
SIGNATURES: dict[str, tuple[int, str]] = {
    **dict.fromkeys(FLOAT_FUNCTIONS, (1, "f")),
    **dict.fromkeys(("neg", "abs"), (1, "if")),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem"), (2, "if")),
    **dict.fromkeys(("min", "max", *COMPARISONS), (2, "bif")),
    **dict.fromkeys(("and", "or", "xor"), (2, "bi")),
    **dict.fromkeys(("shl", "shr"), (2, "i")),
    "pow": (2, "f"),
    "not": (1, "bi"),
    "where": (3, "bifo"),
}


def expect(condition: object, message: str, *parts: object) -> None:
    """The message is a template for `parts`, if there are any, so that they are formatted only on failure."""
    if not condition:
        raise TypeMismatch(message.format(*parts) if parts else message)


def common_dtype(*operands: TensorType) -> DType:
    if len({x.dtype for x in operands}) != 1:
        raise TypeMismatch(f"element types differ: {', '.join(map(str, operands))}")
    return operands[0].dtype


def lined_up(*shapes: Shape) -> Shape:
    if len(shaped := set(shapes) - {()}) < 2:
        return next(iter(shaped), ())
    choices = [set(sizes) - {1} for sizes in zip(*shaped)]
    if len({len(shape) for shape in shaped}) > 1 or any(len(sizes) > 1 for sizes in choices):
        raise TypeMismatch(f"shapes do not line up: {', '.join(str(list(shape)) for shape in shapes)}")
    return tuple(sizes.pop() if sizes else 1 for sizes in choices)


def expect_axis(axis: int, x: TensorType) -> None:
    expect(0 <= axis < x.rank, "axis {} is out of range for {}", axis, x)


@cache
def _kind(dtype: DType) -> str:
    return "f" if dtypes.is_float(dtype) else "b" if dtype == BOOL else "i" if dtypes.is_integer(dtype) else "o"


def _expect_reduction(function: str, x: TensorType) -> None:
    expect(_kind(x.dtype) in SIGNATURES[function][1], f"{function} does not take {name_of(x.dtype)}")


@frozen(eq=False)
class Input(Op):
    name: str
    type: TensorType

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.type


@frozen(eq=False)
class Constant(Op):
    """The array is never written to, and may be a strided view."""

    array: Array

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)


@frozen
class Sizes(Op):
    """A small int64 tensor whose elements, in row-major order, are dims."""

    elements: Shape
    shape: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        expect(len(self.elements) == dims.product(self.shape), "the sizes do not fill their shape")
        return TensorType(INT64, self.shape)


@frozen
class Iota(Op):
    """The int64 vector 0, 1, ..., length - 1."""

    length: Dim

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT64, (self.length,))


@frozen
class Elementwise(Op):
    """One of `SIGNATURES`, on operands that line up.

    Integers wrap. Integer `div` rounds toward zero, `rem` has the sign of the dividend, and both give 0 for a zero
    divisor. A shift by a negative count, or by the type's width or more, shifts every bit out. `min` and `max`
    pass NaN on. `round` rounds ties to even.
    """

    function: str

    def infer(self, *inputs: TensorType) -> TensorType:
        count, kinds = SIGNATURES[self.function]
        expect(len(inputs) == count, f"{self.function} takes {count} operands, not {len(inputs)}")
        if self.function == "where":
            expect(inputs[0].dtype == BOOL, f"a condition must be bool, not {name_of(inputs[0].dtype)}")
        dtype = common_dtype(*(inputs[1:] if self.function == "where" else inputs))
        expect(_kind(dtype) in kinds, f"{self.function} does not take {name_of(dtype)}")
        return TensorType(BOOL if self.function in COMPARISONS else dtype, lined_up(*(x.shape for x in inputs)))

    @property
    def label(self) -> str:
        return self.function


@frozen
class Cast(Op):
    """Integers wrap. A float goes to an integer by truncation and saturates, with 0 for NaN.

    A cast to a narrow or 16-bit type goes through its compute type. Too large a float does not saturate.

    An `implicit` cast, to or from a 16-bit float, is not in the model. `passes/widening.py` may skip its rounding.
    """

    dtype: DType
    implicit: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        expect(dtypes.OBJECT not in (self.dtype, inputs[0].dtype), "only numbers can be cast")
        return TensorType(self.dtype, inputs[0].shape)


@frozen
class Bitcast(Op):
    """A float's bits as a signed integer of its size, or back. Below 32 bits, a NaN may become another NaN."""

    dtype: DType

    def infer(self, *inputs: TensorType) -> TensorType:
        integer, real = sorted((self.dtype, inputs[0].dtype), key=lambda dtype: dtype.kind != "i")
        fits = integer.kind == "i" and dtypes.is_float(dtypes.compute_type(real)) and integer.itemsize == real.itemsize
        expect(fits, "cannot take the bits of {} as {}", inputs[0], name_of(self.dtype))
        return TensorType(self.dtype, inputs[0].shape)


@frozen
class Reshape(Op):
    shape: Shape
    shape_fields = ("shape",)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, self.shape)

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        yield Check(inputs[0].size, "equals", dims.product(self.shape), "the number of elements in a reshape")


@frozen
class Transpose(Op):
    """Axis i of the result is axis perm[i] of the operand."""

    perm: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        expect(sorted(self.perm) == list(range(x.rank)), "{} does not permute the axes of {}", list(self.perm), x)
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm))


@frozen
class Broadcast(Op):
    """Repeats each axis of size 1, static or not, to reach a shape of the same rank."""

    shape: Shape
    shape_fields = ("shape",)

    def infer(self, *inputs: TensorType) -> TensorType:
        expect(inputs[0].rank == len(self.shape), "{} cannot broadcast to {}", inputs[0], list(self.shape))
        return TensorType(inputs[0].dtype, self.shape)

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        pairs = zip(inputs[0].shape, self.shape)
        return (Check(old, "broadcasts_to", new, "broadcast sizes") for old, new in pairs if old not in (1, new))


@frozen
class Slice(Op):
    """Element i along each axis is the operand's element start + step * i."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape
    shape_fields = ("starts", "shape")

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        expect(len(self.starts) == len(self.steps) == len(self.shape) == x.rank, "the slice does not fit {}", x)
        expect(all(self.steps), "a slice's step cannot be 0")
        return TensorType(x.dtype, self.shape)

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        for size, start, step, count in zip(inputs[0].shape, self.starts, self.steps, self.shape):
            first, last = (start, start + step * (count - 1))[:: 1 if step > 0 else -1]
            for low, high in ((0, first), (last + 1, size)):
                if not dims.at_most(low, high):
                    taken = dims.minimum(count, 1)  # an empty slice may start anywhere
                    yield Check(low * taken, "at_most", high * taken, "the bounds of a slice")


# They only say which element of their operand an index means.
VIEWS = (Reshape, Transpose, Slice, Broadcast)


@frozen
class Pad(Op):
    """Adds (before, after) copies of the second operand, a scalar, around each axis. Amounts are not negative."""

    pads: Pads

    def infer(self, *inputs: TensorType) -> TensorType:
        x, fill = inputs
        expect(len(self.pads) == x.rank and not fill.shape, "the padding does not fit {}", x)
        return TensorType(common_dtype(x, fill), tuple(n + a + b for n, (a, b) in zip(x.shape, self.pads)))

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        return _padding_checks(self.pads)


@frozen
class Concat(Op):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        if len({x.rank for x in inputs}) != 1:
            raise TypeMismatch(f"ranks differ: {', '.join(map(str, inputs))}")
        expect_axis(self.axis, inputs[0])
        shape = list(inputs[0].shape)
        shape[self.axis] = dims.total(x.shape[self.axis] for x in inputs)
        return TensorType(common_dtype(*inputs), tuple(shape))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        for x in inputs[1:]:
            for axis, (first, other) in enumerate(zip(inputs[0].shape, x.shape)):
                if axis != self.axis:
                    yield Check(first, "equals", other, f"axis {axis} of concatenated tensors")


@frozen
class Append(Op):
    """For (cache, new): the cache with `new` at `start` along the axis, written in place, as for a KV cache.

    The cache is an input of the graph, and its other readers look only before `start`.
    """

    axis: int
    start: Dim

    def infer(self, *inputs: TensorType) -> TensorType:
        Concat(self.axis).infer(*inputs)
        return inputs[0]

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        yield from Concat(self.axis).checks(*inputs)
        yield Check(0, "at_most", self.start, "the length of a state")
        yield Check(
            self.start + inputs[1].shape[self.axis], "at_most", inputs[0].shape[self.axis], "a state's capacity"
        )


def _indexed_shape(x: TensorType, axis: int, indices: Sequence[TensorType]) -> Shape:
    expect(indices and axis >= 0 and axis + len(indices) <= x.rank, "too many indices for {}", x)
    expect(all(index.dtype.kind == "i" for index in indices), "indices must be signed integers")
    return x.shape[:axis] + lined_up(*(index.shape for index in indices)) + x.shape[axis + len(indices) :]


@frozen
class Gather(Op):
    """x[:, ..., i, j, ...] as in NumPy, for operands (x, i, j, ...): the indices line up and start at `axis`.

    A negative index counts from the end. One out of range fails the run with InputError.
    """

    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, _indexed_shape(inputs[0], self.axis, inputs[1:]))


@frozen
class Scatter(Op):
    """A copy of x with x[i, j, ...] replaced by, or combined with, the updates, for (x, updates, i, j, ...).

    Indices are as in `Gather` at axis 0. Updates apply in row-major order.
    """

    function: Reduction | None

    def infer(self, *inputs: TensorType) -> TensorType:
        x, updates, *indices = inputs
        expect(len(_indexed_shape(x, 0, indices)) == updates.rank, "updates {} do not fit the indices", updates)
        if self.function:
            _expect_reduction(self.function, x)
        return TensorType(common_dtype(x, updates), x.shape)

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        pairs = zip(inputs[1].shape, _indexed_shape(inputs[0], 0, inputs[2:]))
        return (Check(given, "equals", needed, "the shape of scattered updates") for given, needed in pairs)


@frozen
class Reduce(Op):
    """Reduced axes stay, with size 1."""

    function: Reduction
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        _expect_reduction(self.function, x)
        expect(list(self.axes) == sorted(set(self.axes) & set(range(x.rank))), "bad axes {} for {}", list(self.axes), x)
        return TensorType(x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))


@frozen
class Cumulative(Op):
    """The running reduction along an axis, each element included in its own result."""

    function: Reduction
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        expect_axis(self.axis, inputs[0])
        _expect_reduction(self.function, inputs[0])
        return inputs[0]


@frozen
class MatMul(Op):
    """[..., m, k] times [..., k, n]. The leading axes line up; either operand may have none."""

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b = inputs
        expect(a.rank >= 2 and b.rank >= 2 and _kind(a.dtype) in "if", "cannot multiply {} by {}", a, b)
        return TensorType(common_dtype(a, b), (*lined_up(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        yield Check(inputs[0].shape[-1], "equals", inputs[1].shape[-2], "the inner sizes of a matmul")


@frozen
class Window:
    """How a sliding window moves: one entry for each axis that it covers."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    def positions(self, sizes: Shape, taps: Shape) -> Shape:
        lengths = {len(sizes), len(taps), len(self.strides), len(self.dilations), len(self.pads)}
        expect(len(lengths) == 1, f"the window's attributes do not fit {len(sizes)} axes")
        expect(all(step > 0 for step in self.strides + self.dilations), "strides and dilations must be positive")
        return tuple(
            (padded - span) // stride + 1 for (span, padded), stride in zip(self._fit(sizes, taps), self.strides)
        )

    def checks(self, sizes: Shape, taps: Shape) -> Iterator[Check]:
        yield from _padding_checks(self.pads)
        yield from (Check(1, "at_most", count, "the size of a window") for count in taps)
        for (span, padded), count in zip(self._fit(sizes, taps), taps):
            if count != 1:
                yield Check(span, "at_most", padded, "a window and its padded input")

    def _fit(self, sizes: Shape, taps: Shape) -> Iterator[tuple[Dim, Dim]]:
        for size, count, dilation, (before, after) in zip(sizes, taps, self.dilations, self.pads):
            yield (count - 1) * dilation + 1, size + before + after


def _padding_checks(pads: Pads) -> Iterable[Check]:
    return (Check(0, "at_most", amount, "an amount of padding") for pair in pads for amount in pair)


@frozen
class Conv(Op):
    """Cross-correlation with zero padding.

    The input and the result are [batch, channels, *space], or [batch, *space, channels] when `channels_last`.
    The weights are always [outputs, channels / groups, *taps].
    """

    window: Window
    groups: int = 1
    channels_last: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        x, w = inputs
        expect(x.rank == w.rank >= 3 and _kind(x.dtype) in "if" and self.groups > 0, "cannot convolve {} with {}", x, w)
        space = self.window.positions(self.space(x.shape), w.shape[2:])
        shape = (*space, w.shape[0]) if self.channels_last else (w.shape[0], *space)
        return TensorType(common_dtype(x, w), (x.shape[0], *shape))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        x, w = inputs
        channels = x.shape[-1 if self.channels_last else 1]
        yield Check(channels, "equals", w.shape[1] * self.groups, "the input channels of a convolution")
        yield Check(w.shape[0] % self.groups, "equals", 0, "the output channels left over by the groups")
        yield from self.window.checks(self.space(x.shape), w.shape[2:])

    def space(self, shape: Shape) -> Shape:
        return shape[1:-1] if self.channels_last else shape[2:]


@frozen
class Pool(Op):
    """Reduces a window that covers every axis, so it has no layout. Padding holds the reduction's identity."""

    function: Reduction
    taps: tuple[int, ...]
    window: Window

    def infer(self, *inputs: TensorType) -> TensorType:
        _expect_reduction(self.function, inputs[0])
        return TensorType(inputs[0].dtype, self.window.positions(inputs[0].shape, self.taps))

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        return self.window.checks(inputs[0].shape, self.taps)

    def clipped(self, sizes: Shape, min_taps: int = 0) -> tuple[Shape, Window]:
        """The taps and the window without the outer taps that only ever read padding; the result is the same.

        An axis whose tap count would depend on symbols is clipped only if it has `min_taps` or more; with 0, never.
        """
        window, taps, pads = self.window, list[Dim](self.taps), list(self.window.pads)
        for axis, (size, count) in enumerate(zip(sizes, window.positions(sizes, self.taps))):
            (before, after), step, end = pads[axis], window.dilations[axis], self.taps[axis] - 1
            if (before, after) == (0, 0):
                continue
            travel = dims.maximum(count - 1, 0) * window.strides[axis]
            first = dims.minimum(dims.maximum(before - travel, 0) // step, end)
            last = dims.maximum(dims.minimum(dims.ceildiv(before + size - 1, step), end), first)
            if not dims.symbols_of(first, last) or 0 < min_taps <= self.taps[axis]:
                taps[axis], pads[axis] = last - first + 1, (before - first * step, after - (end - last) * step)
        return tuple(taps), Window(window.strides, window.dilations, tuple(pads))


@frozen
class Require(Op):
    """A check that no operator carries."""

    check: Check
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return ()

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        yield self.check


@frozen
class Keep(Op):
    """Has its operands computed although no output reads them."""

    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return ()


@frozen
class ReadSize(Op):
    """Binds a symbol to the value of an int64 scalar, which must lie within the symbol's bounds."""

    symbol: Symbol
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0] == TensorType(INT64, ()), "a size must be an int64 scalar, not {}", inputs[0])
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


# They have no operands, so any device makes its own.
GENERATORS = (Constant, Sizes, Iota)
# Each element of the result is one of an operand.
MOVES = (*VIEWS, Pad, Concat, Gather)


def under_views(value: Value) -> tuple[Value, list[Node]]:
    """The value under a chain of views, and those views in the order in which they apply."""
    chain: list[Node] = []
    while isinstance(value.op, VIEWS):
        chain.insert(0, value.node)
        value = value.node.inputs[0]
    return value, chain


def bounds_checks(size: Dim, symbol: Symbol) -> Iterator[Check]:
    """What must hold before `symbol` may stand for `size`."""
    if symbol.low is not None:
        yield Check(symbol.low, "at_most", size, "a size that comes from data")
    if symbol.high is not None:
        yield Check(size, "at_most", symbol.high, "a size that comes from data")


def index_fault(origin: Sequence[str], index: object, size: object) -> str:
    return f"{describe_origin(origin)}: index {index} is out of range for an axis of size {size}"
