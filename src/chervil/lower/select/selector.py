"""The part of instruction selection that every kind of target shares."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Generic, TypeVar

from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.composites import AlongAxis, Composite, Dequantize
from chervil.ir.graph import Node, Op, Value
from chervil.ir.rewrite import rebuild_value
from chervil.ir.target import Target
from chervil.lower.select import im2col
from chervil.lower.select.views import GatherInRange

T = TypeVar("T", bound=Target)


@frozen
class Selector(Generic[T]):
    """Both functions take a node and its new operands, and return its result, or None if they do not apply.

    `expand` comes first, and gives graph operators, which are selected in their turn. `select` gives operators that
    have schedules. It sees no Pool, only channels-last convolutions, and an AlongAxis only along the last axis.
    """

    scheduled: Container[type[Op] | None]  # a composite that is not among these is decomposed
    select: Callable[[Node, Sequence[Value], T], Value | None]
    expand: Callable[[Node, Sequence[Value], T], Value | None] = lambda node, inputs, target: None

    def __call__(self, node: Node, inputs: Sequence[Value], target: T) -> Value | None:
        """The node's result on `inputs` in terms of operators that have a schedule, or None to keep its operator."""
        if not inputs:
            return None
        result = self.expand(node, inputs, target) or self._canonical(node, inputs)
        if result is None:
            result = self.select(node, inputs, target)
        else:
            result = rebuild_value(result, partial(self, target=target), skip=_with_their_views(inputs))
        return None if result is None else build.reshape(result, node.output.shape)

    def _canonical(self, node: Node, inputs: Sequence[Value]) -> Value | None:
        match node.op:
            case ops.Conv(window, groups, channels_last=False):
                conv = ops.Conv(window, groups, channels_last=True)
                return build.move_axis(build.apply(conv, build.move_axis(inputs[0], 1, -1), inputs[1]), -1, 1)
            case ops.Pool() as pool:
                return im2col.pooled(pool, inputs[0], node.output.shape)
            case ops.Reduce(function) if node.output.type.size == 1 and _is_permutation(inputs[0]):
                source = inputs[0].node.inputs[0]
                return build.reduce(function, source, range(source.rank))
            case AlongAxis(axis) as composite if axis != inputs[0].rank - 1:
                return composite.decompose(*inputs)
            case Dequantize():  # a function of its index on every target
                return None
            case Composite() as composite if type(composite) not in self.scheduled:
                return composite.decompose(*inputs)
        return None


def _with_their_views(operands: Sequence[Value]) -> set[Node]:
    """The nodes at which selecting a replacement stops: its operands, and the sources of their views and gathers."""
    nodes = [x.node for x in operands]
    for node in nodes:
        nodes += [x.node for x in node.inputs] if isinstance(node.op, (*ops.VIEWS, GatherInRange)) else []
    return set(nodes)


def _is_permutation(x: Value) -> bool:
    """Whether it only reorders another value, which a full reduction can then read in memory order."""
    while isinstance(x.op, ops.Reshape):
        x = x.node.inputs[0]
    is_flipped = isinstance(x.op, ops.Slice) and x.shape == x.node.inputs[0].shape and 0 not in x.op.steps
    return is_flipped or isinstance(x.op, ops.Transpose)
