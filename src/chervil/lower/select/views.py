"""Views: operators that only say which element of their operand an index means."""

from collections.abc import Sequence

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import FLOAT32, INT32, DType, is_16_bit_float
from chervil.ir.graph import Node, Op, TensorType, Value
from chervil.ir.strides import flatten, unflatten, unpermuted


@frozen
class Windows(Op):
    """Every position of a window over a padded operand: the result is [*positions, *taps]."""

    positions: Shape
    taps: Shape
    strides: Shape
    dilations: Shape
    shape_fields, number_fields = ("positions", "taps", "strides"), ("dilations",)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, self.positions + self.taps)


@frozen
class Stored(Op):
    """Its operand, written to memory of its own."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]


@frozen
class Words(Op):
    """The memory of its operand, whose last axis is a whole number of words, read as 32-bit numbers."""

    dtype: DType = INT32

    def infer(self, *inputs: TensorType) -> TensorType:
        *leading, size = inputs[0].shape
        return TensorType(self.dtype, (*leading, size * inputs[0].dtype.itemsize // 4))


@frozen
class GatherInRange(ops.Gather):
    """Its indices are proven to be from 0 to below their axes' sizes, so no kernel tests them."""

    label = "gather"


class ReadsPadding(Op):
    """An anchor that tests for padding as it reads, so that its operands need no padded copies."""


class ReadsOnce(Op):
    """An anchor that reads each element once, so that its operand may be computed on the way. It has no epilogue."""


VIEWS = (*ops.VIEWS, Windows)


def operand_index(node: Node, index: Sequence[Dim]) -> list[Dim]:
    source = node.inputs[0].shape
    match node.op:
        case ops.Reshape(shape):
            return reshaped_index(index, shape, source)
        case ops.Transpose(perm):
            return list(unpermuted(index, perm))
        case ops.Slice(starts, steps):
            return [start + step * i for start, step, i in zip(starts, steps, index)]
        case ops.Broadcast(shape):
            return [i if old == new else i * dims.minimum(old - 1, 1) for old, new, i in zip(source, shape, index)]
        case Windows(_, _, strides, dilations):
            rank = len(source)
            return [i * s + tap * d for i, tap, s, d in zip(index[:rank], index[rank:], strides, dilations)]
    raise NotImplementedError(node.op.label)


def reshaped_index(index: Sequence[Dim], shape: Shape, other: Shape) -> list[Dim]:
    """The same element's index in the other shape. Axes that the shapes share at either end keep their positions."""
    own = [(i, size) for i, size in zip(index, shape) if size != 1]
    sizes = [size for size in other if size != 1]
    head: list[Dim] = []
    tail: list[Dim] = []
    while own and sizes and own[0][1] == sizes[0]:
        head.append(own.pop(0)[0])
        sizes.pop(0)
    while own and sizes and own[-1][1] == sizes[-1]:
        tail.insert(0, own.pop()[0])
        sizes.pop()
    middle = unflatten(flatten([i for i, _ in own], [size for _, size in own]), sizes)
    positions = iter(head + middle + tail)
    return [0 if size == 1 else next(positions) for size in other]


def locate(value: Value, index: Sequence[Dim]) -> tuple[Value, Dim]:
    """The value under a chain of views, and an element's offset in it."""
    while isinstance(value.op, VIEWS):
        index, value = operand_index(value.node, index), value.node.inputs[0]
    return value, flatten(index, value.shape)


def symbolic_index(shape: Shape) -> list[Dim]:
    """An index that stands for any element."""
    return [0 if size == 1 else Symbol(f"$$axis{axis}", 0, size - 1) for axis, size in enumerate(shape)]


def strides_of(value: Value) -> list[Dim | None]:
    """Each axis's stride in the memory under a chain of views; None where it is not constant."""
    index = symbolic_index(value.shape)
    _, offset = locate(value, index)
    return [dims.stride_of(offset, i) if isinstance(i, Symbol) else 0 for i in index]


def is_upcast(value: Value) -> bool:
    """Whether this is a 16-bit float cast to float32, which a kernel does anyway as it loads one."""
    is_cast = isinstance(value.op, ops.Cast) and value.dtype == FLOAT32
    return is_cast and is_16_bit_float(value.node.inputs[0].dtype)


def before_upcast(value: Value) -> Value:
    """The same elements in 16 bits if `value` is a view of an upcast, so that no float32 copy is stored."""
    source, chain = ops.under_views(value)
    if not is_upcast(source):
        return value
    return build.through(chain, source.node.inputs[0])


def stored(value: Value) -> Value:
    return build.apply(Stored(), value)


def with_even_steps(value: Value, contiguous: bool = False) -> Value:
    """`value`, or a copy of it if its last axis has no constant stride. `contiguous` asks for a stride of 0 or 1."""
    stride = strides_of(value)[-1]
    return stored(value) if stride is None or (contiguous and stride not in (0, 1)) else value
