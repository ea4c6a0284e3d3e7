"""Broadcasts move toward the outputs, so that work is done on the small tensor, and end where one is implied."""

from chervil.ir import build, ops
from chervil.ir.dims import Shape
from chervil.ir.graph import Value
from chervil.passes.constants import array_of, is_implicit_upcast, number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import CONSTANTS, AnyOf, Broadcast, Reshape, Slice, Transpose, names

x, wide, perm, starts, steps = names("x wide perm starts steps")


@rule(Broadcast(Broadcast(x)))
def merge_broadcasts(root: Value, x: Value) -> Value:
    """Two broadcasts are one."""
    return build.broadcast(x, root.shape)


@rule(AnyOf(ops.Elementwise, ops.Cast, ops.Bitcast, reading=(ops.Broadcast,)))
def sink_broadcast(root: Value) -> Value | None:
    """f(broadcast(x)) is broadcast(f(x)), and the broadcast goes if another operand has the full size."""
    operands = tuple(map(_narrowed, root.node.inputs))
    return None if operands == root.node.inputs else build.broadcast(build.apply(root.op, *operands), root.shape)


@rule(AnyOf(ops.Elementwise, reading=CONSTANTS))
def shrink_uniform_operand(root: Value) -> Value | None:
    """A constant operand that is filled with one number is a scalar."""
    operands = tuple(_first_element(x) if x.rank and number_in(x) is not None else x for x in root.node.inputs)
    return None if operands == root.node.inputs else build.broadcast(build.apply(root.op, *operands), root.shape)


@rule(Transpose(Broadcast(x), perm))
def transpose_before_broadcast(root: Value, x: Value, perm: tuple[int, ...]) -> Value:
    """A transpose of a broadcast is a broadcast of a transpose."""
    return build.broadcast(build.transpose(x, perm), root.shape)


@rule(Reshape(wide @ Broadcast(x)))
def reshape_before_broadcast(root: Value, wide: Value, x: Value) -> Value | None:
    """A reshape that only adds or drops axes of size 1, or whose elements are all one, goes before a broadcast."""
    if x.type.size == 1:
        return build.broadcast(build.reshape(x, ()), root.shape)
    if [size for size in wide.shape if size != 1] != [size for size in root.shape if size != 1]:
        return None
    own = iter(size for size, full in zip(x.shape, wide.shape) if full != 1)
    return build.broadcast(build.reshape(x, [1 if size == 1 else next(own) for size in root.shape]), root.shape)


@rule(Slice(wide @ Broadcast(x), starts, steps))
def slice_before_broadcast(root: Value, wide: Value, x: Value, starts: Shape, steps: tuple[int, ...]) -> Value | None:
    """A slice of a broadcast is a broadcast of a slice, where it is known which axes repeat."""
    if any(own not in (1, full) for own, full in zip(x.shape, wide.shape)):
        return None
    starts = tuple(0 if own == 1 else start for own, start in zip(x.shape, starts))
    shape = tuple(1 if own == 1 else count for own, count in zip(x.shape, root.shape))
    return build.broadcast(build.apply(ops.Slice(starts, steps, shape), x), root.shape)


def _first_element(x: Value) -> Value:
    if is_implicit_upcast(x):
        return build.apply(x.op, _first_element(x.node.inputs[0]))
    return build.constant(array_of(x).flat[0], x.dtype)


def _narrowed(value: Value) -> Value:
    """A broadcast without the axes that are known to repeat."""
    if not isinstance(value.op, ops.Broadcast):
        return value
    (source,) = value.node.inputs
    shape = tuple(1 if own == 1 else full for own, full in zip(source.shape, value.shape))
    return value if shape == value.shape else build.broadcast(source, shape)


RULES = (
    *(merge_broadcasts, sink_broadcast, shrink_uniform_operand),
    *(transpose_before_broadcast, reshape_before_broadcast, slice_before_broadcast),
)
