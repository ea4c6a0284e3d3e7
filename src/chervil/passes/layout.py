"""Puts the channels last in every convolution, and in the operators around it.

Each convolution gets a transpose on both sides. The one after it is then carried forward, through every operator
that can work in any layout, until it cancels against another or meets an operator that cannot.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from chervil.ir import build, dims, ops
from chervil.ir.composites import Normalize
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.permuting import KEEP_AXES, transposed, transposed_last
from chervil.ir.rewrite import rebuild
from chervil.passes.engine import Origin
from chervil.passes.reshapes import Permutation, reshaped_first

_ANY_LAYOUT = (*KEEP_AXES, ops.Gather, ops.Reshape, ops.Transpose)


def channels_last(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """Convolutions take their channels last, and transposes move through the operators around them."""
    after = _near_convolution(graph.nodes, lambda node: [x.node for x in node.inputs])
    before = _near_convolution(graph.nodes[::-1], lambda node: [n for x in node.outputs for n in graph.users[x]])
    images = _inputs_of_convolutions(graph)

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node not in after and node not in before:
            return None
        match node.op:
            case ops.Conv(channels_last=False) as conv:
                fired(node.origin)
                x = transposed(inputs[0], (0, *range(2, inputs[0].rank), 1))
                return build.move_axis(build.apply(replace(conv, channels_last=True), x, inputs[1]), -1, 1)
            case ops.Conv():
                return None
            case ops.Transpose(perm):
                return transposed(inputs[0], perm)
        # The largest operand decides the layout. Among equals, one that comes from a convolution does.
        data = inputs if isinstance(node.op, ops.Elementwise | ops.Concat) else inputs[:1]
        leader, _ = max(zip(data, node.inputs), key=lambda pair: _layout_priority(pair[0], pair[1].node in after))
        if not isinstance(leader.op, ops.Transpose):
            return None
        result = _sink_transpose(node.op, inputs, leader.op.perm, leader.node.inputs[0])
        if result is None and node in images:
            # The next convolution needs a transpose anyway. Here it can merge with the one that got stuck.
            return build.move_axis(build.move_axis(build.apply(node.op, *inputs), 1, -1), -1, 1)
        return result

    return rebuild(graph, visit) if after else graph


def group_norms_by_channel(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """A group or instance norm after a convolution sums each channel on the image's own axes, so any layout serves."""
    after = _near_convolution(graph.nodes, lambda node: [x.node for x in node.inputs])

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        op = node.op
        if not (isinstance(op, Normalize) and node in after and node.output.rank == 3 == op.axis + 1):
            return None
        if not isinstance(inputs[0].op, ops.Reshape) or (image := inputs[0].node.inputs[0]).rank < 3:
            return None
        (batch, groups, length), (_, channels, *space) = node.output.shape, image.shape
        if batch != image.shape[0] or length * groups != channels * dims.product(space) or channels % groups != 0:
            return None
        fired(node.origin)

        def mean(x: Value) -> Value:
            """Rows first, which threads can share."""
            for axes in (range(3, x.rank), [2]):
                x = build.reduce("add", x, axes)
            totals = build.reduce("add", build.reshape(x, (batch, groups, channels // groups)), [2])
            return build.reshape(
                build.broadcast(build.div(totals, length), (batch, groups, channels // groups)), x.shape
            )

        # Each pass subtracts the mean for itself, so that the differences do not go to memory.
        x, gaps = (build.sub(image, centre := mean(image)), build.sub(centre, image)) if op.centred else (image, image)
        factor = build.div(1, build.sqrt(build.add(mean(build.mul(gaps, gaps)), op.epsilon)))
        return build.reshape(build.mul(x, factor), node.output.shape)

    return rebuild(graph, visit) if after else graph


def _near_convolution(nodes: Sequence[Node], neighbours: Callable[[Node], Sequence[Node]]) -> set[Node]:
    near: set[Node] = set()
    for node in nodes:
        if isinstance(node.op, ops.Conv) or (isinstance(node.op, _ANY_LAYOUT) and near.intersection(neighbours(node))):
            near.add(node)
    return near


def _inputs_of_convolutions(graph: Graph) -> set[Node]:
    """The nodes whose axes are those of a later convolution's input, with the channels first."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Conv) and not node.op.channels_last:
            found.add(node.inputs[0].node)
        elif node in found and isinstance(node.op, KEEP_AXES):
            found.update(x.node for x in node.inputs if x.rank)
    return found


def _layout_priority(x: Value, convolved: bool) -> tuple[bool, int, bool, bool]:
    axes = sum(size != 1 for size in x.shape)
    return not isinstance(x.op, ops.Constant), axes, convolved, isinstance(x.op, ops.Transpose)


def _sink_transpose(op: Op, inputs: Sequence[Value], perm: Permutation, source: Value) -> Value | None:
    """op(transpose(source, perm), ...) with the transpose last."""
    if isinstance(op, ops.Reshape):
        return reshaped_first(source, perm, op.shape)
    if isinstance(op, ops.Gather):
        return _sink_through_gather(source, perm, op.axis, inputs[1:])
    return transposed_last(op, inputs, perm)


def _sink_through_gather(source: Value, perm: Permutation, axis: int, indices: Sequence[Value]) -> Value | None:
    first, end = perm[axis], axis + len(indices)
    if perm[axis:end] != tuple(range(first, first + len(indices))):
        return None
    result = build.apply(ops.Gather(first), source, *indices)
    growth = result.rank - source.rank
    kept = [old if old < first else old + growth for old in perm]
    return build.transpose(result, [*kept[:axis], *range(first, first + len(indices) + growth), *kept[end:]])
