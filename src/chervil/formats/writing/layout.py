"""Puts the channels first, for formats whose convolutions know no other layout."""

from collections.abc import Sequence
from dataclasses import replace

from chervil.ir import build, ops
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.permuting import KEEP_AXES, transposed, transposed_last
from chervil.ir.rewrite import rebuild


def channels_first(graph: Graph) -> Graph:
    """The transpose after each convolution is carried forward, until it cancels or meets an operator that needs it."""
    images: set[Node] = set()  # the nodes whose axes are those of a convolution or a pooling

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        sources = [x for x, old in zip(inputs, node.inputs) if old.node in images]
        if isinstance(node.op, ops.Conv | ops.Pool) or (sources and isinstance(node.op, (*KEEP_AXES, ops.Transpose))):
            images.add(node)
            return _moved(node.op, inputs, sources)
        return None

    return rebuild(graph, visit)


def _moved(op: Op, inputs: Sequence[Value], images: Sequence[Value]) -> Value | None:
    x = inputs[0]
    match op:
        case ops.Conv(channels_last=True):
            x = transposed(x, (0, x.rank - 1, *range(1, x.rank - 1)))
            return build.move_axis(build.apply(replace(op, channels_last=False), x, inputs[1]), 1, -1)
        case ops.Conv():
            return None
        case ops.Transpose(perm):
            return transposed(x, perm)
        case ops.Pool(_, taps, window):
            # Other readers of a format expect that a window leaves the first two axes alone.
            still = [i for i in range(x.rank) if (taps[i], window.strides[i], window.pads[i]) == (1, 1, (0, 0))]
            order = sorted(range(x.rank), key=x.op.perm.__getitem__ if isinstance(x.op, ops.Transpose) else None)
            if len(still) > 1 and not set(order[:2]) <= set(still):
                order.sort(key=lambda axis: axis not in still)
            return transposed_last(op, inputs, [order.index(axis) for axis in range(x.rank)])
    leader = max(images, key=lambda x: (sum(size != 1 for size in x.shape), isinstance(x.op, ops.Transpose)))
    return transposed_last(op, inputs, leader.op.perm) if isinstance(leader.op, ops.Transpose) else None
